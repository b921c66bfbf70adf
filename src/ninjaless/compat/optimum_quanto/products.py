"""Products with quanto's weight tensors, on our ops."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ninjaless.quant import ops
from ninjaless.quant.formats import FORMATS, Encoded

Matrix = tuple[Encoded, str, int, int]  # the weight, its format, out_features and in_features
Shape = tuple[int, ...]

_BYTE_FORMATS = {format.dtype: format.name for format in FORMATS.values() if format.bits == 8}
_PACKED_FORMATS = {format.bits: format.name for format in FORMATS.values() if format.is_affine}


def install(kind: Any, module: Any, name: str) -> Callable[[], bool]:
    """`functional.linear` on a `kind` of weight goes through the autograd function `name` of `module`.

    Returns a test of whether that still comes straight here.
    """
    is_untouched, stock = _take_over(module, name, (kind,)), kind.__torch_function__.__func__

    def __torch_function__(cls: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and len(args) > 1 and type(args[1]) is kind and is_untouched():
            return linear(*args, **kwargs or {})
        return stock(cls, func, types, args, kwargs)

    kind.__torch_function__ = classmethod(__torch_function__)
    ours = kind.__torch_function__
    return lambda: is_untouched() and kind.__torch_function__ == ours


def install_by_table(kinds: tuple[Any, ...], module: Any) -> Callable[[], bool]:
    """The same for quanto 0.2.4, which looks functions up in a table."""
    is_untouched, stock = _take_over(module, "QTensorLinear", kinds), module.get_qtensor_func(functional.linear)

    def dispatch(_: Any, input: Tensor, other: Tensor, bias: Tensor | None = None) -> Tensor:
        return (linear if type(other) in kinds and is_untouched() else stock)(input, other, bias)

    module.register_qtensor_func([functional.linear])(dispatch)
    ours = module.get_qtensor_func(functional.linear)
    return lambda: is_untouched() and module.get_qtensor_func(functional.linear) is ours


def _take_over(module: Any, name: str, kinds: tuple[Any, ...]) -> Callable[[], bool]:
    """Give an autograd function our `forward`, and return a test of whether no program has changed it since.

    While that holds, calls go past the function: that is faster, and keeps no input for the backward pass.
    """
    function = getattr(module, name)
    stock, backward, apply = function.forward, function.backward, function.apply

    def forward(ctx: Any, input: Tensor, other: Tensor, bias: Tensor | None = None) -> Tensor:
        if type(other) not in kinds:  # a subclass may have any layout
            return stock(ctx, input, other, bias)
        ctx.save_for_backward(input, other)
        return linear(input, other, bias)

    def is_untouched() -> bool:
        now = getattr(module, name)
        return now is function and now.forward is forward and now.backward is backward and now.apply == apply

    function.forward = staticmethod(forward)
    return is_untouched


def add_bias(function: Any) -> None:
    """quanto's float8 Marlin function takes a bias and drops it."""
    stock = function.forward

    def forward(ctx: Any, input: Tensor, other: Tensor, bias: Tensor | None = None) -> Tensor:
        out = stock(ctx, input, other, None)
        return out if bias is None else out + bias

    function.forward = staticmethod(forward)


def linear(x: Any, weight: Any, bias: Tensor | None = None) -> Tensor:
    x, shape = x.dequantize() if hasattr(x, "qtype") else x, weight.shape
    if len(shape) != 2 or not (matrix := matrix_in(weight, shape)):
        x = _as_for_bytes(x, weight._scale) if weight.qtype.bits == 8 else x
        return functional.linear(x, weight.dequantize().to(x.dtype), None if bias is None else bias.to(x.dtype))
    out = multiply(x, matrix, bias)
    if torch.is_grad_enabled() and weight.requires_grad:
        return out + _WeightGradient.apply(x.detach().to(out.dtype), weight)
    return out


