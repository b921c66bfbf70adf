"""A pattern and a tile, as the arguments of a kernel's walk."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ninjaless.attention import tiling
from ninjaless.attention.geometry import Axis, Neighborhood, Pattern, SlidingTiles, Triple
from ninjaless.attention.kernels import boxes, rows, runs
from ninjaless.attention.kernels.window import Divisor
from ninjaless.attention.tiling import Tile
from ninjaless.runtime.arguments import Constant, Integer, Operand, ceil_div

ONE = Divisor(Constant(1), None, None)


class Walk(NamedTuple):
    argument: Any
    programs: int
    own_box: Triple
    visited_box: Triple


def divisor(value: int) -> Divisor:
    value = max(value, 1)
    shift = (value - 1).bit_length()
    reciprocal = ceil_div(1 << (31 + shift), value)  # exact for dividends under 2 ** 31
    return Divisor(value, reciprocal - (1 << 32), shift)  # the same 32 bits, as a signed integer


def divisor_or_one(value: int) -> Divisor:
    """For what a model fixes, such as a stride: the common case of 1 is worth a kernel of its own."""
    return ONE if value == 1 else divisor(value)


def walk(pattern: Pattern, tile: Tile, query: Operand, *, inverse: bool = False) -> Walk:
    if isinstance(pattern, SlidingTiles):
        return _runs(pattern, tile, query, inverse)
    # A small window streams through memory once, best in storage order. A large one lives on what L2 keeps of its head.
    heads_adjoin = pattern.volume < tiling.SMALL_WINDOW and query.live_strides[-2] <= min(query.strides[1:-2])
    return box_walk(pattern, tile, query, inverse=inverse, heads_fastest=heads_adjoin)


def _header(tile: Tile, *, tiled: bool, inverse: bool) -> dict[str, Any]:
    sizes = {name: Constant(getattr(tile, name)) for name in ("rows", "columns", "parts", "stages")}
    return {"tiled": Constant(tiled), "inverse": Constant(inverse), **sizes}


def box_walk(pattern: Neighborhood, tile: Tile, query: Operand, *, inverse: bool, heads_fastest: bool) -> Walk:
    batch, heads = query.shape[0], query.shape[-2]
    shapes = tiling.box_shapes(pattern, tile, inverse)
    programs, ever_whole, axes = batch * heads, True, []
    for index, axis in enumerate(tiling.three_axes(pattern)):
        owned = shapes.own[index] * shapes.parts[index]
        blocks = ceil_div(axis.group_size(), owned)
        programs *= blocks * axis.dilation
        ever_whole &= 2 * axis.kernel - axis.reach(shapes.own[index]) >= shapes.visited[index]
        is_padding = index < 3 - len(pattern.axes)
        axes.append(_axis(axis, None if is_padding else blocks, shapes, index, inverse))
    inner, outer = (divisor(heads), ONE) if heads_fastest else (ONE, divisor(heads))
    argument = boxes.Boxes(
        **_header(tile, tiled=False, inverse=inverse),
        ever_whole=Constant(ever_whole),
        axes=rows.Triple(*axes),
        inner_heads=inner,
        outer_heads=outer,
    )
    return Walk(argument, programs, shapes.own, shapes.visited)


def _axis(axis: Axis, blocks: int | None, shapes: tiling.BoxShapes, index: int, inverse: bool) -> boxes.Axis:
    """With no `blocks` the axis is padding: all of it is constant, and compiles to nothing."""
    own, visited = (
        boxes.Side(Constant(box[index]), Constant(math.prod(box[index + 1 :]))) for box in (shapes.own, shapes.visited)
    )
    return boxes.Axis(
        length=axis.length if blocks else Constant(1),
        kernel=axis.kernel if blocks else Constant(1),
        stride=divisor_or_one(axis.stride),
        dilation=divisor_or_one(axis.dilation),
        causal=Constant(axis.causal),
        inverse=Constant(inverse),
        blocks=divisor(blocks) if blocks else ONE,
        parts=Constant(shapes.parts[index]),
        own=own,
        visited=visited,
        single=Constant(
            tiling.one_box_suffices(axis, shapes.own[index] * shapes.parts[index], shapes.visited[index], inverse)
        ),
    )


def _runs(pattern: SlidingTiles, tile: Tile, query: Operand, inverse: bool) -> Walk:
    batch, length, heads, _ = query.shape
    block_rows = tile.parts * tile.rows
    blocks_per_tile = ceil_div(math.prod(map(min, pattern.tile, pattern.canvas)), block_rows)
    key_count = pattern.video_length + pattern.text_length
    own_end, visited_end = (key_count, length) if inverse else (length, key_count)
    text_blocks = ceil_div(own_end - pattern.video_length, block_rows)
    axes = (
        runs.Axis(extent, min(side, extent), divisor(tiles))
        for extent, side, tiles in zip(pattern.canvas, pattern.tile, pattern.grid, strict=True)
    )
    windows = _packed_windows(pattern)
    argument = runs.Runs(
        **_header(tile, tiled=True, inverse=inverse),
        axes=rows.Triple(*axes),
        windows=windows,
        per_head=Constant(len(windows)),
        batches=divisor(batch),
        blocks_per_tile=divisor(blocks_per_tile),
        text_blocks=divisor(text_blocks),
        text_programs=batch * heads * text_blocks,
        own_end=own_end,
        visited_end=visited_end,
    )
    programs = batch * heads * (text_blocks + math.prod(pattern.grid) * blocks_per_tile)
    return Walk(argument, programs, (1, 1, tile.rows), (1, 1, tile.columns))


def _packed_windows(pattern: SlidingTiles) -> tuple[Integer, ...]:
    """Windows travel as kernel parameters: a table on the GPU would cost a copy, which a CUDA graph cannot hold."""
    entries = [(head, *pattern.tiles_seen(window)) for head, window in enumerate(pattern.windows)]
    entries.sort(key=lambda entry: -math.prod(entry[1:]))
    return tuple(Integer(sum(field << 16 * i for i, field in enumerate(entry)), wide=True) for entry in entries)
