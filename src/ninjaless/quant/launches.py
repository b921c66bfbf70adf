"""Plans: from operands to a kernel and its arguments. Every tensor here is contiguous."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ninjaless.quant import tiling
from ninjaless.quant.formats import Layout
from ninjaless.quant.kernels import codes, float8, matmul
from ninjaless.quant.kernels import dequantize as dequantizing
from ninjaless.runtime.arguments import (
    INT32_LIMIT,
    Constant,
    Integer,
    Operand,
    Pointer,
    aligned_pointer,
    ceil_div,
    constants,
    fixed_size,
    need_wide_offsets,
)
from ninjaless.runtime.device import Gpu
from ninjaless.runtime.plans import Launch, Planned

_ELEMENTWISE_BLOCK = 2048


def _pointer(operand: Operand | None) -> Pointer | None:
    return operand and aligned_pointer(operand)


def _weight(operands: Sequence[Any], layout: Layout, wide: bool = False) -> codes.Weight:
    format = layout.format
    sizes = fixed_size(layout.channels, wide), fixed_size(layout.depth)
    return codes.Weight._make(
        (*map(_pointer, operands), *sizes, *constants(format.bits, format.mantissa_bits, format.unit))
    )


@Planned
def fused_matmul(gpu: Gpu, operands: Sequence[Any], layout: Layout, rows: int, tiles: tiling.FusedTiles) -> Launch:
    x, *weight, bias, out = operands
    split_depth = ceil_div(layout.depth, tiles.splits * tiles.step) * tiles.step
    group = 0 if layout.group == layout.depth else layout.group
    ragged = layout.depth % tiles.step != 0
    arguments = (
        *(_pointer(x), _weight(weight, layout), _pointer(bias), _pointer(out)),
        *(rows, fixed_size(layout.plane_channels), fixed_size(split_depth)),
        *constants(group, tiles.rows, tiles.channels, tiles.step, ragged, need_wide_offsets(operands)),
    )
    blocks = ceil_div(rows, tiles.rows) * ceil_div(layout.format.planes * layout.plane_channels, tiles.channels)
    options = {"num_warps": tiles.warps, "num_stages": tiles.stages}
    return Launch(matmul.fused_matmul, blocks * tiles.splits, arguments, options)


@Planned
def add_splits(gpu: Gpu, operands: Sequence[Any]) -> Launch:
    partials, out = operands
    count, block = Integer(math.prod(out.shape), math.gcd(out.shape[-1], 16)), 1024
    arguments = _pointer(partials), _pointer(out), count, *constants(partials.shape[0], block)
    return Launch(matmul.add_splits, ceil_div(count.value, block), arguments, {"num_warps": 4})


@Planned
def dequantize(gpu: Gpu, operands: Sequence[Any], layout: Layout) -> Launch:
    *weight, out, out_scale = operands
    run = math.gcd(layout.group, 8)  # then a thread stores the 16 bytes that it decodes
    wide = out.span >= INT32_LIMIT // 2  # a last plane may hang over the end
    arguments = (
        *(_weight(weight, layout, wide), _pointer(out), _pointer(out_scale)),
        Integer(layout.plane_size // run, wide=wide),
        *constants(run, layout.group // run, _ELEMENTWISE_BLOCK // run),
    )
    options = {"num_warps": 4, "enable_fp_fusion": False}
    return Launch(dequantizing.dequantize, ceil_div(layout.plane_size, _ELEMENTWISE_BLOCK), arguments, options)


@Planned
def quantize_rows(gpu: Gpu, operands: Sequence[Any]) -> Launch:
    rows, depth = operands[1].shape
    arguments = *map(_pointer, operands), fixed_size(depth), Constant(4096)
    return Launch(float8.quantize_rows, rows, arguments, {"num_warps": 8})


@Planned
def float8_matmul(gpu: Gpu, operands: Sequence[Any], channels: int) -> Launch:
    rows, depth = operands[0].shape
    tiles = tiling.float8_tiles(gpu, rows, channels)
    arguments = (
        *map(_pointer, operands),
        *(rows, fixed_size(channels), fixed_size(depth)),
        *constants(
            tiles.rows,
            tiles.channels,
            tiles.step,
            16,
            depth % tiles.step != 0,
            need_wide_offsets(operands),
        ),
    )
    blocks = ceil_div(rows, tiles.rows) * ceil_div(channels, tiles.channels)
    return Launch(float8.float8_matmul, blocks, arguments, {"num_warps": tiles.warps, "num_stages": tiles.stages})
