"""What natten's functions do. Each takes every generation's keywords, and ignores those that only tune a kernel."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ninjaless.attention import checks, neighborhood_attention
from ninjaless.attention.unfused import neighborhood_scores, neighborhood_sums
from ninjaless.compat.natten.arguments import check_odd, plain, with_depth


def _check_rank(name: str, tensor: Tensor, rank: int | None) -> None:
    if rank is not None and tensor.dim() != rank + 3:
        raise ValueError(f"{name} has {tensor.dim()} dimensions; {rank}-D neighborhood attention takes {rank + 3}")


def _check_heads(query: Tensor, rpb: Tensor | None) -> None:
    """Before the window's own checks, which would take misplaced heads for a token axis that is too short."""
    if rpb is not None and rpb.dim() == query.dim() - 2 and rpb.shape[0] != query.shape[1]:
        raise ValueError(
            f"query has shape {list(query.shape)} and rpb has {rpb.shape[0]} heads; give query as "
            "[batch, heads, *token axes, dim]. transformers' DiNAT does so only up to 4.53.3, so for it install that."
        )


def _as_bias(rpb: Tensor | None, key: Tensor) -> Tensor | None:
    return None if rpb is None else rpb.to(torch.promote_types(key.dtype, torch.float32))


def _each_item(function: Any, tensors: dict[str, Any], rank: int, **settings: Any) -> Tensor:
    """Each item of a nested tensor is a problem of its own, with or without a batch axis."""
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    if not all(tensor.is_nested for tensor in given.values()) or len({t.size(0) for t in given.values()}) > 1:
        found = [f"{name} {f'has {t.size(0)} items' if t.is_nested else 'is not nested'}" for name, t in given.items()]
        raise ValueError(f"{', '.join(found)}; nest all of them, with as many items each")
    results = []
    for item in zip(*(tensor.unbind() for tensor in given.values()), strict=True):
        batched = item[0].dim() != rank + 2
        batch = {name: tensor if batched else tensor[None] for name, tensor in zip(given, item, strict=True)}
        result = function(**batch, rank=rank, **settings)
        results.append(result if batched else result[0])
    return torch.nested.as_nested_tensor(results)


def fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kernel_size: Any,
    rank: int | None = None,
    stride: Any = None,
    dilation: Any = None,
    is_causal: Any = None,
    scale: float | None = None,
    rpb: Tensor | None = None,
    additional_keys: Tensor | None = None,
    additional_values: Tensor | None = None,
    return_lse: Any = False,
    odd: bool = False,
    **_: Any,
) -> Any:
    """Neighborhood attention on [batch, *token axes, heads, dim]."""
    _check_rank("query", query, rank)
    kernel_size = plain(kernel_size)
    if odd or rpb is not None:
        check_odd(kernel_size)
    return neighborhood_attention(
        query,
        key,
        value,
        kernel_size,
        stride=plain(stride, 1),
        dilation=plain(dilation, 1),
        is_causal=plain(is_causal) or False,
        scale=plain(scale) or None,
        bias=_as_bias(rpb, key),
        additional_keys=additional_keys,
        additional_values=additional_values,
        return_lse=return_lse,
    )


def scores(
    query: Tensor,
    key: Tensor,
    rank: int,
    dilation: Any,
    kernel_size: Any = None,
    kernel_size_d: int | None = None,
    dilation_d: int | None = None,
    is_causal: Any = None,
    rpb: Tensor | None = None,
    bias: Tensor | None = None,
    additional_keys: Tensor | None = None,
) -> Tensor:
    """Unscaled scores for each query's window, then for the additional keys, on [batch, heads, *token axes, dim]."""
    rpb = bias if rpb is None else rpb
    if kernel_size is None and rpb is not None:
        kernel_size = (int(rpb.shape[1]) + 1) // 2
    kernel_size, dilation = with_depth(kernel_size_d, kernel_size), with_depth(dilation_d, plain(dilation, 1))
    is_causal = plain(is_causal) or False
    check_odd(kernel_size)
    if query.is_nested or key.is_nested:
        tensors = {"query": query, "key": key, "additional_keys": additional_keys}
        return _each_item(
            scores, tensors, rank=rank, dilation=dilation, kernel_size=kernel_size, is_causal=is_causal, rpb=rpb
        )
    _check_rank("query", query, rank)
    _check_heads(query, rpb)
    result = neighborhood_scores(query, key, kernel_size, dilation, is_causal, _as_bias(rpb, key))
    if additional_keys is None:
        return result
    checks.shaped("additional_keys", additional_keys, [*key.shape[:2], "tokens", key.shape[-1]], "to match key")
    return torch.cat([result, (query.flatten(2, -2) @ additional_keys.mT).unflatten(2, query.shape[2:-1])], -1)


def sums(
    attn: Tensor,
    value: Tensor,
    rank: int,
    dilation: Any,
    kernel_size: Any = None,
    kernel_size_d: int | None = None,
    dilation_d: int | None = None,
    is_causal: Any = None,
    additional_values: Tensor | None = None,
) -> Tensor:
    """Each query's sum of the values in its window, and of the additional values, under the weights `attn`."""
    if kernel_size is None:
        kernel_size = int(attn.size(-1)) if rank == 1 else math.isqrt(attn.size(-1))
    kernel_size, dilation = with_depth(kernel_size_d, kernel_size), with_depth(dilation_d, plain(dilation, 1))
    is_causal = plain(is_causal) or False
    check_odd(kernel_size)
    if attn.is_nested or value.is_nested:
        tensors = {"attn": attn, "value": value, "additional_values": additional_values}
        return _each_item(sums, tensors, rank=rank, dilation=dilation, kernel_size=kernel_size, is_causal=is_causal)
    _check_rank("value", value, rank)
    attn = attn.to(value.dtype)
    if additional_values is None:
        return neighborhood_sums(attn, value, kernel_size, dilation, is_causal)
    checks.shaped(
        "additional_values", additional_values, [*value.shape[:2], "tokens", value.shape[-1]], "to match value"
    )
    in_window, beyond = attn.tensor_split([attn.shape[-1] - additional_values.shape[2]], -1)
    result = neighborhood_sums(in_window, value, kernel_size, dilation, is_causal)
    return result + (beyond.flatten(2, -2) @ additional_values).unflatten(2, value.shape[2:-1])
