"""Attention in plain PyTorch, a patch at a time: any device and dtype, in memory linear in the tokens.

Both passes are made of differentiable operations, so they also serve double backward and `torch.func`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from ninjaless.attention.geometry import Pattern, SlidingTiles
from ninjaless.attention.patches import Budget, Patch, patches
from ninjaless.attention.problem import Inputs, Outcome


def precise(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if torch.amp.is_autocast_available(device.type) else nullcontext()


def sequence(tensor: Tensor) -> Tensor:
    """[batch, *tokens, heads, dim] as [batch, heads, tokens, dim]."""
    return tensor.flatten(1, -3).transpose(1, 2)


def gather(rows: Tensor, index: Tensor) -> Tensor:
    """[batch, heads, blocks, tokens, dim], in the dtype that we compute in."""
    return rows[:, :, index].to(precise(rows.dtype))


def scatter_add(rows: Tensor, index: Tensor, blocks: Tensor) -> None:
    """The inverse of `gather`. Each device has its own operation that adds in a fixed order."""
    index, blocks = index.flatten(), blocks.flatten(2, 3)
    if rows.is_cuda:
        rows.movedim(2, 0).index_put_((index,), blocks.movedim(2, 0), accumulate=True)
    else:
        rows.index_add_(2, index, blocks)


def in_token_order(pieces: list[Tensor], destinations: list[Tensor], length: int) -> Tensor:
    """Join each patch's [batch, heads, blocks, queries, dim] into [batch, tokens, heads, dim]."""
    tokens = torch.cat(destinations)
    source = tokens.new_zeros(length + 1).scatter(0, tokens, torch.arange(len(tokens), device=tokens.device))
    return torch.cat([piece.flatten(2, 3).transpose(1, 2) for piece in pieces], 1)[:, source[:length]]


class _Problem:
    """Heads that share a window."""

    def __init__(self, pattern: Pattern, inputs: Inputs, scale: float) -> None:
        self.pattern, self.scale = pattern, scale
        self.query, self.key, self.value = map(sequence, inputs[:3])
        self.bias = None if inputs.bias is None else inputs.bias.flatten(1)
        self.more_keys, self.more_values = (None if t is None else sequence(t) for t in inputs[4:])
        self.batch, self.heads, self.length, _ = self.query.shape
        self.group = self.heads // self.key.shape[1]

    def patches(self) -> Iterator[Patch]:
        width = self.key.shape[-1] + self.value.shape[-1]
        more = 0 if self.more_keys is None else self.more_keys.shape[2]
        return patches(self.pattern, self.length, Budget(self.query.device, self.batch * self.heads, width + more))

    def seen(self, rows: Tensor, more: Tensor | None, patch: Patch) -> Tensor:
        """Each block's keys or values, then the additional ones, for every query head."""
        blocks = gather(rows, patch.keys)
        if more is not None:
            blocks = torch.cat([blocks, more.to(blocks.dtype)[:, :, None].expand(-1, -1, len(patch.keys), -1, -1)], 3)
        return blocks.repeat_interleave(self.group, 1) if self.group > 1 else blocks

    def scores(self, patch: Patch, queries: Tensor, keys: Tensor) -> Tensor:
        additive = torch.zeros((), dtype=queries.dtype, device=queries.device)
        if self.bias is not None:
            additive = self.bias.to(queries.dtype)[:, patch.bias_entries()]
        additive = torch.where(patch.visible, additive, -torch.inf)
        more = keys.shape[3] - patch.keys.shape[1]
        return (queries * self.scale) @ keys.mT + torch.nn.functional.pad(additive, (0, more))


