"""Neighborhood attention as two ops with the scores in between, which is how NATTEN's older models call it.

Tensors are heads first: [batch, heads, *token axes, dim]. Scores have a slot for each key of a query's window,
row-major. The derivatives of scores, sums and inverse sums are one another, so gradients of any order use kernels.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ninjaless.attention import checks, unfused_torch_path
from ninjaless.attention.geometry import Axis, Neighborhood
from ninjaless.attention.routing import WIDEST_HEAD, portable_obstacle
from ninjaless.attention.torch_path import without_autocast
from ninjaless.runtime.ops import autocast, define, differentiate, is_distributed, must_decompose
from ninjaless.runtime.paths import choose_path
from ninjaless.runtime.prepared import Prepared, needs_no_dispatcher


def neighborhood_scores(
    query: Tensor, key: Tensor, kernel_size: Any, dilation: Any = 1, is_causal: Any = False, rpb: Tensor | None = None
) -> Tensor:
    """query.key, unscaled, plus the bias. Slots that causality empties hold minus infinity."""
    tensors, window = (*autocast(query, key), rpb), (kernel_size, dilation, is_causal)
    if needs_no_dispatcher(tensors):
        return _SCORES.after(_check_scores, tensors, window)
    return _apply(SCORES, _scores_in_pytorch, _check_scores(*tensors, *window), head_axes=(1, 1, 0))


def neighborhood_sums(
    attn: Tensor, value: Tensor, kernel_size: Any, dilation: Any = 1, is_causal: Any = False
) -> Tensor:
    """Each query's sum of the values in its window, under any weights."""
    tensors, window = autocast(attn, value), (kernel_size, dilation, is_causal)
    if needs_no_dispatcher(tensors):
        return _SUMS.after(_check_sums, tensors, window)
    return _apply(SUMS, _sums_in_pytorch, _check_sums(*tensors, *window), head_axes=(1, 1))


def _apply(op: Any, decomposed: Any, arguments: tuple[Any, ...], head_axes: tuple[int, ...]) -> Tensor:
    function = decomposed if must_decompose() else op
    if not is_distributed(arguments[0]):
        return function(*arguments)
    from ninjaless.attention.sharding import on_shards

    tensors, settings = arguments[: len(head_axes)], arguments[len(head_axes) :]
    return on_shards(lambda _, *shards: (function(*shards, *settings),), tensors, head_axes)[0]


def _check_scores(*arguments: Any) -> tuple[Any, ...]:
    query, key, rpb, *window = arguments
    checks.alike(query=query, key=key)
    kernel, *rest = _checked_window("query", query, *window)
    checks.shaped("key", key, query.shape, "to match query")
    if rpb is not None:
        checks.bias_table("rpb", rpb, query, query.shape[1], kernel)
    return query, key, rpb, -math.inf, kernel, *rest


def _check_sums(*arguments: Any) -> tuple[Any, ...]:
    attn, value, *window = arguments
    checks.alike(attn=attn, value=value)
    kernel, *rest = _checked_window("value", value, *window)
    checks.shaped("attn", attn, [*value.shape[:-1], math.prod(kernel)], "with a weight for each key of a window")
    return attn, value, False, kernel, *rest


def _checked_window(name: str, rows: Tensor, kernel_size: Any, dilation: Any, is_causal: Any) -> tuple[Any, ...]:
    rank = rows.dim() - 3
    if not 1 <= rank <= 3 or rows.shape[-1] == 0:
        raise ValueError(f"{name} has shape {list(rows.shape)}; it must be [batch, heads, *1 to 3 token axes, dim]")
    kernel, steps = checks.counts("kernel_size", kernel_size, rank), checks.counts("dilation", dilation, rank)
    checks.window_fits(rows.shape[2:-1], kernel, [1] * rank, steps)
    return kernel, steps, checks.flags("is_causal", is_causal, rank)


def _pattern(rows: Tensor, kernel: Sequence[int], dilation: Sequence[int], causal: Sequence[bool]) -> Neighborhood:
    return Neighborhood(tuple(map(Axis, rows.shape[2:-1], kernel, [1] * len(kernel), dilation, map(bool, causal))))


def _uses_kernels(pattern: Neighborhood, rows: Tensor) -> bool:
    obstacle = portable_obstacle(pattern, _heads_last(rows))
    return choose_path({"triton": obstacle}, on_gpu=rows.device.type != "cpu") == "triton"


def _heads_last(rows: Tensor) -> Tensor:
    return rows.movedim(1, -2)


def _scores_in_pytorch(query: Tensor, key: Tensor, bias: Tensor | None, fill: float, *window: Any) -> Tensor:
    with without_autocast(query.device):
        flat = unfused_torch_path.scores(_pattern(query, *window), query.flatten(2, -2), key.flatten(2, -2), bias, fill)
    return flat.unflatten(2, query.shape[2:-1]).clone(memory_format=torch.contiguous_format)


