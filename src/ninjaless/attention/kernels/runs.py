"""The walk of sliding tile attention: over runs of consecutive tokens.

In tile order a line of tiles along x is one run, so a window is a run for each (t, y), and the text is one more.
A block of text has only that last run, which then starts at the first token.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ninjaless.attention.kernels.rows import Box, Triple, line
from ninjaless.attention.kernels.window import Divisor, divide, partners


class Axis(NamedTuple):
    length: tl.tensor
    tile: tl.tensor
    tiles: Divisor


class Runs(NamedTuple):
    tiled: tl.constexpr
    inverse: tl.constexpr
    rows: tl.constexpr
    columns: tl.constexpr
    parts: tl.constexpr
    stages: tl.constexpr
    axes: Triple
    windows: tuple[
        tl.tensor, ...
    ]  # (head, t, y, x) in 16-bit fields, longest first; one entry serves all heads in order
    per_head: tl.constexpr  # how many entries there are
    batches: Divisor
    blocks_per_tile: Divisor
    text_blocks: Divisor
    text_programs: tl.tensor
    own_end: tl.tensor
    visited_end: tl.tensor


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


class Block(NamedTuple):
    batch: tl.tensor
    head: tl.tensor
    steps: tl.tensor
    place: Place


class Cursor(NamedTuple):
    t: tl.tensor
    y: tl.tensor
    position: tl.tensor
    end: tl.tensor


@triton.jit
def _before(axis: Axis, tile: tl.tensor) -> tl.tensor:
    return tl.minimum(tile * axis.tile, axis.length)


@triton.jit
def _extent(axis: Axis, tile: tl.tensor) -> tl.tensor:
    return tl.minimum(axis.tile, axis.length - tile * axis.tile)


@triton.jit
def _tile_start(walk: Runs, t: tl.tensor, y: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Tiles at the far edges are smaller, and are stored with no padding."""
    within_slab = _before(walk.axes.y, y) * walk.axes.x.length + _extent(walk.axes.y, y) * _before(walk.axes.x, x)
    return _before(walk.axes.t, t) * walk.axes.y.length * walk.axes.x.length + _extent(walk.axes.t, t) * within_slab


@triton.jit
def _field(entry: tl.tensor, index: tl.constexpr) -> tl.tensor:
    return (entry >> (16 * index)).to(tl.uint16).to(tl.int32)


@triton.jit
def _tiles_seen(axis: Axis, tile: tl.tensor, window: tl.tensor, inverse: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return partners(tile, axis.tiles.value, window, Divisor(1, None, None), False, inverse)


@triton.jit
def _boxes_in(walk: Runs, tokens: tl.tensor) -> tl.tensor:
    return (tokens + (walk.columns - 1)) // walk.columns


@triton.jit
def _boxes_in_slab(walk: Runs, place: Place, depth: tl.tensor) -> tl.tensor:
    face = depth * (_before(walk.axes.x, place.x_high) - _before(walk.axes.x, place.x_low))
    last_y = place.y_high - 1
    whole = (last_y - place.y_low) * _boxes_in(walk, face * walk.axes.y.tile)
    return whole + _boxes_in(walk, face * _extent(walk.axes.y, last_y))


@triton.jit
def _boxes_in_window(walk: Runs, place: Place) -> tl.tensor:
    last_t = place.t_high - 1
    whole = (last_t - place.t_low) * _boxes_in_slab(walk, place, walk.axes.t.tile)
    return whole + _boxes_in_slab(walk, place, _extent(walk.axes.t, last_t))


@triton.jit
def locate_run(walk: Runs, program: tl.tensor) -> Block:
    """Blocks of text come first: they see every key, and would finish long after the rest if they started late."""
    is_text = program < walk.text_programs
    text_sequence, text_block = divide(program, walk.text_blocks)
    program, block = divide(tl.maximum(program - walk.text_programs, 0), walk.blocks_per_tile)
    program, x = divide(program, walk.axes.x.tiles)
    program, y = divide(program, walk.axes.y.tiles)
    program, t = divide(program, walk.axes.t.tiles)
    head, batch = divide(tl.where(is_text, text_sequence, program), walk.batches)

    window = walk.windows[0].to(tl.int64)
    if walk.per_head > 1:
        for rank in tl.static_range(1, walk.per_head):
            window = tl.where(head == rank, walk.windows[rank].to(tl.int64), window)
        head = _field(window, 0)
    t_low, t_high = _tiles_seen(walk.axes.t, t, _field(window, 1), walk.inverse)
    y_low, y_high = _tiles_seen(walk.axes.y, y, _field(window, 2), walk.inverse)
    x_low, x_high = _tiles_seen(walk.axes.x, x, _field(window, 3), walk.inverse)

    video = walk.axes.t.length * walk.axes.y.length * walk.axes.x.length
    block_rows: tl.constexpr = walk.parts * walk.rows
    place = Place(
        tl.where(is_text, video + text_block * block_rows, _tile_start(walk, t, y, x) + block * block_rows),
        tl.where(is_text, walk.own_end, _tile_start(walk, t, y, x + 1)),
        t_low,
        tl.where(is_text, t_low, t_high),
        y_low,
        y_high,
        x_low,
        x_high,
        tl.where(is_text, 0, video),
    )
    steps = tl.where(is_text, 0, _boxes_in_window(walk, place)) + _boxes_in(walk, walk.visited_end - place.last_run)
    return Block(batch, head, tl.where(place.first < place.end, steps, 0), place)


@triton.jit
def own_run(walk: Runs, block: Block, part: tl.constexpr, rows: tl.tensor) -> Box:
    return line(block.place.first + part * walk.rows, block.place.end, rows)


@triton.jit
def _enter(walk: Runs, place: Place, t: tl.tensor, y: tl.tensor) -> Cursor:
    in_window = t < place.t_high
    position = tl.where(in_window, _tile_start(walk, t, y, place.x_low), place.last_run)
    return Cursor(t, y, position, tl.where(in_window, _tile_start(walk, t, y, place.x_high), walk.visited_end))


@triton.jit
def first_run(walk: Runs, block: Block) -> Cursor:
    return _enter(walk, block.place, block.place.t_low, block.place.y_low)


@triton.jit
def next_run(walk: Runs, block: Block, cursor: Cursor) -> Cursor:
    # No branch: Triton does not prefetch through one.
    stays = cursor.position + walk.columns < cursor.end
    wraps = cursor.y + 1 == block.place.y_high
    following = _enter(walk, block.place, cursor.t + wraps, tl.where(wraps, block.place.y_low, cursor.y + 1))
    return Cursor(
        tl.where(stays, cursor.t, following.t),
        tl.where(stays, cursor.y, following.y),
        tl.where(stays, cursor.position + walk.columns, following.position),
        tl.where(stays, cursor.end, following.end),
    )


@triton.jit
def visited_run(cursor: Cursor, columns: tl.tensor) -> Box:
    return line(cursor.position, cursor.end, columns)
