"""Tile rules for `kernels/small_windows.cu`, whose blocks walk down strips of an image."""

from __future__ import annotations

from typing import NamedTuple

from ninjaless.attention.geometry import Axis, Neighborhood
from ninjaless.runtime.arguments import ceil_div
from ninjaless.runtime.device import Gpu

_MOST_REGISTERS = 255
_SPARE_REGISTERS = 56  # for addresses and masks


class StripTiles(NamedTuple):
    queries_y: int  # of a warp's 16
    warps_y: int
    warps_x: int
    ring_rows: int
    resident_blocks: int

    @property
    def warps(self) -> int:
        return self.warps_y * self.warps_x

    @property
    def rows(self) -> int:
        """Of queries, in one step."""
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


def strip_tiles(gpu: Gpu, pattern: Neighborhood, dim: int) -> StripTiles | None:
    """None if a warp's scores do not fit its registers, or too few warps fit on a processor to hide their waits."""
    ys = pattern.axes[0]
    queries_y = min((4, 2, 8), key=lambda rows: _keys_of_warp(pattern, rows))
    registers = (_keys_of_warp(pattern, queries_y) + dim) // 2 + _SPARE_REGISTERS
    if registers > _MOST_REGISTERS:
        return None
    for columns in (16, 8):
        warps_x = columns * queries_y // 16
        warps_y = 1 if dim <= 32 and columns == 16 else max(4 // warps_x, 1)
        least_rows = 2 * warps_y * queries_y + ys.kernel - 1
        tiles = StripTiles(queries_y, warps_y, warps_x, ceil_div(least_rows, 8) * 8, 1)
        by_memory = (gpu.shared_memory + 1024) // (tiles.shared_memory(pattern, dim) + 1024)
        resident = min(by_memory, 65536 // (32 * tiles.warps * registers), 4)
        if resident * tiles.warps >= (8 if dim < 128 else 4):
            return tiles._replace(resident_blocks=resident)
    return None


def segment_rows(gpu: Gpu, tiles: StripTiles, ys: Axis, walks: int) -> int:
    """Long walks read the fewest keys twice, and short ones fill the GPU's last wave best."""
    steps, at_once = ceil_div(ys.group_size(), tiles.rows), tiles.resident_blocks * gpu.processors

    def cost(length: int) -> float:
        return float(ceil_div(walks * ceil_div(steps, length), at_once) * (length + 1 + ys.kernel / tiles.rows / 2))

    return int(
        min((ceil_div(steps, segments) for segments in range(1, min(steps, at_once) + 1)), key=cost) * tiles.rows
    )
