"""The walk of block-sparse attention: over the blocks that a table lists, each covered by boxes.

Addresses come from the step's number, since Triton prefetches through a table only if it is indexed so. Masks come from
values that the cursor loaded a step ahead, so that no product waits for them.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ninjaless.attention.kernels.arguments import Table, Walk
from ninjaless.attention.kernels.division import divide
from ninjaless.attention.kernels.rows import Box, line, mask_past_edge
from ninjaless.attention.kernels.tables import entry
from ninjaless.runtime.arguments import Divisor


class PerBlock(NamedTuple):
    """A tensor of [batch, heads, blocks], by its strides."""

    data: tl.tensor
    batch: tl.tensor
    head: tl.tensor
    block: tl.tensor


class Side(NamedTuple):
    """The queries, or the keys."""

    size: tl.constexpr  # of a block
    length: tl.tensor
    blocks: Divisor
    sizes: Table  # how many of each block's tokens are not padding


class Lists(NamedTuple):
    parts: tl.constexpr  # how many thread blocks share an own block
    ours: Side
    theirs: Side
    heads: Divisor
    entries: PerBlock  # each list's first
    pitch: tl.tensor
    width: tl.tensor
    counts: PerBlock
    starts: PerBlock  # if the lists lie end to end
    boxes: tl.constexpr  # how many cover a visited block


class Block(NamedTuple):
    batch: tl.tensor
    head: tl.tensor
    steps: tl.tensor
    first: tl.tensor
    end: tl.tensor
    entries: tl.tensor


class Cursor(NamedTuple):
    step: tl.tensor
    block: tl.tensor
    size: tl.tensor
    next_block: tl.tensor


@triton.jit
def _of_block(table: PerBlock, batch: tl.tensor, head: tl.tensor, block: tl.tensor) -> tl.tensor:
    return table.data + (batch * table.batch + head * table.head + block * table.block)


@triton.jit
def _exists(side: Side, block: tl.tensor) -> tl.tensor:
    return (block >= 0) & (block < side.blocks.value)


@triton.jit
def _given_size(side: Side, block: tl.tensor) -> tl.tensor:
    if side.sizes.data is None:
        return side.size
    else:
        return entry(side.sizes, tl.where(_exists(side, block), block, 0), 0)


@triton.jit
def _tokens(side: Side, block: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where a block starts and ends. One that does not exist has no tokens."""
    first = tl.where(_exists(side, block), block, 0).to(tl.int32) * side.size
    size = tl.where(_exists(side, block), tl.minimum(tl.maximum(size, 0), side.size), 0).to(tl.int32)
    return first, tl.minimum(first + size, side.length)


@triton.jit
def locate_list(walk: Walk, program: tl.tensor) -> Block:
    rest, block = divide(program // walk.pattern.parts, walk.pattern.ours.blocks)
    batch, head = divide(rest, walk.pattern.heads)
    first, end = _tokens(walk.pattern.ours, block, _given_size(walk.pattern.ours, block))
    first += program % walk.pattern.parts * (walk.warpgroups * walk.block_m)
    entries, count = _of_block(walk.pattern.entries, batch, head, block), walk.pattern.width
    if walk.pattern.counts.data is not None:
        count = tl.minimum(tl.maximum(tl.load(_of_block(walk.pattern.counts, batch, head, block)), 0), count)
    if walk.pattern.starts.data is not None:
        entries += tl.load(_of_block(walk.pattern.starts, batch, head, block))
    steps = tl.where(first < end, count.to(tl.int32) * walk.pattern.boxes, 0)
    return Block(batch, head, steps, first, end, entries)


@triton.jit
def own_part(walk: Walk, block: Block, warpgroup: tl.constexpr, rows: tl.tensor) -> Box:
    return line(block.first + warpgroup * walk.block_m, block.end, rows)


@triton.jit
def list_bounds(walk: Walk, block: Block, warpgroup: tl.constexpr, rows: tl.tensor) -> tl.tensor:
    """All of a block's tokens see the same ones, so nothing reads this."""
    return rows


@triton.jit
def _block_at(walk: Walk, block: Block, step: tl.tensor) -> tl.tensor:
    return tl.load(block.entries + step // walk.pattern.boxes * walk.pattern.pitch, step < block.steps)


@triton.jit
def _cursor_at(walk: Walk, block: Block, step: tl.tensor, listed: tl.tensor) -> Cursor:
    # Triton pipelines no loop that hands a value on untouched.
    listed = tl.where(_exists(walk.pattern.theirs, listed), listed, -1).to(tl.int32)
    return Cursor(step, listed, _given_size(walk.pattern.theirs, listed), _block_at(walk, block, step + 1))


@triton.jit
def first_listed(walk: Walk, block: Block) -> Cursor:
    return _cursor_at(walk, block, block.steps * 0, _block_at(walk, block, block.steps * 0))


@triton.jit
def next_listed(walk: Walk, block: Block, cursor: Cursor) -> Cursor:
    return _cursor_at(walk, block, cursor.step + 1, cursor.next_block)


@triton.jit
def _box_of(walk: Walk, step: tl.tensor, listed: tl.tensor, size: tl.tensor, columns: tl.tensor) -> Box:
    first, end = _tokens(walk.pattern.theirs, listed, size)
    return line(first + step % walk.pattern.boxes * walk.block_n, end, columns)


@triton.jit
def visited_listed(walk: Walk, block: Block, cursor: Cursor, columns: tl.tensor) -> Box:
    listed = _block_at(walk, block, cursor.step)
    return _box_of(walk, cursor.step, listed, _given_size(walk.pattern.theirs, listed), columns)


@triton.jit
def listed_is_seen(walk: Walk, bounds: tl.tensor, cursor: Cursor) -> tl.tensor:
    if walk.pattern.boxes == 1:  # hardly any is empty, and its size is still on its way
        return cursor.block >= 0
    else:
        return _box_of(walk, cursor.step, cursor.block, cursor.size, 0).real


@triton.jit
def mask_listed(walk: Walk, bounds: tl.tensor, cursor: Cursor, columns: tl.tensor, scores: tl.tensor) -> tl.tensor:
    """Queries past the edge need no mask, since their normalizer is infinite."""
    if not walk.inverse:
        box = _box_of(walk, cursor.step, cursor.block, cursor.size, columns)
        if box.corner.x + walk.block_n > box.end.x:
            scores = mask_past_edge(box, scores)
    return scores


FUNCTIONS = locate_list, own_part, list_bounds, first_listed, next_listed, visited_listed, listed_is_seen, mask_listed
