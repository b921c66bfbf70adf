"""Other ways to multiply by a quantized layer's weights."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ninjaless import quant
from ninjaless.quant.formats import FORMATS

Linear = Callable[[Tensor], Tensor]


def dense(layer: Any) -> Linear:
    return functools.partial(torch.nn.functional.linear, weight=layer.dequantized(), bias=layer.bias)


def _int4_codes(layer: Any) -> Tensor:
    return torch.cat([layer.codes & 15, layer.codes >> 4]).view(layer.weight_shape)


def tinygemm(layer: Any) -> Linear:
    """As quanto calls it. A weight is `(code - 8) * scale + zero`."""
    codes, group, bias = _int4_codes(layer), layer.codes.shape[1], layer.bias
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    affine = torch.cat([layer.scale, 8 * layer.scale - layer.shift], 1).view(len(codes), -1, 2)
    product = functools.partial(
        torch._weight_int4pack_mm, mat2=packed, qGroupSize=group, qScaleAndZeros=affine.transpose(0, 1).contiguous()
    )
    return product if bias is None else lambda x: product(x) + bias


def scaled_mm(layer: Any) -> Linear:
    """As torchao calls it: a scale for each row and each output, and the rounding of the rows compiled."""
    weight, scales = layer.codes.view(torch.float8_e4m3fn).T, layer.scale.float().view(1, -1)

    @torch.compile(dynamic=False)
    def rounded(x: Tensor) -> tuple[Tensor, Tensor]:
        units = x.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / torch.finfo(weight.dtype).max
        return (x / units).to(weight.dtype), units

    def product(x: Tensor) -> Tensor:
        codes, units = rounded(x)
        return torch._scaled_mm(codes, weight, units, scales, layer.bias, out_dtype=x.dtype, use_fast_accum=True)

    return product


def gemlite(layer: Any) -> Linear:
    helper = importlib.import_module("gemlite.helper")
    settings = {"device": layer.codes.device, "dtype": layer.scale.dtype}
    if layer.shift is None:
        codes = layer.codes.view(FORMATS[layer.format].dtype).clone()
        return helper.A16W8(**settings).from_weights(codes, layer.bias, layer.scale.data)
    zeros, group = layer.shift / layer.scale, layer.codes.shape[1]
    return helper.A16Wn(**settings).from_weights(_int4_codes(layer), layer.scale.data, zeros, 4, group, layer.bias)


def on_tinygemm(model: torch.nn.Module) -> None:
    """With none of the overhead of quanto's tensor classes."""
    quant.quantize(model, "int4")
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.forward = tinygemm(layer)  # type: ignore[assignment, method-assign]
            layer._parameters.clear()


def quanto_int8(model: torch.nn.Module) -> None:
    """Its one format that builds no extension."""
    quanto = importlib.import_module("optimum.quanto")
    quanto.quantize(model, weights="qint8")
    quanto.freeze(model)
