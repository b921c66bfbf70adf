"""The arguments that all flash kernels share, and the forward pass's launch."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import NamedTuple, Protocol

from ninjaless.attention.backends import Fill, Problem, Scoring
from ninjaless.attention.buffers import Buffers
from ninjaless.attention.kernels.arguments import (
    NO_TABLE,
    AdditionalKeys,
    Keys,
    Mapped,
    Queries,
    Rows,
    Scale,
    Triple,
    Walk,
)
from ninjaless.attention.patterns import Config, Extents, Pattern, WalkPlan
from ninjaless.runtime import device
from ninjaless.runtime.arguments import Constant, Integer, Launch
from ninjaless.runtime.device import Gpu
from ninjaless.runtime.plans import Operand, Planned, constants, divisor, need_wide_offsets, power_of_two_above

WIDEST_HEAD = 256
LONGEST_AXIS = 2**30  # positions are 32-bit, and kernels add to them
ABSENT = Rows._make([None] * len(Rows._fields))
_LOG2_E = math.log2(math.e)

Choices = Mapping[Config, float]  # each with its relative time for one score
_AS_WIDE_AS_VALUES = ("value", "additional_values", "out", "out_grad", "value_grad", "additional_values_grad")


class Job(Enum):
    FORWARD = "forward"
    QUERY_GRADIENT = "query gradient"
    KEY_GRADIENTS = "key gradients"
    ALL_GRADIENTS = "all gradients"
    REDUCTION = "reduction"  # the gradients of the bias and of additional keys
    UNFUSED = "unfused"

    @property
    def owns_keys(self) -> bool:
        return self in (Job.KEY_GRADIENTS, Job.ALL_GRADIENTS)


class Heads(NamedTuple):
    """All that a rule may know of a call's tensors."""

    dim: int  # padded
    value_dim: int
    itemsize: int
    is_plain: bool  # with no bias, additional keys, softcap or dropout
    channels: int  # of both dims, as the panels of the portable kernels hold them

    @classmethod
    def of(cls, buffers: Buffers, scoring: Scoring | None = None) -> Heads:
        dim, value_dim, itemsize = buffers.key.shape[-1], buffers.value.shape[-1], buffers.key.dtype.itemsize
        is_plain = buffers.bias is None and buffers.additional_keys is None
        is_plain &= not (scoring and (scoring.softcap or scoring.dropout))
        held = trimmed_width if itemsize == 2 else padded_width
        return cls(padded_width(dim), padded_width(value_dim), itemsize, is_plain, held(dim) + held(value_dim))


class Kernels(Protocol):
    """What tells one flash backend from another."""

    def config(self, gpu: Gpu, pattern: Pattern, heads: Heads, job: Job) -> Config: ...

    def widest_value(self, heads: Heads) -> int:
        """Values wider than this are independent slices under the same weights, each with its own launches."""

    def source(
        self,
        address: Addressing,
        operand: Operand,
        box: Extents,
        length: int | None,
        is_ragged: bool,
        is_short: bool = False,
    ) -> Rows | Mapped:
        """A tensor that a kernel reads box after box.

        It must read nothing past `length` on its last token axis; nor, if `is_ragged`, past a box's end. If
        `is_short`, many boxes end early.
        """

    def kernel(self, job: Job) -> object: ...

    def options(self, config: Config, has_lookups: bool = False) -> Mapping[str, object]: ...


def shared_obstacle(sample: Buffers) -> str | None:
    query = sample.query
    if obstacle := device.triton_obstacle(query.device, query.dtype):
        return obstacle
    if query.shape[-1] > WIDEST_HEAD:
        return f"kernels take a head dim of at most {WIDEST_HEAD}; use more and narrower heads"
    if max(*query.shape[1:-2], *sample.key.shape[1:-2]) > LONGEST_AXIS:
        return "kernels take at most 2**30 tokens on one axis; split the sequence"
    return None


def padded_width(width: int) -> int:
    """Tensor cores take a power of two, from 16."""
    return max(16, power_of_two_above(width))


