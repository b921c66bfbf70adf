"""Argument checks that the attention functions share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ninjaless.runtime.ops import FLOATS, is_distributed

Precision = Literal["exact", "8bit"]


def plain(name: str, value: Any) -> Any:
    """NumPy's and torch's numbers and arrays as Python's. Reading a tensor on a GPU waits for it."""
    if isinstance(value, (list, tuple)):
        return tuple([plain(name, each) for each in value])
    if isinstance(value, Tensor) and torch.jit.is_tracing():  # type: ignore[attr-defined]
        raise ValueError(f"{name} is {value!r}, which torch.jit.trace would freeze; give an int, or use torch.compile")
    if not isinstance(value, (Tensor, np.ndarray, np.generic)):
        return value
    return plain(name, value.tolist()) if value.ndim else value.tolist()


def counts(name: str, value: object, rank: int) -> tuple[int, ...]:
    """A positive int for each of `rank` axes, from one or from a sequence."""
    if type(value) is int and value > 0:
        return (value,) * rank
    values = _per_axis(name, value, rank)
    if len(values) != rank or not all(
        isinstance(v, Integral) and not isinstance(v, bool) and int(v) > 0 for v in values
    ):
        raise ValueError(f"{name} is {value!r}; give a positive int, or {rank} of them: one per token axis")
    return tuple([int(v) for v in values])


def flags(name: str, value: object, rank: int) -> tuple[bool, ...]:
    values = _per_axis(name, value, rank)
    if len(values) != rank or not all(isinstance(v, bool) for v in values):
        raise ValueError(f"{name} is {value!r}; give a bool, or {rank} of them: one per token axis")
    return tuple(values)


def _per_axis(name: str, value: object, rank: int) -> list[Any]:
    value = plain(name, value)
    return list(value) if isinstance(value, Sequence) else [value] * rank


def scale_or_default(scale: object, head_dim: int) -> float:
    if scale is None:
        return float(int(head_dim) ** -0.5)
    if not isinstance(scale, Real) or not -math.inf < float(scale) < math.inf:
        raise ValueError(f"scale is {scale!r}; give a finite number, or None for head_dim ** -0.5")
    return float(scale)


def alike(**tensors: Tensor) -> None:
    """All are dense tensors with the first one's floating dtype and device."""
    first_name, first = next(iter(tensors.items()))
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise ValueError(f"{name} is a {type(tensor).__name__}; give a torch.Tensor")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise ValueError(f"{name} is a sparse or nested tensor; give a dense one")
        if is_distributed(tensor) != is_distributed(first):
            raise ValueError(f"only one of {first_name} and {name} is a DTensor; distribute both on the same mesh")
        if tensor.dtype != first.dtype:
            raise ValueError(f"{name} is {tensor.dtype} but {first_name} is {first.dtype}; cast them to one dtype")
        if tensor.device != first.device:
            raise ValueError(f"{name} is on {tensor.device} but {first_name} is on {first.device}; move them together")
    if first.dtype not in FLOATS:
        raise ValueError(f"{first_name} is {first.dtype}; cast it to float16, bfloat16, float32 or float64")


def shaped(name: str, tensor: Tensor, expected: Sequence[int | str], why: str) -> None:
    """A string in `expected` names an axis that may have any size."""
    if tensor.dim() != len(expected) or any(
        not isinstance(size, str) and size != actual for size, actual in zip(expected, tensor.shape, strict=True)
    ):
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be [{', '.join(map(str, expected))}], {why}")


def table(
    name: str,
    tensor: object,
    q: Tensor,
    shape: Sequence[int | str],
    why: str,
    dtypes: Sequence[torch.dtype] = (torch.int32, torch.int64),
) -> None:
    """A small tensor that kernels look things up in. Its values stay on the device, so they are not checked."""
    wanted = f"{' or '.join(map(str, dtypes))} on {q.device}"
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{name} is a {type(tensor).__name__}; give a tensor of {wanted}")
    if tensor.dtype not in dtypes or tensor.device != q.device:
        raise ValueError(f"{name} is {tensor.dtype} on {tensor.device}; it must be {wanted}")
    shaped(name, tensor, shape, why)


def no_gradients(what: str, **tensors: object) -> None:
    if torch.is_grad_enabled():
        for name, tensor in tensors.items():
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                raise ValueError(f"{name} requires a gradient, and {what} has none; call it under torch.no_grad()")


def precision(given: object, **tensors: object) -> None:
    """Call it each time, since it depends on which tensors need gradients."""
    if not isinstance(given, str) or given not in ("exact", "8bit"):
        raise ValueError(f"precision is {given!r}; give 'exact' or '8bit'")
    if given == "8bit":
        no_gradients("precision='8bit'", **tensors)


def query_key_value(q: Tensor, k: Tensor, v: Tensor, heads_axis: int) -> None:
    """Keys may have fewer heads than queries, and values another head dim; all else agrees."""
    key_shape: list[int | str] = [*q.shape]
    key_shape[heads_axis] = "key heads"
    shaped("k", k, key_shape, "to match q")
    shaped("v", v, [*k.shape[:-1], "value dim"], "to match k")
    heads_and_dims(q, k, v, heads_axis)


def heads_and_dims(q: Tensor, k: Tensor, v: Tensor, heads_axis: int) -> None:
    heads, key_heads = q.shape[heads_axis], k.shape[heads_axis]
    if heads == 0 or key_heads == 0 or heads % key_heads:
        raise ValueError(f"q has {heads} heads and k has {key_heads}; q's must be a positive multiple of k's")
    if q.shape[-1] == 0 or v.shape[-1] == 0:
        raise ValueError(f"q's head dim is {q.shape[-1]} and v's is {v.shape[-1]}; both must be at least 1")


def window_fits(lengths: Sequence[int], kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]) -> None:
    for axis, length in enumerate(lengths):
        if kernel[axis] * dilation[axis] > length:
            raise ValueError(
                f"kernel_size {kernel[axis]} times dilation {dilation[axis]} is more than the {length} tokens of token "
                f"axis {axis}; make the product at most {length}, or pad the input to {kernel[axis] * dilation[axis]}"
            )
        if stride[axis] > kernel[axis]:
            raise ValueError(
                f"stride {stride[axis]} is more than kernel_size {kernel[axis]} on token axis {axis}, so some queries "
                f"would lie outside their window; use a stride of at most {kernel[axis]}"
            )


def canvas_fits(name: str, length: int, canvas: Sequence[int]) -> None:
    if length < math.prod(canvas):
        raise ValueError(
            f"{name} has {length} tokens but canvas {tuple(canvas)} holds {math.prod(canvas)}; "
            "give every video token, then any text"
        )


def bias_table(name: str, bias: Tensor, q: Tensor, heads: int, kernel: Sequence[int]) -> None:
    alike(**{name: bias})
    if bias.device != q.device or bias.dtype not in (q.dtype, torch.float32):
        raise ValueError(
            f"{name} is {bias.dtype} on {bias.device}; it must be {q.dtype} or torch.float32, on {q.device}"
        )
    shaped(name, bias, [heads, *[2 * size - 1 for size in kernel]], "that is heads, then 2 * kernel_size - 1 per axis")
