"""Which path a sparse op takes."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ninjaless.runtime import device, paths
from ninjaless.sparse.sorted_table import SortedTable


def kernels_for(where: torch.device, dtype: torch.dtype | None = None) -> Any:
    """The module `kernel_path`, or None for the PyTorch path."""
    obstacle = device.dtype_obstacle(dtype) or device.triton_obstacle(where)
    path = paths.choose_path({"triton": obstacle}, on_gpu=where.type != "cpu")
    return _kernel_path() if path == "triton" else None


def finder_for(coordinates: torch.Tensor) -> SortedTable:
    if not kernels_for(coordinates.device):
        return SortedTable(coordinates)
    from ninjaless.sparse.hash_table import HashTable  # imports Triton

    return HashTable(coordinates)


@functools.cache
def _kernel_path() -> Any:
    from ninjaless.sparse import kernel_path  # imports Triton

    return kernel_path
