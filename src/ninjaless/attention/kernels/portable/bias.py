"""Values that belong to a query and a key together: the relative position bias, and the slots of unfused scores.

Either's address is a term for the row plus a term for the column, so a box of them costs one addition each.
"""

from __future__ import annotations

import triton
import triton.language as tl

from ninjaless.attention.kernels.arguments import Rows, Triple, Walk
from ninjaless.attention.kernels.rows import addresses, distance
from ninjaless.attention.kernels.walks.boxes import Axis, Block, Span, offsets_on, own_box, visible, visited_box
from ninjaless.attention.kernels.walks.window import keys_seen
from ninjaless.runtime.device import INTERPRETING

_INTERPRETING = tl.constexpr(INTERPRETING)
_LOAD_16, _LOAD_32 = (tl.constexpr(f"mov.b{bits} $0, $3; @$2 ld.global.nc.b{bits} $0, [$1];") for bits in (16, 32))


@triton.jit
def _look_up(entries: tl.tensor, seen: tl.tensor) -> tl.tensor:
    """Straight into the registers of the threads that hold the scores. `tl.load` would go through shared memory."""
    hidden = tl.full(entries.shape, float("-inf"), tl.float32).to(entries.dtype.element_ty)
    operands = entries.to(tl.int64), seen, hidden
    if _INTERPRETING:
        return tl.load(entries, seen, hidden)
    elif hidden.dtype == tl.float32:
        return tl.inline_asm_elementwise(_LOAD_32, "=r,l,b,r", operands, hidden.dtype, True, 1)
    else:
        return tl.inline_asm_elementwise(_LOAD_16, "=h,l,b,h", operands, hidden.dtype, True, 1)


@triton.jit
def _own_positions(bounds: Triple) -> Triple:
    return Triple(bounds.t.position, bounds.y.position, bounds.x.position)


@triton.jit
def _visited_positions(walk: Walk, cursor: Triple, columns: tl.tensor) -> Triple:
    t = cursor.t + offsets_on(walk.pattern.axes.t.visited, columns)
    y = cursor.y + offsets_on(walk.pattern.axes.y.visited, columns)
    x = cursor.x + offsets_on(walk.pattern.axes.x.visited, columns)
    return Triple(t, y, x)


@triton.jit
def add_bias(
    walk: Walk, block: Block, bounds: Triple, cursor: Triple, columns: tl.tensor, bias: Rows, scores: tl.tensor
) -> tl.tensor:
    """Add the table's entry for key minus query, which is centered on no offset. Hidden pairs score minus infinity."""
    center = distance(
        Triple(walk.pattern.axes.t.kernel - 1, walk.pattern.axes.y.kernel - 1, walk.pattern.axes.x.kernel - 1),
        bias.tokens,
    )
    ours = distance(_own_positions(bounds), bias.tokens)[:, None]
    theirs = distance(_visited_positions(walk, cursor, columns), bias.tokens)[None, :]
    entries = bias.data + (block.head * bias.head + center) + (ours - theirs if walk.inverse else theirs - ours)
    return scores + _look_up(entries, visible(walk, bounds, cursor, columns)).to(tl.float32)


@triton.jit
def mask_and_bias(
    walk: Walk, block: tl.tuple, bounds: tl.tuple, cursor: tl.tuple, columns: tl.tensor, bias: Rows, scores: tl.tensor
) -> tl.tensor:
    """Apply the window, and the bias if there is one."""
    if bias.data is None:
        return walk.mask(walk, bounds, cursor, columns, scores)
    else:
        return add_bias(walk, block, bounds, cursor, columns, bias, scores)


@triton.jit
def _first_seen(axis: Axis, span: Span, query: tl.tensor) -> tl.tensor:
    return keys_seen(query, span.size, axis.kernel, axis.stride, axis.causal)[0]


@triton.jit
def _slot(walk: Walk, positions: Triple) -> tl.tensor:
    """Row-major in the window. It is linear, so a key's slot is its own number less that of the window's first."""
    return (positions.t * walk.pattern.axes.y.kernel + positions.y) * walk.pattern.axes.x.kernel + positions.x


@triton.jit
def slots(
    walk: Walk, block: Block, bounds: Triple, cursor: Triple, rows: tl.tensor, columns: tl.tensor, table: Rows
) -> tuple[tl.tensor, tl.tensor]:
    """Each pair's address in a [..., query, slot] tensor, and whether it has one."""
    theirs = _visited_positions(walk, cursor, columns)
    ours = own_box(walk, block, 0, rows)
    if walk.inverse:
        t = _first_seen(walk.pattern.axes.t, block.t, theirs.t)
        y = _first_seen(walk.pattern.axes.y, block.y, theirs.y)
        x = _first_seen(walk.pattern.axes.x, block.x, theirs.x)
        queries = addresses(table, block.batch, block.head, visited_box(walk, block, cursor, columns))[None, :]
        slot = _slot(walk, _own_positions(bounds))[:, None] - _slot(walk, Triple(t, y, x))[None, :]
    else:
        queries = addresses(table, block.batch, block.head, ours)[:, None]
        slot = _slot(walk, theirs)[None, :] - _slot(walk, Triple(bounds.t.low, bounds.y.low, bounds.x.low))[:, None]
    return queries + slot * table.channel, visible(walk, bounds, cursor, columns) & ours.real[:, None]
