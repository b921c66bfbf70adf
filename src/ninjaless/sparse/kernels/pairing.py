"""From a `tables.Table` to its `Pairs`. Each tap's places are cut into chunks, and a block takes one chunk."""

import triton
import triton.language as tl

from ninjaless.sparse.kernels.hashing import EMPTY


@triton.jit
def own_chunk(neighbors: tl.tensor, rows: tl.tensor, chunks: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This block's tap's neighbours, and the first place and the end of its share."""
    length = tl.cdiv(rows, chunks)
    first = tl.program_id(0) % chunks * length
    return neighbors + (tl.program_id(0) // chunks).to(tl.int64) * rows, first, tl.minimum(first + length, rows)


@triton.jit
def count_pairs(
    neighbors: tl.tensor, counts: tl.tensor, rows: tl.tensor, chunks: tl.tensor, BLOCK: tl.constexpr
) -> None:
    neighbors, first, stop = own_chunk(neighbors, rows, chunks)
    count = tl.zeros((BLOCK,), tl.int32)
    for start in range(first, stop, BLOCK):
        place = start + tl.arange(0, BLOCK)
        count += (tl.load(neighbors + place, place < stop, other=EMPTY) != EMPTY).to(tl.int32)
    tl.store(counts + tl.program_id(0), tl.sum(count))


@triton.jit
def list_pairs(
    neighbors: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    starts: tl.tensor,
    rows: tl.tensor,
    chunks: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A block's pairs follow those of all earlier blocks, which are few enough for each to add up their counts."""
    block, listed = tl.program_id(0), tl.zeros((), tl.int64)
    for start in range(0, block, BLOCK):
        earlier = start + tl.arange(0, BLOCK)
        listed += tl.sum(tl.load(counts + earlier, earlier < block, other=0).to(tl.int64))
    tl.store(starts + block // chunks, listed, block % chunks == 0)

    neighbors, first, stop = own_chunk(neighbors, rows, chunks)
    for start in range(first, stop, BLOCK):
        place = start + tl.arange(0, BLOCK)
        neighbor = tl.load(neighbors + place, place < stop, other=EMPTY)
        is_pair = neighbor != EMPTY
        pair = listed + tl.cumsum(is_pair.to(tl.int32), 0) - 1
        tl.store(sources + pair, neighbor, is_pair)
        tl.store(targets + pair, tl.load(order + place, is_pair), is_pair)
        listed += tl.sum(is_pair.to(tl.int32))
    tl.store(starts + block // chunks + 1, listed, block == tl.num_programs(0) - 1)
