"""The configs that the portable attention kernels choose among, each with its measured cost for a score."""

from __future__ import annotations

from ninjaless.attention.backends.flash.plans import Choices, Job
from ninjaless.attention.patterns import Config

# As `tools/sweep_configs.py` measures them on Hopper. The inner key is the widest head.
SMALL_WINDOWS: dict[Job, dict[int, Choices]] = {
    Job.FORWARD: {
        32: {Config(32, 32, 1, 2, registers=128): 1, Config(64, 32, 4, 3): 0.87, Config(16, 32, 1, 2): 1.4},
        128: {Config(64, 32, 4, 3): 1, Config(16, 32, 1, 2): 2.1},
    },
    Job.QUERY_GRADIENT: {
        64: {Config(64, 32, 4, 3): 1, Config(16, 32, 1, 2): 2.1},
        128: {Config(64, 32, 4, 2): 1},
    },
    Job.KEY_GRADIENTS: {
        32: {Config(32, 32, 1, 2): 1, Config(32, 16, 1, 3): 0.88, Config(64, 32, 4, 3): 0.9, Config(16, 32, 1, 3): 1.5},
        64: {Config(64, 32, 4, 3): 1, Config(16, 32, 1, 2): 2.3},
        128: {Config(64, 32, 4, 3): 1},
    },
    Job.REDUCTION: {32: {Config(64, 32, 4, 3): 1}, 128: {Config(64, 32, 4, 2): 1}},
    Job.UNFUSED: {128: {Config(16, 32, 1, 3): 1, Config(64, 32, 4, 3): 0.7}},
}
LARGE_WINDOWS: dict[Job, dict[int, Choices]] = {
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
# The inner key is the most `Heads.channels`.
WIDE_HEADS: dict[Job, dict[int, Choices]] = {
    Job.FORWARD: {
        384: {Config(128, 64, 8, 3): 1, Config(64, 32, 4, 2): 1.3},
        512: {Config(128, 64, 8, 2): 1, Config(64, 32, 4, 2): 1.3},
    },
    Job.QUERY_GRADIENT: {
        384: {Config(128, 64, 8, 2): 1, Config(64, 32, 4, 2): 1.15},
        512: {Config(128, 32, 8, 3): 1, Config(64, 32, 4, 2): 1.6},
    },
    Job.KEY_GRADIENTS: {512: {Config(128, 32, 8, 3): 1, Config(64, 32, 4, 2): 1.4}},
}
# Float32 takes three TF32 products, so twice the registers for its operands and for its sums. Small blocks keep those
# from spilling. The inner key is the largest sum of head dim and value dim.
FLOAT32: dict[Job, dict[int, Choices]] = {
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
FLOAT32_LARGE_WINDOWS: dict[tuple[int, int], dict[Job, Choices]] = {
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
MMA_SYNC_LARGE: dict[Job, dict[int, Choices]] = {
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
MMA_SYNC_SMALL: dict[Job, dict[int, Choices]] = {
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
        32: {Config(32, 32, 1, 2): 1, Config(32, 16, 1, 3): 0.88, Config(64, 32, 4, 3): 0.9, Config(16, 32, 1, 2): 1.4},
        64: {Config(64, 32, 4, 3): 1, Config(16, 32, 1, 2): 1.4},
        128: {Config(64, 32, 4, 2): 1},
    },
}