def multiply(x: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
    weight, format, out_features, in_features = matrix
    x = _as_for_bytes(x, weight.scale) if weight.shift is None else x
    return ops.linear(x, weight, bias, format, out_features, in_features)


def _as_for_bytes(x: Tensor, scale: Tensor) -> Tensor:
    """quanto's 8-bit layers compute in their own dtype, and the next float layer may count on it."""
    return x if x.dtype == scale.dtype or torch.is_autocast_enabled(x.device.type) else x.to(scale.dtype)


def dequantize_or(stock: Any) -> Any:
    """For convolutions and the KV cache."""

    def dequantize(self: Any) -> Tensor:
        is_recorded = torch.is_grad_enabled() and self.requires_grad
        matrix = matrix_in(self, self.shape)
        if is_recorded or not matrix or not self._shift.is_floating_point():  # a zero point rounds differently
            return stock(self)
        return ops.dequantize(*matrix, self._scale.dtype).view(self.shape)

    return dequantize


def qbytes_mm_or(stock: Any) -> Any:
    """What `torch.ops.quanto.qbytes_mm` computes, for the `forward` of a program's own."""

    def qbytes_mm(activations: Tensor, weights: Tensor, output_scales: Tensor) -> Tensor:
        is_plain = type(activations) is type(weights) is Tensor and weights.ndim == 2
        if not is_plain or not (matrix := _byte_matrix(weights, output_scales, weights.shape)):
            return stock(activations, weights, output_scales)
        return ops.linear(activations.to(output_scales.dtype), matrix[0], None, *matrix[1:])

    return qbytes_mm


def matrix_in(weight: Any, shape: Shape) -> Matrix | None:
    data = weight._data
    if weight.qtype.bits == 8:
        return matrix_of(shape, weight.axis, 8, data, weight._scale, None)
    bits = getattr(data, "_bits", 0)
    return matrix_of(shape, weight.axis, bits, data._data, weight._scale, weight._shift) if bits else None


def matrix_of(
    shape: Shape, axis: int | None, bits: int, codes: Tensor, scale: Tensor, shift: Tensor | None
) -> Matrix | None:
    """None for a tensor that is not quantized by output channel, or whose inner tensors a program has changed."""
    if axis != 0:
        return None
    if shift is None:
        return _byte_matrix(codes, scale, shape)
    format, scales = _PACKED_FORMATS.get(bits), scale.shape
    if not format or shape[0] == 1 or not _has_one_for_each_row(scales, codes.shape, shape) or shift.shape != scales:
        return None
    scale = _frozen(scale)
    shift = _frozen(shift) if shift.is_floating_point() else shift * scale
    if shift.dtype != scale.dtype:
        return None
    return Encoded(codes, scale, shift), format, shape[0], math.prod(shape[1:])


def _byte_matrix(data: Tensor, scale: Tensor, shape: Shape) -> Matrix | None:
    format = _BYTE_FORMATS.get(data.dtype)  # diffusers widens the float8 codes of modules that it keeps in float32
    if not format or not _has_one_for_each_row(scale.shape, data.shape, shape):
        return None
    return Encoded(data.view(torch.uint8), _frozen(scale), None), format, shape[0], math.prod(shape[1:])


def _has_one_for_each_row(scales: torch.Size, codes: torch.Size, weights: Shape) -> bool:
    """Of the codes once they are unpacked."""
    is_column = len(scales) == len(codes) > 1 and scales.numel() == scales[0]
    return is_column and scales[0] * codes.numel() == codes[0] * math.prod(weights) > 0


def _frozen(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


class _WeightGradient(torch.autograd.Function):
    """Zeros, through which the weight gets a float layer's gradient, as in quantization-aware training."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.new_zeros(()).expand(*x.shape[:-1], weight.shape[0])

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[None, Tensor]:  # type: ignore[override]
        (x,) = ctx.saved_tensors
        return None, out_grad.reshape(-1, out_grad.shape[-1]).T @ x.reshape(-1, x.shape[-1])
