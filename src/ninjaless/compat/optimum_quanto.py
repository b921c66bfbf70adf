"""The patch for optimum-quanto: its tensors keep their plain layout, their products are ours, and it builds nothing."""

from __future__ import annotations

import importlib
import math
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ninjaless.compat import catalog
from ninjaless.quant import encoding, ops
from ninjaless.quant.formats import Encoded, format_named


def patch(quanto: Any) -> None:
    catalog.resolve("optimum-quanto")  # another version may have been installed since `ninjaless provide`
    qbits, qbytes = _module("tensor.weights.qbits"), _module("tensor.weights.qbytes")
    if qbits.QuantizedLinearFunction is _Linear:
        return
    _module("library.extensions.extension").Extension.lib = SimpleNamespace(unpack=_unpack)
    qbits.QuantizedLinearFunction = qbytes.WeightQBytesLinearFunction = _Linear
    qbits.WeightQBitsTensor.create = staticmethod(qbits.WeightQBitsTensor)  # never Marlin, AWQ or tinygemm
    qbytes.WeightQBytesTensor.create = staticmethod(_plain_bytes(qbytes.WeightQBytesTensor))
    qbits.WeightQBitsTensor.optimize = lambda self: self
    qbits.WeightQBitsTensor.dequantize = _dequantize(qbits.WeightQBitsTensor.dequantize)
    quanto.AbsmaxOptimizer.optimize = _absmax(quanto.AbsmaxOptimizer.optimize)
    for kind in (qbits.WeightQBitsTensor, qbytes.WeightQBytesTensor):
        kind.__iadd__ = kind.__isub__ = kind.__imul__ = kind.__setitem__ = _refuse_writing
        kind.add_ = kind.sub_ = kind.mul_ = kind.addmm_ = _update
        kind.data, kind.copy_ = property(Tensor.detach, _set_data), _copy


def _module(name: str) -> Any:
    return importlib.import_module(f"optimum.quanto.{name}")


def _unpack(packed: Tensor, bits: int) -> Tensor:
    return torch.cat([packed >> shift & 2**bits - 1 for shift in range(0, 8, bits)])


def _plain_bytes(kind: Any) -> Any:
    def create(
        qtype: Any,
        axis: Any,
        size: Any,
        stride: Any,
        data: Any,
        scale: Any,
        activation_qtype: Any = None,
        requires_grad: bool = False,
    ) -> Any:
        return kind(qtype, axis, size, stride, data, scale, activation_qtype, requires_grad)

    return create


def _absmax(optimize: Any) -> Any:
    """Without float16's underflow, which silently turns a float8 layer into zeros."""

    def guarded(self: Any, base: Tensor, qtype: Any, axis: int | None = None) -> Tensor:
        largest = optimize(self, base, SimpleNamespace(qmax=1), axis)
        return encoding.symmetric_scale(largest, format_named(qtype, "qtype"))

    return guarded


def _matrix(weight: Any) -> tuple[Encoded, str, int, int] | None:
    """The arguments of our ops, or None for a tensor that is not quantized by output channel."""
    if getattr(weight, "axis", None) != 0 or weight.shape[0] == 1:
        return None
    format, scale = weight.qtype.name[1:], weight._scale.detach()
    if weight.qtype.bits == 8:
        encoded = Encoded(weight._data.view(torch.uint8), scale, None)
    else:
        shift = weight._shift.detach()
        encoded = Encoded(weight._data._data, scale, shift if shift.is_floating_point() else shift * scale)
    return encoded, format, weight.shape[0], math.prod(weight.shape[1:])


def _dequantize(original: Any) -> Any:
    """For convolutions and the KV cache."""

    def dequantize(self: Any) -> Tensor:
        is_recorded = self.requires_grad and torch.is_grad_enabled()
        if is_recorded or not (matrix := _matrix(self)):
            return original(self)
        return ops.dequantize(*matrix, self.dtype).view(self.shape)

    return dequantize


class _Linear:
    """Stands where quanto has an autograd function."""

    @staticmethod
    def apply(x: Any, weight: Any, bias: Tensor | None = None) -> Tensor:
        x = x.dequantize() if hasattr(x, "qtype") else x
        if weight.ndim != 2 or not (matrix := _matrix(weight)):
            return torch.nn.functional.linear(x, weight.dequantize() if hasattr(weight, "qtype") else weight, bias)
        out = ops.linear(x, matrix[0], bias, *matrix[1:])
        if weight.requires_grad and torch.is_grad_enabled():
            return out + _WeightGradient.apply(x.detach().to(out.dtype), weight)
        return out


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


def _refuse_writing(*_: Any) -> None:
    raise RuntimeError(
        "a frozen quanto weight cannot be changed, and quanto would drop this update silently. "
        "Merge a LoRA into the float model, and quantize afterwards."
    )


def _update(self: Any, *_: Any, **__: Any) -> Any:
    """An optimizer's step on a frozen weight does nothing, as programs expect. Any other update is a merge."""
    if self.grad is None:
        _refuse_writing()
    return self


def _copy(self: Any, source: Any, non_blocking: bool = False) -> Any:
    if not isinstance(source, type(self)):
        _refuse_writing()
    for name in self.__tensor_flatten__()[0]:
        ours, theirs = getattr(self, name), getattr(source, name)
        getattr(ours, "_data", ours).copy_(getattr(theirs, "_data", theirs), non_blocking)
    return self


def _set_data(self: Any, value: Any) -> None:
    """Offloading assigns a moved copy, whose inner tensors quanto would leave behind."""
    if not isinstance(value, type(self)):
        _refuse_writing()
    Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
    for name in value.__tensor_flatten__()[0]:
        setattr(self, name, getattr(value, name))
