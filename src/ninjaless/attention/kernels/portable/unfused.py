"""Neighborhood attention's two products, each alone: a dense product per box, of which the window's part is kept."""

from __future__ import annotations

import triton
import triton.language as tl

from ninjaless.attention.kernels.arguments import Rows, Walk
from ninjaless.attention.kernels.portable.bias import add_bias, slots
from ninjaless.attention.kernels.portable.products import product, row_products
from ninjaless.attention.kernels.rows import load, store


@triton.jit
def window_scores(walk: Walk, query: Rows, key: Rows, bias: Rows, out: Rows) -> None:
    rows, columns = tl.arange(0, walk.block_m), tl.arange(0, walk.block_n)
    block = walk.locate(walk, tl.program_id(0))
    bounds = walk.row_bounds(walk, block, 0, rows)
    q = load(query, block.batch, block.head, walk.own(walk, block, 0, rows))
    cursor = walk.start(walk, block)
    for _ in range(block.steps):
        scores = row_products(q, load(key, block.batch, block.head, walk.visited(walk, block, cursor, columns)))
        if bias.data is not None:
            scores = add_bias(walk, block, bounds, cursor, columns, bias, scores)
        places, in_window = slots(walk, block, bounds, cursor, rows, columns, out)
        tl.store(places, scores.to(out.data.dtype.element_ty), in_window)
        cursor = walk.advance(walk, block, cursor)


@triton.jit
def window_sums(walk: Walk, weights: Rows, value: Rows, out: Rows) -> None:
    """Each query's weighted sum over its keys or, on an inverse walk, each key's over its queries."""
    rows, columns = tl.arange(0, walk.block_m), tl.arange(0, walk.block_n)
    block = walk.locate(walk, tl.program_id(0))
    bounds = walk.row_bounds(walk, block, 0, rows)
    total = tl.zeros([walk.block_m, out.padded_width], tl.float32)
    cursor = walk.start(walk, block)
    for _ in range(block.steps):
        places, in_window = slots(walk, block, bounds, cursor, rows, columns, weights)
        values = load(value, block.batch, block.head, walk.visited(walk, block, cursor, columns))
        total = product(tl.load(places, in_window, other=0.0), values, total)
        cursor = walk.advance(walk, block, cursor)
    store(out, block.batch, block.head, walk.own(walk, block, 0, rows), total)
