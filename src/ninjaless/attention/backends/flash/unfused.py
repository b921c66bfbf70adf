"""The launches of the unfused products, on [batch, heads, *token axes, dim or slots]."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ninjaless.attention.backends.flash.plans import Addressing, Heads, Job, walk_argument
from ninjaless.attention.backends.flash.portable import PORTABLE
from ninjaless.attention.buffers import Buffers
from ninjaless.attention.patterns.neighborhood import Neighborhood
from ninjaless.runtime.arguments import Launch
from ninjaless.runtime.device import Gpu
from ninjaless.runtime.plans import Operand, Planned

Run = Callable[[Sequence[Any]], Tensor]


def _heads_last(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(each.movedim(1, -2) for each in tensors)


def prepare_scores(pattern: Neighborhood, query: Tensor, key: Tensor, bias: Tensor | None, fill: float) -> Run:
    shape, has_empty_slots = (*query.shape[:-1], pattern.volume), any(axis.causal for axis in pattern.axes)
    query, key, out = _heads_last(query, key, query.new_empty(shape, device="meta"))
    launch = _window_scores.prepare((query, key, bias, out), pattern)

    def run(inputs: Sequence[Any]) -> Tensor:
        out = inputs[0].new_full(shape, fill) if has_empty_slots else inputs[0].new_empty(shape)
        launch((*inputs, out))
        return out

    return run


def prepare_sums(pattern: Neighborhood, weights: Tensor, value: Tensor, inverse: bool) -> Run:
    shape, width = tuple(value.shape), PORTABLE.widest_value(Heads.of(Buffers(value, value, value)))

    def slices(rows: Tensor) -> Sequence[Tensor]:
        return rows.split(width, -1) if shape[-1] > width else (rows,)

    pairs = zip(slices(value), slices(value.new_empty(shape, device="meta")), strict=True)
    launches = [_window_sums.prepare(_heads_last(weights, *pair), pattern, inverse) for pair in pairs]

    def run(inputs: Sequence[Any]) -> Tensor:
        weights, value = inputs
        out = value.new_empty(shape)
        for launch, source, target in zip(launches, slices(value), slices(out), strict=True):
            launch((weights, source, target))
        return out

    return run


def _launch(
    kernel: object, gpu: Gpu, pattern: Neighborhood, rows: Buffers, inverse: bool, *arguments: object
) -> Launch:
    config = PORTABLE.config(gpu, pattern, Heads.of(rows), Job.UNFUSED)
    plan = pattern.walk(config, rows, inverse)
    return Launch(kernel, plan.programs, (walk_argument(plan, config, inverse), *arguments), PORTABLE.options(config))


@Planned
def _window_scores(gpu: Gpu, operands: Sequence[Operand], pattern: Neighborhood) -> Launch:
    from ninjaless.attention.kernels.portable.unfused import window_scores

    (query, key, bias, out), address = operands, Addressing(operands)
    arguments = address.rows(query), address.rows(key), address.bias(bias), address.slots(out)
    return _launch(window_scores, gpu, pattern, Buffers(query, key, key), False, *arguments)


@Planned
def _window_sums(gpu: Gpu, operands: Sequence[Operand], pattern: Neighborhood, inverse: bool) -> Launch:
    from ninjaless.attention.kernels.portable.unfused import window_sums

    (weights, value, out), address = operands, Addressing(operands)
    arguments = address.slots(weights), address.rows(value), address.rows(out)
    return _launch(window_sums, gpu, pattern, Buffers(value, value, value), inverse, *arguments)
