"""Neighborhood attention: each query sees a window around it. `kernels/walks/boxes.py` walks it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ninjaless.attention.buffers import Buffers
from ninjaless.attention.kernels.arguments import NO_TABLE, Triple, table
from ninjaless.attention.patterns import EIGHT_BIT_PATHS, SMALL_WINDOW, Config, Extents, Part, WalkPlan
from ninjaless.attention.patterns.chunks import Budget, Chunk, window_chunks
from ninjaless.runtime.arguments import Constant
from ninjaless.runtime.plans import ONE, ceil_div, divisor

_SHORT_AXIS = 32
_WORTH_IDLE_ROWS = 0.85  # of the scores. Odd sides fit an image's edges worse, which a long axis' estimate leaves out.


def _least(a: Any, b: Any) -> Any:
    """The smaller of two, for ints and integer tensors alike."""
    return a + (b - a) * (b < a)


def _greatest(a: Any, b: Any) -> Any:
    return a + (b - a) * (b > a)


class Axis(NamedTuple):
    """The window along one axis.

    Dilation deals the tokens into groups that never meet; a position counts within its group. `stride` consecutive
    queries share a window. At a border the window moves inward, unless it is causal: then it is cut short.
    So is one that is longer than its group, which only a sample's own length can bring about.
    """

    length: int
    kernel: int
    stride: int = 1
    dilation: int = 1
    causal: bool = False

    def group_size(self, group: Any = 0) -> Any:
        return ceil_div(self.length - group, self.dilation)

    def blocks(self, tokens: int) -> int:
        """How many of this size cover the axis. None spans two groups."""
        return self.dilation * ceil_div(self.group_size(), tokens)

    def keys_seen(self, position: Any, size: Any) -> tuple[Any, Any]:
        """The half-open range of positions that a query sees, in a group of `size` tokens."""
        first = position // self.stride * self.stride
        if self.causal:
            return _greatest(_least(first + self.stride, size) - self.kernel, 0), position + 1
        low = _greatest(_least(first + self.stride // 2 - self.kernel // 2, size - self.kernel), 0)
        return low, _least(low + self.kernel, size)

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

    def span(self, size: int, origin: int, own: int, inverse: bool, alignment: int = 1) -> int:
        """How many positions a block of `own` tokens visits, if it starts at a multiple of `alignment`."""
        partners = self.queries_seeing if inverse else self.keys_seen
        return int(partners(min(origin + own, size) - 1, size)[1] - partners(origin, size)[0] // alignment * alignment)

    def offsets_seen(self, own: int) -> tuple[int, int]:
        """The half-open range of positions that any block of `own` queries sees, counted from its first."""
        blocks = [
            (self.keys_seen(origin, size)[0] - origin, self.keys_seen(min(origin + own, size) - 1, size)[1] - origin)
            for size, origin in self._distinct_blocks(own)
        ]
        return min(low for low, _ in blocks), max(high for _, high in blocks)

    def _distinct_blocks(self, own: int) -> Iterator[tuple[int, int]]:
        """Each as its group's size and its origin. Between the borders, blocks repeat with the stride."""
        count = ceil_div(2 * self.kernel, own) + self.stride + 1
        for size in {self.group_size(), self.group_size(self.dilation - 1)}:
            origins = range(0, size, own)
            yield from ((size, origin) for origin in (*origins[:count], *origins[-count:]))

    def one_box_suffices(self, own: int, visited: int, inverse: bool, at_any_length: bool = False) -> bool:
        """Whether `visited` positions cover what any block of `own` visits."""
        if not inverse or self.kernel > visited:
            return self.reach(own) <= visited
        if at_any_length:
            return min(self.group_size(), own + 2 * (self.kernel + self.stride)) <= visited
        return all(self.span(size, origin, own, True) <= visited for size, origin in self._distinct_blocks(own))


class BoxShapes(NamedTuple):
    """How a config's tokens spread over three axes."""

    own: Extents
    warpgroups: Extents
    visited: Extents
    scores_per_token: float


