"""The unfused products in plain PyTorch, on [batch, heads, tokens, dim or slots]."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ninjaless.attention.backends.pytorch import gather, in_token_order, precise, scatter_add, without_autocast
from ninjaless.attention.patterns.chunks import Budget, Chunk, window_chunks
from ninjaless.attention.patterns.neighborhood import Neighborhood


def _chunks(pattern: Neighborhood, rows: Tensor) -> Iterator[Chunk]:
    batch, heads, _, width = rows.shape
    return window_chunks(pattern.axes, Budget(rows.device, batch * heads, width))


def _joined(pieces: list[tuple[Tensor, Tensor]], like: Tensor) -> Tensor:
    return in_token_order([piece for _, piece in pieces], [place for place, _ in pieces], like.shape[2]).transpose(1, 2)


def _spread(weights: Tensor, chunk: Chunk) -> Tensor:
    """From a slot for each key of a query's window to a column for each key of its block."""
    blocks = gather(weights, chunk.queries)
    dense = blocks.gather(-1, chunk.slots().expand(*blocks.shape[:2], -1, -1, -1))
    return torch.where(chunk.visible & chunk.real[..., None], dense, 0)


def scores(pattern: Neighborhood, query: Tensor, key: Tensor, bias: Tensor | None, fill: float) -> Tensor:
    pieces = []
    for chunk in _chunks(pattern, query):
        dense = gather(query, chunk.queries) @ gather(key, chunk.keys).mT
        if bias is not None:
            dense = dense + bias.flatten(1)[:, chunk.bias_entries()]
        dense = torch.where(chunk.visible, dense, fill)
        piece = dense.gather(-1, chunk.slot_columns().expand(*dense.shape[:2], -1, -1, -1))
        pieces.append((chunk.destinations(query.shape[2]), piece.to(query.dtype)))
    return _joined(pieces, query)


def sums(pattern: Neighborhood, weights: Tensor, value: Tensor) -> Tensor:
    pieces = [
        (chunk.destinations(value.shape[2]), (_spread(weights, chunk) @ gather(value, chunk.keys)).to(value.dtype))
        for chunk in _chunks(pattern, value)
    ]
    return _joined(pieces, value)


def inverse_sums(pattern: Neighborhood, weights: Tensor, value: Tensor) -> Tensor:
    batched_like_both = weights.new_zeros(()) + value.new_zeros(())  # under vmap
    total = batched_like_both.new_zeros(value.shape, dtype=precise(value.dtype))
    for chunk in _chunks(pattern, value):
        scatter_add(total, chunk.keys, _spread(weights, chunk).mT @ gather(value, chunk.queries))
    return total.to(value.dtype)


def bias_gradient(pattern: Neighborhood, score_grads: Tensor) -> Tensor:
    """Sum [batch, heads, *tokens, slots] over the pairs with the same offset, one axis at a time."""
    kernel = [axis.kernel for axis in pattern.axes]
    total = score_grads.sum(0, dtype=precise(score_grads.dtype)).unflatten(-1, kernel)
    for index, axis in enumerate(pattern.axes):
        token = torch.arange(axis.length, device=total.device)
        position = token // axis.dilation
        first_entry = axis.keys_seen(position, axis.group_size(token % axis.dilation))[0] - position + axis.kernel - 1
        entries = torch.arange(axis.kernel, device=total.device)
        pairs = total.movedim((1, 1 + len(kernel) - index), (-2, -1))
        if axis.causal:
            pairs = torch.where(first_entry[:, None] + entries < axis.kernel, pairs, 0)
        with without_autocast(total.device):
            square = (first_entry == entries[:, None]).to(total.dtype) @ pairs
        # Row r belongs at entries r and on. Rows padded to 2k and read back at 2k - 1 each slip by one.
        slipped = torch.nn.functional.pad(square, (0, axis.kernel)).flatten(-2)[..., : -axis.kernel]
        total = slipped.unflatten(-1, (axis.kernel, 2 * axis.kernel - 1)).sum(-2)
    return total
