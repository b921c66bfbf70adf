"""flash-attn's six differentiable functions. `table.py` gives each its signature."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ninjaless.attention import dense, dropout
from ninjaless.compat.flash_attn import arguments, weights


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: Any,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    return_attn_probs: bool,
    is_varlen: bool,
    is_2_6: bool,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: Any = None,
    max_seqlen_k: Any = None,
    block_table: Tensor | None = None,
) -> Any:
    """Attention over [batch, tokens, heads, dim], or if varlen [total tokens, heads, dim].

    Causal masks and windows align the last query with the last key. With `return_attn_probs` it gives
    (out, softmax_lse, S_dmask).
    """
    options = arguments.options(dropout_p, softmax_scale, causal, window_size, softcap, deterministic)
    if is_varlen:
        sequences = arguments.varlen(q, k, v, alibi_slopes, cu_seqlens_q, cu_seqlens_k, block_table)
    else:
        sequences = arguments.batched(q, k, v, alibi_slopes)
    out, lse, seed = run(q, k, v, sequences, options, alibi_slopes)
    if not return_attn_probs:
        return out
    if seed is None:
        return out, as_softmax_lse(lse), weights.absent(q, is_2_6)
    longest = max_seqlen_q, max_seqlen_k
    return out, as_softmax_lse(lse), weights.signed(q, k, sequences, options, alibi_slopes, seed, longest)


def kv_stacked(kv: Tensor, is_varlen: bool, **rest: Any) -> Any:
    """Attention with k and v stacked on the axis before the heads."""
    k, v = arguments.unstacked("kv", kv, 2, 3 if is_varlen else 4)
    return attention(k=k, v=v, is_varlen=is_varlen, **rest)


def qkv_stacked(qkv: Tensor, is_varlen: bool, cu_seqlens: Any = None, max_seqlen: Any = None, **rest: Any) -> Any:
    """Attention with q, k and v stacked on the axis before the heads."""
    q, k, v = arguments.unstacked("qkv", qkv, 3, 3 if is_varlen else 4)
    if not is_varlen:
        return attention(q, k, v, is_varlen=False, **rest)
    arguments.integers("cu_seqlens", cu_seqlens, q, None)
    sides = {"cu_seqlens_q": cu_seqlens, "cu_seqlens_k": cu_seqlens}
    return attention(q, k, v, is_varlen=True, max_seqlen_q=max_seqlen, max_seqlen_k=max_seqlen, **sides, **rest)


def run(
    q: Tensor, k: Tensor, v: Tensor, sequences: dense.Sequences, options: dense.Options, alibi_slopes: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The engine's output and lse, and dropout's seed. With no dropout, the generator is left alone."""
    if sequences.page_table is not None:
        if options.dropout:
            raise ValueError(f"dropout_p is {options.dropout} with a block_table, which is for inference; pass 0")
        with torch.no_grad():
            return *dense.attend(q, k, v, sequences, options, alibi_slopes), None
    seed = dropout.new_seed(q.device) if options.dropout else None
    return *dense.attend(q, k, v, sequences, options, alibi_slopes, seed), seed


def as_softmax_lse(lse: Tensor) -> Tensor:
    """flash-attn's has heads before tokens, takes no gradient, and is plus infinity for a row with no keys."""
    return lse.detach().transpose(-1, -2).nan_to_num(math.nan, math.inf, math.inf).contiguous()
