"""Attention in plain PyTorch, a chunk at a time: any device and dtype, in memory linear in the tokens.

Both passes are made of differentiable operations, so they also serve double backward and `torch.func`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from ninjaless.attention.backends import Fill, Problem
from ninjaless.attention.buffers import GRADIENTS, INPUTS, Buffers
from ninjaless.attention.patterns import Pattern
from ninjaless.attention.patterns.chunks import Budget, Chunk


class PyTorch:
    path = "torch"

    def obstacle(self, problem: Problem, sample: Buffers) -> None:
        return None

    def prepare_forward(self, problem: Problem, sample: Buffers) -> Fill:
        return functools.partial(_fill, forward, problem)

    def prepare_backward(self, problem: Problem, sample: Buffers) -> Fill:
        return functools.partial(_fill, backward, problem)


PYTORCH = PyTorch()


def _fill(compute: Callable[[Pattern, Buffers, float], dict[str, Tensor]], problem: Problem, buffers: Buffers) -> None:
    buffers = problem.heads_last(buffers)
    for name, result in compute(problem.pattern, buffers, problem.scale).items():
        if (buffer := getattr(buffers, name)) is not None:
            buffer.copy_(result)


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
    """Join each chunk's [batch, heads, blocks, queries, dim] into [batch, tokens, heads, dim]."""
    tokens = torch.cat(destinations)
    source = tokens.new_zeros(length + 1).scatter(0, tokens, torch.arange(len(tokens), device=tokens.device))
    return torch.cat([piece.flatten(2, 3).transpose(1, 2) for piece in pieces], 1)[:, source[:length]]


class _Heads:
    """Heads that share a pattern, as sequences."""

    def __init__(self, pattern: Pattern, buffers: Buffers, scale: float) -> None:
        self._pattern, self._buffers, self.scale = pattern, buffers, scale
        self.query, self.key, self.value = map(sequence, (buffers.query, buffers.key, buffers.value))
        self.bias = None if buffers.bias is None else buffers.bias.flatten(1)
        additional = buffers.additional_keys, buffers.additional_values
        self.more_keys, self.more_values = (None if each is None else sequence(each) for each in additional)
        self.batch, self.heads, self.length, _ = self.query.shape
        self.group = self.heads // self.key.shape[1]

    def chunks(self) -> Iterator[Chunk]:
        width = self.key.shape[-1] + self.value.shape[-1] + (0 if self.more_keys is None else self.more_keys.shape[2])
        return self._pattern.chunks(self._buffers, Budget(self.query.device, self.batch * self.heads, width))

    def seen(self, rows: Tensor, more: Tensor | None, chunk: Chunk) -> Tensor:
        """Each block's keys or values, then the additional ones, for every query head."""
        blocks = gather(rows, chunk.keys)
        if more is not None:
            blocks = torch.cat([blocks, more.to(blocks.dtype)[:, :, None].expand(-1, -1, len(chunk.keys), -1, -1)], 3)
        return blocks.repeat_interleave(self.group, 1) if self.group > 1 else blocks

    def scores(self, chunk: Chunk, queries: Tensor, keys: Tensor) -> Tensor:
        additive = torch.zeros((), dtype=queries.dtype, device=queries.device)
        if self.bias is not None:
            additive = self.bias.to(queries.dtype)[:, chunk.bias_entries()]
        additive = torch.where(chunk.visible, additive, -torch.inf)
        more = keys.shape[3] - chunk.keys.shape[1]
        return (queries * self.scale) @ keys.mT + torch.nn.functional.pad(additive, (0, more))


