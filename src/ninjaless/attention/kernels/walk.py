"""One interface to both walks. Each `if walk.tiled` is settled when the kernel is compiled.

    block = locate(walk, program)
    cursor = start(walk, block)
    for _ in range(block.steps):
        ... own(...) against visited(...), then hide(...)
        cursor = advance(walk, block, cursor)

A block owns queries and visits keys, or, in an inverse walk, owns keys and visits the queries that see them.

`rows` and `columns` number the tokens of the own and the visited box. Callers pass them in because Gluon must give them
a layout; the rest serves Triton and Gluon alike.
"""

from __future__ import annotations

from typing import TypeAlias

import triton
import triton.language as tl

from ninjaless.attention.kernels import boxes, runs
from ninjaless.attention.kernels.rows import Box

Walk: TypeAlias = tl.tuple  # boxes.Boxes or runs.Runs
Block: TypeAlias = tl.tuple  # a batch, a head and a count of steps, then what only its own walk reads


@triton.jit
def locate(walk: Walk, program: tl.tensor) -> Block:
    return runs.locate_run(walk, program) if walk.tiled else boxes.locate_box(walk, program)


@triton.jit
def own(walk: Walk, block: Block, part: tl.constexpr, rows: tl.tensor) -> Box:
    return runs.own_run(walk, block, part, rows) if walk.tiled else boxes.own_box(walk, block, part, rows)


@triton.jit
def look(walk: Walk, block: Block, part: tl.constexpr, rows: tl.tensor) -> tl.tuple:
    """Whatever `hide` needs to know of the own tokens."""
    return rows if walk.tiled else boxes.sights(walk, block, part, rows)


@triton.jit
def start(walk: Walk, block: Block) -> tl.tuple:
    return runs.first_run(walk, block) if walk.tiled else boxes.first_box(block)


@triton.jit
def advance(walk: Walk, block: Block, cursor: tl.tuple) -> tl.tuple:
    return runs.next_run(walk, block, cursor) if walk.tiled else boxes.next_box(walk, block, cursor)


@triton.jit
def visited(walk: Walk, block: Block, cursor: tl.tuple, columns: tl.tensor) -> Box:
    return runs.visited_run(cursor, columns) if walk.tiled else boxes.visited_box(walk, block, cursor, columns)


@triton.jit
def is_seen(walk: Walk, sight: tl.tuple, cursor: tl.tuple) -> tl.tensor:
    """Whether this part of the block sees any of the box. The block visits what any of its parts sees."""
    return True if walk.tiled else boxes.box_is_seen(walk, sight, cursor)


@triton.jit
def hide_past_edge(box: Box, scores: tl.tensor) -> tl.tensor:
    return tl.where(box.real[None, :], scores, float("-inf"))


@triton.jit
def hide(walk: Walk, sight: tl.tuple, cursor: tl.tuple, columns: tl.tensor, scores: tl.tensor) -> tl.tensor:
    """Set the scores of hidden pairs to minus infinity. A box that all rows see whole costs one branch."""
    if walk.tiled:
        if cursor.position + walk.columns > cursor.end:
            scores = hide_past_edge(runs.visited_run(cursor, columns), scores)
    else:
        scores = boxes.hide_in_box(walk, sight, cursor, columns, scores)
    return scores
