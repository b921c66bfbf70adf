"""The gradients that every query adds to: the bias's and the additional keys'. Both are split-K, with no atomics."""

from __future__ import annotations

import math
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ninjaless.attention.backends import Problem, Scoring
from ninjaless.attention.backends.flash.plans import Arguments, Heads, Job, Kernels, walk_argument
from ninjaless.attention.buffers import Buffers
from ninjaless.attention.kernels.arguments import Splits, Triple
from ninjaless.attention.patterns import Config, Extents, Pattern
from ninjaless.attention.patterns.neighborhood import Neighborhood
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


class _KeyBoxes(NamedTuple):
    """Where `bias_gradient_tiles` puts its boxes of keys on each axis: enough of them to reach every offset."""

    own: Extents
    visited: Extents
    first: list[int]
    counts: list[int]

    @classmethod
    def of(cls, pattern: Neighborhood, config: Config) -> _KeyBoxes:
        shapes, first, counts = pattern.box_shapes(config, inverse=False), [], []
        for axis, queries, keys in zip(pattern.three_axes, shapes.own, shapes.visited, strict=True):
            half = axis.kernel // 2  # a box starts where an inner block's window does, so those need the fewest
            first.append(-half - ceil_div(axis.kernel - 1 - half, keys) * keys)
            counts.append(ceil_div(queries + axis.kernel - 1 - first[-1], keys))
        return cls(shapes.own, shapes.visited, first, counts)


def fill_bias_gradient(kernels: Kernels, problem: Problem, buffers: Buffers) -> None:
    pattern = cast(Neighborhood, problem.pattern)  # a bias goes by the offset within a window
    query, heads = buffers.query, buffers.query.shape[-2]
    config = kernels.config(gpu_of(query.device), pattern, Heads.of(buffers), Job.REDUCTION)
    own, visited, first, counts = _KeyBoxes.of(pattern, config)
    splits = _split_count(query, heads * math.prod(counts), ceil_div(math.prod(query.shape[:-2]), math.prod(own)))
    tiles = query.new_empty((splits, heads, *counts, *own, *visited), dtype=torch.float32)
    _bias_gradient_tiles(buffers._replace(bias_grad=tiles), kernels, pattern, problem.scoring)

    # Lay each axis' boxes end to end: [head, *query, *key]. One offset is then a diagonal.
    joined = tiles.sum(0).permute(0, 4, 5, 6, 1, 7, 2, 8, 3, 9).contiguous()
    head_stride, *strides = joined.view(heads, *own, *(c * v for c, v in zip(counts, visited, strict=True))).stride()
    query_strides, key_strides = strides[:3], strides[3:]
    kernel = [axis.kernel for axis in pattern.three_axes]
    diagonals = joined.as_strided(
        (heads, *(2 * size - 1 for size in kernel), *own),
        (head_stride, *key_strides, *map(sum, zip(query_strides, key_strides, strict=True))),
        sum((1 - size - start) * stride for size, start, stride in zip(kernel, first, key_strides, strict=True)),
    )
    buffers.bias_grad.copy_(diagonals.sum((-3, -2, -1)).view(buffers.bias_grad.shape))


@Planned
def _bias_gradient_tiles(
    gpu: Gpu, buffers: Buffers, kernels: Kernels, pattern: Neighborhood, scoring: Scoring
) -> Launch:
    """The gradient is [splits, heads, *counts, *own, *visited]."""
    from ninjaless.attention.kernels.portable.bias_gradient import Shifts, bias_gradient_tiles

    a, tiles = Arguments(gpu, buffers, kernels, pattern, scoring, Job.REDUCTION), buffers.bias_grad
    plan, boxes = pattern.walk(a.config, buffers, False, heads_fastest=True), _KeyBoxes.of(pattern, a.config)
    shifts, (splits, heads) = Triple(*map(Shifts, boxes.first, map(divisor, boxes.counts))), tiles.shape[:2]
    walk = walk_argument(plan, a.config, False), shifts, divisor(splits), plan.programs // heads
    arguments = *walk, a.queries, a.keys, a.bias, a.heads_per_key, a.scale, tiles.pointer(4)
    return Launch(bias_gradient_tiles, math.prod(tiles.shape[:5]), arguments, kernels.options(a.config))
