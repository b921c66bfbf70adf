"""Tile rules: pure functions from a problem and a GPU to the shape of a block's work."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from ninjaless.attention.geometry import Axis, Neighborhood, Pattern, SlidingTiles, Triple
from ninjaless.runtime.arguments import ceil_div, power_of_two_above
from ninjaless.runtime.device import Gpu

SMALL_WINDOW = 512  # keys; below it a block's time goes to loading and masking, not to products
_SHORT_AXIS = 32
_MOST_SUMS = 192  # in one thread's registers


class Widths(NamedTuple):
    """The head dims, as they lie in shared memory."""

    key: int
    value: int
    itemsize: int


class Tile(NamedTuple):
    rows: int  # own tokens of a warpgroup on Hopper, and of the whole block elsewhere
    columns: int  # visited tokens per step
    warps: int
    stages: int
    parts: int = 1  # warpgroups
    registers: int | None = None  # a cap, per thread


class BoxShapes(NamedTuple):
    """How a tile's rows, parts and columns spread over three axes."""

    own: Triple
    parts: Triple
    visited: Triple
    pairs_per_token: float


class Job(Enum):
    FORWARD = auto()
    QUERY_GRADIENT = auto()
    KEY_GRADIENTS = auto()
    REDUCTION = auto()  # the gradients of the bias and of additional keys
    UNFUSED = auto()


# Tiles to choose from, each with its relative time per pair, as measured on Hopper. The outer key is the widest head.
Choices = dict[Tile, float]
_SMALL_WINDOWS: dict[Job, dict[int, Choices]] = {
    Job.FORWARD: {
        32: {Tile(32, 32, 1, 2, registers=128): 1, Tile(64, 32, 4, 3): 0.87, Tile(16, 32, 1, 2): 1.4},
        128: {Tile(64, 32, 4, 3): 1, Tile(16, 32, 1, 2): 2.1},
    },
    Job.QUERY_GRADIENT: {
        64: {Tile(64, 32, 4, 3): 1, Tile(16, 32, 1, 2): 2.1},
        128: {Tile(64, 32, 4, 2): 1},
    },
    Job.KEY_GRADIENTS: {
        32: {Tile(32, 32, 1, 2): 1, Tile(64, 32, 4, 3): 0.9, Tile(16, 32, 1, 3): 1.5},
        64: {Tile(64, 32, 4, 3): 1, Tile(16, 32, 1, 2): 2.3},
        128: {Tile(64, 32, 4, 3): 1},
    },
    Job.REDUCTION: {128: {Tile(64, 32, 4, 2): 1}},
    Job.UNFUSED: {128: {Tile(16, 32, 1, 3): 1, Tile(64, 32, 4, 3): 0.7}},
}
_LARGE_WINDOWS: dict[Job, dict[int, Choices]] = {
    Job.FORWARD: {
        32: {Tile(128, 64, 4, 3): 1, Tile(64, 64, 4, 3): 1.18, Tile(64, 32, 4, 2): 1.4},
        128: {Tile(128, 64, 8, 2, registers=128): 1, Tile(64, 64, 4, 3): 1.18, Tile(64, 32, 4, 2): 1.4},
    },
    Job.QUERY_GRADIENT: {128: {Tile(128, 64, 8, 3): 1, Tile(64, 64, 4, 2): 1.15, Tile(64, 32, 4, 2): 1.4}},
    Job.KEY_GRADIENTS: {
        32: {Tile(128, 64, 4, 3): 1, Tile(64, 64, 4, 3): 1.15},
        64: {Tile(64, 64, 4, 3): 1},
        128: {Tile(128, 64, 8, 3): 1, Tile(64, 32, 4, 2): 1.3},
    },
    Job.REDUCTION: {128: {Tile(64, 32, 4, 2): 1}},
    Job.UNFUSED: {128: {Tile(64, 32, 4, 3): 1}},
}
# Large windows and head dims over 128, in 16 bits. Only Hopper's tensor cores leave the registers to the sums.
_WIDE_HEADS: dict[Job, Choices] = {
    Job.FORWARD: {Tile(128, 64, 8, 2): 1, Tile(64, 32, 4, 2): 1.3},
    Job.QUERY_GRADIENT: {Tile(128, 32, 8, 3): 1, Tile(64, 32, 4, 2): 1.6},
    Job.KEY_GRADIENTS: {Tile(128, 32, 8, 3): 1, Tile(64, 32, 4, 2): 1.4},
}
_HOPPER: dict[Job, Choices] = {
    Job.FORWARD: {Tile(64, 128, 4, 2, parts=3): 1, Tile(64, 128, 4, 3, parts=2): 1.15},
    Job.QUERY_GRADIENT: {Tile(64, 128, 4, 2, parts=2): 1, Tile(64, 64, 4, 3, parts=3): 1.08},
    Job.KEY_GRADIENTS: {Tile(64, 64, 4, 3, parts=2): 1},
}
_SMALLEST = Tile(16, 16, 2, 1)


def padded_width(width: int) -> int:
    """Tensor cores take a power of two, from 16."""
    return max(16, power_of_two_above(width))


