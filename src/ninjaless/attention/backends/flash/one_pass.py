"""The launches of Hopper's backward pass of five products, and the rule for when it beats the one of seven."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ninjaless.attention.backends import Fill, Problem, Scoring
from ninjaless.attention.backends.flash.plans import ABSENT, Arguments, Job, Kernels
from ninjaless.attention.buffers import Buffers
from ninjaless.attention.kernels.arguments import Rows
from ninjaless.attention.patterns import Pattern
from ninjaless.runtime import internals
from ninjaless.runtime.arguments import Launch
from ninjaless.runtime.device import Gpu
from ninjaless.runtime.plans import Planned

if TYPE_CHECKING:
    from ninjaless.attention.backends.flash.backward import BackwardKernels

# Keys that a query sees. With fewer, starting and finishing the sums costs more than two products. With more, integer
# sums would be too coarse even for random data.
FEWEST_KEYS, FEWEST_KEYS_IN_FLOATS = 3072, 1024
_MOST_KEYS = {torch.bfloat16: 2**18, torch.float16: 2**15}


def suits(problem: Problem, sample: Buffers) -> bool:
    volume, scoring = problem.pattern.volume, problem.scoring
    if sample.key_grad is None or sample.additional_keys is not None or scoring.softcap or scoring.dropout:
        return False
    if sample.query.shape[-1] != 128 or internals.gluon_tma_add() is None:  # at 64, two passes are as quick
        return False
    if scoring.deterministic:
        return FEWEST_KEYS <= volume <= _MOST_KEYS[sample.query.dtype]
    return volume >= FEWEST_KEYS_IN_FLOATS


def prepare(kernels: BackwardKernels, problem: Problem, sample: Buffers) -> Fill:
    (batch, *tokens, heads), is_in_integers = sample.lse.shape, problem.scoring.deterministic
    _, head_stride, *strides = (by_head := torch.empty(batch, heads, *tokens, device="meta")).stride()
    scalars = sample.lse.shape, (by_head.stride(0), *strides, head_stride)
    extremes = batch, sample.key.shape[-2], 2

    def with_scratch(buffers: Buffers, like: Tensor) -> Buffers:
        return buffers._replace(
            delta=like.new_empty_strided(*scalars),
            lse_copy=like.new_empty_strided(*scalars),
            bounds=like.new_empty_strided(*scalars) if is_in_integers else None,
            extremes=like.new_zeros(extremes, dtype=torch.int32) if is_in_integers else None,
            query_sums=like.new_empty(buffers.query.shape, dtype=torch.int32 if is_in_integers else torch.float32),
        )

    future, portable = with_scratch(sample, by_head.float()), kernels.portable
    steps = (_extremes, portable), (_start, portable), (_gradients, kernels), (_finish, portable)
    launches = [plan.prepare(future, by, problem.pattern, problem.scoring) for plan, by in steps[not is_in_integers :]]

    def fill(buffers: Buffers) -> None:
        working = with_scratch(buffers, buffers.lse)
        for launch in launches:
            launch(working)

    return fill


def _extremes_argument(a: Arguments, buffers: Buffers) -> Rows:
    return a.address.slots(buffers.extremes) if buffers.extremes else ABSENT


@Planned
def _extremes(gpu: Gpu, buffers: Buffers, kernels: Kernels, pattern: Pattern, scoring: Scoring) -> Launch:
    from ninjaless.attention.kernels.portable.query_sums import find_extremes

    a = Arguments(gpu, buffers, kernels, pattern, scoring, Job.KEY_GRADIENTS)
    return a.launch(a.keys, a.heads_per_key, _extremes_argument(a, buffers), kernel=find_extremes)


@Planned
def _start(gpu: Gpu, buffers: Buffers, kernels: Kernels, pattern: Pattern, scoring: Scoring) -> Launch:
    from ninjaless.attention.kernels.portable.query_sums import start_query_sums

    a = Arguments(gpu, buffers, kernels, pattern, scoring, Job.QUERY_GRADIENT)
    rows, scalars = a.address.rows, a.address.scalars
    inputs = rows(buffers.out), scalars(buffers.lse), scalars(buffers.lse_grad), _extremes_argument(a, buffers)
    sums = scalars(buffers.bounds), rows(buffers.query_sums)
    return a.launch(a.queries, a.heads_per_key, *inputs, *sums, kernel=start_query_sums)


@Planned
def _gradients(gpu: Gpu, buffers: Buffers, kernels: Kernels, pattern: Pattern, scoring: Scoring) -> Launch:
    a = Arguments(gpu, buffers, kernels, pattern, scoring, Job.ALL_GRADIENTS)
    inputs = a.queries, a.address.scalars(buffers.bounds), a.keys, a.heads_per_key, a.scale
    return a.launch(*inputs, a.per_query(buffers.query_sums), a.key_grads)


@Planned
def _finish(gpu: Gpu, buffers: Buffers, kernels: Kernels, pattern: Pattern, scoring: Scoring) -> Launch:
    from ninjaless.attention.kernels.portable.query_sums import finish_query_gradient

    a = Arguments(gpu, buffers, kernels, pattern, scoring, Job.QUERY_GRADIENT)
    sums = a.address.scalars(buffers.bounds), a.address.rows(buffers.query_sums), a.address.rows(buffers.query_grad)
    return a.launch(a.queries, a.keys, a.bias, a.heads_per_key, a.scale, *sums, kernel=finish_query_gradient)
