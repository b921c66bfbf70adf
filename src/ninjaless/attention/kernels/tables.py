"""Values that belong to a query and a key together: the relative position bias, and the slots of unfused scores.

Either's address is a term for the row plus a term for the column, so a box of them costs one addition each.
"""

from __future__ import annotations

import triton
import triton.language as tl

from ninjaless.attention.kernels.boxes import Axis, Block, Boxes, Span, offsets_on, own_box, visible, visited_box
from ninjaless.attention.kernels.rows import Rows, Triple, addresses, distance
from ninjaless.attention.kernels.window import keys_seen


@triton.jit
def _own_positions(sight: Triple) -> Triple:
    return Triple(sight.t.position, sight.y.position, sight.x.position)


@triton.jit
def _visited_positions(walk: Boxes, cursor: Triple, columns: tl.tensor) -> Triple:
    t = cursor.t + offsets_on(walk.axes.t.visited, columns)
    y = cursor.y + offsets_on(walk.axes.y.visited, columns)
    x = cursor.x + offsets_on(walk.axes.x.visited, columns)
    return Triple(t, y, x)


@triton.jit
def add_bias(
    walk: Boxes, block: Block, sight: Triple, cursor: Triple, columns: tl.tensor, bias: Rows, scores: tl.tensor
) -> tl.tensor:
    """Add the table's entry for key minus query, which is centered on no offset. Hidden pairs score minus infinity."""
    center = distance(Triple(walk.axes.t.kernel - 1, walk.axes.y.kernel - 1, walk.axes.x.kernel - 1), bias.tokens)
    ours = distance(_own_positions(sight), bias.tokens)[:, None]
    theirs = distance(_visited_positions(walk, cursor, columns), bias.tokens)[None, :]
    entries = bias.data + (block.head * bias.head + center) + (ours - theirs if walk.inverse else theirs - ours)
    seen = visible(walk, sight, cursor, columns)
    return tl.where(seen, scores + tl.load(entries, seen).to(tl.float32), float("-inf"))


@triton.jit
def _first_seen(axis: Axis, span: Span, query: tl.tensor) -> tl.tensor:
    return keys_seen(query, span.size, axis.kernel, axis.stride, axis.causal)[0]


@triton.jit
def _slot(walk: Boxes, positions: Triple) -> tl.tensor:
    """Row-major in the window. It is linear, so a key's slot is its own number less that of the window's first."""
    return (positions.t * walk.axes.y.kernel + positions.y) * walk.axes.x.kernel + positions.x


@triton.jit
def slots(
    walk: Boxes, block: Block, sight: Triple, cursor: Triple, rows: tl.tensor, columns: tl.tensor, table: Rows
) -> tuple[tl.tensor, tl.tensor]:
    """Each pair's address in a [..., query, slot] tensor, and whether it has one."""
    theirs = _visited_positions(walk, cursor, columns)
    ours = own_box(walk, block, 0, rows)
    if walk.inverse:
        t = _first_seen(walk.axes.t, block.t, theirs.t)
        y = _first_seen(walk.axes.y, block.y, theirs.y)
        x = _first_seen(walk.axes.x, block.x, theirs.x)
        queries = addresses(table, block.batch, block.head, visited_box(walk, block, cursor, columns))[None, :]
        slot = _slot(walk, _own_positions(sight))[:, None] - _slot(walk, Triple(t, y, x))[None, :]
    else:
        queries = addresses(table, block.batch, block.head, ours)[:, None]
        slot = _slot(walk, theirs)[None, :] - _slot(walk, Triple(sight.t.low, sight.y.low, sight.x.low))[:, None]
    return queries + slot * table.channel, visible(walk, sight, cursor, columns) & ours.real[:, None]
