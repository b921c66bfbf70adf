"""The portable backend: what its Triton kernels take."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from ninjaless.attention.backends import Fill, Problem
from ninjaless.attention.backends.flash import backward, decoding, plans, portable_configs
from ninjaless.attention.backends.flash.plans import WIDEST_HEAD, Addressing, Heads, Job
from ninjaless.attention.buffers import Buffers
from ninjaless.attention.kernels.arguments import Rows
from ninjaless.attention.patterns import Config, Extents, Pattern
from ninjaless.attention.patterns.band import Band
from ninjaless.runtime.device import Gpu, triton_release
from ninjaless.runtime.plans import Operand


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
        return portable_configs.config(gpu, pattern, heads, job)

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
