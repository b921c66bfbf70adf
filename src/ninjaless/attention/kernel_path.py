"""Fused attention by kernels: their buffers, their order, and the sums that finish their partial gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ninjaless.attention import launches, tiling
from ninjaless.attention.geometry import Pattern, SlidingTiles
from ninjaless.attention.operands import widths
from ninjaless.attention.problem import Buffers, Inputs, Outcome
from ninjaless.attention.routing import is_mappable
from ninjaless.runtime.arguments import ceil_div
from ninjaless.runtime.plans import Run, gpu_for

_BLOCKS_PER_PROCESSOR = 16  # what a reduction is split into, so that it fills the GPU
_SHORTEST_SLAB = 256


def prepare_forward(path: str, pattern: Pattern, inputs: Inputs, scale: float, out: Tensor, lse: Tensor) -> Run:
    """The launch takes the inputs, then `out` and `lse`."""
    return launches.attend.prepare(Buffers(*inputs, out, lse), pattern, scale, path)


def prepare_backward(
    path: str, pattern: Pattern, inputs: Inputs, scale: float, outcome: Outcome, grads: Sequence[Any]
) -> Callable[[Inputs, Outcome, Sequence[Any]], None]:
    """The result fills in the gradients that are not None. The query's never is, as its kernel also computes delta."""
    # After a sum(), for one, the output's gradient is a single broadcast element.
    relayout = not is_mappable(outcome.out_grad) and (path == "hopper" or outcome.out_grad.stride(-1) != 1)
    shared = inputs.query.shape[-2] != inputs.key.shape[-2]

    def gather(inputs: Inputs, outcome: Outcome, grads: Sequence[Any], **where: Any) -> Buffers:
        if relayout:
            outcome = outcome._replace(out_grad=torch.empty_like(outcome.out, **where).copy_(outcome.out_grad))
        parts = grads[1:3]
        if shared and parts[0] is not None:
            parts = [grad.new_empty((*inputs.query.shape[:-1], grad.shape[-1])) for grad in parts]
        return Buffers(*inputs, *outcome, torch.empty_like(outcome.lse, **where), grads[0], *parts)

    sample = gather(inputs, outcome, grads, device="meta")
    steps = [launches.query_gradient.prepare(sample, pattern, scale, path)]
    if grads[1] is not None:
        gpu, sizes = gpu_for(inputs.query.device), widths(inputs.key, inputs.value)
        at_once = path == "hopper" or tiling.holds_both_key_gradients(gpu, pattern, sizes, sample.is_plain)
        passes = [sample] if at_once else [sample._replace(value_grad=None), sample._replace(key_grad=None)]
        steps += [launches.key_gradients.prepare(each, pattern, scale, path) for each in passes]

    def run(inputs: Inputs, outcome: Outcome, grads: Sequence[Any]) -> None:
        buffers = gather(inputs, outcome, grads)
        for step in steps:
            step(buffers)
        for grad, part in ((grads[1], buffers.key_grad), (grads[2], buffers.value_grad)):
            if part is not grad:
                _sum_over_shared_heads(grad, part)
            if grad is not None and isinstance(pattern, SlidingTiles):
                grad[:, pattern.video_length + pattern.text_length :] = 0
        if grads[3] is not None:
            grads[3].copy_(_bias_gradient(pattern, buffers, scale).view(grads[3].shape))
        if grads[4] is not None:
            _additional_gradients(pattern, buffers, scale, *grads[4:])

    return run


def _sum_over_shared_heads(grad: Tensor, per_query_head: Tensor) -> None:
    grad.copy_(per_query_head.unflatten(-2, (grad.shape[-2], -1)).sum(-2))


def _shares(buffers: Buffers, programs: int, most: int) -> int:
    return int(min(most, ceil_div(_BLOCKS_PER_PROCESSOR * gpu_for(buffers.query.device).processors, programs)))


def _additional_gradients(pattern: Any, buffers: Buffers, scale: float, *grads: Tensor) -> None:
    batch, *lengths, heads, _ = buffers.query.shape
    count = buffers.additional_keys.shape[1]
    slabs = _shares(buffers, batch * heads * ceil_div(count, 16), ceil_div(math.prod(lengths), _SHORTEST_SLAB))
    parts = [grad.new_empty((batch, slabs, count, heads, grad.shape[-1]), dtype=torch.float32) for grad in grads]
    launches.additional_gradients(buffers._replace(key_grad=parts[0], value_grad=parts[1]), pattern, scale)
    for grad, part in zip(grads, parts, strict=True):
        _sum_over_shared_heads(grad, part.sum(1))


def _bias_gradient(pattern: Any, buffers: Buffers, scale: float) -> Tensor:
    query = buffers.query
    heads = query.shape[-2]
    own, visited, first, count = launches.BiasTiles.of(gpu_for(query.device), pattern, widths(query, buffers.value))
    shares = _shares(buffers, heads * math.prod(count), ceil_div(math.prod(query.shape[:-2]), math.prod(own)))
    tiles = query.new_empty((shares, heads, *count, *own, *visited), dtype=torch.float32)
    launches.bias_gradient_tiles(buffers._replace(bias_tiles=tiles), pattern, scale)

    # Lay each axis' boxes end to end: [head, *query, *key]. One offset is then a diagonal.
    joined = tiles.sum(0).permute(0, 4, 5, 6, 1, 7, 2, 8, 3, 9).contiguous()
    head_stride, *strides = joined.view(heads, *own, *(c * v for c, v in zip(count, visited, strict=True))).stride()
    query_strides, key_strides = strides[:3], strides[3:]
    kernel = [axis.kernel for axis in tiling.three_axes(pattern)]
    diagonals = joined.as_strided(
        (heads, *(2 * size - 1 for size in kernel), *own),
        (head_stride, *key_strides, *map(sum, zip(query_strides, key_strides, strict=True))),
        sum((1 - size - start) * stride for size, start, stride in zip(kernel, first, key_strides, strict=True)),
    )
    return diagonals.sum((-3, -2, -1))
