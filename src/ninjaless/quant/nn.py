"""The layers that `quantize` and `load` leave in a model. They hold plain tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ninjaless.quant import encoding, ops, weight_view
from ninjaless.quant.backends import pytorch
from ninjaless.quant.formats import FORMATS, Encoded, Layout
from ninjaless.runtime.internals import has_wrappers

__all__ = ["QuantizedConv2d", "QuantizedLinear"]

OWN_KEYS = (*Encoded._fields, "order", "format")  # of a state dict


def described(format: Tensor) -> tuple[str, list[str]]:
    """The format's name and the optional tensors that a state dict's `format` lists."""
    name, *optional = bytes(format.tolist()).decode(errors="replace").split(" ")
    return name, optional


class QuantizedLayer(torch.nn.Module):
    """The fields of `Encoded` are frozen parameters, so that whatever moves or shards parameters takes them along."""

    codes: Parameter
    scale: Parameter
    shift: Parameter | None
    format: str
    weight_shape: tuple[int, ...]
    float_class: type[torch.nn.Module]
    rounds_to_float8: bool
    calibrated_format: str | None  # with one, it has quanto's `input_scale` and `output_scale` as buffers

    def __init__(self, *_: Any, **__: Any) -> None:
        raise TypeError(f"make a float layer, and turn it into a {type(self).__name__} with ninjaless.quant.quantize")

    @property
    def weight(self) -> Tensor:
        # A compiler drops the dequantizing if only the dtype is read.
        is_copied = torch.compiler.is_compiling() or not has_wrappers
        return self.dequantized() if is_copied else weight_view.WeightView.of(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            weight_view.refuse_writing()
        super().__setattr__(name, value)

    @property
    def encoded(self) -> Encoded:
        return Encoded(self.codes, self.scale, self.shift)

    @property
    def input_order(self) -> Tensor | None:
        """The input that each column of the codes belongs to, where GPTQ's act-order has grouped them otherwise."""
        return getattr(self, "order", None)

    @property
    def matrix(self) -> tuple[str, int, int]:
        return self.format, self.weight_shape[0], math.prod(self.weight_shape[1:])

    def dequantized(self, dtype: torch.dtype | None = None) -> Tensor:
        """A float copy of the weight."""
        weight = ops.dequantize(self.encoded, *self.matrix, dtype or self.scale.dtype)
        order = self.input_order
        return (weight if order is None else weight.index_select(1, order.argsort())).view(self.weight_shape)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, weights={self.format}" + ", activations=float8" * self.rounds_to_float8

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if type(self.scale) is not Parameter:  # sharded
            return super()._apply(fn, recurse)
        probe = fn(self.scale.new_empty(0))
        if probe.dtype == torch.float16 != self.scale.dtype:
            self.codes.data, self.scale.data, _ = encoding.fit_for_float16(self.encoded, FORMATS[self.format])
        kept = (self.scale, self.shift) if probe.itemsize == 1 else ()  # float8 storage would turn scales to zero
        return super()._apply(lambda t: t.to(probe.device) if any(t is each for each in kept) else fn(t), recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # A layer that has lost its order or its int8 zero points would still look whole, so those are listed.
        has_optional_shift = self.shift is not None and not FORMATS[self.format].is_affine
        text = self.format + " shift" * has_optional_shift + " order" * (self.input_order is not None)
        destination[f"{prefix}format"] = torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        """Codes are bytes in every format, so their shapes and dtypes cannot show a mismatch."""
        *_, missing_keys, _, errors = rest
        stored = state.pop(f"{prefix}format", None)
        format, optional = (self.format, []) if stored is None else described(stored)
        if format != self.format:
            errors.append(f"{prefix}codes are {format} in the state dict, and the layer is {self.format}")
            return
        codes, scale = state.get(f"{prefix}codes"), state.get(f"{prefix}scale")
        if codes is not None and codes.shape == self.codes.shape:
            self._make_room(state.get(f"{prefix}shift"), state.get(f"{prefix}order"))
            missing_keys += [prefix + field for field in optional if prefix + field not in state]
        if codes is not None and scale is not None and self.scale.dtype == torch.float16 != scale.dtype:
            fitted = encoding.fit_for_float16(Encoded(codes, scale, None), FORMATS[self.format])
            state[f"{prefix}codes"], state[f"{prefix}scale"] = fitted.codes, fitted.scale
        super()._load_from_state_dict(state, prefix, *rest)

    def _make_room(self, shift: Tensor | None, order: Tensor | None) -> None:
        """Codes of the same shape may come with another kind of shift, and with an order or none."""
        if shift is None:
            self.shift = self.shift if FORMATS[self.format].is_affine else None
        elif self.shift is None or shift.is_floating_point() != self.shift.is_floating_point():
            dtype = self.scale.dtype if shift.is_floating_point() else shift.dtype
            self.shift = Parameter(torch.zeros_like(self.scale, dtype=dtype), requires_grad=False)
        if order is None:
            self._parameters.pop("order", None)
        elif self.input_order is None:
            unchanged = torch.arange(self.matrix[2], dtype=torch.int32, device=self.codes.device)
            self.order = Parameter(unchanged, requires_grad=False)


class QuantizedLinear(QuantizedLayer, torch.nn.Linear):  # type: ignore[misc, override]
    """It computes in its input's dtype."""

    input_scale: Tensor

    def forward(self, input: Tensor) -> Tensor:
        own = self._parameters  # `Module.__getattr__` would take a tenth of the call
        return self.multiply(input, own["bias"] if "bias" in own else self.bias)  # noqa: SIM401

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self.calibrated_format:
            steps = x.detach() / self.input_scale
            on_grid = encoding.rounded(steps, FORMATS[self.calibrated_format]) * self.input_scale
            x = on_grid.to(x.dtype) + (x - x.detach())  # the gradient passes straight through
        own = self._parameters
        try:
            weight: Sequence[Any] = own["codes"], own["scale"], own["shift"]
            order: Tensor | None = own.get("order")
        except KeyError:  # a replica of nn.DataParallel has them as plain attributes
            weight, order = self.encoded, self.input_order
        out_features, in_features = self.weight_shape  # the attributes of those names may be NumPy's integers
        if order is not None and x.shape[-1:] == order.shape and x.device == order.device:  # or the op will refuse it
            x = x.index_select(-1, order)
        return ops.linear(x, weight, bias, self.format, out_features, in_features, self.rounds_to_float8)


class QuantizedConv2d(QuantizedLayer, torch.nn.Conv2d):  # type: ignore[misc, override]
    """It dequantizes for the moment, and calls PyTorch's convolution. It computes in its input's dtype."""

    def forward(self, input: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(input.dtype)
        if input.is_cuda or self.groups > 1:
            return self._conv_forward(input, self.dequantized(input.dtype), bias)
        layout, results = Layout.of(self.encoded, *self.matrix), []
        for part in pytorch.slices(layout.channels, layout.in_features, input.device):
            weight = pytorch.dequantize(self.encoded, layout, part).view(-1, *self.weight_shape[1:])
            results.append(self._conv_forward(input, weight.to(input.dtype), None if bias is None else bias[part]))
        return results[0] if len(results) == 1 else torch.cat(results, -3)
