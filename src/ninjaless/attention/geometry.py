"""Which keys a query sees. `kernels/window.py` says the same on the GPU."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ninjaless.runtime.arguments import ceil_div

Triple = tuple[int, int, int]


def least(a: Any, b: Any) -> Any:
    """The smaller of two, for ints and integer tensors alike."""
    return a + (b - a) * (b < a)


def greatest(a: Any, b: Any) -> Any:
    return a + (b - a) * (b > a)


class Axis(NamedTuple):
    """The window along one axis.

    Dilation deals the tokens into groups that never meet; a position counts within its group. `stride` consecutive
    queries share a window. At a border the window moves inward, unless it is causal: then it is cut short.
    """

    length: int
    kernel: int
    stride: int = 1
    dilation: int = 1
    causal: bool = False

    def group_size(self, group: Any = 0) -> Any:
        return ceil_div(self.length - group, self.dilation)

    def keys_seen(self, position: Any, size: Any) -> tuple[Any, Any]:
        """The half-open range of positions that a query sees, in a group of `size` tokens."""
        first = position // self.stride * self.stride
        if self.causal:
            return greatest(least(first + self.stride, size) - self.kernel, 0), position + 1
        low = least(greatest(first + self.stride // 2 - self.kernel // 2, 0), size - self.kernel)
        return low, low + self.kernel

    def queries_seeing(self, position: int, size: int) -> tuple[int, int]:
        """The inverse of `keys_seen`: the half-open range of queries that see a key."""
        ahead = self.kernel if self.causal else self.kernel // 2 - self.stride // 2 + self.stride
        high = size if position >= size - self.kernel else min((position + ahead) // self.stride * self.stride, size)
        if self.causal:
            return position, high
        return 0 if position < self.kernel else (position - self.kernel + ahead) // self.stride * self.stride, high

    def reach(self, queries: int) -> int:
        """The most positions that an aligned block of this many queries sees."""
        spread = (queries - 1 + self.stride - math.gcd(queries, self.stride)) // self.stride * self.stride
        return int(min(spread + self.kernel, self.group_size()))


class Neighborhood(NamedTuple):
    """Neighborhood attention: a key is visible when it is on every axis."""

    axes: tuple[Axis, ...]

    @property
    def volume(self) -> int:
        return math.prod(axis.kernel for axis in self.axes)


class SlidingTiles(NamedTuple):
    """Sliding tile attention: neighborhood attention between whole tiles, with text that sees and is seen by all."""

    canvas: Triple
    tile: Triple
    windows: tuple[Triple, ...]  # as the user wrote them: one, or one per head
    text_length: int

    @property
    def video_length(self) -> int:
        return math.prod(self.canvas)

    @property
    def grid(self) -> Triple:
        """Tiles along each axis; the last may be cut short."""
        t, y, x = map(ceil_div, self.canvas, self.tile)
        return t, y, x

    def tiles_seen(self, window: Triple) -> Triple:
        """A window's true extent: an even one grows to the next odd, and none outgrows the grid."""
        t, y, x = (min(extent | 1, tiles) for extent, tiles in zip(window, self.grid, strict=True))
        return t, y, x

    def as_neighborhood(self, window: Triple) -> Neighborhood:
        """The same window over the canvas in natural order, padded to whole tiles."""
        sides = zip(self.grid, self.tiles_seen(window), self.tile, strict=True)
        return Neighborhood(tuple(Axis(tiles * tile, seen * tile, stride=tile) for tiles, seen, tile in sides))

    @property
    def volume(self) -> int:
        """The most video keys that a video query sees."""
        return max(self.as_neighborhood(window).volume for window in set(self.windows))


Pattern = Neighborhood | SlidingTiles
