"""The Hopper backend: what its Gluon kernels take, their configs, and TMA's view of a tensor."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence

from torch import Tensor

from ninjaless.attention.backends import Problem
from ninjaless.attention.backends.flash import backward, plans
from ninjaless.attention.backends.flash.plans import Addressing, Choices, Heads, Job
from ninjaless.attention.backends.flash.portable import PORTABLE
from ninjaless.attention.buffers import Buffers
from ninjaless.attention.kernels.arguments import Mapped, Triple
from ninjaless.attention.patterns import Config, Extents, Pattern
from ninjaless.runtime import device, internals
from ninjaless.runtime.arguments import Constant
from ninjaless.runtime.device import Gpu
from ninjaless.runtime.plans import INT32_LIMIT, Operand, has_aligned_rows

_REGISTERS_PER_SM = 65536
_CONFIGS: dict[Job, Choices] = {
    Job.FORWARD: {Config(64, 128, 4, 2, warpgroups=3): 1, Config(64, 128, 4, 3, warpgroups=2): 1.15},
    Job.QUERY_GRADIENT: {Config(64, 128, 4, 2, warpgroups=2): 1, Config(64, 64, 4, 3, warpgroups=3): 1.08},
    Job.KEY_GRADIENTS: {Config(64, 64, 4, 3, warpgroups=2): 1},
}


class Hopper:
    path = "hopper"
    portable = PORTABLE
    prepare_forward = plans.prepare_forward
    prepare_backward = backward.prepare_backward

    def obstacle(self, problem: Problem, sample: Buffers) -> str | None:
        query = sample.query
        if obstacle := plans.shared_obstacle(sample) or device.hopper_obstacle(query.device):
            return obstacle
        if query.itemsize != 2:
            return "the Hopper kernel takes float16 or bfloat16"
        if query.shape[-1] not in (64, 128) or sample.value.shape[-1] != query.shape[-1]:
            return "the Hopper kernel takes a head dim of 64 or 128, the same for values"
        if obstacle := problem.pattern.obstacle(self.path):
            return obstacle
        if sample.bias is not None or problem.scoring.scale <= 0:
            return "the Hopper kernel takes no bias, and only a positive scale"
        streamed = query, sample.key, sample.value, sample.additional_keys, sample.additional_values
        if not all(each is None or self.can_stream(each) for each in streamed):
            return "the Hopper kernel needs contiguous rows that start on 16 bytes, and heads within 2**31 elements"
        return None if internals.gluon_source() else "this Triton's Gluon has changed; update ninjaless"

    def can_stream(self, tensor: Tensor) -> bool:
        *_, heads, width = tensor.shape
        strides = [stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
        longest = max((heads - 1) * strides[-2] + width, _fine_axis(tensor.shape, strides)[-1])
        return has_aligned_rows(tensor) and longest < INT32_LIMIT

    def config(self, gpu: Gpu, pattern: Pattern, heads: Heads, job: Job) -> Config:
        return plans.cheapest(_CONFIGS[job], pattern, job)

    def widest_value(self, heads: Heads) -> int:
        return heads.value_dim

    def source(
        self, address: Addressing, operand: Operand, box: Extents, length: int | None, is_ragged: bool
    ) -> Mapped:
        batch, *tokens, heads, width = operand.shape
        batch_stride, *strides, head_stride, _ = operand.live_strides
        padding, channels, box_shape = 3 - len(tokens), (heads - 1) * head_stride + width, (1, *box, width)
        tokens, strides = [*[1] * padding, *tokens[:-1], length or tokens[-1]], [*[0] * padding, *strides]
        if not is_ragged:
            described = operand.tensor_map((batch, *tokens, channels), (batch_stride, *strides, 1), box_shape)
            return Mapped(described, head_stride, Constant(False), None, None)
        step, whole, steps = _fine_axis(operand.shape, operand.live_strides)
        described = operand.tensor_map((steps, *tokens, channels), (step, *strides, 1), box_shape, start=-whole)
        return Mapped(
            described, head_stride, Constant(True), batch_stride // step, Triple(*[s // step for s in strides])
        )

    def kernel(self, job: Job) -> object:
        from ninjaless.attention.kernels.hopper.backward import key_gradients, query_gradient
        from ninjaless.attention.kernels.hopper.forward import attend

        return {Job.FORWARD: attend, Job.QUERY_GRADIENT: query_gradient, Job.KEY_GRADIENTS: key_gradients}[job]

    def options(self, config: Config) -> Mapping[str, object]:
        """The producer's warp is allotted a whole warpgroup's registers."""
        return {"num_warps": 4, "maxnreg": _REGISTERS_PER_SM // (128 * (config.warpgroups + 1)) // 8 * 8}


def _fine_axis(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int, int]:
    """Of a ragged `Mapped`: its first axis' stride, how early it starts, and that axis' length."""
    step, whole = math.gcd(*strides[:-2]) or shape[-1], sum(map(operator.mul, shape[1:-2], strides[1:-2]))
    return step, whole, ((shape[0] - 1) * strides[0] + whole) // step + 1


HOPPER = Hopper()
