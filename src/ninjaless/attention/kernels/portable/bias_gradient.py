"""The gradient of the relative position bias: dS, summed over all pairs with the same offset.

A block of threads fixes where a box of keys lies relative to a box of queries, and sums that tile of dS over many boxes
of queries. Every term of one element then has the same offset, so no atomics are needed. The caller folds the tiles.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ninjaless.attention.kernels.arguments import Keys, Queries, Rows, Scale, Triple, Walk
from ninjaless.attention.kernels.division import divide
from ninjaless.attention.kernels.portable.bias import add_bias
from ninjaless.attention.kernels.portable.products import raw_scores, row_products
from ninjaless.attention.kernels.rows import Box, load
from ninjaless.attention.kernels.softmax import load_delta, load_normalizer, recompute_weights
from ninjaless.attention.kernels.walks.boxes import Axis, Span, edge, join, offsets_on
from ninjaless.runtime.arguments import Divisor


class Shifts(NamedTuple):
    """On one axis, the places of a box of keys relative to the first query: `places` of them, from `first` on."""

    first: tl.tensor
    places: Divisor


class Shares(NamedTuple):
    """A head's boxes of queries, as so many that lie alike in each of so many samples. Blocks share out both."""

    boxes: tl.tensor
    box_splits: Divisor
    samples: tl.tensor
    sample_splits: tl.tensor


@triton.jit
def _shift(axis: Axis, shifts: Shifts, program: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    program, index = divide(program, shifts.places)
    return program, shifts.first + index * axis.visited.extent


@triton.jit
def _overlaps(axis: Axis, span: Span, position: tl.tensor) -> tl.tensor:
    return (position < span.high) & (position + axis.visited.extent > span.low)


@triton.jit
def _clipped_edge(axis: Axis, span: Span, position: tl.tensor, columns: tl.tensor) -> Box:
    offsets = offsets_on(axis.visited, columns)
    box = edge(axis, span, position, span.high, offsets)
    return Box(box.corner, box.offsets, box.real & (offsets >= span.low - position), box.end)


@triton.jit
def bias_gradient_tiles(
    walk: Walk,
    shifts: Triple,
    shares: Shares,
    queries: Queries,
    keys: Keys,
    bias: Rows,
    heads_per_key: Divisor,
    scale: Scale,
    tiles: tl.tensor,  # [split, head, *shifts, rows, columns]
) -> None:
    rows, columns = tl.arange(0, walk.block_m), tl.arange(0, walk.block_n)
    program, x = _shift(walk.pattern.axes.x, shifts.x, tl.program_id(0))
    program, y = _shift(walk.pattern.axes.y, shifts.y, program)
    program, t = _shift(walk.pattern.axes.t, shifts.t, program)
    split, head = divide(program, walk.pattern.inner_heads)
    sample_split, box_split = divide(split, shares.box_splits)
    key_head = divide(head, heads_per_key)[0]

    total = tl.zeros([walk.block_m, walk.block_n], tl.float32)
    for index in range(box_split, shares.boxes, shares.box_splits.value):
        block = walk.locate(walk, index * walk.pattern.inner_heads.value + head)
        cursor = Triple(block.t.origin + t, block.y.origin + y, block.x.origin + x)
        overlaps = _overlaps(walk.pattern.axes.t, block.t, cursor.t) & _overlaps(walk.pattern.axes.y, block.y, cursor.y)
        if overlaps & _overlaps(walk.pattern.axes.x, block.x, cursor.x):
            ours = walk.own(walk, block, 0, rows)
            theirs = join(
                _clipped_edge(walk.pattern.axes.t, block.t, cursor.t, columns),
                _clipped_edge(walk.pattern.axes.y, block.y, cursor.y, columns),
                _clipped_edge(walk.pattern.axes.x, block.x, cursor.x, columns),
            )
            bounds = walk.row_bounds(walk, block, 0, rows)
            biases = add_bias(walk, block, bounds, cursor, columns, bias, tl.zeros_like(total))
            # With the mask and the bias known, this loop has no branch, so Triton prefetches its loads.
            for sample in tl.range(sample_split, shares.samples, shares.sample_splits, num_stages=walk.stages):
                batch = block.batch + sample
                q, k = load(queries.query, batch, head, ours), load(keys.key, batch, key_head, theirs)
                out_grad, v = load(queries.out_grad, batch, head, ours), load(keys.value, batch, key_head, theirs)
                scores = raw_scores(q, k, scale) + biases
                weights = recompute_weights(scores, load_normalizer(queries.lse, batch, head, ours)[:, None], scale)
                total += weights * (row_products(out_grad, v) - load_delta(queries.delta, batch, head, ours)[:, None])
    tile = tiles + tl.program_id(0).to(tl.int64) * (walk.block_m * walk.block_n)
    tl.store(tile + rows[:, None] * walk.block_n + columns[None, :], total)
