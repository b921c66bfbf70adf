"""Kernels that build a neighbour table, and that convolve through one. `tables.Table` describes it."""
