"""torch's own attention, for the calls of stand-ins that no kernel of ours takes."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

_SDPA: Any = torch.ops.aten.scaled_dot_product_attention  # a program may have put `sageattn` in torch.nn.functional


def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """On [batch, tokens, heads, dim], with SDPA's keywords."""
    if (group := q.shape[2] // k.shape[2]) > 1:  # with a mask, SDPA's own grouping holds every score
        k, v = k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)
    out = _SDPA(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options)
    # torch keys cuDNN's backward plans by the inputs' strides alone, and so misreads a gradient with new strides.
    if out.requires_grad and not torch.compiler.is_compiling():
        out.register_hook(functools.partial(_with_strides, out.stride()))
    return out.transpose(1, 2)


def _with_strides(strides: tuple[int, ...], grad: Tensor | None) -> Tensor | None:
    if grad is None or grad.stride() == strides:
        return grad
    return grad.new_empty_strided(grad.shape, strides).copy_(grad)
