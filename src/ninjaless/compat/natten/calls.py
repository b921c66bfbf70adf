"""What natten's functions do. Each takes every generation's keywords, and ignores those that only tune a kernel."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ninjaless.attention import checks, neighborhood_attention
from ninjaless.attention.unfused import neighborhood_scores, neighborhood_sums


def check_all_args(na_dim: int, kernel_size: Any, dilation: Any, is_causal: Any, **stride: Any) -> tuple[Any, ...]:
    """Each argument as a tuple with one entry per axis."""
    steps = [checks.counts(name, value or 1, na_dim) for name, value in {**stride, "dilation": dilation}.items()]
    kernel, causal = (
        checks.counts("kernel_size", kernel_size, na_dim),
        checks.flags("is_causal", is_causal or False, na_dim),
    )
    return (tuple(kernel), *(tuple(each) for each in steps), tuple(causal))


def with_depth(depth: int | None, other: Any) -> Any:
    """Older 3-D calls give the first axis apart from the other two."""
    return other if depth is None else (depth, other, other)


def _check_rank(name: str, tensor: Tensor, rank: int | None) -> None:
    if rank is not None and tensor.dim() != rank + 3:
        raise ValueError(f"{name} has {tensor.dim()} dimensions; {rank}-D neighborhood attention takes {rank + 3}")


def _as_bias(rpb: Tensor | None, key: Tensor) -> Tensor | None:
    return None if rpb is None else rpb.to(torch.promote_types(key.dtype, torch.float32))


def _each_item(function: Any, tensors: dict[str, Any], **settings: Any) -> Tensor:
    """A nested tensor is a batch of different sizes."""
    items = {name: tensor.unbind() for name, tensor in tensors.items() if tensor is not None}
    batches = [dict(zip(items, (t[None] for t in item), strict=True)) for item in zip(*items.values(), strict=True)]
    return torch.nested.as_nested_tensor([function(**batch, **settings)[0] for batch in batches])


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
    **_: Any,
) -> Any:
    """Neighborhood attention on [batch, *token axes, heads, dim]."""
    _check_rank("query", query, rank)
    return neighborhood_attention(
        query,
        key,
        value,
        kernel_size,
        stride=1 if stride is None else stride,
        dilation=1 if dilation is None else dilation,
        is_causal=is_causal or False,
        scale=scale or None,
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
        kernel_size = (rpb.shape[1] + 1) // 2
    kernel_size, dilation = with_depth(kernel_size_d, kernel_size), with_depth(dilation_d, dilation or 1)
    if query.is_nested:
        tensors = {"query": query, "key": key, "additional_keys": additional_keys}
        return _each_item(
            scores, tensors, rank=rank, dilation=dilation, kernel_size=kernel_size, is_causal=is_causal, rpb=rpb
        )
    _check_rank("query", query, rank)
    result = neighborhood_scores(query, key, kernel_size, dilation, is_causal or False, _as_bias(rpb, key))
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
        kernel_size = attn.shape[-1] if rank == 1 else math.isqrt(attn.shape[-1])
    kernel_size, dilation = with_depth(kernel_size_d, kernel_size), with_depth(dilation_d, dilation or 1)
    if value.is_nested:
        tensors = {"attn": attn, "value": value, "additional_values": additional_values}
        return _each_item(sums, tensors, rank=rank, dilation=dilation, kernel_size=kernel_size, is_causal=is_causal)
    _check_rank("value", value, rank)
    attn = attn.to(value.dtype)
    if additional_values is None:
        return neighborhood_sums(attn, value, kernel_size, dilation, is_causal or False)
    checks.shaped(
        "additional_values", additional_values, [*value.shape[:2], "tokens", value.shape[-1]], "to match value"
    )
    in_window, beyond = attn.tensor_split([attn.shape[-1] - additional_values.shape[2]], -1)
    result = neighborhood_sums(in_window, value, kernel_size, dilation, is_causal or False)
    return result + (beyond.flatten(2, -2) @ additional_values).unflatten(2, value.shape[2:-1])
