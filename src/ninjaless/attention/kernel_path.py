"""Fused attention by kernels: their buffers, their order, and the sums that finish their partial gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ninjaless.attention import launches, tiling
from ninjaless.attention.geometry import Neighborhood, Pattern, SlidingTiles, ceil_div
from ninjaless.attention.operands import widths
from ninjaless.attention.problem import Buffers, Inputs, Outcome
from ninjaless.attention.routing import is_mappable
from ninjaless.runtime.plans import Run, gpu_for

_BLOCKS_PER_PROCESSOR = 16  # what a reduction is split into, so that it fills the GPU
_SHORTEST_SLAB = 256


def prepare_forward(path: str, pattern: Pattern, inputs: Inputs, scale: float, out: Tensor, lse: Tensor) -> Run:
    """The launch takes the inputs, then `out` and `lse`."""
    return launches.attend.prepare(Buffers(*inputs, out, lse), pattern, scale, path)


def backward(
    path: str, pattern: Pattern, inputs: Inputs, scale: float, outcome: Outcome, grads: Sequence[Tensor | None]
) -> None:
    """Fill in the gradients that are not None. The query's never is, as its kernel also computes delta."""
    query_grad, key_grad, value_grad, bias_grad, more_key_grad, more_value_grad = grads
    if not is_mappable(outcome.out_grad) and (path == "hopper" or outcome.out_grad.stride(-1) != 1):
        outcome = outcome._replace(out_grad=torch.empty_like(outcome.out).copy_(outcome.out_grad))  # as after a sum()
    buffers = Buffers(*inputs, *outcome, delta=torch.empty_like(outcome.lse))
    launches.query_gradient(buffers._replace(grad=query_grad), pattern, scale, path)
    if key_grad is not None and value_grad is not None:
        _key_gradients(path, pattern, buffers, scale, key_grad, value_grad)
    if isinstance(pattern, Neighborhood):
        if bias_grad is not None:
            bias_grad.copy_(_bias_gradient(pattern, buffers, scale).view(bias_grad.shape))
        if more_key_grad is not None and more_value_grad is not None:
            _additional_gradients(pattern, buffers, scale, more_key_grad, more_value_grad)


def _sum_over_shared_heads(grad: Tensor, per_query_head: Tensor) -> None:
    grad.copy_(per_query_head.unflatten(-2, (grad.shape[-2], -1)).sum(-2))


def _key_gradients(path: str, pattern: Pattern, buffers: Buffers, scale: float, *grads: Tensor) -> None:
    shared = buffers.query.shape[-2] != buffers.key.shape[-2]
    parts = [grad.new_empty((*buffers.query.shape[:-1], grad.shape[-1])) if shared else grad for grad in grads]
    launches.key_gradients(buffers._replace(grad=parts[0], value_grad=parts[1]), pattern, scale, path)
    for grad, part in zip(grads, parts, strict=True):
        if shared:
            _sum_over_shared_heads(grad, part)
        if isinstance(pattern, SlidingTiles):
            grad[:, pattern.video_length + pattern.text_length :] = 0


def _shares(buffers: Buffers, programs: int, most: int) -> int:
    return int(min(most, ceil_div(_BLOCKS_PER_PROCESSOR * gpu_for(buffers.query.device).processors, programs)))


def _additional_gradients(pattern: Neighborhood, buffers: Buffers, scale: float, *grads: Tensor) -> None:
    batch, *lengths, heads, _ = buffers.query.shape
    count = buffers.additional_keys.shape[1]
    slabs = _shares(buffers, batch * heads * ceil_div(count, 16), ceil_div(math.prod(lengths), _SHORTEST_SLAB))
    parts = [grad.new_empty((batch, slabs, count, heads, grad.shape[-1]), dtype=torch.float32) for grad in grads]
    launches.additional_gradients(buffers._replace(grad=parts[0], value_grad=parts[1]), pattern, scale)
    for grad, part in zip(grads, parts, strict=True):
        _sum_over_shared_heads(grad, part.sum(1))


def _bias_gradient(pattern: Neighborhood, buffers: Buffers, scale: float) -> Tensor:
    query = buffers.query
    heads = query.shape[-2]
    own, visited, first, count = launches.BiasTiles.of(gpu_for(query.device), pattern, widths(query, buffers.value))
    shares = _shares(buffers, heads * math.prod(count), ceil_div(math.prod(query.shape[:-2]), math.prod(own)))
    tiles = query.new_empty((shares, heads, *count, *own, *visited), dtype=torch.float32)
    launches.bias_gradient_tiles(buffers._replace(grad=tiles), pattern, scale)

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