class Neighborhood(NamedTuple):
    """A key is visible when it is on every axis."""

    axes: tuple[Axis, ...]
    is_ragged: bool = False  # its tensors, if any, are each sample's lengths and its number of additional keys

    @property
    def volume(self) -> int:
        return math.prod([axis.kernel for axis in self.axes])

    @property
    def key_count(self) -> None:
        return None

    @property
    def paths(self) -> tuple[str, ...]:
        if self.volume >= SMALL_WINDOW:
            return "hopper", "triton"
        # A dilation group as narrow as half of the small-window kernel's strip is quicker on the portable kernel.
        return ("cuda", "triton") if self.axes[-1].group_size() > 8 else ("triton",)

    @property
    def three_axes(self) -> tuple[Axis, ...]:
        return (Axis(1, 1),) * (3 - len(self.axes)) + self.axes

    def obstacle(self, path: str) -> str | None:
        if path == "hopper" and any(axis.dilation > 1 for axis in self.axes):
            return "the Hopper kernel takes no dilation"
        if path in EIGHT_BIT_PATHS and any(axis.dilation > 1 for axis in self.axes):
            return "the 8-bit kernels take no dilation"
        if path == "hopper" and self.is_ragged and len(self.axes) == 3:
            return "the Hopper kernel takes lengths on at most two axes"
        return None

    def pairs(self, buffers: Buffers) -> int:
        return math.prod(buffers.query.shape[:-1]) * self.volume

    def clear(self, buffers: Buffers) -> None:
        if not self.is_ragged:
            return
        if buffers.query_grad is None:
            buffers.out.zero_()
            buffers.lse.fill_(-math.inf)
        for grad in (buffers.query_grad, buffers.key_grad, buffers.value_grad):
            if grad is not None:
                grad.zero_()

    def visited_box(self, config: Config) -> Extents:
        return self.box_shapes(config, False).visited

    def real_keys(self, buffers: Buffers) -> tuple[Tensor | None, Tensor | None]:
        lengths, additional = buffers.pattern_tensors or (None, None)
        return (
            None if lengths is None else _within(lengths, buffers.key),
            None if additional is None else _within(additional[:, None], buffers.additional_keys),
        )

    def parts(self, buffers: Buffers) -> Iterator[Part]:
        if not buffers.pattern_tensors:
            yield Part(self)
            return
        lengths, additional = (None if each is None else each.tolist() for each in buffers.pattern_tensors)
        for sample in range(buffers.query.shape[0]):
            given = lengths[sample] if lengths else [axis.length for axis in self.axes]
            sizes = [min(size, axis.length) for size, axis in zip(given, self.axes, strict=True)]
            if min(sizes) > 0:
                axes = [
                    a._replace(length=n, dilation=min(a.dilation, n)) for a, n in zip(self.axes, sizes, strict=True)
                ]
                tokens = slice(sample, sample + 1), *map(slice, sizes)
                more = tokens[0], slice(max(additional[sample], 0) if additional else None)
                yield Part(Neighborhood(tuple(axes)), tokens, tokens, more)

    def chunks(self, buffers: Buffers, budget: Budget) -> Iterator[Chunk]:
        return window_chunks(self.axes, budget)

    def scores_per_token(self, config: Config, inverse: bool) -> float:
        return self.box_shapes(config, inverse).scores_per_token

    def box_shapes(self, config: Config, inverse: bool) -> BoxShapes:
        """The boxes that waste the least. Ties go to the longest x, along which tokens adjoin."""
        has_borders = inverse and self.volume >= SMALL_WINDOW and len(self.axes) > 1
        axes = tuple([_typical(axis, has_borders) for axis in self.three_axes])
        full = _box_shapes(axes, len(self.axes), config, inverse, has_idle_rows=False)
        if config.uses_tma or config.is_aligned or self.volume >= SMALL_WINDOW:
            return full
        # A window that spans 5 frames wants a box of 5, such as 5x2x6, although 4 of its 64 rows are then idle.
        loose = _box_shapes(axes, len(self.axes), config, inverse, has_idle_rows=True)
        return loose if loose.scores_per_token < _WORTH_IDLE_ROWS * full.scores_per_token else full

    def walk(self, config: Config, buffers: Buffers, inverse: bool, heads_fastest: bool = False) -> WalkPlan:
        from ninjaless.attention.kernels.walks import boxes

        query, shapes = buffers.query, self.box_shapes(config, inverse)
        lengths, additional_lengths = buffers.pattern_tensors or (None, None)
        programs, ever_whole, axes = query.shape[0] * query.shape[-2], True, []
        for index, axis in enumerate(self.three_axes):
            own, stacked, visited = shapes.own[index], shapes.warpgroups[index], shapes.visited[index]
            blocks = axis.blocks(own * stacked)
            programs *= blocks
            ever_whole &= 2 * axis.kernel - axis.reach(own) >= visited
            is_real = index >= 3 - len(self.axes)  # otherwise all of it is constant, and compiles to nothing
            is_single = axis.one_box_suffices(own * stacked, visited, inverse, lengths is not None)
            described = boxes.Axis(
                length=axis.length if is_real else Constant(1),
                kernel=axis.kernel if is_real else Constant(1),
                stride=ONE if axis.stride == 1 else divisor(axis.stride),  # 1 is worth a kernel of its own
                dilation=ONE if axis.dilation == 1 else divisor(axis.dilation),
                causal=Constant(axis.causal),
                inverse=Constant(inverse),
                blocks=divisor(blocks // axis.dilation) if is_real else ONE,
                warpgroups=Constant(stacked),
                own=boxes.Side(Constant(own), Constant(math.prod(shapes.own[index + 1 :]))),
                visited=boxes.Side(Constant(visited), Constant(math.prod(shapes.visited[index + 1 :]))),
                single=Constant(not is_real if config.is_aligned else is_single),
            )
            axes.append(described)
        # A small window streams through memory once, best in storage order. A large one lives on what L2 keeps.
        heads_fastest |= self.volume < SMALL_WINDOW and query.live_strides[-2] <= min(query.strides[1:-2])
        inner, outer = (divisor(query.shape[-2]), ONE) if heads_fastest else (ONE, divisor(query.shape[-2]))
        arguments = boxes.Boxes(
            Constant(ever_whole or config.is_aligned),
            Triple(*axes),
            inner,
            outer,
            table(lengths) if lengths else NO_TABLE,
            Constant(len(self.axes)),
        )
        plan = WalkPlan(boxes.FUNCTIONS, arguments, programs, shapes.own, shapes.visited)
        return plan._replace(additional_lengths=table(additional_lengths)) if additional_lengths else plan


def _within(lengths: Tensor, keys: Tensor) -> Tensor:
    """Which keys lie within their sample's length on every axis."""
    rank, inside = lengths.shape[1], []
    for axis, (size, length) in enumerate(zip(keys.shape[1:-2], lengths.unbind(1), strict=True)):
        places = torch.arange(size, device=keys.device).view(size, *[1] * (rank - 1 - axis))
        inside.append(places < length.view(-1, *[1] * rank))
    return functools.reduce(torch.logical_and, inside)


def _typical(axis: Axis, has_borders: bool) -> Axis:
    """An undilated stand-in. All long axes get the same, so that a new image size keeps its compiled kernel.

    It is endless, or else three windows long: near a border up to half as many queries again see a key, which would
    spill out of a box that just fits elsewhere.
    """
    size, period = axis.group_size(), math.lcm(16, axis.stride)
    if size > max(_SHORT_AXIS, 3 * axis.kernel // 2):
        size = ceil_div(3 * axis.kernel, period) * period if has_borders else 0
    return axis._replace(length=size, dilation=1)


@functools.lru_cache(maxsize=1024)
def _box_shapes(axes: tuple[Axis, ...], rank: int, config: Config, inverse: bool, has_idle_rows: bool) -> BoxShapes:
    counts = range(config.block_m, config.block_m * 7 // 8, -1) if has_idle_rows else [config.block_m]
    owns, best = [each for count in counts for each in _factorings(count, rank)], None
    for own, stacked, visited in itertools.product(
        owns, _factorings(config.warpgroups, rank), _factorings(config.block_n, rank)
    ):
        sides = zip(axes, own, stacked, visited, strict=True)
        pairs = (config.block_m / math.prod(own)) * math.prod(
            _pairs_on_axis(axis, extent * count, step, inverse, config.is_aligned)
            for axis, extent, count, step in sides
        )
        if best is None or pairs < 0.999 * best.scores_per_token:
            best = BoxShapes(own, stacked, visited, pairs)
    assert best is not None
    return best


def _factorings(number: int, rank: int) -> Iterator[Extents]:
    divisors = [d for d in range(1, number + 1) if number % d == 0]
    for t, y in itertools.product(divisors if rank > 2 else [1], divisors if rank > 1 else [1]):
        if number % (t * y) == 0:
            yield t, y, number // (t * y)


@functools.lru_cache(maxsize=65536)
def _pairs_on_axis(axis: Axis, own: int, visited: int, inverse: bool, is_aligned: bool) -> float:
    alignment = visited if is_aligned else 1
    if axis.length:
        size, origins = axis.length, range(0, axis.length, own)
        tokens = size
    else:  # a long axis: blocks far from its ends, through one period of the stride and the alignment
        period = math.lcm(axis.stride, alignment)
        first = own * period * axis.kernel
        size, origins = 4 * first, range(first, first + own * min(period, 64), own)
        tokens = own * len(origins)
    steps = sum(ceil_div(axis.span(size, origin, own, inverse, alignment), visited) for origin in origins)
    return float(steps * visited * own / tokens)
