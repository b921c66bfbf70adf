"""The CUDA C++ forward kernel for small windows on images: its conditions and its plan. It needs no Triton."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from torch import Tensor

from ninjaless.attention.geometry import Neighborhood, Pattern
from ninjaless.attention.problem import Buffers, Inputs
from ninjaless.attention.strips import segment_rows, strip_tiles
from ninjaless.runtime.arguments import INT32_LIMIT, Integer, Pointer, ceil_div, has_aligned_rows
from ninjaless.runtime.cuda_compiler import TYPE_NAMES, CudaKernel
from ninjaless.runtime.device import Gpu
from ninjaless.runtime.plans import Launch, Planned, Run, gpu_for

_SOURCE = Path(__file__).parent / "kernels" / "small_windows.cu"


def obstacle(pattern: Pattern, inputs: Inputs) -> str | None:
    query, dim = inputs.query, inputs.query.shape[-1]
    if not isinstance(pattern, Neighborhood) or len(pattern.axes) != 2 or inputs.additional_keys is not None:
        return "the small-window kernel takes a neighborhood on two axes, with no additional keys"
    if any(axis.stride > 1 or axis.causal for axis in pattern.axes):
        return "the small-window kernel takes no stride and no causal axis"
    if query.itemsize != 2 or dim % 16 or inputs.value.shape[-1] != dim:
        return "the small-window kernel takes float16 or bfloat16, and one head dim that is a multiple of 16"
    if not all(map(has_aligned_rows, inputs[:3])) or not (inputs.bias is None or inputs.bias.is_contiguous()):
        return "the small-window kernel needs contiguous rows that start on 16 bytes, and a contiguous bias"
    spans = (each.shape[1] * each.stride(1) + each.shape[2] * each.stride(2) for each in inputs[:3])
    if max(math.prod(query.shape[1:]), *spans) >= INT32_LIMIT:
        return "the small-window kernel takes images of under 2**31 elements"
    if strip_tiles(gpu_for(query.device), pattern, dim) is None:
        return "the small-window kernel cannot hold a window of this size and head dim"
    return None


def prepare_forward(pattern: Pattern, inputs: Inputs, scale: float, out: Tensor, lse: Tensor) -> Run:
    """The launch takes the inputs, then `out` and `lse`."""
    return _small_windows.prepare(Buffers(*inputs, out, lse), pattern, scale)


@Planned
def _small_windows(gpu: Gpu, buffers: Buffers, pattern: Neighborhood, scale: float) -> Launch:
    (batch, height, width, heads, dim), (ys, xs) = buffers.query.shape, pattern.axes
    tiles = strip_tiles(gpu, pattern, dim)
    assert tiles is not None
    strips = ceil_div(xs.group_size(), tiles.columns)
    walks = math.prod((batch, heads, ys.dilation, xs.dilation, strips))
    rows = segment_rows(gpu, tiles, ys, walks)
    segments = ceil_div(ys.group_size(), rows)
    defines: dict[str, Any] = {
        "Input": TYPE_NAMES[buffers.query.dtype],
        "Bias": TYPE_NAMES[(buffers.bias or buffers.query).dtype],
        "HAS_BIAS": int(buffers.bias is not None),
        "DIM": dim,
        "HEADS": heads,
        "HEADS_PER_KEY": heads // buffers.key.shape[-2],
        "KERNEL_Y": ys.kernel,
        "KERNEL_X": xs.kernel,
        "DILATION_Y": ys.dilation,
        "DILATION_X": xs.dilation,
        **{name.upper(): value for name, value in tiles._asdict().items()},
    }
    arguments = (
        *map(Pointer, (*buffers[:3], buffers.bias or buffers.query, buffers.out, buffers.lse)),
        *(tuple(map(Integer, each.live_strides, (1,) * 4, (True, False, False, True))) for each in buffers[:3]),
        *(height, width, strips, segments, rows, scale),
    )
    kernel = CudaKernel(_SOURCE, 32 * tiles.warps, tiles.shared_memory(pattern, dim))
    return Launch(kernel, walks * segments, arguments, defines)
