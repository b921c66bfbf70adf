"""Reading users' lengths, offsets and page numbers. Whatever those hold, no address that follows is out of bounds."""

from __future__ import annotations

import triton
import triton.language as tl

from ninjaless.attention.kernels.arguments import AdditionalKeys, Table


@triton.jit
def entry(table: Table, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return tl.load(table.data + (row * table.row + column * table.column))


@triton.jit
def bounded_entry(table: Table, row: tl.tensor, column: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(entry(table, row, column), 0), most).to(tl.int32)


@triton.jit
def length_of(lengths: Table, sample: tl.tensor, most: tl.tensor) -> tl.tensor:
    """All of `most` if there is no table."""
    if lengths.data is None:
        return most
    else:
        return bounded_entry(lengths, sample, 0, most)


@triton.jit
def additional_count(additional: AdditionalKeys, batch: tl.tensor) -> tl.tensor:
    return length_of(additional.lengths, batch, additional.length)
