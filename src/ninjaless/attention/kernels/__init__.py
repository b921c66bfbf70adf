"""Attention's device code: FlashAttention over a walk.

A thread block owns a box of tokens and walks over the boxes that they see. `walks/` says which those are for each
pattern; the kernels in `portable/` and `hopper/` say only what happens to one box.
"""
