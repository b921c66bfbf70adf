"""The gradients that every query adds to: the bias's and the additional keys'. Both are split-K, with no atomics."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ninjaless.attention.backends import Fill, Problem, Scoring
from ninjaless.attention.backends.flash.plans import Arguments, Heads, Job, Kernels, walk_argument
from ninjaless.attention.buffers import Buffers
from ninjaless.attention.kernels.arguments import Splits, Triple
from ninjaless.attention.patterns import Extents, Pattern
from ninjaless.attention.patterns.neighborhood import Axis, Neighborhood
from ninjaless.runtime.arguments import Constant, Launch
from ninjaless.runtime.device import Gpu, gpu_of
from ninjaless.runtime.plans import Planned, ceil_div, divisor

_BLOCKS_PER_SM = 16  # what a reduction is split into, so that it fills the GPU
_SHORTEST_SPLIT = 256


def sum_over_query_heads(grad: Tensor, per_query_head: Tensor) -> None:
    grouped = per_query_head.unflatten(-2, (grad.shape[-2], -1))
    if grouped.dtype == grad.dtype:
        torch.sum(grouped, -2, out=grad)
    else:
        grad.copy_(grouped.sum(-2))


def _split_count(query: Tensor, programs: int, most: int) -> int:
    return min(most, ceil_div(_BLOCKS_PER_SM * gpu_of(query.device).sm_count, programs))


def fill_additional_gradients(kernels: Kernels, problem: Problem, buffers: Buffers) -> None:
    batch, *lengths, heads, _ = buffers.query.shape
    count, grads = buffers.additional_keys.shape[1], (buffers.additional_keys_grad, buffers.additional_values_grad)
    longest = ceil_div(math.prod(lengths), _SHORTEST_SPLIT)
    splits = _split_count(buffers.query, batch * heads * ceil_div(count, 16), longest)
    partials = [grad.new_empty((batch, splits, count, heads, grad.shape[-1]), dtype=torch.float32) for grad in grads]
    with_partials = buffers._replace(key_grad=partials[0], value_grad=partials[1])
    _additional_gradients(with_partials, kernels, problem.pattern, problem.scoring)
    for grad, partial in zip(grads, partials, strict=True):
        sum_over_query_heads(grad, partial.sum(1))


@Planned
def _additional_gradients(gpu: Gpu, buffers: Buffers, kernels: Kernels, pattern: Pattern, scoring: Scoring) -> Launch:
    """The gradients are [batch, splits, additional keys, heads, dim]."""
    from ninjaless.attention.kernels.portable.backward import additional_gradients

    a = Arguments(gpu, buffers, kernels, pattern, scoring, Job.REDUCTION)
    batch, split_count, key_count, heads, _ = buffers.key_grad.shape
    *_, height, width = lengths = (1, *buffers.query.shape[1:-2])
    key_blocks = ceil_div(key_count, a.config.block_m)
    splits = Splits(
        block_m=Constant(a.config.block_m),
        block_n=Constant(a.config.block_n),
        is_ragged=Constant(pattern.is_ragged),
        heads=divisor(heads),
        key_blocks=divisor(key_blocks),
        splits=divisor(split_count),
        split_length=ceil_div(math.prod(lengths), split_count),
        length=math.prod(lengths),
        height=divisor(height),
        width=divisor(width),
    )
    arguments = splits, a.queries, a.additional, a.heads_per_key, a.scale, a.key_grads
    return Launch(additional_gradients, batch * heads * split_count * key_blocks, arguments, kernels.options(a.config))


class _Shifts(NamedTuple):
    """On one axis, where `bias_gradient_tiles` puts its boxes of keys, counted from a box's first query."""

    first: int
    places: int

    @classmethod
    def of(cls, axis: Axis, own: int, visited: int, is_ragged: bool) -> _Shifts:
        """Enough to reach every key that a box sees. One starts where an inner box's keys do, so those need fewest."""
        low, high = (1 - axis.kernel, own + axis.kernel - 1) if is_ragged else axis.offsets_seen(own)
        inner = max(-(axis.kernel // 2), low)
        first = inner - ceil_div(inner - low, visited) * visited
        return cls(first, ceil_div(high - first, visited))


def prepare_bias_gradient(kernels: Kernels, problem: Problem, sample: Buffers) -> Fill:
    pattern = cast(Neighborhood, problem.pattern)  # a bias goes by the offset within a window
    config = kernels.config(gpu_of(sample.query.device), pattern, Heads.of(sample), Job.REDUCTION)
    own, _, visited, _ = pattern.box_shapes(config, inverse=False)
    axes, (batch, *_, heads, _) = pattern.three_axes, sample.query.shape
    shifts = tuple([_Shifts.of(*each, pattern.is_ragged) for each in zip(axes, own, visited, strict=True)])
    boxes = math.prod([axis.blocks(side) for axis, side in zip(axes, own, strict=True)])
    boxes, samples = (batch * boxes, 1) if pattern.is_ragged else (boxes, batch)
    counts = [each.places for each in shifts]
    splits = _split_count(sample.query, heads * math.prod(counts), boxes * samples)
    box_splits = min(splits, boxes)
    shape = splits // box_splits * box_splits, heads, *counts, config.block_m, config.block_n
    future = sample._replace(bias_grad=torch.empty(shape, dtype=torch.float32, device="meta"))
    shares = boxes, box_splits, samples, splits // box_splits
    launch = _bias_gradient_tiles.prepare(future, kernels, pattern, problem.scoring, shifts, shares)
    fold = _folding(axes, own, visited, shifts)

    def fill(buffers: Buffers) -> None:
        tiles = buffers.query.new_empty(shape, dtype=torch.float32)
        launch(buffers._replace(bias_grad=tiles))
        buffers.bias_grad.copy_(fold(tiles).view(buffers.bias_grad.shape))

    return fill


def _folding(
    axes: Sequence[Axis], own: Extents, visited: Extents, shifts: Sequence[_Shifts]
) -> Callable[[Tensor], Tensor]:
    """From the kernel's tiles to [head, *offsets]. In a table of [head, *query, *key], an offset is a diagonal."""
    # On each axis the keys run from the lowest offset of the first query, or from the first box if that is lower.
    starts = [min(1 - axis.kernel, each.first) for axis, each in zip(axes, shifts, strict=True)]
    sides = list(zip(axes, own, visited, shifts, starts, strict=True))
    keys = [max(queries + a.kernel - 1, s.first + s.places * step) - start for a, queries, step, s, start in sides]
    head, *strides = torch.empty(1, *own, *keys, device="meta").stride()
    by_query, by_key = strides[:3], strides[3:]
    by_box, by_diagonal = list(map(operator.mul, visited, by_key)), list(map(operator.add, by_query, by_key))
    first_box = sum(map(operator.mul, [s.first - start for *_, s, start in sides], by_key))
    first_offset = sum(map(operator.mul, [1 - axis.kernel - start for axis, *_, start in sides], by_key))
    offsets = [2 * axis.kernel - 1 for axis in axes]

    def fold(tiles: Tensor) -> Tensor:
        _, heads, *counts, _, _ = tiles.shape
        table, tiles = tiles.new_zeros(heads * head), tiles[..., : math.prod(own), :]
        boxes = table.as_strided((heads, *counts, *own, *visited), (head, *by_box, *by_query, *by_key), first_box)
        torch.sum(tiles.view(-1, *boxes.shape), 0, out=boxes)
        return table.as_strided((heads, *offsets, *own), (head, *by_key, *by_diagonal), first_offset).sum((-3, -2, -1))

    return fold


@Planned
def _bias_gradient_tiles(
    gpu: Gpu,
    buffers: Buffers,
    kernels: Kernels,
    pattern: Neighborhood,
    scoring: Scoring,
    shifts: Sequence[_Shifts],
    shares: Sequence[int],
) -> Launch:
    """The gradient is [splits, heads, *shifts, rows, columns]."""
    from ninjaless.attention.kernels.portable.bias_gradient import Shares, Shifts, bias_gradient_tiles

    a, tiles = Arguments(gpu, buffers, kernels, pattern, scoring, Job.REDUCTION), buffers.bias_grad
    walk = walk_argument(pattern.walk(a.config, buffers, False, heads_fastest=True), a.config, False)
    boxes, box_splits, *samples = shares
    work = (
        Triple(*[Shifts(first, divisor(places)) for first, places in shifts]),
        Shares(boxes, divisor(box_splits), *samples),
    )
    arguments = walk, *work, a.queries, a.keys, a.bias, a.heads_per_key, a.scale, tiles.pointer(4)
    return Launch(bias_gradient_tiles, math.prod(tiles.shape[:5]), arguments, kernels.options(a.config))
