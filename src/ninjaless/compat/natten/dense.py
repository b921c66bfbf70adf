"""natten's ordinary attention, on [batch, tokens, heads, dim], and its merging of partial results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ninjaless.attention import checks, dense
from ninjaless.attention.backends.flash.plans import WIDEST_HEAD
from ninjaless.compat import sdpa
from ninjaless.compat.natten.arguments import plain
from ninjaless.runtime import device, internals
from ninjaless.runtime.ops import autocast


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
    query, key, value = autocast(query, key, value)
    options = dense.Options(bool(is_causal), align="first", scale=plain(scale) or None)
    if any(
        packing.get(f"{name}_{side}") is not None for name in ("seqlens", "cumulative_seqlen") for side in ("Q", "KV")
    ):
        offsets = _offsets(packing, "Q", query), _offsets(packing, "KV", key)
        if offsets[0].numel() != offsets[1].numel():
            counts = [each.numel() - 1 for each in offsets]
            raise ValueError(f"there are {counts[0]} query sequences and {counts[1]} of keys; give both alike")
        # Samples are packed alike, so they can count as heads.
        q, k, v = (each.transpose(0, 1).flatten(1, 2) for each in (query, key, value))
        results = dense.attend(q, k, v, dense.Sequences(*offsets), options)
        out, lse = (each.unflatten(1, (-1, query.shape[2])).transpose(0, 1).contiguous() for each in results)
    elif return_lse or _has_kernel(query):
        out, lse = dense.attend(query, key, value, dense.Sequences(), options)
    else:
        return sdpa.attend(query, key, value, is_causal=options.is_causal, scale=options.scale).contiguous()
    return (out, lse) if return_lse else out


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
    query_ends, key_ends = map(_cumulative, sides)
    return query_ends, key_ends, int(sides[0].max()), int(sides[1].max())


def _offsets(packing: dict[str, Any], side: str, tensor: Tensor) -> Tensor:
    lengths, cumulative = packing.get(f"seqlens_{side}"), packing.get(f"cumulative_seqlen_{side}")
    if cumulative is not None:
        return torch.as_tensor(cumulative, device=tensor.device)
    return _cumulative(torch.as_tensor([tensor.shape[1]] if lengths is None else lengths, device=tensor.device))


def _cumulative(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


def _has_kernel(query: Tensor) -> bool:
    """Whether one of our 16-bit kernels takes it. PyTorch's attention is quicker than our PyTorch path."""
    return query.is_cuda and query.itemsize == 2 and query.shape[-1] <= WIDEST_HEAD and _runs_triton(query.device)


@internals.while_tracing
def _runs_triton(where: torch.device) -> bool:
    return device.triton_obstacle(where) is None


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
