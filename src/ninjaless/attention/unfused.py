"""Neighborhood attention as two ops with the scores in between, which is how NATTEN's older models call it.

Tensors are heads first: [batch, heads, *token axes, dim]. Scores have a slot for each key of a query's window,
row-major. The derivatives of scores, sums and inverse sums are one another, so gradients of any order use kernels.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ninjaless.attention import checks, unfused_torch_path
from ninjaless.attention.geometry import Axis, Neighborhood
from ninjaless.attention.routing import WIDEST_HEAD, portable_obstacle
from ninjaless.attention.torch_path import without_autocast
from ninjaless.runtime.ops import autocast, define, differentiate, is_distributed, must_decompose
from ninjaless.runtime.paths import choose_path


def neighborhood_scores(
    query: Tensor, key: Tensor, kernel_size: Any, dilation: Any = 1, is_causal: Any = False, rpb: Tensor | None = None
) -> Tensor:
    """query.key, unscaled, plus the bias. Slots that causality empties hold minus infinity."""
    query, key = autocast(query, key)
    checks.alike(query=query, key=key)
    window = _checked_window("query", query, kernel_size, dilation, is_causal)
    checks.shaped("key", key, query.shape, "to match query")
    if rpb is not None:
        checks.bias_table("rpb", rpb, query, query.shape[1], window[0])
    return _apply(SCORES, _scores_in_pytorch, (query, key, rpb), (-math.inf, *window))


def neighborhood_sums(
    attn: Tensor, value: Tensor, kernel_size: Any, dilation: Any = 1, is_causal: Any = False
) -> Tensor:
    """Each query's sum of the values in its window, under any weights."""
    attn, value = autocast(attn, value)
    checks.alike(attn=attn, value=value)
    window = _checked_window("value", value, kernel_size, dilation, is_causal)
    checks.shaped("attn", attn, [*value.shape[:-1], math.prod(window[0])], "with a weight for each key of a window")
    return _apply(SUMS, _sums_in_pytorch, (attn, value), (False, *window))


def _apply(op: Any, decomposed: Any, tensors: tuple[Any, ...], settings: tuple[Any, ...]) -> Tensor:
    function = decomposed if must_decompose() else op
    if not is_distributed(tensors[0]):
        return function(*tensors, *settings)
    from ninjaless.attention.sharding import on_shards

    return on_shards(lambda _, *shards: (function(*shards, *settings),), tensors, (1, 1, 0)[: len(tensors)])[0]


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
    return flat.unflatten(2, query.shape[2:-1]).contiguous()


def _sums_in_pytorch(weights: Tensor, value: Tensor, inverse: bool, *window: Any) -> Tensor:
    compute = unfused_torch_path.inverse_sums if inverse else unfused_torch_path.sums
    with without_autocast(value.device):
        flat = compute(_pattern(value, *window), weights.flatten(2, -2), value.flatten(2, -2))
    return flat.unflatten(2, value.shape[2:-1]).contiguous()


def _empty_scores(query: Tensor, key: Tensor, bias: Any, fill: float, kernel: Sequence[int], *_: Any) -> Tensor:
    return query.new_empty((*query.shape[:-1], math.prod(kernel)))


def _empty_sums(weights: Tensor, value: Tensor, *_: Any) -> Tensor:
    return value.new_empty(value.shape)


def _scores(query: Tensor, key: Tensor, bias: Tensor | None, fill: float, *window: Any) -> Tensor:
    pattern = _pattern(query, *window)
    if not _uses_kernels(pattern, query):
        return _scores_in_pytorch(query, key, bias, fill, *window)
    from ninjaless.attention import launches  # imports Triton

    out = _empty_scores(query, key, bias, fill, *window)
    if any(axis.causal for axis in pattern.axes):
        out.fill_(fill)
    launches.window_scores((_heads_last(query), _heads_last(key), bias, _heads_last(out)), pattern)
    return out


def _sums(weights: Tensor, value: Tensor, inverse: bool, *window: Any) -> Tensor:
    pattern, slices = _pattern(value, *window), value.split(WIDEST_HEAD, -1)
    if not _uses_kernels(pattern, slices[0]):
        return _sums_in_pytorch(weights, value, inverse, *window)
    from ninjaless.attention import launches

    out = _empty_sums(weights, value)
    for source, target in zip(slices, out.split(WIDEST_HEAD, -1), strict=True):
        launches.window_sums((_heads_last(weights), _heads_last(source), _heads_last(target)), pattern, inverse)
    return out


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
SCORES = define(
    f"neighborhood_scores(Tensor query, Tensor key, Tensor? bias, float fill, {_WINDOW}) -> Tensor",
    _scores,
    _empty_scores,
)
SUMS = define(f"neighborhood_sums(Tensor weights, Tensor value, bool inverse, {_WINDOW}) -> Tensor", _sums, _empty_sums)
differentiate(SCORES, _save, _score_gradients)
differentiate(SUMS, _save, _sum_gradients)
