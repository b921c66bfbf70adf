"""Which path an attention call takes."""

from __future__ import annotations

import math

from torch import Tensor

from ninjaless.attention import cuda_path
from ninjaless.attention.geometry import Neighborhood, Pattern, SlidingTiles
from ninjaless.attention.problem import Inputs
from ninjaless.attention.tiling import SMALL_WINDOW
from ninjaless.runtime import device
from ninjaless.runtime.arguments import INT32_LIMIT, has_aligned_rows
from ninjaless.runtime.paths import choose_path, forced

WIDEST_HEAD = 256
MOST_WINDOWS = 256  # they are kernel parameters, of which there may be 4 KiB
MOST_TILES = 2**15 - 1  # on one axis: a window's extent is a 16-bit field
LONGEST_AXIS = 2**30  # positions are 32-bit, and kernels add to them
_SMALLEST_HOPPER_TILE = 128


def route(pattern: Pattern, inputs: Inputs, scale: float, *, forward: bool) -> str:
    portable = portable_obstacle(pattern, inputs.query)
    hopper = portable or device.hopper_obstacle(inputs.query.device) or _hopper_obstacle(pattern, inputs, scale)
    order = {"hopper": hopper, "triton": portable} if _is_large(pattern) else {"triton": portable, "hopper": hopper}
    if forward and (_suits_strips(pattern) or forced() == "cuda"):
        order = {"cuda": device.own_cuda_obstacle(inputs.query.device) or cuda_path.obstacle(pattern, inputs), **order}
    return choose_path(order, on_gpu=inputs.query.device.type != "cpu")


def _is_large(pattern: Pattern) -> bool:
    small_tiles = isinstance(pattern, SlidingTiles) and math.prod(pattern.tile) < _SMALLEST_HOPPER_TILE
    return pattern.volume >= SMALL_WINDOW and not small_tiles


def _suits_strips(pattern: Pattern) -> bool:
    """A dilation group as narrow as half a strip is quicker on the portable kernel."""
    return isinstance(pattern, Neighborhood) and not _is_large(pattern) and pattern.axes[-1].group_size() > 8


def portable_obstacle(pattern: Pattern, query: Tensor) -> str | None:
    if obstacle := device.triton_obstacle(query.device) or device.dtype_obstacle(query.dtype):
        return obstacle
    if query.shape[-1] > WIDEST_HEAD:
        return f"kernels take a head dim of at most {WIDEST_HEAD}; use more and narrower heads"
    if max(query.shape[1:-2]) > LONGEST_AXIS:
        return "kernels take at most 2**30 tokens on one axis; split the sequence"
    if isinstance(pattern, SlidingTiles) and (len(pattern.windows) > MOST_WINDOWS or max(pattern.grid) > MOST_TILES):
        return f"kernels take at most {MOST_WINDOWS} windows and {MOST_TILES} tiles on one axis"
    return None


def _hopper_obstacle(pattern: Pattern, inputs: Inputs, scale: float) -> str | None:
    query = inputs.query
    if query.itemsize != 2:
        return "the Hopper kernel takes float16 or bfloat16"
    if query.shape[-1] not in (64, 128) or inputs.value.shape[-1] != query.shape[-1]:
        return "the Hopper kernel takes a head dim of 64 or 128, the same for values"
    if isinstance(pattern, Neighborhood) and any(axis.dilation > 1 for axis in pattern.axes):
        return "the Hopper kernel takes no dilation"
    if inputs.bias is not None or scale <= 0:
        return "the Hopper kernel takes no bias, and only a positive scale"
    if not all(tensor is None or is_mappable(tensor) for tensor in inputs):
        return "the Hopper kernel needs contiguous rows that start on 16 bytes, and heads within 2**31 elements"
    return None


def is_mappable(tensor: Tensor) -> bool:
    """Whether TMA can read it, with heads and channels as one axis."""
    *_, heads, width = tensor.shape
    return has_aligned_rows(tensor) and (heads - 1) * tensor.stride(-2) + width < INT32_LIMIT
