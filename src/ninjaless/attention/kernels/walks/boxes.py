"""The walk of neighborhood attention: over the boxes that tile what a block's own box sees.

Unless the walk `is_aligned`, the first box starts at the first visible token, wherever that is.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ninjaless.attention.kernels.arguments import Table, Triple, Walk
from ninjaless.attention.kernels.division import divide
from ninjaless.attention.kernels.rows import Box, masked
from ninjaless.attention.kernels.tables import bounded_entry
from ninjaless.attention.kernels.walks.window import partners
from ninjaless.runtime.arguments import Divisor


class Side(NamedTuple):
    """One side of a box whose tokens are numbered row-major."""

    extent: tl.constexpr
    pitch: tl.constexpr  # tokens between neighbors on this axis


class Axis(NamedTuple):
    length: tl.tensor
    kernel: tl.tensor
    stride: Divisor
    dilation: Divisor
    causal: tl.constexpr
    inverse: tl.constexpr
    blocks: Divisor  # per dilation group
    warpgroups: tl.constexpr  # own boxes that a block stacks on this axis
    own: Side
    visited: Side
    single: tl.constexpr  # one box spans all that a block sees, so its share of the mask never changes


class Boxes(NamedTuple):
    ever_whole: tl.constexpr  # whether a box can lie within every row's window
    axes: Triple
    inner_heads: Divisor  # the heads count either fastest or slowest; the other divisor is 1
    outer_heads: Divisor
    lengths: Table  # each sample's on each axis, if they differ
    rank: tl.constexpr


class Span(NamedTuple):
    """A block on one axis, in positions within its dilation group."""

    group: tl.tensor
    size: tl.tensor
    kernel: tl.tensor  # cut to the size
    origin: tl.tensor
    low: tl.tensor
    high: tl.tensor


class Block(NamedTuple):
    batch: tl.tensor
    head: tl.tensor
    steps: tl.tensor
    t: Span
    y: Span
    x: Span


class Bounds(NamedTuple):
    """On one axis: what each own token sees, the range that all of them see, and the range that any does."""

    position: tl.tensor
    low: tl.tensor
    width: tl.tensor
    common_low: tl.tensor
    common_high: tl.tensor
    any_low: tl.tensor
    any_high: tl.tensor


@triton.jit
def _partners_of(axis: Axis, size: tl.tensor, kernel: tl.tensor, position: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return partners(tl.minimum(position, size - 1), size, kernel, axis.stride, axis.causal, axis.inverse)


@triton.jit
def offsets_on(side: Side, index: tl.tensor) -> tl.tensor:
    return index // side.pitch % side.extent


@triton.jit
def _digits(axis: Axis, program: tl.tensor) -> tuple[tl.tensor, tl.tuple]:
    program, group = divide(program, axis.dilation)
    program, block = divide(program, axis.blocks)
    return program, (group, block)


@triton.jit
def _place(walk: Walk, axis: Axis, index: tl.constexpr, batch: tl.tensor, digits: tl.tuple) -> tuple[Span, tl.tensor]:
    """`index` counts the axes from the last."""
    is_ragged: tl.constexpr = walk.pattern.lengths.data is not None and index < walk.pattern.rank
    group, block = digits
    length, kernel = axis.length, axis.kernel
    if is_ragged:
        length = bounded_entry(walk.pattern.lengths, batch, walk.pattern.rank - 1 - index, axis.length)
    size = divide(length - group + axis.dilation.value - 1, axis.dilation)[0]
    origin = block * (axis.warpgroups * axis.own.extent)
    if is_ragged:  # a block in the padding is moved past a group that is not empty
        origin, size = tl.where(origin < size, origin, size + 1), tl.maximum(size, 1)
        kernel = tl.minimum(kernel, size)
    low = _partners_of(axis, size, kernel, origin)[0]
    if walk.is_aligned:
        low &= -axis.visited.extent
    high = _partners_of(axis, size, kernel, origin + (axis.warpgroups * axis.own.extent - 1))[1]
    steps = 1 if axis.single else (high - low + (axis.visited.extent - 1)) // axis.visited.extent
    if is_ragged:
        steps, high = tl.where(origin < size, steps, 0), tl.where(origin < size, high, low)
    return Span(group, size, kernel, origin, low, high), steps


@triton.jit
def locate_box(walk: Walk, program: tl.tensor) -> Block:
    program, inner_head = divide(program, walk.pattern.inner_heads)
    program, x_digits = _digits(walk.pattern.axes.x, program)
    program, y_digits = _digits(walk.pattern.axes.y, program)
    program, t_digits = _digits(walk.pattern.axes.t, program)
    batch, outer_head = divide(program, walk.pattern.outer_heads)
    x, x_steps = _place(walk, walk.pattern.axes.x, 0, batch, x_digits)
    y, y_steps = _place(walk, walk.pattern.axes.y, 1, batch, y_digits)
    t, t_steps = _place(walk, walk.pattern.axes.t, 2, batch, t_digits)
    steps = t_steps * y_steps * x_steps
    if walk.pattern.lengths.data is None:  # a way round the loop can make ptxas wait for each product in it
        tl.assume(steps > 0)
    return Block(batch, inner_head + outer_head, steps, t, y, x)


@triton.jit
def edge(axis: Axis, span: Span, first: tl.tensor, end: tl.tensor, offsets: tl.tensor) -> Box:
    """A box on one axis."""
    return Box(span.group + first * axis.dilation.value, offsets * axis.dilation.value, offsets < end - first, end)


@triton.jit
def join(t: Box, y: Box, x: Box) -> Box:
    corner, offsets = Triple(t.corner, y.corner, x.corner), Triple(t.offsets, y.offsets, x.offsets)
    return Box(corner, offsets, t.real & y.real & x.real, Triple(t.end, y.end, x.end))


@triton.jit
def _first_owned(axis: Axis, span: Span, warpgroup: tl.constexpr) -> tl.tensor:
    return span.origin + warpgroup * axis.own.extent if axis.warpgroups > 1 else span.origin


@triton.jit
def _own_edge(axis: Axis, span: Span, warpgroup: tl.constexpr, rows: tl.tensor) -> Box:
    return edge(axis, span, _first_owned(axis, span, warpgroup), span.size, offsets_on(axis.own, rows))


@triton.jit
def own_box(walk: Walk, block: Block, warpgroup: tl.constexpr, rows: tl.tensor) -> Box:
    t = _own_edge(walk.pattern.axes.t, block.t, warpgroup, rows)
    y = _own_edge(walk.pattern.axes.y, block.y, warpgroup, rows)
    x = _own_edge(walk.pattern.axes.x, block.x, warpgroup, rows)
    box = join(t, y, x)
    tokens: tl.constexpr = walk.pattern.axes.t.own.extent * walk.pattern.axes.t.own.pitch
    if tokens < walk.block_m:  # the last rows are idle
        box = Box(box.corner, box.offsets, box.real & (rows < tokens), box.end)
    return box


@triton.jit
def first_box(walk: Walk, block: Block) -> Triple:
    return Triple(block.t.low, block.y.low, block.x.low)


@triton.jit
def _carry(axis: Axis, span: Span, position: tl.tensor, carry: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    if not axis.single:
        position = tl.where(carry, position + axis.visited.extent, position)
        carry = position >= span.high
        position = tl.where(carry, span.low, position)
    return position, carry


@triton.jit
def next_box(walk: Walk, block: Block, cursor: Triple) -> Triple:
    x, carry = _carry(walk.pattern.axes.x, block.x, cursor.x, True)
    y, carry = _carry(walk.pattern.axes.y, block.y, cursor.y, carry)
    t, carry = _carry(walk.pattern.axes.t, block.t, cursor.t, carry)
    return Triple(t, y, x)


@triton.jit
def _visited_edge(axis: Axis, span: Span, position: tl.tensor, columns: tl.tensor, clamp: tl.constexpr) -> Box:
    offsets = offsets_on(axis.visited, columns)
    if clamp:  # repeat the last token, which the mask hides: that is cheaper than predicating the loads
        box = edge(axis, span, position, span.high, tl.minimum(offsets, span.high - position - 1))
        return Box(box.corner, box.offsets, offsets == offsets, box.end)
    else:
        return edge(axis, span, position, span.high, offsets)


@triton.jit
def visited_box(walk: Walk, block: Block, cursor: Triple, columns: tl.tensor) -> Box:
    t = _visited_edge(walk.pattern.axes.t, block.t, cursor.t, columns, not walk.pattern.ever_whole)
    y = _visited_edge(walk.pattern.axes.y, block.y, cursor.y, columns, not walk.pattern.ever_whole)
    x = _visited_edge(walk.pattern.axes.x, block.x, cursor.x, columns, not walk.pattern.ever_whole)
    return join(t, y, x)


@triton.jit
def _axis_bounds(axis: Axis, span: Span, warpgroup: tl.constexpr, rows: tl.tensor) -> Bounds:
    first = _first_owned(axis, span, warpgroup)
    position = tl.minimum(first + offsets_on(axis.own, rows), span.size - 1)
    low, high = _partners_of(axis, span.size, span.kernel, position)
    any_low, common_high = _partners_of(axis, span.size, span.kernel, first)
    common_low, any_high = _partners_of(axis, span.size, span.kernel, first + (axis.own.extent - 1))
    return Bounds(position, low, high - low, common_low, common_high, any_low, any_high)


@triton.jit
def box_bounds(walk: Walk, block: Block, warpgroup: tl.constexpr, rows: tl.tensor) -> Triple:
    t = _axis_bounds(walk.pattern.axes.t, block.t, warpgroup, rows)
    y = _axis_bounds(walk.pattern.axes.y, block.y, warpgroup, rows)
    x = _axis_bounds(walk.pattern.axes.x, block.x, warpgroup, rows)
    return Triple(t, y, x)


@triton.jit
def _in_reach(axis: Axis, bounds: Bounds, position: tl.tensor) -> tl.tensor:
    if axis.warpgroups > 1:
        return (position < bounds.any_high) & (position + axis.visited.extent > bounds.any_low)
    else:
        return position == position


@triton.jit
def box_is_seen(walk: Walk, bounds: Triple, cursor: Triple) -> tl.tensor:
    t = _in_reach(walk.pattern.axes.t, bounds.t, cursor.t)
    return t & _in_reach(walk.pattern.axes.y, bounds.y, cursor.y) & _in_reach(walk.pattern.axes.x, bounds.x, cursor.x)


@triton.jit
def _sticks_out(axis: Axis, bounds: Bounds, position: tl.tensor) -> tl.tensor:
    return (position < bounds.common_low) | (position + axis.visited.extent > bounds.common_high)


@triton.jit
def _is_partial(walk: Walk, bounds: Triple, cursor: Triple) -> tl.tensor:
    t = _sticks_out(walk.pattern.axes.t, bounds.t, cursor.t)
    return (
        t | _sticks_out(walk.pattern.axes.y, bounds.y, cursor.y) | _sticks_out(walk.pattern.axes.x, bounds.x, cursor.x)
    )


@triton.jit
def _sees(axis: Axis, bounds: Bounds, position: tl.tensor, columns: tl.tensor) -> tl.tensor:
    slot = (position - bounds.low)[:, None] + offsets_on(axis.visited, columns)[None, :]
    return slot.to(tl.uint32) < bounds.width.to(tl.uint32)[:, None]  # a negative slot wraps, so one test does for two


@triton.jit
def visible(walk: Walk, bounds: Triple, cursor: Triple, columns: tl.tensor) -> tl.tensor:
    t = _sees(walk.pattern.axes.t, bounds.t, cursor.t, columns)
    return (
        t
        & _sees(walk.pattern.axes.y, bounds.y, cursor.y, columns)
        & _sees(walk.pattern.axes.x, bounds.x, cursor.x, columns)
    )


@triton.jit
def mask_box(walk: Walk, bounds: Triple, cursor: Triple, columns: tl.tensor, scores: tl.tensor) -> tl.tensor:
    if walk.pattern.ever_whole:
        if _is_partial(walk, bounds, cursor):
            scores = masked(visible(walk, bounds, cursor, columns), scores)
    elif walk.pattern.axes.x.single:
        # This term is the same at every step, so it becomes the product's starting value and costs nothing.
        scores += tl.where(_sees(walk.pattern.axes.x, bounds.x, cursor.x, columns), 0.0, float("-inf"))
        seen = _sees(walk.pattern.axes.t, bounds.t, cursor.t, columns) & _sees(
            walk.pattern.axes.y, bounds.y, cursor.y, columns
        )
        scores = masked(seen, scores)
    else:
        scores = masked(visible(walk, bounds, cursor, columns), scores)
    return scores


FUNCTIONS = locate_box, own_box, box_bounds, first_box, next_box, visited_box, box_is_seen, mask_box
