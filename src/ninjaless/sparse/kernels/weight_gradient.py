"""For each tap, the sum over its pairs of outer products. Taps differ tenfold in pairs, so blocks take equal runs."""

import triton
import triton.language as tl


@triton.jit
def runs_of_taps(starts: tl.tensor, taps: tl.tensor, run_length: tl.tensor, TAPS: tl.constexpr) -> tl.tensor:
    tap = tl.arange(0, TAPS)
    counts = tl.load(starts + tap + 1, tap < taps, other=0) - tl.load(starts + tap, tap < taps, other=0)
    return tl.cdiv(counts, run_length).to(tl.int32)


@triton.jit
def multiply_runs(
    x: tl.tensor,
    out_grad: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    starts: tl.tensor,
    partials: tl.tensor,
    run_length: tl.tensor,
    depth: tl.tensor,
    channels: tl.tensor,
    taps: tl.tensor,
    TAPS: tl.constexpr,
    DEPTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """partials[run] = x[sources].T @ out_grad[targets], over up to `run_length` pairs of one tap."""
    depth_blocks, channel_blocks = tl.cdiv(depth, DEPTH), tl.cdiv(channels, CHANNELS)
    channel = tl.program_id(0) % channel_blocks * CHANNELS + tl.arange(0, CHANNELS)
    inner = tl.program_id(0) // channel_blocks % depth_blocks * DEPTH + tl.arange(0, DEPTH)
    run = tl.program_id(0) // (channel_blocks * depth_blocks)

    runs = runs_of_taps(starts, taps, run_length, TAPS)
    is_earlier = tl.cumsum(runs, 0) <= run
    tap = tl.sum(is_earlier.to(tl.int32))
    if tap >= taps:  # the host knows only a bound on the runs
        return
    first = tl.load(starts + tap) + (run - tl.sum(tl.where(is_earlier, runs, 0))).to(tl.int64) * run_length
    count = tl.minimum(tl.load(starts + tap + 1) - first, run_length).to(tl.int32)

    sums = tl.zeros((DEPTH, CHANNELS), tl.float32)
    for done in range(0, count, STEP):
        pair = done + tl.arange(0, STEP)
        source = tl.load(sources + first + pair, pair < count, other=0).to(tl.int64)
        target = tl.load(targets + first + pair, pair < count, other=0).to(tl.int64)
        exists = (pair < count)[:, None]
        features = tl.load(x + source[:, None] * depth + inner[None, :], exists & (inner < depth)[None, :], other=0.0)
        grads = tl.load(
            out_grad + target[:, None] * channels + channel[None, :], exists & (channel < channels)[None, :], other=0.0
        )
        sums = tl.dot(features.T, grads, sums, input_precision="tf32x3")
    at = (run.to(tl.int64) * depth + inner)[:, None] * channels + channel[None, :]
    tl.store(partials + at, sums, (inner < depth)[:, None] & (channel < channels)[None, :])


@triton.jit
def add_runs(
    partials: tl.tensor,
    starts: tl.tensor,
    weight_grad: tl.tensor,
    run_length: tl.tensor,
    size: tl.tensor,
    taps: tl.tensor,
    TAPS: tl.constexpr,
    RUNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """In a fixed order, which atomics would not keep. `size` is that of one tap's matrix."""
    tap = tl.program_id(0) // tl.cdiv(size, BLOCK)
    element = tl.program_id(0) % tl.cdiv(size, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    runs, each = runs_of_taps(starts, taps, run_length, TAPS), tl.arange(0, TAPS)
    first, stop = tl.sum(tl.where(each < tap, runs, 0)), tl.sum(tl.where(each <= tap, runs, 0))
    sums = tl.zeros((RUNS, BLOCK), tl.float32)
    for start in range(first, stop, RUNS):
        run = (start + tl.arange(0, RUNS))[:, None]
        sums += tl.load(
            partials + run.to(tl.int64) * size + element[None, :], (run < stop) & (element < size)[None, :], other=0.0
        )
    tl.store(weight_grad + tap.to(tl.int64) * size + element, tl.sum(sums, 0), element < size)
