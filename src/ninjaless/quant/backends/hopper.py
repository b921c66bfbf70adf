"""The backend for tens to thousands of rows on sm_90: a CUDA C++ kernel with TMA and wgmma."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ninjaless.quant.backends import LinearInputs, Multiply, Product, cuda
from ninjaless.quant.formats import Layout
from ninjaless.runtime.arguments import CudaKernel, Launch
from ninjaless.runtime.device import Gpu, gpu_of
from ninjaless.runtime.plans import Planned, ceil_div, power_of_two_above

MANY_ROWS, MOST_ROWS = 1024, 8192
_DEQUANTIZING_ROWS = 256  # dequantizing a weight for cuBLAS takes as long as multiplying it by so many rows
_DEEP = 3072  # inputs, from which a block's start and end matter little
_HOPPER_HEIGHTS = {64: (4, 8), 128: (3, 6), 256: (2, 4)}  # the warpgroups that registers allow, and the input stages


class Hopper:
    path = "hopper"

    def obstacle(self, product: Product, sample: LinearInputs) -> str | None:
        layout, rows, in_float8 = product
        if obstacle := cuda.device_obstacle(sample):
            return obstacle
        if in_float8:
            return "the Hopper kernel takes no float8 input"
        if (gpu := gpu_of(sample.x.device)).arch != 90:
            return f"the Hopper kernel needs sm_90 and this GPU is sm_{gpu.arch}"
        if rows > MOST_ROWS:
            return f"the Hopper kernel takes at most {MOST_ROWS} rows"
        if rows > MANY_ROWS and not _beats_dequantizing(gpu, layout, rows):
            return f"past {MANY_ROWS} rows, the Hopper kernel needs {_DEEP} inputs and a nearly full last wave"
        if layout.channels % (4 * layout.format.planes) or not layout.has_wide_groups:
            return "the Hopper kernel needs a multiple of 4 channels in each bit plane, and groups of a multiple of 32"
        if layout.plane_channels * layout.format.planes != layout.channels:
            return "the Hopper kernel needs full bit planes"
        return cuda.layout_obstacle("Hopper", layout, sample)

    def prepare(self, product: Product, sample: LinearInputs) -> Multiply:
        return cuda.prepare(_hopper_matmul, product, sample)


HOPPER = Hopper()


class HopperConfig(NamedTuple):
    block_m: int
    warpgroups: int  # each takes 64 channels
    splits: int  # split-K, over the blocks of a cluster
    input_stages: int
    code_stages: int

    def byte_rows(self, layout: Layout) -> int:
        return 64 * self.warpgroups // layout.format.planes

    def blocks(self, layout: Layout, rows: int) -> int:
        return int(ceil_div(rows, self.block_m) * ceil_div(layout.channels, 64 * self.warpgroups) * self.splits)

    def outputs_in_whole_waves(self, gpu: Gpu, layout: Layout, rows: int) -> int:
        return ceil_div(self.blocks(layout, rows), gpu.sm_count) * gpu.sm_count * self.block_m * 64 * self.warpgroups

    def shared_memory(self, layout: Layout) -> int:
        rings = 128 * (self.input_stages * self.block_m + self.code_stages * self.byte_rows(layout))
        return max(rings, 4 * self.block_m * (64 * self.warpgroups + 4)) + 1024


def hopper_config(gpu: Gpu, layout: Layout, rows: int) -> HopperConfig:
    """Few row counts compile a kernel: up to `MANY_ROWS` this is the quickest for the next power of two."""
    if rows > MANY_ROWS:
        large = HopperConfig(256, 2, 1, 4, _code_stages(layout, 2)), HopperConfig(192, 3, 1, 5, _code_stages(layout, 3))
        return min(large, key=lambda config: config.outputs_in_whole_waves(gpu, layout, rows))
    rows = max(power_of_two_above(rows), 64)
    return min(_hopper_choices(layout, rows), key=lambda config: _microseconds(gpu, layout, rows, config))


def _beats_dequantizing(gpu: Gpu, layout: Layout, rows: int) -> bool:
    outputs = hopper_config(gpu, layout, rows).outputs_in_whole_waves(gpu, layout, rows)
    return layout.in_features >= _DEEP and outputs <= (rows + _DEQUANTIZING_ROWS) * layout.channels


def _hopper_choices(layout: Layout, rows: int) -> Iterator[HopperConfig]:
    for height, (most_warpgroups, input_stages) in _HOPPER_HEIGHTS.items():
        for warpgroups, splits in itertools.product(range(1, most_warpgroups + 1), (1, 2, 3, 4, 6, 8)):
            if height <= rows and splits <= ceil_div(layout.in_features, 256):
                yield HopperConfig(height, warpgroups, splits, input_stages, _code_stages(layout, warpgroups))


def _code_stages(layout: Layout, warpgroups: int) -> int:
    return 4 if layout.format.bits == 8 and warpgroups > 2 else 6


def _microseconds(gpu: Gpu, layout: Layout, rows: int, config: HopperConfig) -> float:
    """As fitted on an H100, to within 7%. One warpgroup alone cannot hide its own waits."""
    usable_sms = gpu.sm_count * (0.85 if config.splits > 2 else 1)  # larger clusters leave some out
    waves = math.ceil(config.blocks(layout, rows) / usable_sms)
    per_warpgroup = 0.17 + 0.11 * config.block_m / 64
    step = max(per_warpgroup * config.warpgroups, per_warpgroup + 0.29)
    ends = 4.1 + (0.41 * config.block_m / 64 + 0.1 * (config.splits - 1)) * config.warpgroups
    return float(waves * (ceil_div(layout.in_features, 128 * config.splits) * step + ends))


@Planned
def _hopper_matmul(gpu: Gpu, operands: cuda.Operands, layout: Layout, rows: int) -> Launch:
    config, strides = hopper_config(gpu, layout, rows), (layout.in_features, 1)
    x, codes, *_ = operands
    x_map = x.tensor_map((rows, layout.in_features), strides, (config.block_m, 64))
    codes_map = codes.tensor_map((layout.plane_channels, layout.in_features), strides, (config.byte_rows(layout), 128))
    _, _, *others = cuda.pointers(operands)
    threads = 128 * (config.warpgroups + 1)
    return Launch(
        CudaKernel(cuda.KERNELS / "hopper_matmul.cu", threads, config.shared_memory(layout), starts_early=True),
        config.blocks(layout, rows),
        (x_map, codes_map, *others, rows, layout.channels),
        cuda.defines(operands, layout, config._asdict()),
    )
