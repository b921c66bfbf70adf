"""Neighborhood attention as two ops with the scores in between, which is how NATTEN's older models call it.

Tensors are heads first: [batch, heads, *token axes, dim]. Scores have a slot for each key of a query's window,
row-major. The derivatives of scores, sums and inverse sums are one another, so gradients of any order use kernels.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ninjaless.attention import checks
from ninjaless.attention.backends import Problem, Scoring, pytorch_unfused
from ninjaless.attention.backends.flash import unfused as in_triton
from ninjaless.attention.backends.flash.plans import WIDEST_HEAD
from ninjaless.attention.backends.flash.portable import PORTABLE
from ninjaless.attention.backends.pytorch import PYTORCH, without_autocast
from ninjaless.attention.buffers import Buffers
from ninjaless.attention.patterns.neighborhood import Axis, Neighborhood
from ninjaless.runtime import device
from ninjaless.runtime.ops import Gradients, Op, Settings, Tensors, autocast

PerAxis = tuple[int, ...]


def neighborhood_scores(
    query: Tensor,
    key: Tensor,
    kernel_size: object,
    dilation: object = 1,
    is_causal: object = False,
    rpb: Tensor | None = None,
) -> Tensor:
    """query.key, unscaled, plus the bias. Slots that causality empties hold minus infinity."""
    query, key = autocast(query, key)
    return SCORES(ScoreInputs(query, key, rpb), (kernel_size, dilation, is_causal), _checked_scores)


def neighborhood_sums(
    attn: Tensor, value: Tensor, kernel_size: object, dilation: object = 1, is_causal: object = False
) -> Tensor:
    """Each query's sum of the values in its window, under any weights."""
    return SUMS(SumInputs(*autocast(attn, value)), (kernel_size, dilation, is_causal), _checked_sums)


class ScoreInputs(NamedTuple):
    query: Tensor
    key: Tensor
    bias: Tensor | None


class ScoreSettings(NamedTuple):
    fill: float  # for empty slots
    kernel_size: PerAxis
    dilation: PerAxis
    is_causal: PerAxis


class SumInputs(NamedTuple):
    weights: Tensor
    value: Tensor


class SumSettings(NamedTuple):
    inverse: bool  # each key sums over the queries that see it
    kernel_size: PerAxis
    dilation: PerAxis
    is_causal: PerAxis


def _checked_scores(inputs: ScoreInputs, *window: object) -> ScoreSettings:
    query, key, rpb = inputs
    checks.alike(query=query, key=key)
    settings = ScoreSettings(-math.inf, *_checked_window("query", query, *window))
    checks.shaped("key", key, query.shape, "to match query")
    if rpb is not None:
        checks.bias_table("rpb", rpb, query, query.shape[1], settings.kernel_size)
    return settings


def _checked_sums(inputs: SumInputs, *window: object) -> SumSettings:
    attn, value = inputs
    checks.alike(attn=attn, value=value)
    settings = SumSettings(False, *_checked_window("value", value, *window))
    slots = math.prod(settings.kernel_size)
    checks.shaped("attn", attn, [*value.shape[:-1], slots], "with a weight for each key of a window")
    return settings


def _checked_window(
    name: str, rows: Tensor, kernel_size: object, dilation: object, is_causal: object
) -> tuple[PerAxis, PerAxis, PerAxis]:
    rank = rows.dim() - 3
    if not 1 <= rank <= 3 or rows.shape[-1] == 0:
        raise ValueError(f"{name} has shape {list(rows.shape)}; it must be [batch, heads, *1 to 3 token axes, dim]")
    kernel, steps = checks.counts("kernel_size", kernel_size, rank), checks.counts("dilation", dilation, rank)
    checks.window_fits(rows.shape[2:-1], kernel, [1] * rank, steps)
    return kernel, steps, checks.flags("is_causal", is_causal, rank)


def _window(settings: ScoreSettings | SumSettings) -> tuple[PerAxis, PerAxis, PerAxis]:
    return settings.kernel_size, settings.dilation, settings.is_causal


def _pattern(rows: Tensor, settings: ScoreSettings | SumSettings) -> Neighborhood:
    per_axis = zip(rows.shape[2:-1], *_window(settings), strict=True)
    return Neighborhood(tuple([Axis(length, size, 1, step, bool(causal)) for length, size, step, causal in per_axis]))


def _uses_kernels(pattern: Neighborhood, rows: Tensor) -> bool:
    sample, problem = Buffers(*[rows.movedim(1, -2)] * 3), Problem(pattern, Scoring(1.0), lambda buffers: buffers)
    return device.choose((PORTABLE, PYTORCH), rows.device, problem, sample) is PORTABLE


