"""Split-K over each tap's pairs. Taps differ tenfold in pairs, so splits are of equal length."""

import triton
import triton.language as tl

from ninjaless.sparse.kernels.rows import Layer, load_rows


@triton.jit
def splits_of_taps(starts: tl.tensor, taps: tl.tensor, split_length: tl.tensor, TAPS: tl.constexpr) -> tl.tensor:
    tap = tl.arange(0, TAPS)
    counts = tl.load(starts + tap + 1, tap < taps, other=0) - tl.load(starts + tap, tap < taps, other=0)
    return tl.cdiv(counts, split_length).to(tl.int32)


@triton.jit
def multiply_splits(
    x: tl.tensor,
    out_grad: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    starts: tl.tensor,
    partials: tl.tensor,
    split_length: tl.tensor,
    layer: Layer,
    TAPS: tl.constexpr,
) -> None:
    """partials[split] = x[sources].T @ out_grad[targets], over up to `split_length` pairs of one tap."""
    input_blocks, channel_blocks = tl.cdiv(layer.inputs, layer.block_m), tl.cdiv(layer.outputs, layer.block_n)
    channel = tl.program_id(0) % channel_blocks * layer.block_n + tl.arange(0, layer.block_n)
    inner = tl.program_id(0) // channel_blocks % input_blocks * layer.block_m + tl.arange(0, layer.block_m)
    split = tl.program_id(0) // (channel_blocks * input_blocks)

    splits = splits_of_taps(starts, layer.taps, split_length, TAPS)
    is_earlier = tl.cumsum(splits, 0) <= split
    tap = tl.sum(is_earlier.to(tl.int32))
    if tap >= layer.taps:  # the host knows only a bound on the splits
        return
    first = tl.load(starts + tap) + (split - tl.sum(tl.where(is_earlier, splits, 0))).to(tl.int64) * split_length
    count = tl.minimum(tl.load(starts + tap + 1) - first, split_length).to(tl.int32)

    sums = tl.zeros((layer.block_m, layer.block_n), tl.float32)
    for done in range(0, count, layer.block_k):
        pair = done + tl.arange(0, layer.block_k)
        source = tl.load(sources + first + pair, pair < count, other=0)
        target = tl.load(targets + first + pair, pair < count, other=0)
        features = load_rows(x, source, pair < count, inner, layer.inputs)
        grads = load_rows(out_grad, target, pair < count, channel, layer.outputs)
        sums = tl.dot(features.T, grads, sums, input_precision="tf32x3")
    at = (split.to(tl.int64) * layer.inputs + inner)[:, None] * layer.outputs + channel[None, :]
    tl.store(partials + at, sums, (inner < layer.inputs)[:, None] & (channel < layer.outputs)[None, :])


@triton.jit
def sum_splits(
    partials: tl.tensor,
    starts: tl.tensor,
    weight_grad: tl.tensor,
    split_length: tl.tensor,
    size: tl.tensor,
    run: tl.tensor,
    taps: tl.tensor,
    TAPS: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """In a fixed order, which atomics would not keep.

    `size` is that of one tap's matrix. In the result, the taps take turns after each `run` of its elements.
    """
    tap = tl.program_id(0) // tl.cdiv(size, BLOCK)
    element = tl.program_id(0) % tl.cdiv(size, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    splits, each = splits_of_taps(starts, taps, split_length, TAPS), tl.arange(0, TAPS)
    first, stop = tl.sum(tl.where(each < tap, splits, 0)), tl.sum(tl.where(each <= tap, splits, 0))
    sums = tl.zeros((SPLITS, BLOCK), tl.float32)
    for start in range(first, stop, SPLITS):
        split = (start + tl.arange(0, SPLITS))[:, None]
        exists = (split < stop) & (element < size)[None, :]
        sums += tl.load(partials + split.to(tl.int64) * size + element[None, :], exists, other=0.0)
    at = ((element // run).to(tl.int64) * taps + tap) * run + element % run
    tl.store(weight_grad + at, tl.sum(sums, 0), element < size)
