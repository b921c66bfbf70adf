"""Video sparse attention (VSA): attention between the blocks' means chooses the blocks that attend in full."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ninjaless.attention import checks, choosing
from ninjaless.attention.block_sparse import block_sparse_attention, check_tensors, checked_block_size
from ninjaless.attention.checks import Precision
from ninjaless.attention.dense import dense_attention
from ninjaless.attention.pooling import spread, with_means
from ninjaless.runtime.ops import autocast


def video_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    top_k: int,
    *,
    block_size: int = 64,
    key_sizes: Tensor | None = None,
    query_sizes: Tensor | None = None,
    gate: Tensor | None = None,
    precision: Precision = "exact",
) -> Tensor:
    """Attention to each block's `top_k` best blocks of keys, plus `gate` times attention between the blocks' means.

    Args:
        q, k, v: [batch, heads, tokens, dim], in whole blocks. Padding must be zeros, since it is summed into the means.
        top_k: how many blocks of keys each block of queries sees. More than there are means all.
        block_size: the tokens in a block.
        key_sizes, query_sizes: integers [blocks], how many of each block's tokens come before its padding. A size is
            clamped to the range from 1 to `block_size`.
        gate: of the result's shape. None counts as 1.
        precision: as for `block_sparse_attention`. The same blocks are chosen either way.

    Returns:
        A contiguous [batch, heads, tokens, v's dim].
    """
    checks.precision(precision, q=q, k=k, v=v, gate=gate)
    q, k, v, gate = autocast(q, k, v, gate)
    top_k, block_size = _checked(q, k, v, top_k, block_size, key_sizes, query_sizes, gate)
    key_sizes, query_sizes = _sizes(key_sizes, k, block_size), _sizes(query_sizes, q, block_size)
    sides = zip((q, k, v), (query_sizes, key_sizes, key_sizes), strict=True)
    blocked, means = zip(
        *[with_means(each.unflatten(2, (-1, block_size)), sizes) for each, sizes in sides], strict=True
    )
    lists = _best_blocks(means[0].detach(), means[1].detach(), top_k, block_size)
    q, k, v = (each.flatten(2, 3) for each in blocked)
    fine = block_sparse_attention(q, k, v, lists, block_size=block_size, key_sizes=key_sizes, precision=precision)
    coarse = dense_attention(*[each.transpose(1, 2) for each in means]).transpose(1, 2)
    fine = fine.unflatten(2, (-1, block_size))
    return spread(coarse, None if gate is None else gate.view_as(fine), fine).flatten(2, 3)


def _sizes(given: Tensor | None, tokens: Tensor, block_size: int) -> Tensor:
    if given is None:
        return torch.full((tokens.shape[2] // block_size,), block_size, dtype=torch.int32, device=tokens.device)
    return given.clamp(1, block_size)


def _best_blocks(queries: Tensor, keys: Tensor, top_k: int, block_size: int) -> Tensor:
    """Scores are rounded twice, as FastVideo's are. Ties are common, so finer ones would choose other blocks."""
    (_, heads, rows, dim), (_, key_heads, blocks, _) = queries.shape, keys.shape
    if heads > key_heads:
        keys = keys.repeat_interleave(heads // key_heads, 1)
    at_once = max(rows * block_size * dim // max(blocks, 1), 1)  # so that the scores are never larger than q
    lists = [
        choosing.highest((some @ keys.mT).div_(math.sqrt(dim)), min(top_k, blocks))
        for some in queries.split(at_once, 2)
    ]
    return lists[0] if len(lists) == 1 else torch.cat(lists, 2)


def _checked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    top_k: object,
    block_size: object,
    key_sizes: Tensor | None,
    query_sizes: Tensor | None,
    gate: Tensor | None,
) -> tuple[Any, int]:
    check_tensors(q, k, v)
    size, count = checked_block_size("block_size", checks.plain("block_size", block_size)), checks.plain("top_k", top_k)
    if isinstance(count, bool) or not isinstance(count, (int, torch.SymInt)) or count < 1:
        raise ValueError(f"top_k is {top_k!r}; give a positive int")
    for name, tensor, sizes_name, sizes in (("q", q, "query_sizes", query_sizes), ("k", k, "key_sizes", key_sizes)):
        if tensor.shape[2] % size:
            raise ValueError(f"{name} has {tensor.shape[2]} tokens; pad it with zeros to whole blocks of {size}")
        if sizes is not None:
            checks.table(sizes_name, sizes, q, [tensor.shape[2] // size], f"with one for each block of {name}")
    if gate is not None:
        checks.alike(q=q, gate=gate)
        checks.shaped("gate", gate, [*q.shape[:3], v.shape[3]], "like the result")
    return count, size
