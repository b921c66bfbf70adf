"""The backend for small windows on images: a forward kernel in CUDA C++, whose blocks walk down strips."""

from __future__ import annotations

import itertools
import math
from pathlib import Path
from typing import NamedTuple

from ninjaless.attention.backends import Fill, Problem
from ninjaless.attention.buffers import Buffers
from ninjaless.attention.patterns.neighborhood import Axis, Neighborhood
from ninjaless.runtime import device
from ninjaless.runtime.arguments import CudaKernel, Integer, Launch
from ninjaless.runtime.device import Gpu
from ninjaless.runtime.nvidia.cuda_compiler import TYPE_NAMES
from ninjaless.runtime.plans import INT32_LIMIT, Operand, Planned, ceil_div, has_aligned_rows

_SOURCE = Path(__file__).parents[1] / "kernels" / "small_windows.cu"
_MOST_REGISTERS = 255
_SPARE_REGISTERS = 56  # for addresses and masks


class SmallWindow:
    path = "cuda"

    def obstacle(self, problem: Problem, sample: Buffers) -> str | None:
        pattern, query, dim = problem.pattern, sample.query, sample.query.shape[-1]
        if obstacle := device.own_cuda_obstacle(query.device, query.dtype):
            return obstacle
        streamed = query, sample.key, sample.value
        if not isinstance(pattern, Neighborhood) or len(pattern.axes) != 2 or sample.additional_keys is not None:
            return "the small-window kernel takes a neighborhood on two axes, with no additional keys"
        if pattern.is_ragged or any(axis.stride > 1 or axis.causal for axis in pattern.axes):
            return "the small-window kernel takes no stride, no causal axis and no lengths"
        if query.itemsize != 2 or dim % 16 or sample.value.shape[-1] != dim:
            return "the small-window kernel takes float16 or bfloat16, and one head dim that is a multiple of 16"
        if not all(map(has_aligned_rows, streamed)) or not (sample.bias is None or sample.bias.is_contiguous()):
            return "the small-window kernel needs contiguous rows that start on 16 bytes, and a contiguous bias"
        spans = (each.shape[1] * each.stride(1) + each.shape[2] * each.stride(2) for each in streamed)
        if max(math.prod(query.shape[1:]), *spans) >= INT32_LIMIT:
            return "the small-window kernel takes images of under 2**31 elements"
        if strip_config(device.gpu_of(query.device), pattern, dim) is None:
            return "the small-window kernel cannot hold a window of this size and head dim"
        return None

    def prepare_forward(self, problem: Problem, sample: Buffers) -> Fill:
        return _small_windows.prepare(sample, problem.pattern, problem.scoring.scale)


SMALL_WINDOW = SmallWindow()


class StripConfig(NamedTuple):
    queries_y: int  # rows that a warp's 16 queries span
    warps_y: int
    warps_x: int
    ring_rows: int
    resident_blocks: int

    @property
    def warps(self) -> int:
        return self.warps_y * self.warps_x

    @property
    def warps_per_sm(self) -> int:
        return self.resident_blocks * self.warps

    @property
    def rows(self) -> int:
        """Rows of queries that a block takes at one step."""
        return self.warps_y * self.queries_y

    @property
    def columns(self) -> int:
        return self.warps_x * 16 // self.queries_y

    def shared_memory(self, pattern: Neighborhood, dim: int) -> int:
        ys, xs = pattern.axes
        ring = self.ring_rows * ((self.columns + xs.kernel // 2 * 2) * 4 * dim + 16)
        bias = (2 * ys.kernel - 1) * (2 * xs.kernel - 1) + 2 * (16 // self.queries_y + xs.kernel)
        return ring + 32 * self.warps * (2 * dim + 16) + ceil_div(bias, 4) * 16


def _keys_of_warp(pattern: Neighborhood, queries_y: int) -> int:
    ys, xs = pattern.axes
    return int(ceil_div(queries_y + ys.kernel - 1, 8) * 8 * (16 // queries_y + xs.kernel // 2 * 2))


def strip_config(gpu: Gpu, pattern: Neighborhood, dim: int) -> StripConfig | None:
    """None if a warp's scores do not fit its registers, or too few warps fit on an SM to hide their waits."""
    ys = pattern.axes[0]
    queries_y = min((4, 2, 8), key=lambda rows: _keys_of_warp(pattern, rows))
    registers = (_keys_of_warp(pattern, queries_y) + dim) // 2 + _SPARE_REGISTERS
    if registers > _MOST_REGISTERS:
        return None

    def shaped(ring_multiple: int, columns: int, warps_y: int) -> StripConfig:
        ring_rows = ceil_div(2 * warps_y * queries_y + ys.kernel - 1, ring_multiple) * ring_multiple
        config = StripConfig(queries_y, warps_y, columns * queries_y // 16, ring_rows, 1)
        by_memory = gpu.blocks_per_sm(config.shared_memory(pattern, dim))
        return config._replace(resident_blocks=min(by_memory, 65536 // (32 * config.warps * registers), 4))

    for columns in (16, 8):
        config = shaped(8, columns, 1 if dim <= 32 and columns == 16 else max(4 // (columns * queries_y // 16), 1))
        if config.warps_per_sm >= (8 if dim < 128 else 4):
            return config
    if gpu.has_large_shared_memory:
        return None
    # Such cards move far fewer bytes for each SM, so fewer warps keep up. A ring that is cut to fit has bank conflicts.
    shapes = itertools.product((8, 1), (16, 8), (4, 2, 1))
    best = max((shaped(*each) for each in shapes), key=lambda config: config.warps_per_sm)
    return best if best.warps_per_sm >= (4 if gpu.arch >= device.OLDEST_ARCH else 1) else None


def _segment_rows(gpu: Gpu, config: StripConfig, ys: Axis, walks: int) -> int:
    """Long walks read the fewest keys twice, and short ones fill the GPU's last wave best."""
    steps, at_once = ceil_div(ys.group_size(), config.rows), config.resident_blocks * gpu.sm_count

    def cost(length: int) -> float:
        return float(ceil_div(walks * ceil_div(steps, length), at_once) * (length + 1 + ys.kernel / config.rows / 2))

    return int(
        min((ceil_div(steps, segments) for segments in range(1, min(steps, at_once) + 1)), key=cost) * config.rows
    )


@Planned
def _small_windows(gpu: Gpu, buffers: Buffers, pattern: Neighborhood, scale: float) -> Launch:
    (batch, height, width, heads, dim), (ys, xs) = buffers.query.shape, pattern.axes
    config = strip_config(gpu, pattern, dim)
    assert config is not None
    strips = ceil_div(xs.group_size(), config.columns)
    walks = math.prod((batch, heads, ys.dilation, xs.dilation, strips))
    rows = _segment_rows(gpu, config, ys, walks)
    segments = ceil_div(ys.group_size(), rows)
    defines: dict[str, object] = {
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
        **{name.upper(): value for name, value in config._asdict().items()},
    }
    streamed = buffers.query, buffers.key, buffers.value
    arguments = (
        *map(Operand.pointer, (*streamed, buffers.bias or buffers.query, buffers.out, buffers.lse)),
        *(tuple(map(Integer, each.live_strides, (1,) * 4, (True, False, False, True))) for each in streamed),
        *(height, width, strips, segments, rows, scale),
    )
    kernel = CudaKernel(_SOURCE, 32 * config.warps, config.shared_memory(pattern, dim))
    return Launch(kernel, walks * segments, arguments, defines)
