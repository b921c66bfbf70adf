"""A hash table from coordinates to rows, with linear probing.

A slot holds only a row, or EMPTY. Probes compare the coordinates themselves, so no range is lost to packing a key.
"""

import triton
import triton.language as tl

EMPTY = tl.constexpr(-1)


@triton.jit
def voxel_at(coordinates: tl.tensor, row: tl.tensor, wanted: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A row's four int32 coordinates, as two int64 words."""
    words = coordinates.to(tl.pointer_type(tl.int64)) + 2 * row.to(tl.int64)
    return tl.load(words, wanted, other=0), tl.load(words + 1, wanted, other=0)


@triton.jit
def joined(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return low.to(tl.uint32, bitcast=True).to(tl.int64) | (high.to(tl.int64) << 32)


@triton.jit
def first_slot(front: tl.tensor, back: tl.tensor, last_slot: tl.tensor) -> tl.tensor:
    mixed = front * 0x2545F4914F6CDD1D + back
    mixed = (mixed ^ (mixed >> 29)) * 0x5851F42D4C957F2D
    return (mixed >> 32).to(tl.int32) & last_slot


@triton.jit
def widen_bounds(bounds: tl.tensor, coordinates: tl.tensor, row: tl.tensor) -> None:
    """Stores each column's min + 2**31 and 2**31 - 1 - max, so that both are unsigned minima that start at EMPTY."""
    column, minima = tl.arange(0, 4), bounds.to(tl.pointer_type(tl.uint32))
    values = tl.load(coordinates + 4 * row[:, None] + column[None, :])
    tl.atomic_min(minima + column, (~tl.min(values, 0) ^ 0x7FFFFFFF).to(tl.uint32, bitcast=True), sem="relaxed")
    tl.atomic_min(minima + 4 + column, (tl.max(values, 0) ^ 0x7FFFFFFF).to(tl.uint32, bitcast=True), sem="relaxed")


@triton.jit
def insert(
    coordinates: tl.tensor, slots: tl.tensor, rows: tl.tensor, last_slot: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Nine entries follow the last slot. Eight learn the bounds, and one stays EMPTY unless a voxel is there twice."""
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    widen_bounds(slots + last_slot + 1, coordinates, tl.minimum(row, rows - 1))
    pending = row < rows
    front, back = voxel_at(coordinates, row, pending)
    slot = first_slot(front, back, last_slot)
    while tl.max(pending.to(tl.int32)) > 0:
        # There is no mask: a finished row expects a value that no slot holds.
        holder = tl.atomic_cas(slots + slot, tl.where(pending, EMPTY, EMPTY - 1), row, sem="relaxed")
        pending &= holder != EMPTY
        held_front, held_back = voxel_at(coordinates, holder, pending)
        is_twin = pending & (held_front == front) & (held_back == back)
        tl.store(slots + last_slot + 9 + tl.zeros_like(row), 0, is_twin)
        pending &= ~is_twin
        slot = (slot + 1) & last_slot


@triton.jit
def row_of(
    front: tl.tensor,
    back: tl.tensor,
    pending: tl.tensor,
    coordinates: tl.tensor,
    slots: tl.tensor,
    last_slot: tl.tensor,
) -> tl.tensor:
    """The row that has these coordinates, or EMPTY. Only those that are `pending` are sought."""
    slot, row = first_slot(front, back, last_slot), tl.full(pending.shape, EMPTY, tl.int32)
    while tl.max(pending.to(tl.int32)) > 0:
        holder = tl.load(slots + slot, pending, other=EMPTY)
        held_front, held_back = voxel_at(coordinates, holder, holder != EMPTY)
        is_it = (holder != EMPTY) & (held_front == front) & (held_back == back)
        row = tl.where(is_it, holder, row)
        pending = (holder != EMPTY) & ~is_it
        slot = (slot + 1) & last_slot
    return row
