"""The walk of sliding tile attention: over runs of consecutive tokens.

In tile order a line of tiles along x is one run, so a window is a run for each (t, y), and the text is one more.
A block of text has only that last run, which then starts at the first token.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ninjaless.attention.kernels.arguments import Table, Triple, Walk
from ninjaless.attention.kernels.division import divide
from ninjaless.attention.kernels.rows import Box, line, mask_past_edge, masked
from ninjaless.attention.kernels.tables import bounded_entry
from ninjaless.attention.kernels.walks.window import partners
from ninjaless.runtime.arguments import Divisor


class Axis(NamedTuple):
    length: tl.tensor
    tile: tl.tensor
    tiles: Divisor


class Runs(NamedTuple):
    axes: Triple
    windows: tl.tuple  # (head, t, y, x) in 16-bit fields, longest first; one entry serves all heads in order
    per_head: tl.constexpr  # how many entries there are
    batches: Divisor
    blocks_per_tile: Divisor
    text_blocks: Divisor
    text_programs: tl.tensor
    own_end: tl.tensor
    visited_end: tl.tensor
    text_lengths: Table  # each sample's, if they differ


class Place(NamedTuple):
    first: tl.tensor  # own tokens
    end: tl.tensor
    t_low: tl.tensor  # visible tiles
    t_high: tl.tensor
    y_low: tl.tensor
    y_high: tl.tensor
    x_low: tl.tensor
    x_high: tl.tensor
    last_run: tl.tensor
    last_run_end: tl.tensor


class Block(NamedTuple):
    batch: tl.tensor
    head: tl.tensor
    steps: tl.tensor
    place: Place


class Cursor(NamedTuple):
    t: tl.tensor
    y: tl.tensor
    position: tl.tensor
    first: tl.tensor  # of the run; an aligned walk enters it earlier
    end: tl.tensor


@triton.jit
def _before(axis: Axis, tile: tl.tensor) -> tl.tensor:
    return tl.minimum(tile * axis.tile, axis.length)


@triton.jit
def _extent(axis: Axis, tile: tl.tensor) -> tl.tensor:
    return tl.minimum(axis.tile, axis.length - tile * axis.tile)


@triton.jit
def _tile_start(walk: Walk, t: tl.tensor, y: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Tiles at the far edges are smaller, and are stored with no padding."""
    within_slab = _before(walk.pattern.axes.y, y) * walk.pattern.axes.x.length + _extent(
        walk.pattern.axes.y, y
    ) * _before(walk.pattern.axes.x, x)
    return (
        _before(walk.pattern.axes.t, t) * walk.pattern.axes.y.length * walk.pattern.axes.x.length
        + _extent(walk.pattern.axes.t, t) * within_slab
    )


@triton.jit
def _field(entry: tl.tensor, index: tl.constexpr) -> tl.tensor:
    return (entry >> (16 * index)).to(tl.uint16).to(tl.int32)


