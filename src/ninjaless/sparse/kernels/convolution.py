"""An implicit GEMM: each block gathers its rows' neighbours straight into the tensor cores, and writes once."""

import triton
import triton.language as tl

from ninjaless.sparse.kernels.tabulating import BAND


@triton.jit
def lowest_bit(mask: tl.tensor) -> tl.tensor:
    """Read from a float's exponent."""
    return ((mask & -mask).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127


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
        gathered = x + neighbor.to(tl.int64)[:, None] * depth + inner[None, :]
        features = tl.load(gathered, (neighbor >= 0)[:, None] & (inner < depth)[None, :], other=0.0)

        matrix = weight + tl.where(is_mirrored != 0, taps - 1 - tap, tap).to(tl.int64) * depth * channels
        if TRANSPOSED:
            matrix += inner[:, None] + channel[None, :] * depth
        else:
            matrix += inner[:, None] * channels + channel[None, :]
        weights = tl.load(matrix, ((inner < depth) & (tap < taps))[:, None] & (channel < channels)[None, :], other=0.0)
        sums = tl.dot(features, weights, sums, input_precision="tf32x3")

        ends_tap = k + STEP >= depth
        ends_bit = ends_tap & (member + 1 == taps_per_bit)
        k = tl.where(ends_tap, 0, k + STEP)
        member = tl.where(ends_bit, 0, member + ends_tap.to(tl.int32))
        live = tl.where(ends_bit, live & (live - 1), live)

    if bias is not None:
        sums += tl.load(bias + channel, channel < channels).to(tl.float32)[None, :]
    row = tl.load(order + place, exists)
    tl.store(out + row[:, None] * channels + channel[None, :], sums, exists[:, None] & (channel < channels)[None, :])