def _sums_in_pytorch(weights: Tensor, value: Tensor, inverse: bool, *window: Any) -> Tensor:
    compute = unfused_torch_path.inverse_sums if inverse else unfused_torch_path.sums
    with without_autocast(value.device):
        flat = compute(_pattern(value, *window), weights.flatten(2, -2), value.flatten(2, -2))
    return flat.unflatten(2, value.shape[2:-1]).clone(memory_format=torch.contiguous_format)


def _empty_scores(query: Tensor, key: Tensor, bias: Any, fill: float, kernel: Sequence[int], *_: Any) -> Tensor:
    return query.new_empty((*query.shape[:-1], math.prod(kernel)))


def _empty_sums(weights: Tensor, value: Tensor, *_: Any) -> Tensor:
    return value.new_empty(value.shape)


def _prepare_scores(
    query: Tensor, key: Tensor, bias: Tensor | None, fill: float, *window: Any
) -> Callable[..., Tensor]:
    pattern = _pattern(query, *window)
    if not _uses_kernels(pattern, query):
        return lambda query, key, bias: _scores_in_pytorch(query, key, bias, fill, *window)
    from ninjaless.attention import launches  # imports Triton

    shape, has_empty_slots = (*query.shape[:-1], pattern.volume), any(axis.causal for axis in pattern.axes)
    future = query.new_empty(shape, device="meta")
    launch = launches.window_scores.prepare((_heads_last(query), _heads_last(key), bias, _heads_last(future)), pattern)

    def run(query: Tensor, key: Tensor, bias: Tensor | None) -> Tensor:
        out = query.new_full(shape, fill) if has_empty_slots else query.new_empty(shape)
        launch((query, key, bias, out))
        return out

    return run


def _prepare_sums(weights: Tensor, value: Tensor, inverse: bool, *window: Any) -> Callable[..., Tensor]:
    pattern, shape = _pattern(value, *window), tuple(value.shape)
    if not _uses_kernels(pattern, value[..., :WIDEST_HEAD]):
        return lambda weights, value: _sums_in_pytorch(weights, value, inverse, *window)
    from ninjaless.attention import launches

    def slices(rows: Tensor) -> Sequence[Tensor]:
        return rows.split(WIDEST_HEAD, -1) if shape[-1] > WIDEST_HEAD else (rows,)

    pairs = zip(slices(value), slices(value.new_empty(shape, device="meta")), strict=True)
    steps = [
        launches.window_sums.prepare(tuple(map(_heads_last, (weights, *pair))), pattern, inverse) for pair in pairs
    ]

    def run(weights: Tensor, value: Tensor) -> Tensor:
        out = value.new_empty(shape)
        for launch, source, target in zip(steps, slices(value), slices(out), strict=True):
            launch((weights, source, target))
        return out

    return run


def _save(ctx: Any, arguments: Sequence[Any], _: Tensor) -> None:
    ctx.save_for_backward(*arguments[:2])
    ctx.inverse, ctx.window = arguments[2] is True, arguments[-3:]


def _score_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    query, key = ctx.saved_tensors
    for_query, for_key, for_bias = ctx.needs_input_grad[:3]
    return (
        SUMS(grad, key, False, *ctx.window) if for_query else None,
        SUMS(grad, query, True, *ctx.window) if for_key else None,
        unfused_torch_path.bias_gradient(_pattern(query, *ctx.window), grad) if for_bias else None,
        *[None] * 4,
    )


def _sum_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    weights, value = ctx.saved_tensors
    for_weights, for_value = ctx.needs_input_grad[:2]
    as_query, as_key = (value, grad) if ctx.inverse else (grad, value)
    return (
        SCORES(as_query, as_key, None, 0.0, *ctx.window) if for_weights else None,
        SUMS(weights, grad, not ctx.inverse, *ctx.window) if for_value else None,
        *[None] * 4,
    )


_WINDOW = "int[] kernel_size, int[] dilation, int[] is_causal"
_SCORES, _SUMS = Prepared(_prepare_scores, 3), Prepared(_prepare_sums, 2)
SCORES = define(
    f"neighborhood_scores(Tensor query, Tensor key, Tensor? bias, float fill, {_WINDOW}) -> Tensor",
    _SCORES,
    _empty_scores,
)
SUMS = define(f"neighborhood_sums(Tensor weights, Tensor value, bool inverse, {_WINDOW}) -> Tensor", _SUMS, _empty_sums)
_SCORES.with_autograd = differentiate(SCORES, _save, _score_gradients)
_SUMS.with_autograd = differentiate(SUMS, _save, _sum_gradients)
