"""natten's ordinary attention, on [batch, tokens, heads, dim], and its merging of partial results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ninjaless.attention import checks, neighborhood_attention
from ninjaless.compat.natten.arguments import plain


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None,
    return_lse: bool,
    is_causal: bool = False,
    **packing: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Every query against every key. Causal masks align the first query with the first key."""
    checks.alike(query=query, key=key, value=value)
    checks.shaped("query", query, ["batch", "tokens", "heads", "dim"], "with heads last")
    checks.shaped("key", key, [query.shape[0], "tokens", "key heads", query.shape[3]], "to match query")
    checks.shaped("value", value, [*key.shape[:3], "value dim"], "to match key")
    query_lengths, key_lengths = _lengths(packing, "Q", query), _lengths(packing, "KV", key)
    if len(query_lengths) != len(key_lengths):
        raise ValueError(
            f"there are {len(query_lengths)} query sequences and {len(key_lengths)} of keys; give both alike"
        )
    attend = _with_lse if return_lse else _without_lse
    sequences = zip(
        *(_unpacked(*pair) for pair in ((query, query_lengths), (key, key_lengths), (value, key_lengths))), strict=True
    )
    results = [attend(q, k, v, plain(scale) or None, bool(is_causal)) for q, k, v in sequences]
    out, *lse = (_packed(pieces, query.shape[1]) for pieces in zip(*results, strict=True))
    return (out, lse[0]) if return_lse else out


def generate_varlen_parameters(
    query: Tensor, key: Tensor, value: Tensor, seqlens_Q: Any, seqlens_KV: Any
) -> tuple[Tensor | None, Tensor | None, int, int]:
    """`attention`'s cumulative_seqlen_Q, cumulative_seqlen_KV, max_seqlen_Q and max_seqlen_KV."""
    if seqlens_Q is None and seqlens_KV is None:
        return None, None, 0, 0
    for name, tensor in {"query": query, "key": key, "value": value}.items():
        checks.shaped(name, tensor, [1, "tokens", "heads", "dim"], "with the sequences packed end to end")
    sides = [torch.as_tensor(() if each is None else each, device=query.device) for each in (seqlens_Q, seqlens_KV)]
    if sides[0].dim() != 1 or sides[0].shape != sides[1].shape or not len(sides[0]):
        raise ValueError(
            f"seqlens_Q is {seqlens_Q} and seqlens_KV is {seqlens_KV}; give both, with one length for each sequence"
        )
    query_ends, key_ends = (torch.nn.functional.pad(side.cumsum(0, dtype=torch.int32), (1, 0)) for side in sides)
    return query_ends, key_ends, int(sides[0].max()), int(sides[1].max())


def _lengths(packing: dict[str, Any], side: str, tensor: Tensor) -> list[int]:
    lengths, cumulative = packing.get(f"seqlens_{side}"), packing.get(f"cumulative_seqlen_{side}")
    if cumulative is not None:
        return torch.as_tensor(cumulative).diff().tolist()
    return [tensor.shape[1]] if lengths is None else torch.as_tensor(lengths).tolist()


def _unpacked(tensor: Tensor, lengths: list[int]) -> Sequence[Tensor]:
    return tensor[:, : sum(lengths)].split(lengths, 1)


def _packed(pieces: Sequence[Tensor], length: int) -> Tensor:
    """Rows after the last sequence are zero."""
    first, spare = pieces[0], length - sum(piece.shape[1] for piece in pieces)
    if len(pieces) == 1 and not spare:
        return first.contiguous()
    return torch.cat([*pieces, first.new_zeros(first.shape[0], spare, *first.shape[2:])], 1)


def _without_lse(q: Tensor, k: Tensor, v: Tensor, scale: float | None, causal: bool) -> tuple[Tensor]:
    group = q.shape[2] // k.shape[2]
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    if group > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    return (torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale).transpose(1, 2),)


def _with_lse(q: Tensor, k: Tensor, v: Tensor, scale: float | None, causal: bool) -> tuple[Tensor, ...]:
    """PyTorch's attention keeps its lse to itself, so this uses a window as long as the sequence."""
    queries, keys = q.shape[1], k.shape[1]
    if not queries or not keys:
        return q.new_zeros(*q.shape[:3], v.shape[3]), q.new_full(q.shape[:3], -torch.inf, dtype=torch.float32)
    if queries == keys or (causal and queries < keys):
        k, v = k[:, :queries], v[:, :queries]
        return neighborhood_attention(q, k, v, queries, is_causal=causal, scale=scale, return_lse=True)
    if causal:
        halves = _with_lse(q[:, :keys], k, v, scale, True), _with_lse(q[:, keys:], k, v, scale, False)
        return tuple(torch.cat(pair, 1) for pair in zip(*halves, strict=True))
    # Unequal lengths: all keys are additional ones, and the bias hides the window's single key.
    unseen_k, unseen_v = (t.new_zeros(()).expand(t.shape[0], queries, *t.shape[2:]) for t in (k, v))
    hidden = q.new_full((q.shape[2], 1), -torch.inf, dtype=torch.float32)
    return neighborhood_attention(
        q, unseen_k, unseen_v, 1, scale=scale, bias=hidden, additional_keys=k, additional_values=v, return_lse=True
    )


def merge_attentions(outputs: Sequence[Tensor], lse_tensors: Sequence[Tensor], **_: Any) -> tuple[Tensor, Tensor]:
    """The result of one softmax over all keys, from the results over disjoint parts of them."""
    if len(outputs) < 2 or len(outputs) != len(lse_tensors):
        raise ValueError(
            f"there are {len(outputs)} outputs and {len(lse_tensors)} lse_tensors; give two or more of each"
        )
    for index, (out, lse) in enumerate(zip(outputs, lse_tensors, strict=True)):
        checks.shaped(f"outputs[{index}]", out, outputs[0].shape, "like the first")
        checks.shaped(f"lse_tensors[{index}]", lse, out.shape[:-1], "to match its output")
    parts = torch.stack(list(lse_tensors)).to(torch.promote_types(lse_tensors[0].dtype, torch.float32))
    # A part with no keys has an lse of minus infinity. Where all are such, a softmax over them would be 0 / 0.
    empty = parts == -torch.inf
    all_empty = empty.all(0)
    parts = parts.masked_fill(all_empty, 0)
    merged = sum(
        out.masked_fill(unused[..., None], 0) * share[..., None]
        for out, unused, share in zip(outputs, empty, parts.softmax(0), strict=True)
    )
    return torch.as_tensor(merged).to(outputs[0].dtype), parts.logsumexp(0).masked_fill(all_empty, -torch.inf)
