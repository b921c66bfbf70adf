"""The rule that chooses the portable kernels' config: a pure function of the pattern, the heads and the card."""

from __future__ import annotations

from ninjaless.attention.backends.flash import plans
from ninjaless.attention.backends.flash.plans import Choices, Heads, Job
from ninjaless.attention.patterns import SMALL_WINDOW, Config, Pattern
from ninjaless.attention.patterns.band import Band
from ninjaless.runtime.device import Gpu

# As `tools/sweep_configs.py` measures them on Hopper. The inner key is the widest head.
_SMALL_WINDOWS: dict[Job, dict[int, Choices]] = {
    Job.FORWARD: {
        32: {Config(32, 32, 1, 2, registers=128): 1, Config(64, 32, 4, 3): 0.87, Config(16, 32, 1, 2): 1.4},
        128: {Config(64, 32, 4, 3): 1, Config(16, 32, 1, 2): 2.1},
    },
    Job.QUERY_GRADIENT: {
        64: {Config(64, 32, 4, 3): 1, Config(16, 32, 1, 2): 2.1},
        128: {Config(64, 32, 4, 2): 1},
    },
    Job.KEY_GRADIENTS: {
        32: {Config(32, 32, 1, 2): 1, Config(64, 32, 4, 3): 0.9, Config(16, 32, 1, 3): 1.5},
        64: {Config(64, 32, 4, 3): 1, Config(16, 32, 1, 2): 2.3},
        128: {Config(64, 32, 4, 3): 1},
    },
    Job.REDUCTION: {128: {Config(64, 32, 4, 2): 1}},
    Job.UNFUSED: {128: {Config(16, 32, 1, 3): 1, Config(64, 32, 4, 3): 0.7}},
}
_LARGE_WINDOWS: dict[Job, dict[int, Choices]] = {
    Job.FORWARD: {
        32: {Config(128, 64, 4, 3): 1, Config(64, 64, 4, 3): 1.18, Config(64, 32, 4, 2): 1.4},
        128: {Config(128, 64, 8, 2, registers=128): 1, Config(64, 64, 4, 3): 1.18, Config(64, 32, 4, 2): 1.4},
    },
    Job.QUERY_GRADIENT: {128: {Config(128, 64, 8, 3): 1, Config(64, 64, 4, 2): 1.15, Config(64, 32, 4, 2): 1.4}},
    Job.KEY_GRADIENTS: {
        32: {Config(128, 64, 4, 3): 1, Config(64, 64, 4, 3): 1.15},
        64: {Config(64, 64, 4, 3): 1},
        128: {Config(128, 64, 8, 3): 1, Config(64, 32, 4, 2): 1.3},
    },
    Job.REDUCTION: {128: {Config(64, 32, 4, 2): 1}},
    Job.UNFUSED: {128: {Config(64, 32, 4, 3): 1}},
}
# Large windows and head dims over 128, in 16 bits. Only Hopper's tensor cores leave the registers to the sums.
_WIDE_HEADS: dict[Job, Choices] = {
    Job.FORWARD: {Config(128, 64, 8, 2): 1, Config(64, 32, 4, 2): 1.3},
    Job.QUERY_GRADIENT: {Config(128, 32, 8, 3): 1, Config(64, 32, 4, 2): 1.6},
    Job.KEY_GRADIENTS: {Config(128, 32, 8, 3): 1, Config(64, 32, 4, 2): 1.4},
}
# Float32 takes three TF32 products, so twice the registers for its operands and for its sums. Small blocks keep those
# from spilling. The inner key is the largest sum of head dim and value dim.
_FLOAT32: dict[Job, dict[int, Choices]] = {
    Job.FORWARD: {
        192: {Config(64, 32, 4, 2): 1, Config(32, 32, 2, 2): 1.2, Config(16, 16, 1, 2): 1.3},
        256: {Config(32, 16, 2, 2): 1, Config(32, 32, 4, 2): 1.05},
        512: {Config(16, 32, 4, 2): 1},
    },
    Job.QUERY_GRADIENT: {
        64: {Config(32, 16, 2, 2): 1, Config(16, 16, 1, 2): 1.24},
        128: {Config(32, 32, 4, 2): 1, Config(16, 16, 1, 2): 1.09},
        256: {Config(32, 32, 4, 2): 1},
        512: {Config(16, 32, 4, 2): 1},
    },
    Job.KEY_GRADIENTS: {
        64: {Config(32, 16, 2, 2): 1, Config(16, 16, 1, 2): 1.1},
        192: {Config(32, 32, 4, 2): 1, Config(16, 32, 4, 2): 1.22},
        512: {Config(16, 32, 4, 2): 1},
    },
}
# Large windows repay longer steps, by head dim and value dim. At wider dims these spill, and take 20 times as long.
_FLOAT32_LARGE_WINDOWS: dict[tuple[int, int], dict[Job, Choices]] = {
    (64, 64): {
        Job.FORWARD: {Config(32, 32, 2, 2): 1},
        Job.QUERY_GRADIENT: {Config(32, 64, 4, 2): 1, Config(32, 32, 2, 2): 1.09},
        Job.KEY_GRADIENTS: {Config(32, 64, 4, 2): 1, Config(32, 16, 2, 2): 1.4},
    },
    (64, 128): {
        Job.FORWARD: {Config(32, 64, 4, 2): 1, Config(32, 16, 2, 2): 1.04},
        Job.QUERY_GRADIENT: {Config(32, 64, 4, 2): 1, Config(32, 32, 4, 2): 1.17},
    },
    (128, 128): {
        Job.QUERY_GRADIENT: {Config(32, 64, 8, 2): 1, Config(16, 32, 4, 2): 1.19},
        Job.KEY_GRADIENTS: {Config(32, 64, 8, 2): 1, Config(16, 32, 4, 2): 1.17},
    },
}
# In 16 bits on `mma.sync`, as sm_80's code measures on Hopper. A warp with 32 rows reads shared memory half as often.
_MMA_SYNC_LARGE: dict[Job, dict[int, Choices]] = {
    Job.FORWARD: {
        32: {Config(128, 64, 4, 3): 1, Config(64, 64, 4, 3): 1.01},
        64: {Config(128, 64, 4, 2): 1, Config(64, 64, 4, 3): 1.23},
        128: {Config(128, 32, 4, 3): 1, Config(128, 32, 4, 2): 1.03, Config(64, 64, 4, 2): 1.08},
    },
    Job.QUERY_GRADIENT: {
        32: {Config(128, 64, 4, 3): 1, Config(64, 64, 4, 3): 1.2},
        64: {Config(128, 32, 4, 2): 1, Config(64, 64, 4, 3): 1.23},
        128: {
            Config(128, 16, 4, 3): 1,
            Config(64, 32, 4, 3): 1.08,
            Config(128, 32, 8, 3): 1.22,
            Config(64, 32, 4, 2): 1.33,
        },
    },
    Job.KEY_GRADIENTS: {
        32: {Config(128, 32, 4, 3): 1, Config(64, 32, 4, 3): 1.4},
        64: {Config(128, 32, 4, 2): 1, Config(64, 32, 4, 3): 1.43},
        128: {Config(64, 32, 4, 2): 1},
    },
}
_MMA_SYNC_SMALL: dict[Job, dict[int, Choices]] = {
    Job.FORWARD: {
        32: {Config(32, 32, 1, 2): 1, Config(64, 32, 4, 3): 0.87, Config(16, 32, 1, 2): 1.4},
        128: {Config(64, 32, 4, 3): 1, Config(16, 32, 1, 2): 1.9},
    },
    Job.QUERY_GRADIENT: {
        32: {Config(32, 32, 1, 2): 1, Config(64, 32, 4, 3): 0.84, Config(16, 32, 1, 2): 1.4},
        64: {Config(64, 32, 4, 3): 1, Config(16, 32, 1, 2): 1.5},
        128: {Config(64, 32, 4, 3): 1, Config(64, 32, 4, 2): 1.15},
    },
    Job.KEY_GRADIENTS: {
        32: {Config(32, 32, 1, 2): 1, Config(64, 32, 4, 3): 0.9, Config(16, 32, 1, 2): 1.4},
        64: {Config(64, 32, 4, 3): 1, Config(16, 32, 1, 2): 1.4},
        128: {Config(64, 32, 4, 2): 1},
    },
}
_FEWEST_WARPS = 8  # on an SM. Hopper's larger shared memory hides a lack of them from the measurements.
_RESERVED = 1024  # bytes of shared memory, for each block
_SMALLEST = Config(16, 16, 2, 1)


