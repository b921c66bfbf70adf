"""A quantized layer's `weight`, for code that reads it: models that ask for its dtype, PEFT, MultiheadAttention."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

_ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


def refuse_writing(*_: Any) -> NoReturn:
    raise RuntimeError(
        "a quantized layer's weight cannot be changed. To merge a LoRA or to edit it, call "
        "ninjaless.quant.dequantize(model) first, and quantize again afterwards."
    )


class WeightView(Tensor):
    """It has the float weight's shape, dtype and device, and no memory. Reading it dequantizes; writing raises."""

    layer: Any

    @staticmethod
    def __new__(cls, layer: Any) -> WeightView:
        view = Tensor._make_wrapper_subclass(
            cls, layer.weight_shape, dtype=layer.scale.dtype, device=layer.codes.device
        )
        view.layer = layer
        return view

    data = property(lambda self: self, refuse_writing)  # type: ignore[assignment]
    __setitem__ = refuse_writing  # type: ignore[assignment]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.linear and len(args) > 1 and isinstance(args[1], cls) and args[1].ndim == 2:
            return args[1].layer.multiply(args[0], args[2] if len(args) > 2 else (kwargs or {}).get("bias"))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op in _ALIASES:
            return cls(args[0].layer)
        given = dict(zip((parameter.name for parameter in op._schema.arguments), args, strict=False)) | (kwargs or {})
        for parameter in op._schema.arguments:
            if parameter.alias_info and parameter.alias_info.is_write:
                tree_map_only(cls, refuse_writing, given.get(parameter.name))
        args, kwargs = tree_map_only(cls, lambda view: view.layer.dequantized(), (args, kwargs or {}))
        return op(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{self.layer.format} weight of shape {tuple(self.shape)}, {self.dtype} on {self.device}"
