"""The Triton kernels, put together. Each `prepare` returns a function of tensors laid out like its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ninjaless.quant import launches, tiling, torch_path
from ninjaless.quant.formats import E4M3, Encoded, Layout
from ninjaless.runtime.plans import gpu_for

Run = Callable[..., Tensor]


def prepare_linear(x: Tensor, weight: Encoded, bias: Tensor | None, layout: Layout, rows: int, in_float8: bool) -> Run:
    if in_float8 and gpu_for(x.device).arch >= tiling.OLDEST_FLOAT8_ARCH:
        return lambda x, codes, scale, shift, bias: _in_float8(x, Encoded(codes, scale, shift), bias, layout, rows)
    if rows <= tiling.FUSED_ROWS and tiling.can_fuse(layout):
        return _prepare_fused(x, weight, bias, layout, rows)
    dequantize = prepare_dequantize(weight, layout, x.dtype)

    def run(x: Tensor, codes: Tensor, scale: Tensor, shift: Tensor | None, bias: Tensor | None) -> Tensor:
        return functional.linear(x, dequantize(codes, scale, shift), None if bias is None else bias.to(x.dtype))

    return run


def prepare_dequantize(weight: Encoded, layout: Layout, dtype: torch.dtype) -> Run:
    shape = layout.channels, layout.depth
    launch = launches.dequantize.prepare((*weight, torch.empty(shape, dtype=dtype, device="meta"), None), layout)

    def run(*weight: Any) -> Tensor:
        out = weight[0].new_empty(shape, dtype=dtype)
        launch((*weight, out))
        return out

    return run


def _prepare_fused(x: Tensor, weight: Encoded, bias: Tensor | None, layout: Layout, rows: int) -> Run:
    tiles = tiling.fused_tiles(gpu_for(x.device), layout, rows, x.itemsize)
    shape = (*x.shape[:-1], layout.channels)
    sums_shape, sums_dtype = ((tiles.splits, *shape), torch.float32) if tiles.splits > 1 else (shape, x.dtype)
    sums = x.new_empty(sums_shape, dtype=sums_dtype)
    multiply = launches.fused_matmul.prepare((x, *weight, bias, sums), layout, rows, tiles)
    add = launches.add_splits.prepare((sums, x.new_empty(shape, device="meta"))) if tiles.splits > 1 else None

    def run(*tensors: Any) -> Tensor:
        sums = tensors[0].new_empty(sums_shape, dtype=sums_dtype)
        multiply((*tensors, sums))
        if add is None:
            return sums
        out = tensors[0].new_empty(shape)
        add((sums, out))
        return out

    return run


def _in_float8(x: Tensor, weight: Encoded, bias: Tensor | None, layout: Layout, rows: int) -> Tensor:
    if layout.format == E4M3:
        codes, channel_scales = weight.codes.view(E4M3.dtype), weight.scale
    else:
        codes = x.new_empty(layout.channels, layout.depth, dtype=E4M3.dtype)
        channel_scales = torch_path.channel_limits(weight, layout) / E4M3.largest
        launches.dequantize((*weight, codes, channel_scales), layout)
    rounded, row_scales = x.new_empty(rows, layout.depth, dtype=E4M3.dtype), x.new_empty(rows, dtype=torch.float32)
    launches.quantize_rows((x, rounded, row_scales))
    out = x.new_empty((*x.shape[:-1], layout.channels))
    launches.float8_matmul((rounded, row_scales, codes, channel_scales, bias, out), layout.channels)
    return out
