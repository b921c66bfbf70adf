"""Which kernel takes a product, and in what tiles. Pure functions of the problem and the GPU."""

from __future__ import annotations

import math
from typing import NamedTuple

from ninjaless.quant.formats import Layout
from ninjaless.runtime.device import Gpu

DECODE_ROWS = 16  # the most that the decode kernel takes
FUSED_ROWS = 256  # beyond these, dequantizing once beats decoding for each block of rows
FLOAT8_ROWS = 128  # up to these, reading the weights takes the time, and rounding the input would gain nothing
OLDEST_FLOAT8_ARCH = 89
_MOST_HELD_SCALES = 32  # by one thread of the decode kernel


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two_above(n: int) -> int:
    return 1 << (n - 1).bit_length()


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
    """None if a channel has more scales than the kernel can hold."""
    planes, row_tiles = layout.format.planes, ceil_div(rows, 8)
    fewest = ceil_div(2, planes)
    for strips in (8 // planes, 4 // planes, fewest):
        tiles = DecodeTiles(row_tiles, strips, 8, 2, 2)
        fills_gpu = ceil_div(layout.plane_channels, 8 * strips) >= 1.5 * gpu.processors
        if (fills_gpu or strips == fewest) and tiles.scales(layout) <= _MOST_HELD_SCALES * 32 * tiles.warps:
            return tiles
    return None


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
    tile_rows = min(max(power_of_two_above(rows), 16), 128 if itemsize == 2 else 64)
    channels = 128 if tile_rows >= 64 and itemsize == 2 else 64
    step = 128 if tile_rows <= 32 and itemsize == 2 else 64
    if layout.group != layout.depth:
        step = math.gcd(step, layout.group)
    blocks = ceil_div(rows, tile_rows) * ceil_div(layout.channels, channels)
    splits = 1
    while splits < 8 and blocks * splits <= gpu.processors and layout.depth >= 1024 * splits:
        splits *= 2
    return FusedTiles(tile_rows, channels, step, splits, 4, 4 if itemsize == 2 else 3)


class Float8Tiles(NamedTuple):
    rows: int
    channels: int
    step: int
    warps: int
    stages: int
    precise: int | None = None


def float8_tiles(gpu: Gpu, rows: int, channels: int) -> Float8Tiles:
    fills_gpu = ceil_div(rows, 128) * ceil_div(channels, 256) >= 0.9 * gpu.processors
    if fills_gpu and gpu.shared_memory >= 200 * 1024:
        return Float8Tiles(128, 256, 128, 8, 4)
    return Float8Tiles(128, 128, 128, 8, 3)