@triton.jit
def _tiles_seen(axis: Axis, tile: tl.tensor, window: tl.tensor, inverse: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return partners(tile, axis.tiles.value, window, Divisor(1, None, None), False, inverse)


@triton.jit
def _boxes_in(walk: Walk, tokens: tl.tensor) -> tl.tensor:
    return (tokens + (walk.block_n - 1)) // walk.block_n


@triton.jit
def _boxes_in_slab(walk: Walk, place: Place, frames: tl.tensor) -> tl.tensor:
    face = frames * (_before(walk.pattern.axes.x, place.x_high) - _before(walk.pattern.axes.x, place.x_low))
    last_y = place.y_high - 1
    whole = (last_y - place.y_low) * _boxes_in(walk, face * walk.pattern.axes.y.tile)
    return whole + _boxes_in(walk, face * _extent(walk.pattern.axes.y, last_y))


@triton.jit
def _boxes_in_window(walk: Walk, place: Place) -> tl.tensor:
    last_t = place.t_high - 1
    whole = (last_t - place.t_low) * _boxes_in_slab(walk, place, walk.pattern.axes.t.tile)
    return whole + _boxes_in_slab(walk, place, _extent(walk.pattern.axes.t, last_t))


@triton.jit
def _aligned_boxes(walk: Walk, place: Place) -> tl.tensor:
    """How many cover a run now depends on where it starts, so each is counted."""
    last = _enter(walk, place, place.t_high, place.y_low)
    boxes = _boxes_in(walk, last.end - last.position)
    for t in range(place.t_low, place.t_high):
        for y in range(place.y_low, place.y_high):
            run = _enter(walk, place, t, y)
            boxes += _boxes_in(walk, run.end - run.position)
    return boxes


@triton.jit
def locate_run(walk: Walk, program: tl.tensor) -> Block:
    """Blocks of text come first: they see every key, and would finish long after the rest if they started late."""
    is_text = program < walk.pattern.text_programs
    text_sequence, text_block = divide(program, walk.pattern.text_blocks)
    program, block = divide(tl.maximum(program - walk.pattern.text_programs, 0), walk.pattern.blocks_per_tile)
    program, x = divide(program, walk.pattern.axes.x.tiles)
    program, y = divide(program, walk.pattern.axes.y.tiles)
    program, t = divide(program, walk.pattern.axes.t.tiles)
    head, batch = divide(tl.where(is_text, text_sequence, program), walk.pattern.batches)

    window = walk.pattern.windows[0].to(tl.int64)
    if walk.pattern.per_head > 1:
        for rank in tl.static_range(1, walk.pattern.per_head):
            window = tl.where(head == rank, walk.pattern.windows[rank].to(tl.int64), window)
        head = _field(window, 0)
    t_low, t_high = _tiles_seen(walk.pattern.axes.t, t, _field(window, 1), walk.inverse)
    y_low, y_high = _tiles_seen(walk.pattern.axes.y, y, _field(window, 2), walk.inverse)
    x_low, x_high = _tiles_seen(walk.pattern.axes.x, x, _field(window, 3), walk.inverse)

    video = walk.pattern.axes.t.length * walk.pattern.axes.y.length * walk.pattern.axes.x.length
    own_end, visited_end = walk.pattern.own_end, walk.pattern.visited_end
    if walk.pattern.text_lengths.data is not None:
        keys_end = video + bounded_entry(walk.pattern.text_lengths, batch, 0, own_end - video)
        if walk.inverse:
            own_end = keys_end
        else:
            visited_end = keys_end
    block_rows: tl.constexpr = walk.warpgroups * walk.block_m
    place = Place(
        tl.where(is_text, video + text_block * block_rows, _tile_start(walk, t, y, x) + block * block_rows),
        tl.where(is_text, own_end, _tile_start(walk, t, y, x + 1)),
        t_low,
        tl.where(is_text, t_low, t_high),
        y_low,
        y_high,
        x_low,
        x_high,
        tl.where(is_text, 0, video),
        visited_end,
    )
    if walk.is_aligned:
        steps = _aligned_boxes(walk, place)
    else:
        steps = tl.where(is_text, 0, _boxes_in_window(walk, place)) + _boxes_in(walk, visited_end - place.last_run)
    return Block(batch, head, tl.where(place.first < place.end, steps, 0), place)


@triton.jit
def own_run(walk: Walk, block: Block, warpgroup: tl.constexpr, rows: tl.tensor) -> Box:
    return line(block.place.first + warpgroup * walk.block_m, block.place.end, rows)


@triton.jit
def _enter(walk: Walk, place: Place, t: tl.tensor, y: tl.tensor) -> Cursor:
    in_window = t < place.t_high
    first = tl.where(in_window, _tile_start(walk, t, y, place.x_low), place.last_run)
    end = tl.where(in_window, _tile_start(walk, t, y, place.x_high), place.last_run_end)
    return Cursor(t, y, first & -walk.block_n if walk.is_aligned else first, first, end)


@triton.jit
def first_run(walk: Walk, block: Block) -> Cursor:
    return _enter(walk, block.place, block.place.t_low, block.place.y_low)


@triton.jit
def next_run(walk: Walk, block: Block, cursor: Cursor) -> Cursor:
    # No branch: Triton does not prefetch through one.
    stays = cursor.position + walk.block_n < cursor.end
    wraps = cursor.y + 1 == block.place.y_high
    following = _enter(walk, block.place, cursor.t + wraps, tl.where(wraps, block.place.y_low, cursor.y + 1))
    return Cursor(
        tl.where(stays, cursor.t, following.t),
        tl.where(stays, cursor.y, following.y),
        tl.where(stays, cursor.position + walk.block_n, following.position),
        tl.where(stays, cursor.first, following.first),
        tl.where(stays, cursor.end, following.end),
    )


@triton.jit
def visited_run(walk: Walk, block: Block, cursor: Cursor, columns: tl.tensor) -> Box:
    return line(cursor.position, cursor.end, columns)


@triton.jit
def run_bounds(walk: Walk, block: Block, warpgroup: tl.constexpr, rows: tl.tensor) -> tl.tensor:
    """All of a tile's tokens see the same keys, so nothing reads this."""
    return rows


@triton.jit
def run_is_seen(walk: Walk, bounds: tl.tensor, cursor: Cursor) -> bool:
    return True


@triton.jit
def mask_run(walk: Walk, bounds: tl.tensor, cursor: Cursor, columns: tl.tensor, scores: tl.tensor) -> tl.tensor:
    """Only the boxes at a run's ends can stick out, so the others cost one branch."""
    if walk.is_aligned:
        if (cursor.position < cursor.first) | (cursor.position + walk.block_n > cursor.end):
            places = (cursor.position - cursor.first + columns).to(tl.uint32)  # a negative one wraps
            scores = masked((places < (cursor.end - cursor.first).to(tl.uint32))[None, :], scores)
    elif cursor.position + walk.block_n > cursor.end:
        scores = mask_past_edge(line(cursor.position, cursor.end, columns), scores)
    return scores


FUNCTIONS = locate_run, own_run, run_bounds, first_run, next_run, visited_run, run_is_seen, mask_run
