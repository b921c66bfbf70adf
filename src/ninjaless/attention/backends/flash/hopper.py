"""The Hopper backend: what its Gluon kernels take, their configs, and TMA's view of a tensor."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ninjaless.attention.backends import Fill, Problem, Scoring
from ninjaless.attention.backends.flash import backward, one_pass, plans
from ninjaless.attention.backends.flash.plans import Addressing, Choices, Heads, Job
from ninjaless.attention.backends.flash.portable import PORTABLE
from ninjaless.attention.buffers import Buffers
from ninjaless.attention.kernels.arguments import RAGGED_LENGTH, Mapped, Queue, Triple
from ninjaless.attention.patterns import Config, Extents, Pattern
from ninjaless.attention.patterns.band import Band
from ninjaless.runtime import device, internals
from ninjaless.runtime.arguments import Constant, Launch
from ninjaless.runtime.device import Gpu
from ninjaless.runtime.plans import INT32_LIMIT, Operand, Planned, has_aligned_rows

_WRAP = 2**64 // RAGGED_LENGTH  # bytes


def _config(block_n: int, stages: int, warpgroups: int, registers: int) -> Config:
    """The registers are an average over the warpgroups and the producer, which is allotted as many as one of them."""
    return Config(64, block_n, 4, stages, warpgroups, registers, uses_tma=True)


# Where only 64 tokens share a walk, a block has one warpgroup, and two or three blocks share an SM.
_CONFIGS: dict[Job, Choices] = {
    Job.FORWARD: {
        _config(128, stages=2, warpgroups=3, registers=128): 1,
        _config(128, stages=3, warpgroups=2, registers=168): 1.15,
        _config(64, stages=1, warpgroups=1, registers=80): 1.5,
    },
    Job.QUERY_GRADIENT: {
        _config(128, stages=2, warpgroups=2, registers=168): 1,
        _config(64, stages=3, warpgroups=3, registers=128): 1.08,
        _config(64, stages=2, warpgroups=1, registers=128): 1.4,
    },
    Job.KEY_GRADIENTS: {
        _config(64, stages=3, warpgroups=2, registers=168): 1,
        _config(64, stages=2, warpgroups=1, registers=128): 1.4,
    },
    Job.ALL_GRADIENTS: {_config(64, stages=3, warpgroups=2, registers=168): 1},
}
_CONFIG_WITH_ROOM = _config(64, stages=3, warpgroups=2, registers=168)  # for a softcap's derivative or dropout's hash


class Hopper:
    path = "hopper"
    portable = PORTABLE
    prepare_backward = backward.prepare_backward

    def obstacle(self, problem: Problem, sample: Buffers) -> str | None:
        query = sample.query
        if obstacle := plans.shared_obstacle(sample) or gluon_obstacle(query.device):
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
        return None

    def prepare_forward(self, problem: Problem, sample: Buffers) -> Fill:
        pattern = problem.pattern
        taken = torch.empty(1, dtype=torch.int32, device="meta") if _is_persistent(pattern, sample) else None
        launch = _attend.prepare(sample._replace(taken=taken), pattern, problem.scoring)

        def fill(buffers: Buffers) -> None:
            pattern.clear(buffers)
            launch(buffers if taken is None else buffers._replace(taken=buffers.lse.new_zeros(1, dtype=torch.int32)))

        return fill if pattern.is_ragged or taken is not None else launch

    def prepare_gradients(self, problem: Problem, sample: Buffers) -> Fill:
        can_pool = plans.cheapest(_CONFIGS[Job.KEY_GRADIENTS], problem.pattern, Job.KEY_GRADIENTS).warpgroups == 2
        prepare = one_pass.prepare if can_pool and one_pass.suits(problem, sample) else backward.prepare_two_passes
        return prepare(self, problem, sample)

    def can_stream(self, tensor: Tensor) -> bool:
        *_, heads, width = tensor.shape
        strides = [stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
        longest = max((heads - 1) * strides[-2] + width, _fine_axis(tensor.shape, strides)[-1])
        return has_aligned_rows(tensor) and longest < INT32_LIMIT and sum(strides[1:-2]) * tensor.itemsize < _WRAP // 2

    def config(self, gpu: Gpu, pattern: Pattern, heads: Heads, job: Job) -> Config:
        if job is Job.QUERY_GRADIENT and isinstance(pattern, Band) and not heads.is_plain:
            return _CONFIG_WITH_ROOM
        return plans.cheapest(_CONFIGS[job], pattern, job)

    def widest_value(self, heads: Heads) -> int:
        return heads.value_dim

    def source(
        self,
        address: Addressing,
        operand: Operand,
        box: Extents,
        length: int | None,
        is_ragged: bool,
        is_short: bool = False,
    ) -> Mapped:
        batch, *tokens, heads, width = operand.shape
        batch_stride, *strides, head_stride, _ = operand.live_strides
        padding, channels, box_shape = 3 - len(tokens), (heads - 1) * head_stride + width, (1, *box, width)
        tokens, strides = [*[1] * padding, *tokens[:-1], length or tokens[-1]], [*[0] * padding, *strides]
        if not is_ragged:
            described = operand.tensor_map((batch, *tokens, channels), (batch_stride, *strides, 1), box_shape)
            return Mapped(described, head_stride, Constant(False), None, None)
        step, steps = _fine_axis(operand.shape, operand.live_strides)
        wrap = _WRAP // operand.dtype.itemsize - sum(strides)
        shape = steps, RAGGED_LENGTH + 1, RAGGED_LENGTH, RAGGED_LENGTH, channels
        described = operand.tensor_map(shape, (step, wrap, *strides[1:], 1), box_shape)
        in_steps = Triple(*[stride // step for stride in strides])
        quarter = dataclasses.replace(described, box=(1, 1, 1, box[2] // 4, 64)) if is_short else None
        return Mapped(described, head_stride, Constant(True), batch_stride // step, in_steps, quarter)

    def kernel(self, job: Job) -> object:
        from ninjaless.attention.kernels.hopper.backward import key_gradients, query_gradient
        from ninjaless.attention.kernels.hopper.forward import attend

        if job is Job.ALL_GRADIENTS:
            from ninjaless.attention.kernels.hopper.one_pass import all_gradients

            return all_gradients
        return {Job.FORWARD: attend, Job.QUERY_GRADIENT: query_gradient, Job.KEY_GRADIENTS: key_gradients}[job]

    def options(self, config: Config, has_lookups: bool = False) -> Mapping[str, object]:
        return {"num_warps": 4, "maxnreg": config.registers}


def gluon_obstacle(where: torch.device) -> str | None:
    if obstacle := device.hopper_obstacle(where):
        return obstacle
    return None if internals.gluon_source() else "this Triton's Gluon has changed; update ninjaless"


def _is_persistent(pattern: Pattern, sample: Buffers) -> bool:
    """Narrow heads make a block so short that fetching the next one's first boxes meanwhile pays."""
    return isinstance(pattern, Band) and sample.query.shape[-1] == 64


@Planned
def _attend(gpu: Gpu, buffers: Buffers, pattern: Pattern, scoring: Scoring) -> Launch:
    launch = plans.forward_launch(gpu, buffers, HOPPER, pattern, scoring)
    queue = Queue(buffers.taken and buffers.taken.pointer(), launch.programs)
    programs = min(launch.programs, gpu.sm_count) if buffers.taken else launch.programs
    return launch._replace(programs=programs, arguments=(*launch.arguments, queue))


def _fine_axis(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """The stride and length of a ragged `Mapped`'s first axis, which reaches the end of any sample."""
    step = math.gcd(*strides[:-2]) or shape[-1]
    return step, (sum(map(operator.mul, shape[:-2], strides[:-2])) - strides[0]) // step + 1


HOPPER = Hopper()
