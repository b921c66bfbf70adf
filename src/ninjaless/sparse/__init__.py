"""Convolution on the occupied voxels of 3-D grids."""

from ninjaless.sparse.functional import cat, collate, devoxelize, global_pool, voxelize
from ninjaless.sparse.nn import BatchNorm, Conv3d, ConvTranspose3d, GroupNorm, Pointwise, ReLU
from ninjaless.sparse.tensor import SparseTensor

__all__ = [
    "BatchNorm",
    "Conv3d",
    "ConvTranspose3d",
    "GroupNorm",
    "Pointwise",
    "ReLU",
    "SparseTensor",
    "cat",
    "collate",
    "devoxelize",
    "global_pool",
    "voxelize",
]
