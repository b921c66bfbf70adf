"""A quantized layer's `weight`, for code that reads it: models that ask for its dtype, PEFT, MultiheadAttention."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from ninjaless.runtime import internals

_ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


def refuse_writing(*_: Any) -> NoReturn:
    raise RuntimeError(
        "a quantized layer's weight cannot be changed. To merge a LoRA, or to edit, tie or resize it, call "
        "ninjaless.quant.dequantize(model) first, and quantize again afterwards."
    )


def _map_instances(kind: type, function: Callable[[Any], object], value: Any) -> Any:
    """Over an op's arguments or results, which nest only in lists, tuples and dicts."""
    if isinstance(value, dict):
        return {name: _map_instances(kind, function, each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)([_map_instances(kind, function, each) for each in value])
    return function(value) if isinstance(value, kind) else value


class WeightView(Tensor):
    """It has the float weight's shape, dtype and device, and no memory. Reading it dequantizes; writing raises."""

    read: Callable[[], Tensor]
    layer: Any  # None for a view of a part

    @staticmethod
    def __new__(cls, read: Callable[[], Tensor], layer: Any, shape: Any, **layout: Any) -> WeightView:
        view = internals.make_wrapper(cls, shape, **layout)
        view.read, view.layer = read, layer
        return view

    @classmethod
    def of(cls, layer: Any) -> WeightView:
        return cls(layer.dequantized, layer, layer.weight_shape, dtype=layer.scale.dtype, device=layer.codes.device)

    @classmethod
    def _guarding(cls, part: Tensor) -> WeightView:
        return cls(lambda: part, None, part.shape, strides=part.stride(), dtype=part.dtype, device=part.device)

    data = property(lambda self: self, refuse_writing)  # type: ignore[assignment]
    __setitem__ = refuse_writing  # type: ignore[assignment]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.linear and len(args) > 1 and isinstance(args[1], cls) and args[1].layer:
            return args[1].layer.multiply(args[0], args[2] if len(args) > 2 else (kwargs or {}).get("bias"))
        with internals.without_subclasses():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op in _ALIASES and args[0].layer:
            return cls.of(args[0].layer)
        _map_instances(cls, refuse_writing, internals.written_arguments(op, args, kwargs or {}))
        args, kwargs = _map_instances(cls, lambda view: view.read(), (args, kwargs or {}))
        result = op(*args, **kwargs)
        return _map_instances(Tensor, cls._guarding, result) if op.is_view else result

    def __repr__(self) -> str:  # type: ignore[override]
        return f"quantized weight of shape {tuple(self.shape)}, {self.dtype} on {self.device}"
