"""Convolution on a built map, as PyTorch sees it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ninjaless.runtime.ops import FLOATS, autocast, define, differentiate, must_decompose
from ninjaless.runtime.prepared import needs_no_dispatcher
from ninjaless.sparse import torch_path
from ninjaless.sparse.maps import KernelMap
from ninjaless.sparse.routing import kernels_for
from ninjaless.sparse.tables import Pairs, Table

_NO_TABLE, _NO_PAIRS = (None,) * len(Table._fields), (None,) * len(Pairs._fields)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, map: KernelMap, transposed: bool = False) -> Tensor:
    """From the map's source to its target, or back if `transposed`. `weight` is `[taps, inputs, outputs]`.

    It computes in x's dtype or autocast's, and gives the weight a gradient in the weight's own.
    """
    if torch._C._is_any_autocast_enabled():
        (x,) = autocast(x)
    source, target = (map.target, map.source) if transposed else (map.source, map.target)
    check(x, weight, bias, map.taps, source.coordinates if source.places is None else source.places)
    if source.first_rows is not None:
        x = x.index_select(0, source.first_rows)
    table, mirrored = map.table(transposed)
    if must_decompose():
        out = torch_path.convolve(x, weight.flip(0) if mirrored else weight, bias, table)
    else:
        is_recorded = torch.is_grad_enabled()
        reverse, reverse_mirrored = map.table(not transposed) if is_recorded and x.requires_grad else (_NO_TABLE, False)
        pairs = map.pairs(transposed) if is_recorded and weight.requires_grad else _NO_PAIRS
        arguments: Any = x, weight, bias, *table, *reverse, *pairs, False, mirrored, reverse_mirrored
        if not needs_no_dispatcher(arguments[:3]):
            out = _convolve(*arguments)
        elif is_recorded:
            out = _with_autograd(*arguments, lambda: _compute(*arguments))
        else:
            out = _compute(*arguments)
    return out if target.places is None else functional.embedding(target.places, out)  # its gradient is deterministic


def check(x: Tensor, weight: Tensor, bias: Tensor | None, taps: int, rows: Tensor) -> None:
    if x.ndim != 2 or x.dtype not in FLOATS:
        raise ValueError(f"features are {x.dtype} of shape {tuple(x.shape)}; give floats of shape [rows, channels]")
    if x.shape[0] != rows.shape[0]:
        raise ValueError(f"features have {x.shape[0]} rows and coordinates {rows.shape[0]}; give one of each per voxel")
    if weight.ndim != 3 or weight.shape[:2] != (taps, x.shape[1]) or not weight.numel():
        raise ValueError(
            f"features have {x.shape[1]} channels, so the weight must be [{taps}, {x.shape[1]}, outputs], "
            f"not {list(weight.shape)}; check the layer's in_channels and kernel_size"
        )
    if bias is not None and bias.shape != weight.shape[2:]:
        raise ValueError(f"bias has shape {tuple(bias.shape)}; give one number for each of {weight.shape[2]} outputs")
    for name, tensor in (("coordinates", rows), ("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.device != x.device:
            raise ValueError(f"features are on {x.device} and the {name} on {tensor.device}; move one with .to()")


def _compute(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    table, (swapped, mirrored, _) = Table(*rest[:4]), rest[-3:]
    if kernels := kernels_for(x.device, x.dtype):
        return kernels.convolve(
            x, weight, bias if bias is None or bias.itemsize < 8 else bias.float(), table, swapped, mirrored
        )
    weight = weight.mT if swapped else weight
    return torch_path.convolve(x, weight.flip(0) if mirrored else weight, bias, table)


def _compute_weight_gradient(x: Tensor, out_grad: Tensor, *rest: Any) -> Tensor:
    path = kernels_for(x.device, torch.promote_types(x.dtype, rest[3])) or torch_path
    return path.weight_gradient(x, out_grad, Pairs(*rest[:3]), rest[3])


def _save(ctx: Any, arguments: Sequence[Any], _: Tensor) -> None:
    x, weight = arguments[:2]
    ctx.save_for_backward(x if weight.requires_grad else None, weight, *arguments[3:-3])
    ctx.flags = arguments[-3:]


def _gradients(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, *map = ctx.saved_tensors
    table, reverse, pairs, (swapped, mirrored, reverse_mirrored) = map[:4], map[4:8], map[8:], ctx.flags
    if torch.is_grad_enabled():
        raise RuntimeError("sparse convolution has no double backward through autograd; use torch.func for that")
    is_direct = needs_no_dispatcher((out_grad, x, weight))
    x_grad = weight_grad = bias_grad = None
    if ctx.needs_input_grad[0]:
        arguments: Any = out_grad, weight, None, *reverse, *table, *_NO_PAIRS, not swapped, reverse_mirrored, mirrored
        x_grad = (_compute if is_direct else _convolve)(*arguments)
    if ctx.needs_input_grad[1]:
        weight_grad = (_compute_weight_gradient if is_direct else _weight_gradient)(x, out_grad, *pairs, weight.dtype)
    if ctx.needs_input_grad[2]:
        bias_grad = out_grad.sum(0, dtype=torch.promote_types(out_grad.dtype, torch.float32))
    return x_grad, weight_grad, bias_grad, *[None] * (len(map) + len(ctx.flags))


def _listed(kind: str, fields: Sequence[str], prefix: str = "") -> str:
    return ", ".join(f"{kind} {prefix}{field}" for field in fields)


_convolve = define(
    f"sparse_convolution(Tensor x, Tensor weight, Tensor? bias, {_listed('Tensor?', Table._fields)}, "
    f"{_listed('Tensor?', Table._fields, 'reverse_')}, {_listed('Tensor?', Pairs._fields)}, "
    "bool swapped, bool mirrored, bool reverse_mirrored) -> Tensor",
    _compute,
    lambda x, weight, bias, *rest: x.new_empty((Table(*rest[:4]).outputs, weight.shape[1 if rest[-3] else 2])),
)
_weight_gradient = define(
    f"sparse_weight_gradient(Tensor x, Tensor grad, {_listed('Tensor', Pairs._fields)}, ScalarType dtype) -> Tensor",
    _compute_weight_gradient,
    lambda x, out_grad, *rest: x.new_empty((rest[2].shape[0] - 1, x.shape[1], out_grad.shape[1]), dtype=rest[3]),
)
_with_autograd = differentiate(_convolve, _save, _gradients)
