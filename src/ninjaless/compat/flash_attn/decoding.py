"""`flash_attn_with_kvcache`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ninjaless.attention import checks, dense, kv_cache
from ninjaless.compat.flash_attn import arguments, calls


def with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Any,
    v: Any,
    rotary_cos: Any,
    rotary_sin: Any,
    cache_seqlens: Any,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    block_table: Tensor | None,
    softmax_scale: float | None,
    causal: bool,
    window_size: Any,
    softcap: float,
    rotary_interleaved: bool,
    alibi_slopes: Tensor | None,
    num_splits: int,  # the engine splits the keys by its own rule
    return_softmax_lse: bool,
) -> Any:
    """Writes any new k and v into the caches at `cache_seqlens`, and attends to the caches. It has no backward pass."""
    arguments.operands(q, k_cache, v_cache, 4, 4, ("k_cache", "v_cache"))
    batch = q.shape[0]
    table = _page_table(q, k_cache, block_table, cache_batch_idx, cache_leftpad)
    capacity = k_cache.shape[1] * (1 if table is None else table.shape[1])
    appends = k is not None or v is not None
    if appends:
        _check_new(q, k_cache, k, v, cache_seqlens, capacity)
    if rotary_cos is not None:
        _check_rotary(q, rotary_cos, rotary_sin, capacity, appends)
    if cache_leftpad is not None:
        arguments.integers("cache_leftpad", cache_leftpad, q, batch)
    if alibi_slopes is not None:
        arguments.slopes(alibi_slopes, q, batch)
    options = arguments.options(0.0, softmax_scale, causal, window_size, softcap, False, k.shape[1] if appends else 0)
    lengths = _lengths(cache_seqlens, q, options.appended, capacity)

    if table is None and k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    sequences = dense.Sequences(key_starts=cache_leftpad, key_lengths=lengths, page_table=table)
    with torch.no_grad():
        if appends:
            turning: tuple[Any, ...] = ()
            if rotary_cos is not None and rotary_cos.shape[1]:
                turning = rotary_cos, rotary_sin, bool(rotary_interleaved), _queries_advance(options, capacity)
            q = kv_cache.append(q, k_cache, v_cache, k, v, lengths, table, *turning)
        out, lse = dense.attend(q, k_cache, v_cache, sequences, options, alibi_slopes)
    return (out, calls.as_softmax_lse(lse)) if return_softmax_lse else out


def _queries_advance(options: dense.Options, capacity: int) -> bool:
    """With no mask, flash-attn turns every query as the first. To it, a window as long as the cache is no mask."""
    left, right = options.window
    return options.is_causal or (left is not None and left < capacity) or (right is not None and right < capacity)


def _page_table(
    q: Tensor, k_cache: Tensor, block_table: Tensor | None, cache_batch_idx: Tensor | None, cache_leftpad: Tensor | None
) -> Tensor | None:
    batch = q.shape[0]
    if block_table is not None:
        arguments.pages(block_table, q, batch, cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad)
        return block_table
    if cache_batch_idx is not None:
        arguments.integers("cache_batch_idx", cache_batch_idx, q, batch)
        return cache_batch_idx.unsqueeze(1)
    if k_cache.shape[0] < batch:
        raise ValueError(
            f"k_cache has {k_cache.shape[0]} rows and q has {batch} samples; "
            "give a row for each, or a cache_batch_idx or block_table"
        )
    return None


def _check_new(q: Tensor, k_cache: Tensor, k: Any, v: Any, cache_seqlens: Any, capacity: int) -> None:
    if k is None or v is None:
        raise ValueError(f"{'k' if k is None else 'v'} is None but the other is not; give both k and v, or neither")
    if cache_seqlens is None:
        raise ValueError("cache_seqlens is None but k and v are given; give the lengths at which to write them")
    arguments.operands(q, k, v, 4, 4)
    if k.shape[0] != q.shape[0] or k.shape[2] != k_cache.shape[2]:
        checks.shaped("k", k, [q.shape[0], "new tokens", *k_cache.shape[2:]], "to match q and k_cache")
    if k.shape[1] > capacity:
        raise ValueError(f"k has {k.shape[1]} tokens but the cache holds {capacity}; give a longer cache")


def _check_rotary(q: Tensor, cos: Any, sin: Any, capacity: int, appends: bool) -> None:
    if not appends:
        raise ValueError("rotary_cos is given but k is None; give the new k and v, or turn q with apply_rotary_emb")
    are_tensors = isinstance(cos, Tensor) and isinstance(sin, Tensor)
    if not (are_tensors and q.dtype == cos.dtype == sin.dtype and q.device == cos.device == sin.device):
        checks.alike(q=q, rotary_cos=cos, rotary_sin=sin)
    shape = cos.shape
    if len(shape) != 2 or shape[0] < capacity or 2 * shape[1] > q.shape[3]:
        raise ValueError(
            f"rotary_cos has shape {list(shape)}; it needs a row for each of the cache's {capacity} positions, "
            f"and at most {q.shape[3] // 2} columns, which is half the head dim"
        )
    if sin.shape != shape:
        checks.shaped("rotary_sin", sin, shape, "like rotary_cos")


def _lengths(cache_seqlens: Any, q: Tensor, appended: int, capacity: int) -> Any:
    if isinstance(cache_seqlens, int):
        if not 0 <= cache_seqlens <= capacity - appended:
            raise ValueError(
                f"cache_seqlens is {cache_seqlens} and {appended} keys are new, but the cache holds {capacity}; "
                f"give from 0 to {capacity - appended}, or a longer cache"
            )
        return torch.full((q.shape[0],), cache_seqlens, dtype=torch.int32, device=q.device)
    if cache_seqlens is not None:
        arguments.integers("cache_seqlens", cache_seqlens, q, q.shape[0])
    return cache_seqlens
