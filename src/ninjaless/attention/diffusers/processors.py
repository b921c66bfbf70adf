"""Sparse attention processors. Each is a subclass of the layer's own, and replaces only its call of SDPA.

So the projections, norms, rotary embedding and adapters stay those of whichever processor the layer has.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ninjaless.attention.diffusers.plans import Plan

SLOT = "_ninjaless_slot"  # on the attention module, since layers may share a processor
_STOCK = "_ninjaless_stock"
_REMEDY = "list the layer in dense_layers, or call disable_sparse_attention(transformer)"


class Slot:
    """A layer's part in the transformer's current call. It has no layer number, so layers share a compiled graph."""

    def __init__(self) -> None:
        self.is_running = False
        self.plan: Plan | None = None  # None in a dense step


def make_sparse(processor: Any) -> None:
    """In place, so that it keeps its weights, its settings and its place in the state dict."""
    if not hasattr(processor, _STOCK):
        processor.__class__ = _sparse_class(processor.__class__)


def make_stock(processor: object) -> None:
    processor.__class__ = getattr(processor, _STOCK, type(processor))


@functools.cache
def _sparse_class(stock: Any) -> type:
    stock_call = stock.__call__

    @functools.wraps(stock_call)  # diffusers passes only the keywords that the signature names
    def call(self: Any, attn: Any, *arguments: Any, **named: Any) -> Any:
        slot = getattr(attn, SLOT, None)
        if slot is not None and not slot.is_running:
            raise RuntimeError(
                "a sparse attention layer ran outside a call of its transformer, so its token grid is unknown; call "
                "transformer(...) rather than its forward or its blocks, or call disable_sparse_attention(transformer)"
            )
        if slot is None or slot.plan is None:
            return stock_call(self, attn, *arguments, **named)
        run = _run if slot.plan.is_traced else _run_eagerly
        return run(stock_call, self, slot.plan, (attn, *arguments), named)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (stock,), vars(self)

    return type(f"Sparse{stock.__name__}", (stock,), {"__call__": call, "__reduce_ex__": reduce, _STOCK: stock})


def _blank(stock: type) -> object:
    """Pickles name this function, as they cannot name a class that is made at run time."""
    return object.__new__(_sparse_class(stock))


def _run(call: Callable[..., Any], processor: Any, plan: Plan, arguments: Any, named: Any) -> Any:
    if getattr(processor, "_parallel_config", None) is not None:
        raise ValueError(f"context parallelism is on, so no rank holds the whole grid; turn it off, {_REMEDY}")
    redirect, backend = _Redirect(plan), getattr(processor, "_attention_backend", None)
    if backend is not None:
        processor._attention_backend = type(backend)("native")  # the one that calls SDPA
    try:
        with redirect:
            result = call(processor, *arguments, **named)
    finally:
        if backend is not None:
            processor._attention_backend = backend
    if redirect.calls != 1:
        raise RuntimeError(
            f"{getattr(processor, _STOCK).__name__} made {redirect.calls} calls of scaled_dot_product_attention on the "
            f"{plan.layout.length} tokens of grid {plan.layout.grid} and its text, where sparse attention replaces "
            f"exactly one; use the stock processor outside any attention_backend(...), {_REMEDY}"
        )
    return result


_run_eagerly = torch.compiler.disable(_run)


class _Redirect(TorchFunctionMode):
    """It is on for one thread, during one processor's call."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan, self.calls = plan, 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.scaled_dot_product_attention:
            return self._attend(*args, **(kwargs or {}))
        if function is Tensor.unflatten:  # torch 2.11 cannot compile this method from inside a mode
            return torch.unflatten(*args, **(kwargs or {}))
        return function(*args, **(kwargs or {}))

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        length = self.plan.layout.length
        if query.shape[-2] != length or key.shape[-2] != length:  # such as an IP-Adapter's cross attention
            return functional.scaled_dot_product_attention(
                query, key, value, attn_mask, dropout_p, is_causal, **options
            )
        if dropout_p or is_causal:
            raise ValueError(f"dropout_p is {dropout_p} and is_causal {is_causal}; windows take neither, so {_REMEDY}")
        self.calls += 1
        q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        return self.plan.attend(q, k, v, self._key_lengths(attn_mask, len(q)), options.get("scale")).transpose(1, 2)

    def _key_lengths(self, mask: Tensor | None, batch: int) -> Tensor | None:
        if mask is None:
            return None
        layout = self.plan.layout
        if not (layout.masks_text and mask.dtype == torch.bool and mask.shape == (batch, 1, 1, layout.length)):
            raise ValueError(
                f"attention_mask is {mask.dtype} of shape {list(mask.shape)}, and windows take no mask but "
                f"HunyuanVideo's own; leave it out, {_REMEDY}"
            )
        return mask.sum((1, 2, 3), dtype=torch.int32)
