"""The portable backend: what its Triton kernels take, and the rule that chooses their config."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from ninjaless.attention.backends import Fill, Problem
from ninjaless.attention.backends.flash import backward, decoding, plans
from ninjaless.attention.backends.flash import portable_tables as tables
from ninjaless.attention.backends.flash.plans import WIDEST_HEAD, Addressing, Choices, Heads, Job
from ninjaless.attention.buffers import Buffers
from ninjaless.attention.kernels.arguments import Rows
from ninjaless.attention.patterns import SMALL_WINDOW, Config, Extents, Pattern
from ninjaless.attention.patterns.band import Band
from ninjaless.runtime.device import Gpu, triton_release
from ninjaless.runtime.plans import Operand

_FEWEST_WARPS = 8  # on an SM. Hopper's larger shared memory hides a lack of them from the measurements.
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
        chosen = sizes(gpu, pattern, heads, job)
        if heads.itemsize != 2 or chosen.warps > chosen.block_m // 16:
            return chosen  # with panels float32 spills, and warps that share rows repeat each other's products
        in_rows = gpu.has_only_mma_sync and chosen.warps > 1 and max(heads.dim, heads.value_dim) <= 2 * chosen.block_m
        return chosen._replace(panel_width=chosen.block_m if in_rows else 0, trims_panels=True)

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


PORTABLE = Portable()


def sizes(gpu: Gpu, pattern: Pattern, heads: Heads, job: Job) -> Config:
    if isinstance(pattern, Band) and pattern.packed_heads:
        return _decoding_config(gpu, pattern, heads)
    widest = max(heads.dim, heads.value_dim)
    is_small, is_tuned = pattern.volume < SMALL_WINDOW, gpu.arch == 90 and heads.is_plain
    if gpu.has_only_mma_sync and heads.itemsize == 2 and widest <= 128 and job in tables.MMA_SYNC_LARGE:
        measured = _first_for(widest, (tables.MMA_SYNC_SMALL if is_small else tables.MMA_SYNC_LARGE)[job])
        return plans.cheapest(
            {each: cost for each, cost in measured.items() if _keeps_busy(gpu, each, heads, job)}, pattern, job
        )
    if widest > 128 and heads.itemsize == 2 and is_tuned and not is_small and job in tables.WIDE_HEADS:
        return plans.cheapest(_first_for(heads.channels, tables.WIDE_HEADS[job]), pattern, job)
    choices: Choices
    if heads.itemsize == 4 and job in tables.FLOAT32:
        choices = _first_for(heads.channels, tables.FLOAT32[job])
        if is_tuned and not is_small:
            choices = tables.FLOAT32_LARGE_WINDOWS.get((heads.dim, heads.value_dim), {}).get(job, choices)
    elif heads.itemsize == 4 or widest > 128:
        choices = (
            {Config(64, 32, 4, 2): 1, Config(32, 32, 2, 2): 1.2} if job is Job.FORWARD else {Config(32, 32, 4, 2): 1}
        )
    elif is_small or is_tuned:
        choices = _first_for(widest, (tables.SMALL_WINDOWS if is_small else tables.LARGE_WINDOWS)[job])
    else:  # the configs for narrow heads have no registers to spare
        choices = tables.LARGE_WINDOWS[job][128]
    memory = mma_sync_memory if gpu.has_only_mma_sync else _shared_memory
    fitting = {each: cost for each, cost in choices.items() if memory(each, heads, job) <= gpu.shared_memory}
    chosen = plans.cheapest(fitting, pattern, job) if fitting else _SMALLEST
    # A cap on registers lets more blocks share an SM. Other cards and longer kernels would spill under it.
    return chosen if is_tuned else chosen._replace(registers=None)


def _first_for(width: int, by_widest: Mapping[int, Choices]) -> Choices:
    return next(choices for widest, choices in by_widest.items() if width <= widest)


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


def _own_elements(config: Config, heads: Heads, job: Job) -> int:
    """Of the block's own tokens, in shared memory. The bias's gradient loads them anew at each step."""
    width = heads.dim if job is Job.FORWARD else heads.dim + heads.value_dim
    return config.block_m * width * (config.stages if job is Job.REDUCTION else 1)


def mma_sync_memory(config: Config, heads: Heads, job: Job) -> int:
    """What Triton allocates: the block's own tokens, all stages but the one in registers, and room to move tiles.

    Releases differ in that room, and this has the largest. 16-bit plain heads up to 128 need none.
    """
    both, per_query = heads.dim + heads.value_dim, 8 if job is Job.KEY_GRADIENTS else 0  # its lse and delta
    own = _own_elements(config, heads, job) * heads.itemsize
    scores = config.block_m * config.block_n
    room = 0 if heads.is_plain else 4 * scores
    if heads.itemsize == 4:  # each operand is split in two
        room += own + (4 * config.block_n * heads.dim + 8 * scores if job is Job.FORWARD else 0)
    elif max(heads.dim, heads.value_dim) > 128:  # the weights cross warps
        room = max(room, 2 * scores)
    return own + (config.stages - 1) * config.block_n * (both * heads.itemsize + per_query) + room


def _keeps_busy(gpu: Gpu, config: Config, heads: Heads, job: Job) -> bool:
    """Whether it fits, and so do enough warps when the scores are plain."""
    blocks = gpu.blocks_per_sm(mma_sync_memory(config, heads._replace(is_plain=True), job))
    return blocks * config.warps >= _FEWEST_WARPS and mma_sync_memory(config, heads, job) <= gpu.shared_memory


def _shared_memory(config: Config, heads: Heads, job: Job) -> int:
    """A looser bound than `mma_sync_memory`, which also holds where operands wait in shared memory for wgmma."""
    elements = _own_elements(config, heads, job) + config.stages * config.block_n * (heads.dim + heads.value_dim)
    copies = 2 if heads.itemsize == 4 and config.block_m >= 64 else 1  # for wgmma, float32 operands are split in two
    if heads.itemsize == 4 and copies == 1 and job is Job.FORWARD:
        elements += config.block_m * heads.dim  # Triton 3.8 takes up to this much more
    return copies * (elements + config.block_m * config.block_n) * heads.itemsize