def _by_window(pattern: Pattern, inputs: Inputs) -> Iterator[tuple[Pattern, slice, slice]]:
    """Patterns with one window, each with its query heads and its key heads."""
    if not isinstance(pattern, SlidingTiles) or len(pattern.windows) == 1:
        yield pattern, slice(None), slice(None)
        return
    group = inputs.query.shape[-2] // inputs.key.shape[-2]
    for head, window in enumerate(pattern.windows):
        yield pattern._replace(windows=(window,)), slice(head, head + 1), slice(head // group, head // group + 1)


def _of_heads(inputs: Inputs, heads: slice, key_heads: slice) -> Inputs:
    query, key, value = inputs[:3]
    return inputs._replace(query=query[..., heads, :], key=key[..., key_heads, :], value=value[..., key_heads, :])


def forward(pattern: Pattern, inputs: Inputs, scale: float) -> tuple[Tensor, Tensor]:
    """The output and the log of each softmax's denominator."""
    with without_autocast(inputs.query.device):
        results = [
            _forward(_Problem(part, _of_heads(inputs, heads, key_heads), scale))
            for part, heads, key_heads in _by_window(pattern, inputs)
        ]
    out, lse = results[0] if len(results) == 1 else (torch.cat(parts, 2) for parts in zip(*results, strict=True))
    return out.reshape(*inputs.query.shape[:-1], inputs.value.shape[-1]), lse.reshape(inputs.query.shape[:-1])


def _forward(problem: _Problem) -> tuple[Tensor, Tensor]:
    placed, outs, lses = [], [], []
    for patch in problem.patches():
        keys = problem.seen(problem.key, problem.more_keys, patch)
        scores = problem.scores(patch, gather(problem.query, patch.queries), keys)
        maximum = scores.detach().amax(-1, keepdim=True)
        weights = (scores - maximum).exp()
        total = weights.sum(-1, keepdim=True)
        out = weights @ problem.seen(problem.value, problem.more_values, patch) / total
        placed.append(patch.destinations(problem.length))
        outs.append(out.to(problem.query.dtype))
        lses.append(maximum + total.log())
    return in_token_order(outs, placed, problem.length), in_token_order(lses, placed, problem.length)


def backward(pattern: Pattern, inputs: Inputs, scale: float, outcome: Outcome) -> list[Tensor | None]:
    """The gradient of each input."""
    out, lse, out_grad, lse_grad = outcome
    dtype = precise(out.dtype)
    delta = (out.to(dtype) * out_grad.to(dtype)).sum(-1) - (0 if lse_grad is None else lse_grad)
    per_query = out_grad, lse[..., None], delta[..., None]
    grads = [None if t is None else delta.new_zeros(t.shape) for t in inputs]  # batched, under vmap, if it is
    with without_autocast(out.device):
        for part, heads, key_heads in _by_window(pattern, inputs):
            _backward(
                _Problem(part, _of_heads(inputs, heads, key_heads), scale),
                _Problem(part, _of_heads(Inputs._make(grads), heads, key_heads), scale),
                *(sequence(tensor[..., heads, :]) for tensor in per_query),
            )
    return [None if grad is None or t is None else grad.to(t.dtype) for grad, t in zip(grads, inputs, strict=True)]


def _backward(problem: _Problem, grads: _Problem, out_grad: Tensor, lse: Tensor, delta: Tensor) -> None:
    def add(rows: Tensor, more: Tensor | None, patch: Patch, blocks: Tensor) -> None:
        blocks = blocks.unflatten(1, (-1, problem.group)).sum(2)
        scatter_add(rows, patch.keys, blocks[:, :, :, : patch.keys.shape[1]])
        if more is not None:
            more += blocks[:, :, :, patch.keys.shape[1] :].sum(2)

    for patch in problem.patches():
        queries, upstream = gather(problem.query, patch.queries), gather(out_grad, patch.queries)
        keys = problem.seen(problem.key, problem.more_keys, patch)
        values = problem.seen(problem.value, problem.more_values, patch)
        normalizer = torch.where(patch.real[..., None], gather(lse, patch.queries), torch.inf)
        weights = (problem.scores(patch, queries, keys) - normalizer).exp()
        score_grads = weights * (upstream @ values.mT - gather(delta, patch.queries))
        scatter_add(grads.query, patch.queries, score_grads @ keys * problem.scale)
        add(grads.key, grads.more_keys, patch, score_grads.mT @ queries * problem.scale)
        add(grads.value, grads.more_values, patch, weights.mT @ upstream)
        if grads.bias is not None:
            in_window = score_grads[..., : patch.keys.shape[1]].sum(0, keepdim=True).flatten(3)
            scatter_add(grads.bias[None], patch.bias_entries(), in_window)
