"""Implicit GEMMs: each block gathers rows straight into the tensor cores, and each output is written once."""

import triton
import triton.language as tl

from ninjaless.sparse.kernels.tabulating import BAND


@triton.jit
def lowest_bit(mask: tl.tensor) -> tl.tensor:
    """Read from a float's exponent."""
    return ((mask & -mask).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127


@triton.jit
def _load_rows(x: tl.tensor, row: tl.tensor, wanted: tl.tensor, inner: tl.tensor, depth: tl.tensor) -> tl.tensor:
    places = x + row.to(tl.int64)[:, None] * depth + inner[None, :]
    return tl.load(places, wanted[:, None] & (inner < depth)[None, :], other=0.0)


@triton.jit
def _entries(
    inner: tl.tensor, channel: tl.tensor, depth: tl.tensor, channels: tl.tensor, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    """Of one tap's matrix."""
    return inner[:, None] + channel[None, :] * depth if TRANSPOSED else inner[:, None] * channels + channel[None, :]


@triton.jit
def _store_rows(
    out: tl.tensor,
    row: tl.tensor,
    wanted: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    sums: tl.tensor,
    bias: tl.tensor,
) -> None:
    if bias is not None:
        sums += tl.load(bias + channel, channel < channels).to(tl.float32)[None, :]
    places = out + row.to(tl.int64)[:, None] * channels + channel[None, :]
    tl.store(places, sums, wanted[:, None] & (channel < channels)[None, :])


@triton.jit
def gather_matmul(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    neighbors: tl.tensor,
    masks: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    channels: tl.tensor,
    taps: tl.tensor,
    taps_per_bit: tl.tensor,
    is_mirrored: tl.tensor,
    TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """out[order[p]] = bias + the sum over taps t of x[neighbors[t, p]] @ weight[t].

    `weight` is `[taps, depth, channels]`, with the last two swapped if TRANSPOSED and the taps reversed if mirrored.
    """
    channel_blocks = tl.cdiv(channels, CHANNELS)
    first = tl.program_id(0) // channel_blocks * ROWS
    place = first + tl.arange(0, ROWS)
    channel = tl.program_id(0) % channel_blocks * CHANNELS + tl.arange(0, CHANNELS)
    exists, ahead = place < rows, tl.arange(0, STEP)

    # Rows are sorted by which neighbours they have, so a block's rows together lack most taps.
    live = 0
    for band in tl.static_range(ROWS // BAND):
        live |= tl.load(masks + first // BAND + band, first + band * BAND < rows, other=0)

    # One flat loop with no branch, over the live taps and the depth, so that Triton prefetches across taps.
    sums = tl.zeros((ROWS, CHANNELS), tl.float32)
    member, k = 0, 0
    for _ in range(tl.sum((live >> tl.arange(0, 32)) & 1) * taps_per_bit * tl.cdiv(depth, STEP)):
        tap = lowest_bit(live) * taps_per_bit + member
        neighbor = tl.load(neighbors + tap.to(tl.int64) * rows + place, exists & (tap < taps), other=-1)
        inner = tl.multiple_of(k, STEP) + ahead
        features = _load_rows(x, neighbor, neighbor >= 0, inner, depth)
        matrix = weight + tl.where(is_mirrored != 0, taps - 1 - tap, tap).to(tl.int64) * depth * channels
        matrix += _entries(inner, channel, depth, channels, TRANSPOSED)
        weights = tl.load(matrix, ((inner < depth) & (tap < taps))[:, None] & (channel < channels)[None, :], other=0.0)
        sums = tl.dot(features, weights, sums, input_precision="tf32x3")

        ends_tap = k + STEP >= depth
        ends_bit = ends_tap & (member + 1 == taps_per_bit)
        k = tl.where(ends_tap, 0, k + STEP)
        member = tl.where(ends_bit, 0, member + ends_tap.to(tl.int32))
        live = tl.where(ends_bit, live & (live - 1), live)

    _store_rows(out, tl.load(order + place, exists), exists, channel, channels, sums, bias)


@triton.jit
def scatter_matmul(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    neighbors: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    channels: tl.tensor,
    taps: tl.tensor,
    TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """out[neighbors[t, p]] = bias + x[order[p]] @ weight[t], where no row is a neighbour twice. A block takes a tap."""
    channel_blocks = tl.cdiv(channels, CHANNELS)
    channel = tl.program_id(0) % channel_blocks * CHANNELS + tl.arange(0, CHANNELS)
    tap = (tl.program_id(0) // channel_blocks % taps).to(tl.int64)
    place = tl.program_id(0) // channel_blocks // taps * ROWS + tl.arange(0, ROWS)
    neighbor = tl.load(neighbors + tap * rows + place, place < rows, other=-1)
    if tl.max(neighbor) >= 0:
        row = tl.load(order + place, neighbor >= 0, other=0)
        sums = tl.zeros((ROWS, CHANNELS), tl.float32)
        for k in range(0, depth, STEP):
            inner = k + tl.arange(0, STEP)
            matrix = weight + tap * depth * channels + _entries(inner, channel, depth, channels, TRANSPOSED)
            weights = tl.load(matrix, (inner < depth)[:, None] & (channel < channels)[None, :], other=0.0)
            sums = tl.dot(_load_rows(x, row, neighbor >= 0, inner, depth), weights, sums, input_precision="tf32x3")
        _store_rows(out, neighbor, neighbor >= 0, channel, channels, sums, bias)