def config(gpu: Gpu, pattern: Pattern, heads: Heads, job: Job) -> Config:
    chosen = sizes(gpu, pattern, heads, job)
    is_tall = 1 < chosen.warps <= chosen.block_m // 16 and max(heads.dim, heads.value_dim) <= 2 * chosen.block_m
    in_rows = gpu.has_only_mma_sync and heads.itemsize == 2 and is_tall
    return chosen._replace(panel_width=chosen.block_m) if in_rows else chosen


def sizes(gpu: Gpu, pattern: Pattern, heads: Heads, job: Job) -> Config:
    if isinstance(pattern, Band) and pattern.packed_heads:
        return _decoding_config(gpu, pattern, heads)
    widest = max(heads.dim, heads.value_dim)
    is_small, is_tuned = pattern.volume < SMALL_WINDOW, gpu.arch == 90 and heads.is_plain
    if gpu.has_only_mma_sync and heads.itemsize == 2 and heads.is_plain and widest <= 128 and job in _MMA_SYNC_LARGE:
        by_width = (_MMA_SYNC_SMALL if is_small else _MMA_SYNC_LARGE)[job]
        measured = next(each for width, each in by_width.items() if widest <= width)
        return plans.cheapest(
            {each: cost for each, cost in measured.items() if _keeps_busy(gpu, each, heads, job)}, pattern, job
        )
    if widest > 128 and heads.itemsize == 2 and is_tuned and not is_small and job in _WIDE_HEADS:
        return plans.cheapest(_WIDE_HEADS[job], pattern, job)
    choices: Choices
    if heads.itemsize == 4 and job in _FLOAT32:
        choices = next(each for most, each in _FLOAT32[job].items() if heads.dim + heads.value_dim <= most)
        if is_tuned and not is_small:
            choices = _FLOAT32_LARGE_WINDOWS.get((heads.dim, heads.value_dim), {}).get(job, choices)
    elif heads.itemsize == 4 or widest > 128:
        choices = (
            {Config(64, 32, 4, 2): 1, Config(32, 32, 2, 2): 1.2} if job is Job.FORWARD else {Config(32, 32, 4, 2): 1}
        )
    elif is_small or is_tuned:
        by_width = (_SMALL_WINDOWS if is_small else _LARGE_WINDOWS)[job]
        choices = next(configs for width, configs in by_width.items() if widest <= width)
    else:  # the configs for narrow heads have no registers to spare
        choices = _LARGE_WINDOWS[job][128]
    fitting = {each: cost for each, cost in choices.items() if _shared_memory(each, heads, job) <= gpu.shared_memory}
    chosen = plans.cheapest(fitting, pattern, job) if fitting else _SMALLEST
    # A cap on registers lets more blocks share an SM. Other cards and longer kernels would spill under it.
    return chosen if is_tuned else chosen._replace(registers=None)


