"""Listing the highest scores of each row without sorting them: bisection finds the lowest that is still chosen."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def _ranks(scores: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats, in which the two zeros are equal and NaN comes last."""
    bits: tl.constexpr = scores.dtype.primitive_bitwidth
    highest: tl.constexpr = 2 ** (bits - 1) - 1
    signed = scores.to(tl.int16 if bits == 16 else tl.int32, bitcast=True).to(tl.int32)
    return tl.where(scores != scores, highest, tl.where(signed < 0, -(signed & highest), signed))


@triton.jit
def choose_blocks(
    scores: tl.tensor, lists: tl.tensor, counts: tl.tensor, blocks: tl.tensor, width: tl.tensor, room: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, room)
    exists = columns < blocks
    ours = tl.load(scores + row * blocks + columns, exists, other=0)
    if ours.dtype.is_int():  # a map
        is_above, is_tied = ours != 0, columns < 0
    else:
        bits: tl.constexpr = ours.dtype.primitive_bitwidth
        ranks = tl.where(exists, _ranks(ours), -(2 ** (bits - 1)))
        lowest = tl.where(tl.sum((ranks >= 0).to(tl.int32)) >= width, 0, -(2 ** (bits - 1)))
        for done in range(1, bits):
            tried = lowest + (1 << (bits - 1 - done))
            lowest = tl.where(tl.sum((ranks >= tried).to(tl.int32)) >= width, tried, lowest)
        is_above, is_tied = ranks > lowest, ranks == lowest
    # One scan counts both kinds, in 16 bits each.
    both = is_above.to(tl.uint32) + (is_tied.to(tl.uint32) << 16)
    so_far, above = tl.cumsum(both, 0), tl.sum(is_above.to(tl.int32))
    ties = (so_far >> 16).to(tl.int32)
    place = (so_far & 0xFFFF).to(tl.int32) + tl.minimum(ties, width - above) - 1
    tl.store(lists + row * width + place, columns, is_above | (is_tied & (ties <= width - above)))
    count = above if ours.dtype.is_int() else width
    tl.store(lists + row * width + columns, -1, (columns >= count) & (columns < width))
    tl.store(counts + row, count)
