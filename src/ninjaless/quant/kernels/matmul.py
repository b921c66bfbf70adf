"""y = x W' + bias for tens to hundreds of rows, decoding W on its way to the tensor cores."""

import triton
import triton.language as tl

from ninjaless.quant.kernels.codes import Weight, code_values, scaled
from ninjaless.runtime.device import triton_release

CAN_JOIN = tl.constexpr(triton_release() >= (3, 4))  # on a dot's operand, a join crashes 3.3


@triton.jit
def fused_matmul(
    x: tl.tensor,
    weight: Weight,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    plane_channels: tl.tensor,
    split_depth: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    STEP: tl.constexpr,
    RAGGED: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A block takes some rows, some channels, and `split_depth` of the depth.

    `out` is `[splits, rows, channels]`. The weights are the left operand, which Hopper reads from registers.
    GROUP is 0 where a channel has one scale. RAGGED says that STEP does not divide the depth.
    """
    PLANES: tl.constexpr = 8 // weight.BITS
    program = tl.program_id(0).to(tl.int64) if WIDE else tl.program_id(0)
    row_blocks, strips = tl.cdiv(rows, ROWS), tl.cdiv(plane_channels, CHANNELS // PLANES)
    row = program % row_blocks * ROWS + tl.arange(0, ROWS)
    first, split = program // row_blocks % strips * (CHANNELS // PLANES), program // (row_blocks * strips)
    byte_row, local = first + tl.arange(0, CHANNELS // PLANES), tl.arange(0, CHANNELS)
    in_plane = first + local // (8 * PLANES) * 8 + local % 8
    channel = local // 8 % PLANES * plane_channels + in_plane
    readable = tl.minimum(channel, weight.channels - 1)

    dtype: tl.constexpr = x.dtype.element_ty
    start = split * split_depth
    stop = tl.minimum(start + split_depth, weight.depth)
    ahead = tl.arange(0, STEP)
    codes = weight.codes + tl.minimum(byte_row, plane_channels - 1)[:, None] * weight.depth + (start + ahead)[None, :]
    inputs = x + tl.minimum(row, rows - 1)[None, :] * weight.depth + (start + ahead)[:, None]
    sums = tl.zeros((CHANNELS, ROWS), tl.float32)
    for k in range(start, stop, STEP):
        if RAGGED:
            stored = tl.load(codes, (ahead < stop - k)[None, :], other=0)
            columns = tl.load(inputs, (ahead < stop - k)[:, None], other=0.0)
        else:
            stored, columns = tl.load(codes), tl.load(inputs)
        if PLANES > 1:
            stored = unstacked(stored, 4)
        if PLANES > 2:
            stored = unstacked(stored, 2)
        values = code_values(stored, weight, dtype)
        if weight.BITS < 8:
            scale, shift = group_of(weight, readable, k, GROUP)
            values = values * scale.to(dtype)[:, None] - shift.to(dtype)[:, None]
        sums = tl.dot(values, columns, sums, input_precision="tf32x3")
        codes += STEP
        inputs += STEP

    if weight.BITS == 8:
        sums = scaled(sums, tl.load(weight.scale + readable).to(tl.float32)[:, None] * weight.UNIT)
    if bias is not None:
        sums += tl.where(split == 0, tl.load(bias + readable).to(tl.float32), 0.0)[:, None]
    exists = ((in_plane < plane_channels) & (channel < weight.channels))[:, None] & (row < rows)[None, :]
    tl.store(out + (split * rows + row)[None, :] * weight.channels + channel[:, None], sums, exists)


@triton.jit
def unstacked(stored: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    """Follow every 8 rows with their higher bits. A thread holds rows 8 apart, so no data moves."""
    ROWS: tl.constexpr = stored.shape[0]
    STEP: tl.constexpr = stored.shape[1]
    octets = stored.reshape(ROWS // 8, 8, STEP)
    if CAN_JOIN:
        both = tl.join(octets, octets >> SHIFT).permute(0, 3, 1, 2)
    else:
        both = octets[:, None, :, :] >> (tl.arange(0, 2) * SHIFT).to(tl.uint8)[None, :, None, None]
    return both.reshape(2 * ROWS, STEP)


@triton.jit
def group_of(weight: Weight, channel: tl.tensor, k: tl.tensor, GROUP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if GROUP == 0:
        group = channel
    else:
        group = channel * (weight.depth // GROUP) + k // GROUP
    return tl.load(weight.scale + group), tl.load(weight.shift + group)


@triton.jit
def add_splits(
    partials: tl.tensor, out: tl.tensor, count: tl.tensor, SPLITS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """In a fixed order, which atomics would not keep."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(partials + split * count + index, index < count)
    tl.store(out + index, total, index < count)
