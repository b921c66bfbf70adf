"""The portable backend: what its Triton kernels take, and the rule that chooses their config."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from ninjaless.attention.backends import Fill, Problem
from ninjaless.attention.backends.flash import backward, decoding, plans
from ninjaless.attention.backends.flash.plans import WIDEST_HEAD, Addressing, Choices, Heads, Job
from ninjaless.attention.buffers import Buffers
from ninjaless.attention.kernels.arguments import Rows
from ninjaless.attention.patterns import SMALL_WINDOW, Config, Extents, Pattern
from ninjaless.attention.patterns.band import Band
from ninjaless.runtime.device import Gpu, triton_release
from ninjaless.runtime.plans import Operand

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
_SMALLEST = Config(16, 16, 2, 1)


class Portable:
    path = "triton"
    prepare_backward = backward.prepare_backward
    prepare_gradients = backward.prepare_two_passes

    @property
    def portable(self) -> Portable:
        return self

    def obstacle(self, problem: Problem, sample: Buffers) -> str | None:
        return plans.shared_obstacle(sample) or problem.pattern.obstacle(self.path)

    def prepare_forward(self, problem: Problem, sample: Buffers) -> Fill:
        if isinstance(problem.pattern, Band) and decoding.suits(self, problem.pattern, sample):
            return decoding.prepare(self, problem, sample)
        return plans.prepare_forward(self, problem, sample)

    def can_stream(self, tensor: Tensor) -> bool:
        return tensor.stride(-1) == 1

    def config(self, gpu: Gpu, pattern: Pattern, heads: Heads, job: Job) -> Config:
        if isinstance(pattern, Band) and pattern.packed_heads:
            return _decoding_config(gpu, pattern, heads)
        widest = max(heads.dim, heads.value_dim)
        is_small, is_tuned = pattern.volume < SMALL_WINDOW, gpu.arch == 90 and heads.is_plain
        if widest > 128 and heads.itemsize == 2 and is_tuned and not is_small and job in _WIDE_HEADS:
            return plans.cheapest(_WIDE_HEADS[job], pattern, job)
        choices: Choices
        if heads.itemsize == 4 and job in _FLOAT32:
            choices = next(each for most, each in _FLOAT32[job].items() if heads.dim + heads.value_dim <= most)
            if is_tuned and not is_small:
                choices = _FLOAT32_LARGE_WINDOWS.get((heads.dim, heads.value_dim), {}).get(job, choices)
        elif heads.itemsize == 4 or widest > 128:
            choices = (
                {Config(64, 32, 4, 2): 1, Config(32, 32, 2, 2): 1.2}
                if job is Job.FORWARD
                else {Config(32, 32, 4, 2): 1}
            )
        elif is_small or is_tuned:
            by_width = (_SMALL_WINDOWS if is_small else _LARGE_WINDOWS)[job]
            choices = next(configs for width, configs in by_width.items() if widest <= width)
        else:  # the configs for narrow heads have no registers to spare
            choices = _LARGE_WINDOWS[job][128]
        fitting = {
            each: cost for each, cost in choices.items() if _shared_memory(each, heads, job) <= gpu.shared_memory
        }
        config = plans.cheapest(fitting, pattern, job) if fitting else _SMALLEST
        # A cap on registers lets more blocks share an SM. Other cards and longer kernels would spill under it.
        return config if is_tuned else config._replace(registers=None)

    def widest_value(self, heads: Heads) -> int:
        return 2 * WIDEST_HEAD // heads.itemsize  # any wider, and the sums would spill

    def source(
        self,
        address: Addressing,
        operand: Operand,
        box: Extents,
        length: int | None,
        is_ragged: bool,
        is_short: bool = False,
    ) -> Rows:
        return address.rows(operand)  # loads are masked past a box's end

    def kernel(self, job: Job) -> object:
        from ninjaless.attention.kernels.portable.backward import key_gradients, query_gradient
        from ninjaless.attention.kernels.portable.forward import attend

        return {Job.FORWARD: attend, Job.QUERY_GRADIENT: query_gradient, Job.KEY_GRADIENTS: key_gradients}[job]

    def options(self, config: Config, has_lookups: bool = False) -> Mapping[str, object]:
        # Triton shares the stages between the table and the boxes. 3.3 may give the boxes all, and overflow.
        stages = 2 * config.stages - 1 if has_lookups and triton_release() >= (3, 6) else config.stages
        return {"num_warps": config.warps, "num_stages": stages, "maxnreg": config.registers}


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


def _shared_memory(config: Config, heads: Heads, job: Job) -> int:
    both = heads.dim + heads.value_dim
    elements = config.block_m * (heads.dim if job is Job.FORWARD else both) + config.stages * config.block_n * both
    copies = 2 if heads.itemsize == 4 and config.block_m >= 64 else 1  # for wgmma, float32 operands are split in two
    if heads.itemsize == 4 and copies == 1 and job is Job.FORWARD:
        elements += config.block_m * heads.dim  # Triton 3.8 takes up to this much more
    return copies * (elements + config.block_m * config.block_n) * heads.itemsize


PORTABLE = Portable()
