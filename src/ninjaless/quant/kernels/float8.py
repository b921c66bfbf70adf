"""y = x W' + bias with both in float8, which the tensor cores of sm_89 and later multiply at twice the rate."""

import triton
import triton.language as tl

from ninjaless.quant.kernels.codes import scaled

LARGEST = tl.constexpr(448.0)
SMALLEST_SCALE = tl.constexpr(2.0**-126)


@triton.jit
def to_float8(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return (values.to(tl.float32) * (1 / tl.maximum(scale, SMALLEST_SCALE))).to(tl.float8e4nv)  # it saturates


@triton.jit
def quantize_rows(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, in_features: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """A block takes a row, and reads it twice: the second time from the cache."""
    row, ahead = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x, codes = x + row * in_features + ahead, codes + row * in_features + ahead
    largest = tl.zeros((BLOCK,), tl.float32)
    for k in range(0, in_features, BLOCK):
        largest = tl.maximum(largest, tl.abs(tl.load(x + k, ahead < in_features - k, other=0.0).to(tl.float32)))
    scale = tl.max(largest) / LARGEST
    tl.store(scales + row, scale)
    for k in range(0, in_features, BLOCK):
        values = tl.load(x + k, ahead < in_features - k, eviction_policy="evict_first")
        tl.store(codes + k, to_float8(values, scale), ahead < in_features - k)


@triton.jit
def float8_matmul(
    x: tl.tensor,
    row_scales: tl.tensor,
    codes: tl.tensor,
    channel_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    in_features: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BAND: tl.constexpr,
    RAGGED: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    # Blocks go down a band of BAND row blocks before they go across, so that those running at once share the cache.
    row_blocks, band_programs = tl.cdiv(rows, BLOCK_M), BAND * tl.cdiv(channels, BLOCK_N)
    band, place = tl.program_id(0) // band_programs, tl.program_id(0) % band_programs
    height = tl.minimum(row_blocks - band * BAND, BAND)
    row = (band * BAND + place % height) * BLOCK_M + tl.arange(0, BLOCK_M)
    channel = place // height * BLOCK_N + tl.arange(0, BLOCK_N)
    if WIDE:
        row, channel = row.to(tl.int64), channel.to(tl.int64)
    readable_row, readable_channel = tl.minimum(row, rows - 1), tl.minimum(channel, channels - 1)

    ahead = tl.arange(0, BLOCK_K)
    x += readable_row[:, None] * in_features + ahead[None, :]
    codes += readable_channel[None, :] * in_features + ahead[:, None]
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(0, in_features, BLOCK_K):
        if RAGGED:
            left = tl.load(x + k, (ahead < in_features - k)[None, :], other=0.0)
            right = tl.load(codes + k, (ahead < in_features - k)[:, None], other=0.0)
        else:
            left, right = tl.load(x + k), tl.load(codes + k)
        sums = tl.dot(left, right, sums)

    sums = scaled(sums, tl.load(channel_scales + readable_channel).to(tl.float32)[None, :])
    sums *= tl.load(row_scales + readable_row)[:, None]
    if bias is not None:
        sums += tl.load(bias + readable_channel).to(tl.float32)[None, :]
    exists = (row < rows)[:, None] & (channel < channels)[None, :]
    tl.store(out + row[:, None] * channels + channel[None, :], sums, exists)