def _decoding_config(gpu: Gpu, pattern: Band, heads: Heads) -> Config:
    block_m = 16 if pattern.queries * (pattern.packed_heads or 1) <= 16 or heads.itemsize == 4 else 64
    configs = (Config(block_m, block_n, 4, stages) for block_n, stages in ((64, 3), (32, 3), (32, 2)))
    spared = block_m < 64 and heads.itemsize == 2  # without wgmma, Triton keeps one stage fewer in shared memory
    fitting = (
        c
        for c in configs
        if _shared_memory(c._replace(stages=c.stages - spared), heads, Job.FORWARD) <= gpu.shared_memory
    )
    return next(fitting, _SMALLEST)


def mma_sync_memory(config: Config, heads: Heads, job: Job) -> int:
    """What Triton allocates for the loop: the block's own tokens, and all stages but the one in registers."""
    both, per_query = heads.dim + heads.value_dim, 8 if job is Job.KEY_GRADIENTS else 0  # its lse and delta
    own = config.block_m * (heads.dim if job is Job.FORWARD else both) * heads.itemsize
    return own + (config.stages - 1) * config.block_n * (both * heads.itemsize + per_query)


def _keeps_busy(gpu: Gpu, config: Config, heads: Heads, job: Job) -> bool:
    blocks = (gpu.shared_memory + _RESERVED) // (mma_sync_memory(config, heads, job) + _RESERVED)
    return blocks * config.warps >= _FEWEST_WARPS


def _shared_memory(config: Config, heads: Heads, job: Job) -> int:
    """A bound for any card, dtype and bias."""
    both = heads.dim + heads.value_dim
    elements = config.block_m * (heads.dim if job is Job.FORWARD else both) + config.stages * config.block_n * both
    copies = 2 if heads.itemsize == 4 and config.block_m >= 64 else 1  # for wgmma, float32 operands are split in two
    if heads.itemsize == 4 and copies == 1 and job is Job.FORWARD:
        elements += config.block_m * heads.dim  # Triton 3.8 takes up to this much more
    return copies * (elements + config.block_m * config.block_n) * heads.itemsize
