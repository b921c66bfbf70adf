"""The walk of dense attention: along the band of a sequence that a block's own tokens see.

Positions count along the tensors' token axes. An own token at position p sees those from p + low to p + high.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ninjaless.attention.kernels.arguments import Table, Triple, Walk
from ninjaless.attention.kernels.division import divide
from ninjaless.attention.kernels.rows import Box, line, masked
from ninjaless.attention.kernels.tables import bounded_entry, entry
from ninjaless.runtime.arguments import Divisor


class Bands(NamedTuple):
    aligns_last: tl.constexpr
    left: tl.tensor
    right: tl.tensor
    queries: tl.tensor  # positions that there are
    keys: tl.tensor
    appended: tl.tensor
    sequences: tl.tensor
    search_depth: tl.tensor
    query_offsets: Table
    key_offsets: Table
    key_starts: Table
    key_lengths: Table
    page_table: Table
    page_size: Divisor
    pages: tl.tensor
    has_whole_pages: tl.constexpr
    slopes: Table
    slope_unit: tl.tensor
    inner_heads: Divisor  # programs count through splits, inner heads, blocks, outer heads and the batch
    blocks: Divisor
    outer_heads: Divisor
    packed_heads: Divisor  # query heads that share a block's rows, along y
    splits: Divisor  # of the keys, along t


class Interval(NamedTuple):
    low: tl.tensor
    high: tl.tensor


class Block(NamedTuple):
    batch: tl.tensor
    head: tl.tensor
    steps: tl.tensor
    sequence: tl.tensor
    split: tl.tensor
    first_row: tl.tensor  # within its sequence
    diagonal: tl.tensor  # from an own token's position to that of the token level with it
    reach: Interval
    own: Interval  # the whole sequence's
    seen: Interval


class Cursor(NamedTuple):
    """Pages are looked up further ahead than keys are fetched, and Triton can run a counter at only one distance."""

    position: tl.tensor
    walked: tl.tensor


class Bounds(NamedTuple):
    """What each own token sees, the range that all of them see, and the range that any does."""

    low: tl.tensor
    width: tl.tensor
    common_low: tl.tensor
    common_high: tl.tensor
    any_low: tl.tensor
    any_high: tl.tensor
    level: tl.tensor  # for ALiBi
    slope: tl.tensor


@triton.jit
def _boundary(walk: Walk, offsets: Table, length: tl.tensor, sequence: tl.tensor) -> tl.tensor:
    """What lies before the first offset and after the last counts as a sequence too, so that its rows get zeros."""
    offset = bounded_entry(offsets, tl.minimum(tl.maximum(sequence, 0), walk.pattern.sequences), 0, length)
    return tl.where(sequence < 0, 0, tl.where(sequence > walk.pattern.sequences, length, offset))


@triton.jit
def _slot_of(walk: Walk, offsets: Table, length: tl.tensor, sequence: tl.tensor) -> Interval:
    if offsets.data is None:
        return Interval(length * 0, length)
    else:
        low = _boundary(walk, offsets, length, sequence)
        return Interval(low, tl.maximum(_boundary(walk, offsets, length, sequence + 1), low))


@triton.jit
def _first_block(walk: Walk, sequence: tl.tensor) -> tl.tensor:
    """One block more for each sequence leaves room for its last, partial one, with no sum over those before it."""
    if walk.inverse:
        rows = _boundary(walk, walk.pattern.key_offsets, walk.pattern.keys, sequence)
    else:
        rows = _boundary(walk, walk.pattern.query_offsets, walk.pattern.queries, sequence)
    return rows * walk.pattern.packed_heads.value // (walk.warpgroups * walk.block_m) + sequence + 1


@triton.jit
def _sequence_holding(walk: Walk, block: tl.tensor) -> tl.tensor:
    sequence = block * 0 - 1
    for level in range(walk.pattern.search_depth):
        later = tl.minimum(sequence + (1 << (walk.pattern.search_depth - 1 - level)), walk.pattern.sequences)
        sequence = tl.where(_first_block(walk, later) <= block, later, sequence)
    return sequence


@triton.jit
def _keys_in_use(walk: Walk, slot: Interval, sequence: tl.tensor) -> tuple[Interval, tl.tensor]:
    """The keys in use, and where they would end if every appended key had found room."""
    low, high, end = slot.low, slot.high, slot.high
    if walk.pattern.key_starts.data is not None:
        low += bounded_entry(walk.pattern.key_starts, sequence, 0, slot.high - slot.low)
    if walk.pattern.key_lengths.data is not None:
        length = bounded_entry(walk.pattern.key_lengths, sequence, 0, slot.high - slot.low) + walk.pattern.appended
        end = tl.maximum(slot.low + length, low)
        high = tl.minimum(end, high)
    return Interval(low, high), end


@triton.jit
def _token_of(walk: Walk, own: Interval, row: tl.tensor) -> tl.tensor:
    """A row past the sequence's end repeats its last."""
    return tl.minimum(own.low + divide(row, walk.pattern.packed_heads)[0], own.high - 1)


