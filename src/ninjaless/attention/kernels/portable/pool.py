"""Between the tokens of a block and one row that stands for them. A program takes a block.

Heads, blocks and a block's tokens are the three token axes of `Rows`.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ninjaless.attention.kernels.arguments import Rows, Table, Triple
from ninjaless.attention.kernels.division import divide
from ninjaless.attention.kernels.rows import Box, load, store
from ninjaless.attention.kernels.tables import entry
from ninjaless.runtime.arguments import Divisor


class Grid(NamedTuple):
    heads: Divisor
    blocks: Divisor
    size: tl.tensor
    at_once: tl.constexpr  # tokens


@triton.jit
def _locate_pool(grid: Grid) -> tl.tuple:
    rest, block = divide(tl.program_id(0), grid.blocks)
    batch, head = divide(rest, grid.heads)
    return batch, head, block


@triton.jit
def _pooled_tokens(grid: Grid, head: tl.tensor, block: tl.tensor, first: tl.tensor, count: tl.constexpr) -> Box:
    index = tl.arange(0, count)
    return Box(Triple(head, block, first), Triple(0, 0, index), index < grid.size - first, Triple(1, 1, 1))


@triton.jit
def pool_blocks(grid: Grid, tokens: Rows, weights: Rows, sizes: Table, out: Rows) -> None:
    batch, head, block = _locate_pool(grid)
    size = 1.0 if sizes.data is None else entry(sizes, block, 0).to(tl.float32)
    totals = tl.zeros([grid.at_once, out.padded_width], tl.float32)
    for first in range(0, grid.size, grid.at_once):
        box = _pooled_tokens(grid, head, block, first, grid.at_once)
        terms = load(tokens, batch, 0, box).to(tl.float32)
        if weights.data is not None:
            terms *= load(weights, batch, 0, box)
        totals += terms
    total = tl.sum(totals, 0)[None, :]
    if sizes.data is not None:
        total = tl.div_rn(total, size)
    store(out, batch, 0, _pooled_tokens(grid, head, block, 0, 1), total)


@triton.jit
def spread_rows(grid: Grid, rows: Rows, weights: Rows, base: Rows, out: Rows) -> None:
    batch, head, block = _locate_pool(grid)
    row = load(rows, batch, 0, _pooled_tokens(grid, head, block, 0, 1)).to(tl.float32)
    for first in range(0, grid.size, grid.at_once):
        box = _pooled_tokens(grid, head, block, first, grid.at_once)
        result = tl.broadcast_to(row, [grid.at_once, out.padded_width])
        if weights.data is not None:
            result *= load(weights, batch, 0, box)
        if base.data is not None:
            result += load(base, batch, 0, box)
        store(out, batch, 0, box, result)