def _unflattened(flat: Tensor, like: Tensor) -> Tensor:
    return flat.unflatten(2, like.shape[2:-1]).clone(memory_format=torch.contiguous_format)


class _Unfused(Op[Tensors, Settings, Tensor]):
    has_gradients = True

    def on_dtensors(self, tensors: Tensors, settings: Settings) -> Tensor:
        from ninjaless.attention.sharding import on_shards

        head_axes = [0 if name == "bias" else 1 for name in self.tensors._fields]
        return on_shards(lambda _, *shards: (self(self.tensors(*shards), settings),), tensors, head_axes)[0]


class _Scores(_Unfused[ScoreInputs, ScoreSettings]):
    def allocate(self, inputs: ScoreInputs, settings: ScoreSettings) -> Tensor:
        return inputs.query.new_empty((*inputs.query.shape[:-1], math.prod(settings.kernel_size)))

    def in_pytorch(self, inputs: ScoreInputs, settings: ScoreSettings) -> Tensor:
        (query, key, bias), pattern = inputs, _pattern(inputs.query, settings)
        with without_autocast(query.device):
            flat = pytorch_unfused.scores(pattern, query.flatten(2, -2), key.flatten(2, -2), bias, settings.fill)
        return _unflattened(flat, query)

    def prepare(self, inputs: ScoreInputs, settings: ScoreSettings) -> Callable[[ScoreInputs], Tensor]:
        if _uses_kernels(pattern := _pattern(inputs.query, settings), inputs.query):
            return in_triton.prepare_scores(pattern, *inputs, settings.fill)
        return lambda inputs: self.in_pytorch(inputs, settings)

    def flops(self, inputs: ScoreInputs, settings: ScoreSettings) -> int:
        return 2 * inputs.query.numel() * math.prod(settings.kernel_size)

    def not_saved(self, inputs: ScoreInputs) -> Iterable[str]:
        return ("bias",)

    def gradients(
        self, inputs: ScoreInputs, settings: ScoreSettings, needed: Container[str], *results: Tensor
    ) -> Gradients:
        (grad,), grads = results, {}
        if "query" in needed:
            grads["query"] = SUMS(SumInputs(grad, inputs.key), SumSettings(False, *_window(settings)))
        if "key" in needed:
            grads["key"] = SUMS(SumInputs(grad, inputs.query), SumSettings(True, *_window(settings)))
        if "bias" in needed:
            grads["bias"] = pytorch_unfused.bias_gradient(_pattern(inputs.query, settings), grad)
        return grads


class _Sums(_Unfused[SumInputs, SumSettings]):
    def allocate(self, inputs: SumInputs, settings: SumSettings) -> Tensor:
        return inputs.value.new_empty(inputs.value.shape)

    def in_pytorch(self, inputs: SumInputs, settings: SumSettings) -> Tensor:
        (weights, value), compute = inputs, pytorch_unfused.inverse_sums if settings.inverse else pytorch_unfused.sums
        with without_autocast(value.device):
            return _unflattened(compute(_pattern(value, settings), weights.flatten(2, -2), value.flatten(2, -2)), value)

    def prepare(self, inputs: SumInputs, settings: SumSettings) -> Callable[[SumInputs], Tensor]:
        if _uses_kernels(pattern := _pattern(inputs.value, settings), inputs.value[..., :WIDEST_HEAD]):
            return in_triton.prepare_sums(pattern, *inputs, settings.inverse)
        return lambda inputs: self.in_pytorch(inputs, settings)

    def flops(self, inputs: SumInputs, settings: SumSettings) -> int:
        return 2 * inputs.value.numel() * math.prod(settings.kernel_size)

    def gradients(
        self, inputs: SumInputs, settings: SumSettings, needed: Container[str], *results: Tensor
    ) -> Gradients:
        (grad,), grads = results, {}
        if "weights" in needed:
            query, key = (inputs.value, grad) if settings.inverse else (grad, inputs.value)
            grads["weights"] = SCORES(ScoreInputs(query, key, None), ScoreSettings(0.0, *_window(settings)))
        if "value" in needed:
            grads["value"] = SUMS(
                SumInputs(inputs.weights, grad), SumSettings(not settings.inverse, *_window(settings))
            )
        return grads


SCORES = _Scores("neighborhood_scores", ScoreInputs, ScoreSettings)
SUMS = _Sums("neighborhood_sums", SumInputs, SumSettings)
