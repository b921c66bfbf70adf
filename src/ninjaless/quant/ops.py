"""The quantized ops, as PyTorch sees them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ninjaless.quant import checks, cuda_path, tiling, torch_path
from ninjaless.quant.formats import Encoded, Layout
from ninjaless.quant.routing import route, route_linear
from ninjaless.runtime.arguments import VECTOR_BYTES
from ninjaless.runtime.ops import autocast, define, differentiate, must_decompose
from ninjaless.runtime.prepared import Prepared, needs_no_dispatcher

_WEIGHT = "Tensor codes, Tensor scale, Tensor? shift"
_MATRIX = "str format, int channels, int depth"

Run = Callable[..., Tensor]


def linear(
    x: Tensor, weight: Sequence[Any], bias: Tensor | None, format: str, channels: int, depth: int, float8: bool = False
) -> Tensor:
    """`x @ W.T + bias`, in x's dtype. `weight` has the fields of `Encoded`. `float8` allows rounding a large x."""
    if torch._C._is_any_autocast_enabled():
        (x,) = autocast(x)
    tensors, settings = (x, *weight, bias), (format, channels, depth, float8)
    if needs_no_dispatcher(tensors):
        return _prepared_linear.after(checks.linear, tensors, settings)
    checks.linear(*tensors, *settings)
    return _linear_in_pytorch(*tensors, *settings) if must_decompose() else _linear(*tensors, *settings)


def input_gradient(out_grad: Tensor, weight: Sequence[Any], format: str, channels: int, depth: int) -> Tensor:
    """`out_grad @ W`."""
    return _input_gradient(out_grad, *weight, format, channels, depth)


def dequantize(weight: Sequence[Any], format: str, channels: int, depth: int, dtype: torch.dtype) -> Tensor:
    """W, as `[channels, depth]`."""
    if must_decompose():
        return torch_path.whole(Encoded(*weight), Layout.of(Encoded(*weight), format, channels, depth), dtype)
    return _dequantize(*weight, format, channels, depth, dtype)


def _linear_in_pytorch(*arguments: Any) -> Tensor:
    x, codes, scale, shift, bias, format, channels, depth, float8 = arguments
    weight, in_float8 = Encoded(codes, scale, shift), float8 and math.prod(x.shape[:-1]) > tiling.FLOAT8_ROWS
    return torch_path.linear(x, weight, bias, Layout.of(weight, format, channels, depth), in_float8)


def _prepare_linear(*arguments: Any) -> Run:
    tensors, settings = checks.linear(*arguments)[:5], arguments[5:]
    x, weight, bias, rows = tensors[0], Encoded(*tensors[1:4]), tensors[4], math.prod(tensors[0].shape[:-1])
    layout = Layout.of(weight, *settings[:3])
    in_float8 = settings[3] and rows > tiling.FLOAT8_ROWS
    path = route_linear(x, weight, bias, layout, rows, in_float8)
    if path == "torch" or not rows:
        return lambda *tensors: _linear_in_pytorch(*tensors, *settings)
    if x.data_ptr() % VECTOR_BYTES or not all(tensor is None or tensor.is_contiguous() for tensor in tensors):
        return lambda x, *others: _prepared_linear(
            x.clone(memory_format=torch.contiguous_format), *_contiguous(others), *settings
        )
    if path != "triton":
        return cuda_path.prepare(path, x, weight, bias, layout, rows)
    from ninjaless.quant import kernel_path  # imports Triton

    return kernel_path.prepare_linear(x, weight, bias, layout, rows, in_float8)


def _contiguous(tensors: Sequence[Any]) -> list[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _prepare_dequantize(codes: Tensor, scale: Tensor, shift: Tensor | None, *settings: Any) -> Run:
    format, channels, depth, dtype = settings
    weight, dtype = Encoded._make(_contiguous((codes, scale, shift))), getattr(torch, dtype)
    checks.weight(*weight, format, channels, depth)
    layout = Layout.of(weight, format, channels, depth)
    if route([*weight, scale.new_empty(0, dtype=dtype)]) == "torch":
        return lambda *weight: torch_path.whole(Encoded(*weight), layout, dtype)
    from ninjaless.quant import kernel_path

    run = kernel_path.prepare_dequantize(weight, layout, dtype)
    return lambda *weight: run(*_contiguous(weight))


def _compute_dequantize(*arguments: Any) -> Tensor:
    return _prepared_dequantize(*arguments[:-1], str(arguments[-1]).removeprefix("torch."))  # only a name is remembered


def _compute_input_gradient(out_grad: Tensor, *arguments: Any) -> Tensor:
    weight = Encoded(*arguments[:3])
    if route([out_grad, *weight]) == "torch":
        return torch_path.input_gradient(out_grad, weight, Layout.of(weight, *arguments[3:])).contiguous()
    return (out_grad @ _compute_dequantize(*arguments, out_grad.dtype)).contiguous()


def _save(ctx: Any, arguments: Sequence[Any], _: Tensor) -> None:
    """Only the codes are kept for the backward pass: neither the input nor a float weight."""
    ctx.save_for_backward(*arguments[1:4])
    ctx.matrix = arguments[5:8] if len(arguments) == 9 else arguments[4:]


def _linear_gradients(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
    x_grad = input_gradient(out_grad, ctx.saved_tensors, *ctx.matrix) if ctx.needs_input_grad[0] else None
    bias_grad = out_grad.reshape(-1, ctx.matrix[1]).sum(0) if ctx.needs_input_grad[4] else None
    return x_grad, None, None, None, bias_grad, *[None] * 4


def _second_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _linear(grad, *ctx.saved_tensors, None, *ctx.matrix, False), *[None] * 6


_prepared_linear, _prepared_dequantize = Prepared(_prepare_linear, 5), Prepared(_prepare_dequantize, 3)
_linear = define(
    f"quantized_linear(Tensor x, {_WEIGHT}, Tensor? bias, {_MATRIX}, bool float8) -> Tensor",
    _prepared_linear,
    lambda x, *rest: x.new_empty((*x.shape[:-1], rest[5])),
)
_input_gradient = define(
    f"quantized_linear_backward(Tensor out_grad, {_WEIGHT}, {_MATRIX}) -> Tensor",
    _compute_input_gradient,
    lambda out_grad, *rest: out_grad.new_empty((*out_grad.shape[:-1], rest[5])),
)
_dequantize = define(
    f"dequantize({_WEIGHT}, {_MATRIX}, ScalarType dtype) -> Tensor",
    _compute_dequantize,
    lambda codes, *rest: codes.new_empty(rest[3:5], dtype=rest[5]),
)
_prepared_linear.with_autograd = differentiate(_linear, _save, _linear_gradients)
differentiate(_input_gradient, _save, _second_gradients)