def _by_head(pattern: Pattern, buffers: Buffers) -> Iterator[tuple[Pattern, slice, slice]]:
    """Each distinct pattern, with its query heads and its key heads."""
    if len(patterns := pattern.by_head()) == 1:
        yield pattern, slice(None), slice(None)
        return
    group = buffers.query.shape[-2] // buffers.key.shape[-2]
    for head, each in enumerate(patterns):
        yield each, slice(head, head + 1), slice(head // group, head // group + 1)


def _of_heads(buffers: Buffers, heads: slice, key_heads: slice) -> Buffers:
    key, value = buffers.key[..., key_heads, :], buffers.value[..., key_heads, :]
    return buffers._replace(query=buffers.query[..., heads, :], key=key, value=value)


def forward(pattern: Pattern, buffers: Buffers, scale: float) -> dict[str, Tensor]:
    """`out`, and `lse`: the log of each softmax's denominator."""
    with without_autocast(buffers.query.device):
        results = [
            _forward(_Heads(each, _of_heads(buffers, heads, key_heads), scale))
            for each, heads, key_heads in _by_head(pattern, buffers)
        ]
    out, lse = results[0] if len(results) == 1 else (torch.cat(parts, 2) for parts in zip(*results, strict=True))
    rows = buffers.query.shape[:-1]
    return {"out": out.reshape(*rows, buffers.value.shape[-1]), "lse": lse.reshape(rows)}


def _forward(heads: _Heads) -> tuple[Tensor, Tensor]:
    placed, outs, lses = [], [], []
    for chunk in heads.chunks():
        keys = heads.seen(heads.key, heads.more_keys, chunk)
        scores = heads.scores(chunk, gather(heads.query, chunk.queries), keys)
        maximum = scores.detach().amax(-1, keepdim=True)
        sees_nothing = maximum == -torch.inf
        maximum = maximum.masked_fill(sees_nothing, 0)
        weights = (scores - maximum).exp()
        total = weights.sum(-1, keepdim=True) + sees_nothing
        out = weights @ heads.seen(heads.value, heads.more_values, chunk) / total
        placed.append(chunk.destinations(heads.length))
        outs.append(out.to(heads.query.dtype))
        lses.append((maximum + total.log()).masked_fill(sees_nothing, -torch.inf))
    return in_token_order(outs, placed, heads.length), in_token_order(lses, placed, heads.length)


def backward(pattern: Pattern, buffers: Buffers, scale: float) -> dict[str, Tensor]:
    """The gradient of each input that is there, under its name in `Buffers`."""
    dtype, lse_grad = precise(buffers.out.dtype), 0 if buffers.lse_grad is None else buffers.lse_grad
    delta = (buffers.out.to(dtype) * buffers.out_grad.to(dtype)).sum(-1) - lse_grad
    per_query = buffers.out_grad, buffers.lse[..., None], delta[..., None]
    inputs = buffers[: len(INPUTS)]
    grads = Buffers(*[None if t is None else delta.new_zeros(t.shape) for t in inputs])  # batched, under vmap, if it is
    with without_autocast(delta.device):
        for each, heads, key_heads in _by_head(pattern, buffers):
            _backward(
                _Heads(each, _of_heads(buffers, heads, key_heads), scale),
                _Heads(each, _of_heads(grads, heads, key_heads), scale),
                *(sequence(tensor[..., heads, :]) for tensor in per_query),
            )
    return {name: grad.to(t.dtype) for name, grad, t in zip(GRADIENTS, grads, inputs, strict=False) if t is not None}


def _backward(heads: _Heads, grads: _Heads, out_grad: Tensor, lse: Tensor, delta: Tensor) -> None:
    def add(rows: Tensor, more: Tensor | None, chunk: Chunk, blocks: Tensor) -> None:
        blocks = blocks.unflatten(1, (-1, heads.group)).sum(2)
        scatter_add(rows, chunk.keys, blocks[:, :, :, : chunk.keys.shape[1]])
        if more is not None:
            more += blocks[:, :, :, chunk.keys.shape[1] :].sum(2)

    for chunk in heads.chunks():
        queries, out_grads = gather(heads.query, chunk.queries), gather(out_grad, chunk.queries)
        keys = heads.seen(heads.key, heads.more_keys, chunk)
        values = heads.seen(heads.value, heads.more_values, chunk)
        normalizer = gather(lse, chunk.queries)
        normalizer = torch.where(chunk.real[..., None] & (normalizer != -torch.inf), normalizer, torch.inf)
        weights = (heads.scores(chunk, queries, keys) - normalizer).exp()
        score_grads = weights * (out_grads @ values.mT - gather(delta, chunk.queries))
        scatter_add(grads.query, chunk.queries, score_grads @ keys * heads.scale)
        add(grads.key, grads.more_keys, chunk, score_grads.mT @ queries * heads.scale)
        add(grads.value, grads.more_values, chunk, weights.mT @ out_grads)
        if grads.bias is not None:
            in_window = score_grads[..., : chunk.keys.shape[1]].sum(0, keepdim=True).flatten(3)
            scatter_add(grads.bias[None], chunk.bias_entries(), in_window)