def portable_tile(gpu: Gpu, pattern: Pattern, widths: Widths, job: Job, plain: bool = True) -> Tile:
    """`plain` says that there is neither a bias nor additional keys."""
    widest = max(widths.key, widths.value)
    choices: Choices
    is_small, is_tuned = pattern.volume < SMALL_WINDOW, gpu.arch == 90 and plain
    if widest > 128 and widths.itemsize == 2 and is_tuned and not is_small and job in _WIDE_HEADS:
        return _cheapest(pattern, _WIDE_HEADS[job], job)
    if widths.itemsize == 4 or widest > 128:
        choices = {Tile(64, 32, 4, 2): 1, Tile(32, 32, 2, 2): 1.2} if job is Job.FORWARD else {Tile(32, 32, 4, 2): 1}
    elif is_small or is_tuned:
        by_width = (_SMALL_WINDOWS if is_small else _LARGE_WINDOWS)[job]
        choices = next(tiles for width, tiles in by_width.items() if widest <= width)
    else:  # the tiles for narrow heads have no registers to spare
        choices = _LARGE_WINDOWS[job][128]
    fitting = {tile: cost for tile, cost in choices.items() if _shared_memory(tile, widths, job) <= gpu.shared_memory}
    tile = _cheapest(pattern, fitting, job) if fitting else _SMALLEST
    # A cap on registers lets more blocks share a processor. Other cards and longer kernels would spill under it.
    return tile if is_tuned else tile._replace(registers=None)


def holds_both_key_gradients(gpu: Gpu, pattern: Pattern, widths: Widths, plain: bool) -> bool:
    """If not, dK and dV take a launch each: scoring twice costs less than sums that spill."""
    tile = portable_tile(gpu, pattern, widths, Job.KEY_GRADIENTS, plain)
    return tile.rows * (widths.key + widths.value) <= _MOST_SUMS * 32 * tile.warps


def hopper_tile(pattern: Pattern, job: Job) -> Tile:
    return _cheapest(pattern, _HOPPER[job], job)


def _shared_memory(tile: Tile, widths: Widths, job: Job) -> int:
    both = widths.key + widths.value
    elements = tile.rows * (widths.key if job is Job.FORWARD else both) + tile.stages * tile.columns * both
    copies = 2 if widths.itemsize == 4 else 1  # float32 operands are split in two
    return copies * (elements + tile.rows * tile.columns) * widths.itemsize


def _cheapest(pattern: Pattern, choices: Choices, job: Job) -> Tile:
    return min(choices, key=lambda tile: choices[tile] * _pairs_per_token(pattern, tile, job))


def _pairs_per_token(pattern: Pattern, tile: Tile, job: Job) -> float:
    """Scores computed for each own token, hidden ones included."""
    if isinstance(pattern, SlidingTiles):
        tokens, rows = math.prod(pattern.tile), tile.parts * tile.rows
        return float(ceil_div(tokens, rows) * rows / tokens * pattern.volume)
    return box_shapes(pattern, tile, job is Job.KEY_GRADIENTS).pairs_per_token


def three_axes(pattern: Neighborhood) -> tuple[Axis, ...]:
    return (Axis(1, 1),) * (3 - len(pattern.axes)) + pattern.axes


def box_shapes(pattern: Neighborhood, tile: Tile, inverse: bool) -> BoxShapes:
    """The boxes that waste the least. Ties go to the longest x, along which tokens adjoin."""
    return _box_shapes(tuple(map(_typical, three_axes(pattern))), len(pattern.axes), tile, inverse)


def _typical(axis: Axis) -> Axis:
    """An undilated stand-in. All long axes get the same, so that a new image size keeps its compiled kernel."""
    size = axis.group_size()
    is_long = size > max(_SHORT_AXIS, 3 * axis.kernel // 2)
    return axis._replace(length=0 if is_long else size, dilation=1)


@functools.lru_cache(maxsize=1024)
def _box_shapes(axes: tuple[Axis, ...], rank: int, tile: Tile, inverse: bool) -> BoxShapes:
    best = None
    for own, parts, visited in itertools.product(
        *(_factorings(n, rank) for n in (tile.rows, tile.parts, tile.columns))
    ):
        sides = zip(axes, own, parts, visited, strict=True)
        pairs = math.prod(_pairs_on_axis(axis, extent * count, step, inverse) for axis, extent, count, step in sides)
        if best is None or pairs < 0.999 * best.pairs_per_token:
            best = BoxShapes(own, parts, visited, pairs)
    assert best is not None
    return best


def _factorings(number: int, rank: int) -> Iterator[Triple]:
    divisors = [d for d in range(1, number + 1) if number % d == 0]
    for t, y in itertools.product(divisors if rank > 2 else [1], divisors if rank > 1 else [1]):
        if number % (t * y) == 0:
            yield t, y, number // (t * y)


@functools.lru_cache(maxsize=65536)
def _pairs_on_axis(axis: Axis, own: int, visited: int, inverse: bool) -> float:
    if axis.length:
        size, origins = axis.length, range(0, axis.length, own)
        tokens = size
    else:  # a long axis: blocks far from its ends, through one period of the stride
        first = own * axis.stride * axis.kernel
        size, origins = 4 * first, range(first, first + own * min(axis.stride, 64), own)
        tokens = own * len(origins)
    steps = sum(ceil_div(_span(axis, size, origin, own, inverse), visited) for origin in origins)
    return float(steps * visited * own / tokens)


def _span(axis: Axis, size: int, origin: int, own: int, inverse: bool) -> int:
    """How many positions a block visits."""
    partners = axis.queries_seeing if inverse else axis.keys_seen
    return int(partners(min(origin + own, size) - 1, size)[1] - partners(origin, size)[0])


def one_box_suffices(axis: Axis, own: int, visited: int, inverse: bool) -> bool:
    """Whether `visited` positions cover what any block of `own` visits."""
    if not inverse or axis.kernel > visited:
        return axis.reach(own) <= visited
    # Windows crowd at the borders. Between those, blocks repeat with the stride.
    blocks = ceil_div(2 * axis.kernel, own) + axis.stride + 1
    for size in {axis.group_size(), axis.group_size(axis.dilation - 1)}:
        origins = range(0, size, own)
        if any(_span(axis, size, origin, own, True) > visited for origin in (*origins[:blocks], *origins[-blocks:])):
            return False
    return True
