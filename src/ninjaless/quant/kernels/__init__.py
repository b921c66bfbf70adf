"""Kernels that read quanto's layout in place. `formats.Layout` describes it."""
