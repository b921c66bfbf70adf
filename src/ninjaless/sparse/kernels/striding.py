"""The cells of a coarser grid, as their numbers within a box, so that one sort of integers can drop the repeats.

A number takes one int32 word or two. That is an argument, so that a larger scan compiles nothing.
"""

import triton
import triton.language as tl

from ninjaless.sparse.kernels.hashing import joined


@triton.jit
def reader(
    position: tl.tensor, candidate: tl.tensor, start: tl.tensor, span: tl.tensor, stride: tl.tensor, extent: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """On one axis, where cell i of the box reads `span` positions from `start + i * stride` on.

    Returns what is left of `candidate` for the next axis, one cell that may read `position`, and whether it does.
    """
    distance, choices = position.to(tl.int64) - start, tl.cdiv(span, stride)
    cell = distance // stride - candidate % choices
    return (
        candidate // choices,
        cell,
        (distance >= 0) & (distance - cell * stride < span) & (cell >= 0) & (cell < extent),
    )


@triton.jit
def number_readers(
    coordinates: tl.tensor,
    numbers: tl.tensor,
    rows: tl.tensor,
    candidates: tl.tensor,
    words: tl.tensor,
    start_x: tl.tensor,
    start_y: tl.tensor,
    start_z: tl.tensor,
    span_x: tl.tensor,
    span_y: tl.tensor,
    span_z: tl.tensor,
    stride_x: tl.tensor,
    stride_y: tl.tensor,
    stride_z: tl.tensor,
    extent_x: tl.tensor,
    extent_y: tl.tensor,
    extent_z: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """For each row, the cells that read it. A candidate that does not, and one extra at the end, get -1."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row, candidate = index // candidates, index % candidates
    own = coordinates + 4 * tl.minimum(row, rows - 1)
    candidate, x, x_reads = reader(tl.load(own + 1), candidate, start_x, span_x, stride_x, extent_x)
    candidate, y, y_reads = reader(tl.load(own + 2), candidate, start_y, span_y, stride_y, extent_y)
    candidate, z, z_reads = reader(tl.load(own + 3), candidate, start_z, span_z, stride_z, extent_z)
    number = ((tl.load(own).to(tl.int64) * extent_x + x) * extent_y + y) * extent_z + z
    number = tl.where((row < rows) & x_reads & y_reads & z_reads, number, -1)
    exists = index <= rows * candidates
    tl.store(numbers + index * words, number.to(tl.int32), exists)
    tl.store(numbers + index * words + 1, (number >> 32).to(tl.int32), exists & (words == 2))


@triton.jit
def numbered_cells(
    numbers: tl.tensor,
    coordinates: tl.tensor,
    rows: tl.tensor,
    words: tl.tensor,
    low_x: tl.tensor,
    low_y: tl.tensor,
    low_z: tl.tensor,
    extent_x: tl.tensor,
    extent_y: tl.tensor,
    extent_z: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """`numbers` are sorted, so the first is the -1."""
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    at, exists = numbers + (row + 1) * words, row < rows
    number = joined(tl.load(at, exists, other=0), tl.load(at + 1, exists & (words == 2), other=0))
    cell = coordinates + 4 * row
    tl.store(cell + 3, (number % extent_z).to(tl.int32) + low_z, exists)
    tl.store(cell + 2, (number // extent_z % extent_y).to(tl.int32) + low_y, exists)
    tl.store(cell + 1, (number // extent_z // extent_y % extent_x).to(tl.int32) + low_x, exists)
    tl.store(cell, (number // extent_z // extent_y // extent_x).to(tl.int32), exists)
