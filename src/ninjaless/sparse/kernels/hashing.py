"""A hash table from coordinates to rows, with linear probing.

A slot holds only a row, or EMPTY. Probes compare the coordinates themselves, so no range is lost to packing a key.
"""

import triton
import triton.language as tl

from ninjaless.sparse import tables

EMPTY = tl.constexpr(-1)
MASK_BITS = tl.constexpr(tables.MASK_BITS)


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
def insert(
    coordinates: tl.tensor, slots: tl.tensor, rows: tl.tensor, last_slot: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """The entry after the last slot stays EMPTY unless a voxel is there twice."""
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    pending = row < rows
    front, back = voxel_at(coordinates, row, pending)
    slot = first_slot(front, back, last_slot)
    while tl.max(pending.to(tl.int32)) > 0:
        # There is no mask: a finished row expects a value that no slot holds.
        holder = tl.atomic_cas(slots + slot, tl.where(pending, EMPTY, EMPTY - 1), row, sem="relaxed")
        pending &= holder != EMPTY
        held_front, held_back = voxel_at(coordinates, holder, pending)
        is_twin = pending & (held_front == front) & (held_back == back)
        tl.store(slots + last_slot + 1 + tl.zeros_like(row), 0, is_twin)
        pending &= ~is_twin
        slot = (slot + 1) & last_slot


@triton.jit
def look_up(
    targets: tl.tensor,
    offsets: tl.tensor,
    coordinates: tl.tensor,
    slots: tl.tensor,
    neighbors: tl.tensor,
    keys: tl.tensor,
    rows: tl.tensor,
    last_slot: tl.tensor,
    taps: tl.tensor,
    stride_x: tl.tensor,
    stride_y: tl.tensor,
    stride_z: tl.tensor,
    DIVIDES: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """For each target and tap, the row at `target * stride + offset`, or at `(target - offset) / stride` if DIVIDES."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    own = targets + 4 * tl.minimum(row, rows - 1)[None, :]
    bit, taps_per_bit = tl.arange(0, BITS)[:, None], tl.cdiv(taps, MASK_BITS)
    mask = tl.zeros((ROWS,), tl.int32)
    for member in range(taps_per_bit):
        tap = bit * taps_per_bit + member
        exists = (tap < taps) & (row < rows)[None, :]
        offset = offsets + 3 * tl.minimum(tap, taps - 1)
        x, x_is_whole = stepped(tl.load(own + 1), tl.load(offset), stride_x, DIVIDES)
        y, y_is_whole = stepped(tl.load(own + 2), tl.load(offset + 1), stride_y, DIVIDES)
        z, z_is_whole = stepped(tl.load(own + 3), tl.load(offset + 2), stride_z, DIVIDES)
        front, back = joined(tl.load(own), x), joined(y, z)

        pending = exists & x_is_whole & y_is_whole & z_is_whole
        slot, found = first_slot(front, back, last_slot), tl.full((BITS, ROWS), EMPTY, tl.int32)
        while tl.max(pending.to(tl.int32)) > 0:
            holder = tl.load(slots + slot, pending, other=EMPTY)
            held_front, held_back = voxel_at(coordinates, holder, holder != EMPTY)
            is_it = (holder != EMPTY) & (held_front == front) & (held_back == back)
            found = tl.where(is_it, holder, found)
            pending = (holder != EMPTY) & ~is_it
            slot = (slot + 1) & last_slot
        tl.store(neighbors + tap.to(tl.int64) * rows + row[None, :], found, exists)
        mask |= tl.sum((found != EMPTY).to(tl.int32) << bit, 0)

    for level in tl.static_range(5):  # the mask's place in the Gray code
        mask ^= mask >> 2**level
    tl.store(keys + row, mask, row < rows)


@triton.jit
def stepped(
    position: tl.tensor, offset: tl.tensor, stride: tl.tensor, DIVIDES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where a tap leads on one axis, and whether that is a whole cell."""
    if DIVIDES:
        cell = (position - offset) // stride
        return cell, cell * stride == position - offset
    else:
        cell = position * stride + offset
        return cell, cell == cell
