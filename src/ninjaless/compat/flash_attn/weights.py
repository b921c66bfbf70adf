"""S_dmask: the attention weights with dropout's choices in their signs. No kernel keeps them; this recomputes them."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ninjaless.attention import dropout
from ninjaless.attention.dense import Options, Sequences

BLOCK = 128  # flash-attn pads both lengths to a multiple of this
_MOST_AT_ONCE = 2**26  # scores; each takes several int64 temporaries


def block_size(**_: Any) -> int:
    """How many consecutive keys of S_dmask share one scale."""
    return BLOCK


def absent(q: Tensor, is_2_6: bool) -> Tensor | None:
    return None if is_2_6 else q.new_empty(0)


@torch.no_grad()
def signed(
    q: Tensor,
    k: Tensor,
    sequences: Sequences,
    options: Options,
    alibi_slopes: Tensor | None,
    seed: Tensor,
    longest: tuple[Any, Any],
) -> Tensor:
    """[batch, heads, queries, keys], negative where dropped, and zero where masked.

    Each block of keys is relative to the largest score from that block on, as a softmax that starts at the end has it.
    """
    if sequences.query_offsets is None or sequences.key_offsets is None:
        longest, samples = (q.shape[1], k.shape[1]), torch.arange(q.shape[0], device=q.device)
        query_first = key_first = torch.zeros_like(samples)
        query_count, key_count = query_first + longest[0], key_first + longest[1]
    else:
        q, k = q[None], k[None]
        query_first, query_count = sequences.query_offsets[:-1].long(), sequences.query_offsets.diff()
        samples, skipped = torch.zeros_like(query_first), 0 if sequences.key_starts is None else sequences.key_starts
        key_ends = sequences.key_offsets.diff() if sequences.key_lengths is None else sequences.key_lengths
        key_first, key_count = sequences.key_offsets[:-1].long() + skipped, key_ends - skipped
    batch, heads, dim = len(samples), q.shape[2], q.shape[3]
    height, width = [-(-int(length) // BLOCK) * BLOCK for length in longest]
    result = q.new_zeros(batch, heads, height, width)
    if not (result.numel() and q.numel() and k.numel()):
        return result

    # From here on, every index has the result's four axes.
    sample, query_first, query_count, key_first, key_count = [
        each.view(-1, 1, 1, 1) for each in (samples, query_first, query_count, key_first, key_count)
    ]
    head, key = torch.arange(heads, device=q.device).view(-1, 1, 1), torch.arange(width, device=q.device)
    keys = _gathered(k, sample, key_first + key).repeat_interleave(heads // k.shape[2], 1)
    step = max(1, _MOST_AT_ONCE // (batch * heads * width))
    for start in range(0, height, step):
        query = torch.arange(start, min(start + step, height), device=q.device)[:, None]
        scores = _gathered(q, sample, query_first + query) @ keys.mT
        scores = scores.float() * (dim**-0.5 if options.scale is None else options.scale)
        behind = query + key_count - query_count - key
        if alibi_slopes is not None:
            scores -= alibi_slopes[..., None, None] * behind.abs()
        seen = (query < query_count) & (key < key_count) & _in_window(behind, options)
        blocks = scores.masked_fill(~seen, -math.inf).unflatten(-1, (-1, BLOCK))
        largest = blocks.amax(-1).flip(-1).cummax(-1).values.flip(-1)
        sizes = (blocks - largest[..., None]).exp().flatten(-2)
        kept = dropout.kept(seed, options.dropout, sample, head, query_first + query, key_first + key)
        result[:, :, start : start + step] = torch.where(kept, sizes, -sizes).masked_fill(~seen, 0)
    return result


def _gathered(tensor: Tensor, sample: Tensor, tokens: Tensor) -> Tensor:
    """[batch, heads, tokens, dim], in float32. Tokens past the end repeat the last, and are masked later."""
    return tensor[sample.flatten(1), tokens.flatten(1).clamp(0, tensor.shape[1] - 1)].transpose(1, 2).float()


def _in_window(behind: Tensor, options: Options) -> Tensor:
    """`behind` is how far each key is before the one that its query is aligned with."""
    left, right = options.window[0], 0 if options.is_causal else options.window[1]
    return (behind <= (math.inf if left is None else left)) & (-behind <= (math.inf if right is None else right))
