"""Implicit GEMMs: each block gathers rows straight into the tensor cores, and each output is written once."""

import triton
import triton.language as tl

from ninjaless.sparse.kernels.tabulating import BAND


@triton.jit
def lowest_bit(mask: tl.tensor) -> tl.tensor:
    """The place of the lowest set bit, read from a float's exponent."""
    return ((mask & -mask).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127


@triton.jit
def _load_rows(x: tl.tensor, row: tl.tensor, wanted: tl.tensor, inner: tl.tensor, in_channels: tl.tensor) -> tl.tensor:
    places = x + row.to(tl.int64)[:, None] * in_channels + inner[None, :]
    return tl.load(places, wanted[:, None] & (inner < in_channels)[None, :], other=0.0)


@triton.jit
def _entries(
    inner: tl.tensor,
    channel: tl.tensor,
    in_channels: tl.tensor,
    out_channels: tl.tensor,
    WEIGHT_TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """The offsets of a block of weights within one tap's matrix."""
    return (
        inner[:, None] + channel[None, :] * in_channels
        if WEIGHT_TRANSPOSED
        else inner[:, None] * out_channels + channel[None, :]
    )


@triton.jit
def _store_rows(
    out: tl.tensor,
    row: tl.tensor,
    wanted: tl.tensor,
    channel: tl.tensor,
    out_channels: tl.tensor,
    sums: tl.tensor,
    bias: tl.tensor,
) -> None:
    if bias is not None:
        sums += tl.load(bias + channel, channel < out_channels).to(tl.float32)[None, :]
    places = out + row.to(tl.int64)[:, None] * out_channels + channel[None, :]
    tl.store(places, sums, wanted[:, None] & (channel < out_channels)[None, :])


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
    in_channels: tl.tensor,
    out_channels: tl.tensor,
    taps: tl.tensor,
    taps_per_bit: tl.tensor,
    taps_flipped: tl.tensor,
    WEIGHT_TRANSPOSED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """out[order[p]] = bias + the sum over taps t of x[neighbors[t, p]] @ weight[t].

    `weight` is `[taps, in_channels, out_channels]`, once WEIGHT_TRANSPOSED and `taps_flipped` have been applied.
    """
    channel_blocks = tl.cdiv(out_channels, BLOCK_N)
    first = tl.program_id(0) // channel_blocks * BLOCK_M
    place = first + tl.arange(0, BLOCK_M)
    channel = tl.program_id(0) % channel_blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    exists, ahead = place < rows, tl.arange(0, BLOCK_K)

    # Rows are sorted by which neighbours they have, so a block's rows together lack most taps.
    live = 0
    for band in tl.static_range(BLOCK_M // BAND):
        live |= tl.load(masks + first // BAND + band, first + band * BAND < rows, other=0)

    # One flat loop with no branch, over the live taps and in_channels, so that Triton prefetches across taps.
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    member, k = 0, 0
    for _ in range(tl.sum((live >> tl.arange(0, 32)) & 1) * taps_per_bit * tl.cdiv(in_channels, BLOCK_K)):
        tap = lowest_bit(live) * taps_per_bit + member
        neighbor = tl.load(neighbors + tap.to(tl.int64) * rows + place, exists & (tap < taps), other=-1)
        inner = tl.multiple_of(k, BLOCK_K) + ahead
        features = _load_rows(x, neighbor, neighbor >= 0, inner, in_channels)
        matrix = weight + tl.where(taps_flipped != 0, taps - 1 - tap, tap).to(tl.int64) * in_channels * out_channels
        matrix += _entries(inner, channel, in_channels, out_channels, WEIGHT_TRANSPOSED)
        weights = tl.load(
            matrix, ((inner < in_channels) & (tap < taps))[:, None] & (channel < out_channels)[None, :], other=0.0
        )
        sums = tl.dot(features, weights, sums, input_precision="tf32x3")

        ends_tap = k + BLOCK_K >= in_channels
        ends_bit = ends_tap & (member + 1 == taps_per_bit)
        k = tl.where(ends_tap, 0, k + BLOCK_K)
        member = tl.where(ends_bit, 0, member + ends_tap.to(tl.int32))
        live = tl.where(ends_bit, live & (live - 1), live)

    _store_rows(out, tl.load(order + place, exists), exists, channel, out_channels, sums, bias)


@triton.jit
def scatter_matmul(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    neighbors: tl.tensor,
    rows: tl.tensor,
    in_channels: tl.tensor,
    out_channels: tl.tensor,
    taps: tl.tensor,
    WEIGHT_TRANSPOSED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """out[neighbors[t, p]] = bias + x[order[p]] @ weight[t], where no row is a neighbour twice. A block takes a tap."""
    channel_blocks = tl.cdiv(out_channels, BLOCK_N)
    channel = tl.program_id(0) % channel_blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    tap = (tl.program_id(0) // channel_blocks % taps).to(tl.int64)
    place = tl.program_id(0) // channel_blocks // taps * BLOCK_M + tl.arange(0, BLOCK_M)
    neighbor = tl.load(neighbors + tap * rows + place, place < rows, other=-1)
    if tl.max(neighbor) >= 0:
        row = tl.load(order + place, neighbor >= 0, other=0)
        sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for k in range(0, in_channels, BLOCK_K):
            inner = k + tl.arange(0, BLOCK_K)
            matrix = (
                weight
                + tap * in_channels * out_channels
                + _entries(inner, channel, in_channels, out_channels, WEIGHT_TRANSPOSED)
            )
            weights = tl.load(matrix, (inner < in_channels)[:, None] & (channel < out_channels)[None, :], other=0.0)
            sums = tl.dot(
                _load_rows(x, row, neighbor >= 0, inner, in_channels), weights, sums, input_precision="tf32x3"
            )
        _store_rows(out, neighbor, neighbor >= 0, channel, out_channels, sums, bias)