def trimmed_width(width: int) -> int:
    """What the kernels' `panels` hold. From 64 on, a second one need only reach the next power of two."""
    half = padded_width(width) // 2
    return half + max(half // 4, power_of_two_above(width - half)) if half >= 64 else 2 * half


def cheapest(choices: Choices, pattern: Pattern, job: Job) -> Config:
    return min(choices, key=lambda each: choices[each] * pattern.scores_per_token(each, job.owns_keys))


def walk_argument(plan: WalkPlan, config: Config, inverse: bool) -> Walk:
    settings = inverse, config.block_m, config.block_n, config.warpgroups, config.stages, config.registers
    last = constants(*settings, config.is_aligned, config.panel_width, config.trims_panels)
    return Walk._make((*constants(*plan.functions), plan.arguments, plan.dropout, *last))


class Addressing:
    """Describes one launch's operands by their strides. Offsets take 64 bits only if one of them needs that."""

    def __init__(self, operands: Sequence[object]) -> None:
        self._wide = need_wide_offsets(operands)

    def rows(self, operand: Operand) -> Rows:
        *strides, channel = operand.live_strides
        if channel == 1:
            return self._described(operand, strides, Constant(1), operand.shape[-1], operand.row_alignment)
        return self._described(operand, strides, Integer(channel, wide=self._wide), operand.shape[-1])

    def scalars(self, operand: Operand | None) -> Rows:
        """A tensor of [batch, *tokens, heads]."""
        return self._described(operand, operand.live_strides, Constant(0)) if operand else ABSENT

    def slots(self, operand: Operand) -> Rows:
        """A tensor of [batch, *tokens, heads, keys of a window]. Kernels never hold a whole row of it."""
        *strides, slot = operand.live_strides
        adjoin = slot == 1 and not self._wide
        return self._described(operand, strides, Constant(1) if adjoin else Integer(slot, wide=self._wide))

    def bias(self, operand: Operand | None) -> Rows:
        if operand is None:
            return ABSENT
        head, *offsets = operand.live_strides
        return self._described(operand, (0, *offsets, head), Constant(0))

    def _described(
        self, operand: Operand, strides: Sequence[int], channel: object, width: int = 1, alignment: int = 1
    ) -> Rows:
        batch, *tokens, head = [Integer(stride, alignment, self._wide) for stride in strides]
        padded = Triple(*[Constant(0)] * (3 - len(tokens)), *tokens)
        return Rows(operand.pointer(alignment), batch, padded, head, channel, *constants(width, padded_width(width)))


def scale_argument(scoring: Scoring, has_bias: bool) -> Scale:
    scale, softcap = scoring.scale, scoring.softcap
    if softcap:
        return Scale(Constant(True), scale / softcap, softcap * _LOG2_E, scale)
    is_folded = scale > 0 and not has_bias
    return Scale(Constant(False), None if is_folded else scale, (scale if is_folded else 1) * _LOG2_E, scale)


class Arguments:
    """One launch's arguments, each under the name that the kernels give it."""

    def __init__(
        self, gpu: Gpu, buffers: Buffers, kernels: Kernels, pattern: Pattern, scoring: Scoring, job: Job
    ) -> None:
        self._buffers, self._kernels, self._pattern, self._job = buffers, kernels, pattern, job
        self.config = kernels.config(gpu, pattern, Heads.of(buffers, scoring), job)
        self._plan = pattern.walk(self.config, buffers, inverse := job.owns_keys)
        boxes = self._plan.own_box, self._plan.visited_box
        self._query_box, self._key_box = reversed(boxes) if inverse else boxes
        self.address = Addressing(buffers)
        self.bias = self.address.bias(buffers.bias)
        self.heads_per_key = divisor(buffers.query.shape[-2] // buffers.key.shape[-2])
        self.scale = scale_argument(scoring, buffers.bias is not None)

    def _source(
        self, operand: Operand, box: Extents, length: int | None = None, is_short: bool = False
    ) -> Rows | Mapped:
        return self._kernels.source(self.address, operand, box, length, self._pattern.is_ragged, is_short)

    def per_query(self, operand: Operand) -> Rows | Mapped:
        return self._source(operand, self._query_box)

    @property
    def queries(self) -> Queries:
        buffers, scalars = self._buffers, self.address.scalars
        sources = self.per_query(buffers.query), self.per_query(buffers.out_grad)
        return Queries(*sources, scalars(buffers.lse_copy or buffers.lse), scalars(buffers.delta))

    @property
    def keys(self) -> Keys:
        # Padding may hold anything, and a weight of zero would not silence a NaN.
        both, length = (self._buffers.key, self._buffers.value), self._pattern.key_count
        return Keys(*[self._source(each, self._key_box, length, self._plan.has_short_boxes) for each in both])

    @property
    def additional(self) -> AdditionalKeys:
        both, box = (self._buffers.additional_keys, self._buffers.additional_values), (1, 1, self.config.block_n)
        if both[0] is None:
            return AdditionalKeys(None, None, None, NO_TABLE, Constant(False))
        lengths = self._plan.additional_lengths
        keys, values = [self._kernels.source(self.address, each, box, None, lengths.data is not None) for each in both]
        return AdditionalKeys(keys, values, both[0].shape[1], lengths, Constant(True))

    @property
    def key_grads(self) -> Keys:
        """One that this launch leaves to another has only its width."""
        buffers, rows = self._buffers, self.address.rows
        pairs = (buffers.key_grad, buffers.key), (buffers.value_grad, buffers.value)
        return Keys(*[rows(grad) if grad else rows(tensor)._replace(data=None) for grad, tensor in pairs])

    def launch(self, *arguments: object, kernel: object = None) -> Launch:
        walk = walk_argument(self._plan, self.config, self._job.owns_keys)
        kernel, options = (
            kernel or self._kernels.kernel(self._job),
            self._kernels.options(self.config, self._plan.has_lookups),
        )
        return Launch(kernel, self._plan.programs, (walk, *arguments), options)


def forward_launch(gpu: Gpu, buffers: Buffers, kernels: Kernels, pattern: Pattern, scoring: Scoring) -> Launch:
    a = Arguments(gpu, buffers, kernels, pattern, scoring, Job.FORWARD)
    inputs = a.per_query(buffers.query), a.keys, a.additional, a.bias, a.heads_per_key, a.scale
    return a.launch(*inputs, a.address.rows(buffers.out), a.address.scalars(buffers.lse))


_attend = Planned(forward_launch)


def prepare_forward(kernels: Kernels, problem: Problem, sample: Buffers) -> Fill:
    width = kernels.widest_value(Heads.of(sample))
    launches = [
        _attend.prepare(each, kernels, problem.pattern, problem.scoring) for each in value_slices(sample, width)
    ]
    if len(launches) == 1 and not problem.pattern.is_ragged:
        return launches[0]

    def fill(buffers: Buffers) -> None:
        problem.pattern.clear(buffers)
        for launch, each in zip(launches, value_slices(buffers, width), strict=True):
            launch(each)

    return fill


def value_slices(buffers: Buffers, width: int) -> list[Buffers]:
    if buffers.value.shape[-1] <= width:
        return [buffers]
    whole = {name: tensor for name in _AS_WIDE_AS_VALUES if (tensor := getattr(buffers, name)) is not None}
    return [
        buffers._replace(**{name: tensor[..., first : first + width] for name, tensor in whole.items()})
        for first in range(0, buffers.value.shape[-1], width)
    ]
