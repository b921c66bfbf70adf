"""Which path a quantized op takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ninjaless.quant import cuda_path
from ninjaless.quant.formats import Encoded, Layout
from ninjaless.runtime import device, paths


def route(tensors: Sequence[Any], *in_cuda: tuple[str, Callable[[], str | None]]) -> str:
    """`in_cuda` names the CUDA C++ kernels that might take the call, fastest first, and what would stop each."""
    where, too_wide = tensors[0].device, device.dtype_obstacle(*(t.dtype for t in tensors if t is not None))
    obstacles = {path: too_wide or device.own_cuda_obstacle(where) or obstacle() for path, obstacle in in_cuda}
    if all(obstacles.values()) or paths.forced():  # a program that only decodes need not import Triton
        obstacles["triton"] = too_wide or device.triton_obstacle(where)
    return paths.choose_path(obstacles, on_gpu=where.type != "cpu")


def route_linear(x: Tensor, weight: Encoded, bias: Tensor | None, layout: Layout, rows: int, in_float8: bool) -> str:
    problem = x, weight, layout, max(rows, 1)
    decode = "cuda", lambda: cuda_path.decode_obstacle(*problem)
    hopper = "hopper", lambda: cuda_path.hopper_obstacle(*problem, in_float8)
    return route((x, *weight, bias), decode, hopper)
