"""Which kernel takes a product, and in what tiles. Pure functions of the problem and the GPU."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ninjaless.quant.formats import Layout
from ninjaless.runtime.arguments import ceil_div, power_of_two_above
from ninjaless.runtime.device import Gpu

DECODE_ROWS = 32  # the most that the decode kernel takes
HOPPER_ROWS = 1024  # and the Hopper kernel
FUSED_ROWS = 256  # beyond these, dequantizing once beats decoding for each block of rows
FLOAT8_ROWS = 128  # up to these, reading the weights takes the time, and rounding the input would gain nothing
OLDEST_FLOAT8_ARCH = 89
_DECODE_WARPS = 16  # on one processor, at 128 registers a thread
_MOST_HELD_SCALES = 32  # by one thread of the decode kernel
_HOPPER_HEIGHTS = {64: (4, 8), 128: (3, 6), 256: (2, 4)}  # the warpgroups that registers allow, and the input stages


class DecodeTiles(NamedTuple):
    row_tiles: int  # of 8 rows
    strips: int  # of 8 rows of bytes
    warps: int
    stages: int
    resident_blocks: int

    def channels(self, layout: Layout) -> int:
        return 8 * self.strips * layout.format.planes

    def scales(self, layout: Layout) -> int:
        """How many a block keeps in shared memory, with padding."""
        return self.channels(layout) * (layout.depth // layout.group | 1) if layout.format.is_affine else 0

    def shared_memory(self, layout: Layout) -> int:
        return max(8 * self.scales(layout), 4 * self.warps * 8 * self.row_tiles * (self.channels(layout) + 4))


def decode_tiles(gpu: Gpu, layout: Layout, rows: int) -> DecodeTiles | None:
    """As many warps as run at once, since a second wave would start from an empty memory pipeline.

    None if a channel has more scales than the kernel can hold.
    """
    row_tiles, planes = power_of_two_above(ceil_div(rows, 8)), layout.format.planes
    for channels in (32, 16) if layout.channels > 32 * gpu.processors else (16,):
        strips = max(channels // 8 // planes, 1)
        blocks = ceil_div(layout.plane_channels, 8 * strips)
        in_one_wave = [warps for warps in (16, 8) if blocks * warps <= _DECODE_WARPS * gpu.processors]
        for warps in (*in_one_wave, 4, 8, 16):
            # A thread with few channels needs more steps in flight, if they divide the depth into several rounds.
            rounds, rest = divmod(layout.depth, 4 * 64 * warps)
            stages = 4 if (row_tiles, channels, rest) == (1, 16, 0) and rounds > 1 else 2 if row_tiles <= 2 else 1
            tiles = DecodeTiles(row_tiles, strips, warps, stages, _DECODE_WARPS // warps)
            if (
                tiles.scales(layout) <= _MOST_HELD_SCALES * 32 * warps
                and tiles.shared_memory(layout) <= gpu.shared_memory
            ):
                return tiles
    return None


class HopperTiles(NamedTuple):
    rows: int
    warpgroups: int  # each takes 64 channels
    splits: int
    input_stages: int
    code_stages: int

    def byte_rows(self, layout: Layout) -> int:
        return 64 * self.warpgroups // layout.format.planes

    def blocks(self, layout: Layout, rows: int) -> int:
        return int(ceil_div(rows, self.rows) * ceil_div(layout.channels, 64 * self.warpgroups) * self.splits)

    def shared_memory(self, layout: Layout) -> int:
        rings = 128 * (self.input_stages * self.rows + self.code_stages * self.byte_rows(layout))
        return max(rings, 4 * self.rows * (64 * self.warpgroups + 4)) + 1024


def hopper_tiles(gpu: Gpu, layout: Layout, rows: int) -> HopperTiles:
    """The quickest for the next power of two of rows, so that few row counts compile a kernel."""
    rows = max(power_of_two_above(rows), 64)
    return min(_hopper_choices(layout, rows), key=lambda tiles: _microseconds(gpu, layout, rows, tiles))


def _hopper_choices(layout: Layout, rows: int) -> Iterator[HopperTiles]:
    for height, (most_warpgroups, input_stages) in _HOPPER_HEIGHTS.items():
        for warpgroups, splits in itertools.product(range(1, most_warpgroups + 1), (1, 2, 3, 4, 6, 8)):
            if height <= rows and splits <= ceil_div(layout.depth, 256):
                code_stages = 4 if layout.format.bits == 8 and warpgroups > 2 else 6
                yield HopperTiles(height, warpgroups, splits, input_stages, code_stages)


def _microseconds(gpu: Gpu, layout: Layout, rows: int, tiles: HopperTiles) -> float:
    """As fitted on an H100, to within 7%. One warpgroup alone cannot hide its own waits."""
    processors = gpu.processors * (0.85 if tiles.splits > 2 else 1)  # larger clusters leave some out
    waves = math.ceil(tiles.blocks(layout, rows) / processors)
    per_warpgroup = 0.17 + 0.11 * tiles.rows / 64
    step = max(per_warpgroup * tiles.warpgroups, per_warpgroup + 0.29)
    ends = 4.1 + (0.41 * tiles.rows / 64 + 0.1 * (tiles.splits - 1)) * tiles.warpgroups
    return float(waves * (ceil_div(layout.depth, 128 * tiles.splits) * step + ends))


class FusedTiles(NamedTuple):
    rows: int
    channels: int
    step: int
    splits: int
    warps: int
    stages: int


def can_fuse(layout: Layout) -> bool:
    """Both fused kernels read 16 bytes or more at a time, from one plane and under one scale."""
    return layout.has_whole_channels and (layout.group == layout.depth or layout.group % 32 == 0)


def fused_tiles(gpu: Gpu, layout: Layout, rows: int, itemsize: int) -> FusedTiles:
    """The depth is split until the blocks fill the GPU once."""
    if rows <= 32 or itemsize == 4:
        tiles, resident = FusedTiles(32, 64, 256 // itemsize, 1, 4, 3), 4
    elif rows <= 64:
        tiles, resident = FusedTiles(64, 128, 128, 1, 8, 3), 2
    elif not gpu.is_roomy:
        tiles, resident = FusedTiles(128, 128, 64, 1, 8, 3), 1
    elif rows > 128:
        tiles, resident = FusedTiles(256, 128, 64, 1, 8, 4), 1
    elif layout.format.is_affine and layout.channels >= 8192:  # more warps hide the longer decoding
        tiles, resident = FusedTiles(128, 256, 128, 1, 16, 3), 1
    else:
        tiles, resident = FusedTiles(128, 128, 128, 1, 8, 3), 1
    blocks, splits = ceil_div(rows, tiles.rows) * ceil_div(layout.channels, tiles.channels), 1
    while splits < 8 and 2 * splits * blocks <= resident * gpu.processors and layout.depth >= 1024 * splits:
        splits *= 2
    step = tiles.step if layout.group == layout.depth else math.gcd(tiles.step, layout.group)
    return tiles._replace(step=step, splits=splits)


class Float8Tiles(NamedTuple):
    rows: int
    channels: int
    step: int
    warps: int
    stages: int


def float8_tiles(gpu: Gpu, rows: int, channels: int) -> Float8Tiles:
    fills_gpu = ceil_div(rows, 128) * ceil_div(channels, 256) >= 0.9 * gpu.processors
    if fills_gpu and gpu.is_roomy:
        return Float8Tiles(128, 256, 128, 8, 4)
    return Float8Tiles(128, 128, 128, 4, 3)
