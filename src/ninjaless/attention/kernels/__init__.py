"""Attention kernels.

A block of threads owns a box of tokens and walks over the boxes that they see. `walk.py` hides which pattern that is;
the kernels say only what happens to one box.
"""
