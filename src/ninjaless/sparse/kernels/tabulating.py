"""From a hash table to a `tables.Table`: find each row's neighbours, and after a sort, put them in their places."""

import triton
import triton.language as tl

from ninjaless.sparse.kernels.hashing import EMPTY, joined, row_of
from ninjaless.sparse.maps import tables

MASK_BITS, BAND = tl.constexpr(tables.MASK_BITS), tl.constexpr(tables.BAND)


@triton.jit
def look_up(
    targets: tl.tensor,
    stencil: tl.tensor,
    coordinates: tl.tensor,
    slots: tl.tensor,
    found: tl.tensor,
    keys: tl.tensor,
    rows: tl.tensor,
    last_slot: tl.tensor,
    taps: tl.tensor,
    stride_x: tl.tensor,
    stride_y: tl.tensor,
    stride_z: tl.tensor,
    REVERSE: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """For each target and tap, the row at `target * stride + offset`, or at `(target - offset) / stride` if REVERSE.

    `stencil` holds each tap's offset, then each bit's significance.
    """
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    own = targets + 4 * tl.minimum(row, rows - 1)[:, None]
    bit, taps_per_bit = tl.arange(0, BITS)[None, :], tl.cdiv(taps, MASK_BITS)
    is_used = tl.zeros((ROWS, BITS), tl.int32)
    for member in range(taps_per_bit):
        tap = bit * taps_per_bit + member
        exists = (tap < taps) & (row < rows)[:, None]
        offset = stencil + 3 * tl.minimum(tap, taps - 1)
        x, x_is_whole = stepped(tl.load(own + 1), tl.load(offset), stride_x, REVERSE)
        y, y_is_whole = stepped(tl.load(own + 2), tl.load(offset + 1), stride_y, REVERSE)
        z, z_is_whole = stepped(tl.load(own + 3), tl.load(offset + 2), stride_z, REVERSE)
        wanted = exists & x_is_whole & y_is_whole & z_is_whole
        neighbor = row_of(joined(tl.load(own), x), joined(y, z), wanted, coordinates, slots, last_slot)
        tl.store(found + row[:, None] * taps + tap, neighbor, exists)
        is_used |= (neighbor != EMPTY).to(tl.int32)

    key = tl.sum(is_used << tl.load(stencil + 3 * taps + bit, bit * taps_per_bit < taps, other=0), 1)
    for level in tl.static_range(5):  # its place in the Gray code, where adjacent masks differ least
        key ^= key >> 2**level
    tl.store(keys + row, key, row < rows)


@triton.jit
def stepped(
    position: tl.tensor, offset: tl.tensor, stride: tl.tensor, REVERSE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where a tap leads on one axis, and whether that is a whole cell."""
    if REVERSE:
        cell = (position - offset) // stride
        return cell, cell * stride == position - offset
    else:
        cell = position * stride + offset
        return cell, cell == cell


@triton.jit
def arrange(
    found: tl.tensor, order: tl.tensor, neighbors: tl.tensor, masks: tl.tensor, rows: tl.tensor, taps: tl.tensor
) -> None:
    """A block takes one band of places."""
    place = tl.program_id(0).to(tl.int64) * BAND + tl.arange(0, BAND)[:, None]
    row = tl.load(order + place, place < rows, other=0)
    bit, taps_per_bit = tl.arange(0, 32), tl.cdiv(taps, MASK_BITS)
    is_used = tl.zeros((BAND, 32), tl.int32)
    for member in range(taps_per_bit):
        tap = (bit * taps_per_bit + member)[None, :]
        exists = (place < rows) & (tap < taps)
        neighbor = tl.load(found + row * taps + tap, exists, other=EMPTY)
        tl.store(neighbors + tap.to(tl.int64) * rows + place, neighbor, exists)
        is_used |= (neighbor != EMPTY).to(tl.int32)
    tl.store(masks + tl.program_id(0), tl.sum(tl.max(is_used, 0) << bit))
