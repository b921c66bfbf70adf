"""Which path a sparse op takes."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ninjaless.runtime import device, paths


def kernels_for(where: torch.device, dtype: torch.dtype | None = None) -> Any:
    """The module `kernel_path`, or None for the PyTorch path."""
    too_wide = "kernels take float16, bfloat16 or float32, not float64" if dtype == torch.float64 else None
    path = paths.choose_path({"triton": too_wide or device.triton_obstacle(where)}, on_gpu=where.type != "cpu")
    return _kernel_path() if path == "triton" else None


@functools.cache
def _kernel_path() -> Any:
    from ninjaless.sparse import kernel_path  # imports Triton

    return kernel_path
