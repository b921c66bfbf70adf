"""Format version 2: a layer under the keys of its own state dict. Version 1 is quanto's layout."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ninjaless.quant.checkpoints.stored import Fields, Shape, Weight
from ninjaless.quant.formats import ZERO_POINT, Encoded, Format, format_named
from ninjaless.quant.nn import described
from ninjaless.runtime.plans import ceil_div

VERSION = 2


def check_version(version: object) -> None:
    if version not in range(1, VERSION + 1):
        raise ValueError(
            f"it is in format version {version!r:.80}, and this ninjaless reads up to {VERSION}; upgrade ninjaless"
        )


def weight(fields: Fields, shape: Shape) -> Weight:
    name, optional = described(fields.take("format", (torch.uint8,)).flatten())
    for field in optional:
        fields.take(field)
    format, codes = format_named(name, "has a format that"), fields.take("codes", (torch.uint8,))
    out_features, in_features = shape[0], math.prod(shape[1:])
    group = codes.shape[1] if codes.ndim == 2 and codes.numel() and in_features % codes.shape[1] == 0 else in_features
    count = out_features * in_features // group
    fields.take("codes", shape=(ceil_div(count, format.planes), group))
    is_exact = format.is_affine and count == 1 and fields.take("scale").numel() > 1  # see `encoding.encode`
    scale = fields.scales("scale", (group if is_exact else count, 1))
    encoded = Encoded(codes, scale, _shift(fields, format, scale))
    return Weight.of(format, encoded, _order(fields, shape) if "order" in fields else None)


def _shift(fields: Fields, format: Format, scale: Tensor) -> Tensor | None:
    if format.is_affine and fields.take("shift").is_floating_point():
        return fields.scales("shift", scale.shape).to(scale.dtype)
    is_held = format.is_affine or ("shift" in fields and not format.mantissa_bits)
    return fields.take("shift", (ZERO_POINT,), scale.shape) if is_held else None


def _order(fields: Fields, shape: Shape) -> Tensor:
    order = fields.take("order", (torch.int32,), shape[1:])
    if not torch.equal(order.sort().values, torch.arange(shape[1], dtype=order.dtype, device=order.device)):
        raise ValueError("has an order that does not name each of its inputs once")
    return order
