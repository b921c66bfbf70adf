"""The gradient of the relative position bias: dS, summed over all pairs with the same offset.

A block of threads fixes where a box of keys lies relative to a box of queries, and sums that tile of dS over many boxes
of queries. Every term of one element then has the same offset, so no atomics are needed. The caller folds the tiles.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ninjaless.attention.kernels.backward import Queries, load_delta, load_normalizer, score_gradients
from ninjaless.attention.kernels.boxes import Axis, Boxes, Span, edge, join, offsets_on
from ninjaless.attention.kernels.forward import Keys, raw_scores
from ninjaless.attention.kernels.rows import Box, Rows, Triple, load
from ninjaless.attention.kernels.softmax import Scale
from ninjaless.attention.kernels.tables import add_bias
from ninjaless.attention.kernels.walk import locate, look, own
from ninjaless.attention.kernels.window import Divisor, divide


class Shifts(NamedTuple):
    """On one axis, the places of a box of keys relative to the first query: `places` of them, from `first` on."""

    first: tl.tensor
    places: Divisor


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
    return Box(box.corner, box.offsets, box.real & (offsets >= span.low - position))


@triton.jit
def bias_gradient_tiles(
    walk: Boxes,
    shifts: Triple,
    shares: Divisor,
    blocks_per_head: tl.tensor,
    queries: Queries,
    keys: Keys,
    bias: Rows,
    heads_per_key: Divisor,
    scale: Scale,
    tiles: tl.tensor,  # [share, head, *shifts, rows, columns]
) -> None:
    rows, columns = tl.arange(0, walk.rows), tl.arange(0, walk.columns)
    program, x = _shift(walk.axes.x, shifts.x, tl.program_id(0))
    program, y = _shift(walk.axes.y, shifts.y, program)
    program, t = _shift(walk.axes.t, shifts.t, program)
    share, head = divide(program, walk.inner_heads)
    key_head = divide(head, heads_per_key)[0]

    total = tl.zeros([walk.rows, walk.columns], tl.float32)
    for index in range(share, blocks_per_head, shares.value):
        block = locate(walk, index * walk.inner_heads.value + head)
        cursor = Triple(block.t.origin + t, block.y.origin + y, block.x.origin + x)
        overlaps = _overlaps(walk.axes.t, block.t, cursor.t) & _overlaps(walk.axes.y, block.y, cursor.y)
        if overlaps & _overlaps(walk.axes.x, block.x, cursor.x):
            ours = own(walk, block, 0, rows)
            theirs = join(
                _clipped_edge(walk.axes.t, block.t, cursor.t, columns),
                _clipped_edge(walk.axes.y, block.y, cursor.y, columns),
                _clipped_edge(walk.axes.x, block.x, cursor.x, columns),
            )
            q, k = load(queries.query, block.batch, head, ours), load(keys.key, block.batch, key_head, theirs)
            total += score_gradients(
                add_bias(walk, block, look(walk, block, 0, rows), cursor, columns, bias, raw_scores(q, k, scale)),
                load_normalizer(queries.lse, block.batch, head, ours),
                load_delta(queries.delta, block.batch, head, ours),
                load(queries.upstream, block.batch, head, ours),
                load(keys.value, block.batch, key_head, theirs),
                scale,
            )
    tile = tiles + tl.program_id(0).to(tl.int64) * (walk.rows * walk.columns)
    tl.store(tile + rows[:, None] * walk.columns + columns[None, :], total)