@triton.jit
def _share(walk: Walk, low: tl.tensor, high: tl.tensor, split: tl.tensor) -> Interval:
    """One split's part of what a block sees, in whole boxes."""
    if walk.pattern.page_table.data is not None and walk.pattern.has_whole_pages:
        low = tl.where(walk.pattern.keys > walk.pattern.page_size.value, low // walk.block_n * walk.block_n, low)
    if walk.pattern.splits.reciprocal is not None:
        boxes = (tl.maximum(high - low, 0) + (walk.block_n - 1)) // walk.block_n
        length = divide(boxes + walk.pattern.splits.value - 1, walk.pattern.splits)[0] * walk.block_n
        low += split * length
        high = tl.minimum(high, low + length)
    return Interval(low, tl.maximum(high, low))


@triton.jit
def _first_position(walk: Walk, seen: Interval) -> tl.tensor:
    return seen.low & -walk.block_n if walk.is_aligned else seen.low


@triton.jit
def locate_band(walk: Walk, program: tl.tensor) -> Block:
    program, split = divide(program, walk.pattern.splits)
    program, inner_head = divide(program, walk.pattern.inner_heads)
    program, block = divide(program, walk.pattern.blocks)
    batch, outer_head = divide(program, walk.pattern.outer_heads)
    if not walk.inverse:  # under a causal mask the last queries see the most, so they start first
        block = walk.pattern.blocks.value - 1 - block
    place = batch
    if walk.pattern.query_offsets.data is not None:
        place = _sequence_holding(walk, block)
        block -= _first_block(walk, place)
    sequence = tl.minimum(tl.maximum(place, 0), walk.pattern.sequences - 1)

    queries = _slot_of(walk, walk.pattern.query_offsets, walk.pattern.queries, place)
    keys, end = _keys_in_use(walk, _slot_of(walk, walk.pattern.key_offsets, walk.pattern.keys, place), sequence)
    diagonal = end - queries.high if walk.pattern.aligns_last else keys.low - queries.low
    if walk.inverse:
        own, theirs, diagonal = keys, queries, -diagonal
        reach = Interval(diagonal - walk.pattern.right, diagonal + walk.pattern.left + 1)
    else:
        own, theirs = queries, keys
        reach = Interval(diagonal - walk.pattern.left, diagonal + walk.pattern.right + 1)

    block_rows: tl.constexpr = walk.warpgroups * walk.block_m
    first_row = block * block_rows
    low = tl.maximum(_token_of(walk, own, first_row) + reach.low, theirs.low)
    high = tl.minimum(_token_of(walk, own, first_row + (block_rows - 1)) + reach.high, theirs.high)
    has_work = (place == sequence) & (first_row < (own.high - own.low) * walk.pattern.packed_heads.value) & (low < high)
    seen = _share(walk, low, high, split)
    steps = tl.where(has_work, (seen.high - _first_position(walk, seen) + (walk.block_n - 1)) // walk.block_n, 0)
    head = outer_head * walk.pattern.inner_heads.value + inner_head
    return Block(batch, head, steps, sequence, split, first_row, diagonal, reach, own, seen)


@triton.jit
def own_rows(walk: Walk, block: Block, warpgroup: tl.constexpr, rows: tl.tensor) -> Box:
    first = block.first_row + warpgroup * walk.block_m
    if walk.pattern.packed_heads.reciprocal is None:
        return line(block.own.low + first, block.own.high, rows)
    else:
        token, head = divide(first + rows, walk.pattern.packed_heads)
        corner, end = Triple(block.split, 0, block.own.low), Triple(1, 1, block.own.high)
        return Box(corner, Triple(0, head, token), token < block.own.high - block.own.low, end)


@triton.jit
def band_bounds(walk: Walk, block: Block, warpgroup: tl.constexpr, rows: tl.tensor) -> Bounds:
    first_row = block.first_row + warpgroup * walk.block_m
    token = _token_of(walk, block.own, first_row + rows)
    first, last = _token_of(walk, block.own, first_row), _token_of(walk, block.own, first_row + (walk.block_m - 1))
    low = tl.maximum(token + block.reach.low, block.seen.low)
    width = tl.maximum(tl.minimum(token + block.reach.high, block.seen.high) - low, 0)
    has_rows = first_row < (block.own.high - block.own.low) * walk.pattern.packed_heads.value
    slope = width
    if walk.pattern.slopes.data is not None:
        head = block.head * walk.pattern.packed_heads.value + divide(first_row + rows, walk.pattern.packed_heads)[1]
        slope = entry(walk.pattern.slopes, block.sequence, head) * walk.pattern.slope_unit
    return Bounds(
        low,
        width,
        tl.maximum(last + block.reach.low, block.seen.low) if walk.is_aligned else last + block.reach.low,
        tl.minimum(first + block.reach.high, block.seen.high),
        first + block.reach.low,
        tl.where(has_rows, last + block.reach.high, 0),
        token + block.diagonal,
        slope,
    )


@triton.jit
def first_in_band(walk: Walk, block: Block) -> Cursor:
    return Cursor(_first_position(walk, block.seen), block.seen.low * 0)


@triton.jit
def next_in_band(walk: Walk, block: Block, cursor: Cursor) -> Cursor:
    return Cursor(cursor.position + walk.block_n, cursor.walked + walk.block_n)


@triton.jit
def _page_of(walk: Walk, block: Block, cursor: Cursor, columns: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each one's page, and its place there."""
    position = tl.minimum(block.seen.low + cursor.walked + columns, walk.pattern.keys - 1)
    index = divide(position, walk.pattern.page_size)[0]
    page = bounded_entry(walk.pattern.page_table, block.sequence, index, walk.pattern.pages - 1)
    return page, divide(cursor.position + columns, walk.pattern.page_size)[1]


@triton.jit
def visited_in_band(walk: Walk, block: Block, cursor: Cursor, columns: tl.tensor) -> Box:
    remaining = block.seen.high - cursor.position
    if walk.pattern.page_table.data is None:
        return line(cursor.position, block.seen.high, columns)
    elif walk.pattern.has_whole_pages:
        page, place = _page_of(walk, block, cursor, 0)
        end = Triple(1, page + 1, tl.minimum(place + remaining, walk.pattern.page_size.value))
        return Box(Triple(0, page, place), Triple(0, 0, columns), columns < remaining, end)
    else:
        page, place = _page_of(walk, block, cursor, columns)
        return Box(Triple(0, 0, 0), Triple(0, page, place), columns < remaining, Triple(1, 1, 1))


@triton.jit
def band_is_seen(walk: Walk, bounds: Bounds, cursor: Cursor) -> tl.tensor:
    return (cursor.position < bounds.any_high) & (cursor.position + walk.block_n > bounds.any_low)


@triton.jit
def mask_band(walk: Walk, bounds: Bounds, cursor: Cursor, columns: tl.tensor, scores: tl.tensor) -> tl.tensor:
    if walk.pattern.slopes.data is not None:
        distance = (bounds.level - cursor.position).to(tl.float32)[:, None] - columns.to(tl.float32)[None, :]
        scores -= bounds.slope[:, None] * tl.abs(distance)
    # Were the next position computed here too, Triton would silently stop prefetching.
    if (cursor.position < bounds.common_low) | (bounds.common_high - cursor.position < walk.block_n):
        # On tensor cores only bits 1 and 2 of a column depend on the thread. Apart, the rest take no registers.
        slot = (cursor.position - bounds.low)[:, None] + (columns & 6)[None, :] + (columns & -7)[None, :]
        is_visible = slot.to(tl.uint32) < bounds.width.to(tl.uint32)[:, None]  # a negative slot wraps
        scores = masked(is_visible, scores)
    return scores


FUNCTIONS = locate_band, own_rows, band_bounds, first_in_band, next_in_band, visited_in_band, band_is_seen, mask_band
