"""The launch of each portable kernel, from contiguous operands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ninjaless.quant.backends.portable_configs import FusedConfig, float8_config
from ninjaless.quant.formats import Layout
from ninjaless.quant.kernels import codes, float8, matmul
from ninjaless.quant.kernels import dequantize as dequantizing
from ninjaless.runtime.arguments import Constant, Integer, Launch, Pointer
from ninjaless.runtime.device import Gpu
from ninjaless.runtime.plans import INT32_LIMIT, Operand, Planned, ceil_div, constants, fixed_size, need_wide_offsets

_ELEMENTWISE_BLOCK = 2048
_BAND = 16  # blocks of rows that run together, and so share the weights in L2


def _pointer(operand: Operand | None) -> Pointer | None:
    return operand and operand.aligned_pointer()


def _weight(operands: Sequence[Any], layout: Layout, wide: bool = False) -> codes.Weight:
    format = layout.format
    sizes = fixed_size(layout.channels, wide), fixed_size(layout.in_features)
    return codes.Weight._make(
        (*map(_pointer, operands), *sizes, *constants(format.bits, format.mantissa_bits, format.unit))
    )


@Planned
def fused_matmul(gpu: Gpu, operands: Sequence[Any], layout: Layout, rows: int, config: FusedConfig) -> Launch:
    x, *weight, bias, out = operands
    split_length = ceil_div(layout.in_features, config.splits * config.block_k) * config.block_k
    group = 0 if layout.group == layout.in_features else layout.group
    ragged = layout.in_features % config.block_k != 0
    arguments = (
        *(_pointer(x), _weight(weight, layout), _pointer(bias), _pointer(out)),
        *(rows, fixed_size(layout.plane_channels), fixed_size(split_length)),
        *constants(group, config.block_m, config.block_n, config.block_k, ragged, need_wide_offsets(operands)),
    )
    blocks = ceil_div(rows, config.block_m) * ceil_div(layout.format.planes * layout.plane_channels, config.block_n)
    options = {"num_warps": config.warps, "num_stages": config.stages}
    return Launch(matmul.fused_matmul, blocks * config.splits, arguments, options)


@Planned
def add_splits(gpu: Gpu, operands: Sequence[Any]) -> Launch:
    partials, out = operands
    count, block = Integer(math.prod(out.shape), math.gcd(out.shape[-1], 16)), 1024
    arguments = _pointer(partials), _pointer(out), count, *constants(partials.shape[0], block)
    return Launch(matmul.add_splits, ceil_div(count.value, block), arguments, {"num_warps": 4})


@Planned
def dequantize(gpu: Gpu, operands: Sequence[Any], layout: Layout) -> Launch:
    *weight, out, out_scale = operands
    vector = math.gcd(layout.group, 8)  # then a thread stores the 16 bytes that it decodes
    wide = out.span >= INT32_LIMIT // 2  # a last plane may hang over the end
    arguments = (
        *(_weight(weight, layout, wide), _pointer(out), _pointer(out_scale)),
        Integer(layout.plane_size // vector, wide=wide),
        *constants(vector, layout.group // vector, _ELEMENTWISE_BLOCK // vector),
    )
    options = {"num_warps": 4, "enable_fp_fusion": False}
    return Launch(dequantizing.dequantize, ceil_div(layout.plane_size, _ELEMENTWISE_BLOCK), arguments, options)


@Planned
def quantize_rows(gpu: Gpu, operands: Sequence[Any]) -> Launch:
    rows, in_features = operands[1].shape
    arguments = *map(_pointer, operands), fixed_size(in_features), Constant(4096)
    return Launch(float8.quantize_rows, rows, arguments, {"num_warps": 8})


@Planned
def float8_matmul(gpu: Gpu, operands: Sequence[Any], channels: int) -> Launch:
    rows, in_features = operands[0].shape
    config = float8_config(gpu, rows, channels)
    sizes, ragged = (rows, fixed_size(channels), fixed_size(in_features)), in_features % config.block_k != 0
    settings = constants(config.block_m, config.block_n, config.block_k, _BAND, ragged, need_wide_offsets(operands))
    arguments = *map(_pointer, operands), *sizes, *settings
    blocks = ceil_div(rows, config.block_m) * ceil_div(channels, config.block_n)
    return Launch(float8.float8_matmul, blocks, arguments, {"num_warps": config.warps, "num_stages": config.stages})
