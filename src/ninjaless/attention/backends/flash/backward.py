"""The backward pass's launches: their order, their buffers, and the sums that finish their partial gradients."""

from __future__ import annotations

from typing import Protocol

import torch
from torch import Tensor

from ninjaless.attention.backends import Fill, Problem, Scoring
from ninjaless.attention.backends.flash import reductions
from ninjaless.attention.backends.flash.plans import Arguments, Heads, Job, Kernels, value_slices
from ninjaless.attention.buffers import Buffers
from ninjaless.attention.patterns import Pattern
from ninjaless.runtime.arguments import Launch
from ninjaless.runtime.device import Gpu, gpu_of
from ninjaless.runtime.plans import Planned

_MOST_SUMS = 192  # in one thread's registers
_SUMMED_OVER_SLICES = ("query_grad", "key_grad", "bias_grad", "additional_keys_grad")


class BackwardKernels(Kernels, Protocol):
    @property
    def portable(self) -> Kernels:
        """Those that reduce the gradients of the bias and of additional keys."""

    def can_stream(self, tensor: Tensor) -> bool:
        """Whether it reads this layout well."""

    def prepare_gradients(self, problem: Problem, sample: Buffers) -> Fill:
        """For buffers that it can stream, with heads last, and a dK and dV for each query head."""


@Planned
def _query_gradient(gpu: Gpu, buffers: Buffers, kernels: Kernels, pattern: Pattern, scoring: Scoring) -> Launch:
    a = Arguments(gpu, buffers, kernels, pattern, scoring, Job.QUERY_GRADIENT)
    inputs = a.queries, a.keys, a.additional, a.bias, a.heads_per_key, a.scale, a.address.rows(buffers.out)
    return a.launch(*inputs, a.address.scalars(buffers.lse_grad), a.address.rows(buffers.query_grad))


@Planned
def _key_gradients(gpu: Gpu, buffers: Buffers, kernels: Kernels, pattern: Pattern, scoring: Scoring) -> Launch:
    a = Arguments(gpu, buffers, kernels, pattern, scoring, Job.KEY_GRADIENTS)
    return a.launch(a.queries, a.keys, a.bias, a.heads_per_key, a.scale, a.key_grads)


def prepare_backward(kernels: BackwardKernels, problem: Problem, sample: Buffers) -> Fill:
    width = kernels.widest_value(Heads.of(sample))
    if sample.value.shape[-1] <= width:
        fill = _prepare_slice(kernels, problem, sample)
        return lambda buffers: fill(problem.heads_last(buffers))

    # Each later slice of the values adds to the other gradients. The lse's own gradient counts once.
    def later(buffers: Buffers) -> Buffers:
        wanted = {name: grad for name in _SUMMED_OVER_SLICES if (grad := getattr(buffers, name)) is not None}
        return buffers._replace(lse_grad=None, **{name: torch.empty_like(grad) for name, grad in wanted.items()})

    first, *rest = value_slices(sample, width)
    fill_first, *fill_rest = [_prepare_slice(kernels, problem, each) for each in (first, *map(later, rest))]

    def fill_in_slices(buffers: Buffers) -> None:
        first, *rest = value_slices(problem.heads_last(buffers), width)
        fill_first(first)
        for fill, each in zip(fill_rest, map(later, rest), strict=True):
            fill(each)
            for name in _SUMMED_OVER_SLICES:
                if (grad := getattr(first, name)) is not None:
                    grad += getattr(each, name)

    return fill_in_slices


def prepare_two_passes(kernels: BackwardKernels, problem: Problem, sample: Buffers) -> Fill:
    """The query's gradient, which also stores delta; then the keys'; then those that are reductions."""
    pattern, scoring, heads = problem.pattern, problem.scoring, Heads.of(sample, problem.scoring)
    future = sample._replace(delta=torch.empty_like(sample.lse, device="meta"))
    launches: list[Fill] = [_query_gradient.prepare(future, kernels, pattern, scoring)]
    if sample.key_grad is not None:
        config = kernels.config(gpu_of(sample.query.device), pattern, heads, Job.KEY_GRADIENTS)
        # Scoring twice costs less than sums that spill.
        at_once = config.block_m * heads.channels <= _MOST_SUMS * 32 * config.warps
        passes = [future] if at_once else [future._replace(value_grad=None), future._replace(key_grad=None)]
        launches += [_key_gradients.prepare(each, kernels, pattern, scoring) for each in passes]
    if sample.bias_grad is not None:
        launches.append(reductions.prepare_bias_gradient(kernels.portable, problem, future))

    def fill(buffers: Buffers) -> None:
        working = buffers._replace(delta=torch.empty_like(buffers.lse))
        for launch in launches:
            launch(working)
        if buffers.additional_keys_grad is not None:
            reductions.fill_additional_gradients(kernels.portable, problem, working)

    return fill


def _prepare_slice(kernels: BackwardKernels, problem: Problem, sample: Buffers) -> Fill:
    query_heads = sample.query.shape[-2]
    # After a sum(), for one, the output's gradient is a single broadcast element.
    copies_out_grad = not kernels.can_stream(sample.out_grad)
    is_gqa = sample.key_grad is not None and query_heads != sample.key.shape[-2]

    def with_scratch(buffers: Buffers, device: torch.device | None = None) -> Buffers:
        if copies_out_grad:
            room = buffers.out.new_empty(buffers.out.shape, device=device)
            buffers = buffers._replace(out_grad=room.copy_(buffers.out_grad))
        if is_gqa:  # the kernel writes one for each query head
            grads = {"key_grad": buffers.key_grad, "value_grad": buffers.value_grad}
            buffers = buffers._replace(
                **{n: t.new_empty((*t.shape[:-2], query_heads, t.shape[-1])) for n, t in grads.items()}
            )
        return buffers

    fill_gradients = kernels.prepare_gradients(problem, with_scratch(sample, torch.device("meta")))

    def fill(buffers: Buffers) -> None:
        working = with_scratch(buffers)
        problem.pattern.clear(working)
        fill_gradients(working)
        if is_gqa:
            reductions.sum_over_query_heads(buffers.key_grad, working.key_grad)
            reductions.sum_over_query_heads(buffers.value_grad, working.value_grad)

    return fill
