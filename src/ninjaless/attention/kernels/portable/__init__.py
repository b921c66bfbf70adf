"""Triton kernels for every pattern, dtype and layout, from sm_80 on."""
