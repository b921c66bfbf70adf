"""Convolution along a built map, and its derivatives."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Hashable, Iterable
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ninjaless.runtime.internals import is_any_autocast_enabled
from ninjaless.runtime.nvidia.binding import compile_ahead
from ninjaless.runtime.ops import FLOATS, Gradients, Op, autocast
from ninjaless.sparse.backends import backend_for, pytorch
from ninjaless.sparse.maps.sites import KernelMap
from ninjaless.sparse.maps.tables import Pairs, Table

_NO_TABLE, _NO_PAIRS = (None, None, None, None), (None, None, None)
_ONLY_FORWARD = "bias", *Table._fields


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, map: KernelMap, reverse: bool = False, outputs_first: bool = False
) -> Tensor:
    """From the map's source to its target, or in `reverse`. `weight` is `[*taps, in_channels, out_channels]`.

    With `outputs_first` it is spconv's `[out_channels, *taps, in_channels]`. It computes in x's dtype or autocast's,
    and gives the weight a gradient in the weight's own.
    """
    if is_any_autocast_enabled():
        (x,) = autocast(x)
    source, target = (map.target, map.source) if reverse else (map.source, map.target)
    check(x, weight, bias, map.taps, source.coordinates if source.places is None else source.places, outputs_first)
    if source.first_rows is not None:
        x = x.index_select(0, source.first_rows)
    table, flipped = map.table(reverse)
    is_recorded = torch.is_grad_enabled()
    back, back_flipped = map.table(not reverse) if is_recorded and x.requires_grad else (_NO_TABLE, False)
    pairs = map.pairs(reverse) if is_recorded and weight.requires_grad else _NO_PAIRS
    how = Orientation(False, flipped, back_flipped, outputs_first)
    out = CONVOLUTION(Inputs(x, weight, bias, *table, *back, *pairs), how)
    return out if target.places is None else functional.embedding(target.places, out)  # its gradient is deterministic


def check_features(x: Tensor, rows: Tensor) -> None:
    if x.ndim != 2 or x.dtype not in FLOATS:
        raise ValueError(f"features are {x.dtype} of shape {tuple(x.shape)}; give floats of shape [rows, channels]")
    if x.shape[0] != rows.shape[0]:
        raise ValueError(f"features have {x.shape[0]} rows and coordinates {rows.shape[0]}; give one of each per voxel")
    if rows.device != x.device:
        raise ValueError(f"features are on {x.device} and the coordinates on {rows.device}; move one with .to()")


def check(x: Tensor, weight: Tensor, bias: Tensor | None, taps: int, rows: Tensor, outputs_first: bool = False) -> None:
    check_features(x, rows)
    shape = tuple(weight.shape)
    shape = (*shape[1:], *shape[:1]) if outputs_first else shape
    if len(shape) < 3 or (math.prod(shape[:-2]), shape[-2]) != (taps, x.shape[1]) or 0 in shape:
        raise ValueError(
            f"features have {x.shape[1]} channels, so the weight must be [{taps}, {x.shape[1]}, outputs], "
            f"not {list(shape)}; check the layer's in_channels and kernel_size"
        )
    if bias is not None and bias.shape != shape[-1:]:
        raise ValueError(f"bias has shape {tuple(bias.shape)}; give one number for each of {shape[-1]} outputs")
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.device != x.device:
            raise ValueError(f"features are on {x.device} and the {name} on {tensor.device}; move one with .to()")


class Inputs(NamedTuple):
    """After the bias come a `Table`, the reverse one for x's gradient, and the `Pairs` for the weight's."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    order: Tensor | None
    neighbors: Tensor | None
    masks: Tensor | None
    onto: Tensor | None
    reverse_order: Tensor | None
    reverse_neighbors: Tensor | None
    reverse_masks: Tensor | None
    reverse_onto: Tensor | None
    sources: Tensor | None
    targets: Tensor | None
    starts: Tensor | None

    @property
    def table(self) -> Table:
        return Table._make((self.order, self.neighbors, self.masks, self.onto))

    @property
    def reverse_table(self) -> Table:
        return Table._make((self.reverse_order, self.reverse_neighbors, self.reverse_masks, self.reverse_onto))

    @property
    def pairs(self) -> Pairs:
        return Pairs._make((self.sources, self.targets, self.starts))


class Orientation(NamedTuple):
    """How to read the weight, so that x's gradient needs no copy of it, and a symmetric stencil no second table."""

    weight_transposed: bool
    taps_flipped: bool
    reverse_taps_flipped: bool
    outputs_first: bool = False

    def by_tap(self, weight: Tensor) -> Tensor:
        return weight.movedim(0, -1) if self.outputs_first else weight

    def out_channels(self, weight: Tensor) -> int:
        return self.by_tap(weight).shape[-2 if self.weight_transposed else -1]

    def backwards(self) -> Orientation:
        return Orientation(not self.weight_transposed, self.reverse_taps_flipped, self.taps_flipped, self.outputs_first)


class GradientInputs(NamedTuple):
    x: Tensor
    grad: Tensor
    sources: Tensor
    targets: Tensor
    starts: Tensor

    @property
    def pairs(self) -> Pairs:
        return Pairs(self.sources, self.targets, self.starts)


class GradientSettings(NamedTuple):
    dtype: torch.dtype
    taps_inside: bool = False  # the result is `[x's channels, taps, grad's]`, in place of `[taps, x's, grad's]`


class _Convolution(Op[Inputs, Orientation, Tensor]):
    has_gradients, sizes_repeat = True, False
    checked_tensors = 3
    stored_names = MappingProxyType(
        {"weight_transposed": "swapped", "taps_flipped": "mirrored", "reverse_taps_flipped": "reverse_mirrored"}
    )

    def allocate(self, inputs: Inputs, how: Orientation) -> Tensor:
        return inputs.x.new_empty((inputs.table.outputs, how.out_channels(inputs.weight)))

    def in_pytorch(self, inputs: Inputs, how: Orientation) -> Tensor:
        x, weight, bias = inputs.x, how.by_tap(inputs.weight), inputs.bias
        return pytorch.convolve(x, weight, bias, inputs.table, how.weight_transposed, how.taps_flipped)

    def fixed_sizes(self, inputs: Inputs) -> Hashable:
        return inputs.x.shape[1], inputs.weight.shape, inputs.weight.stride(), inputs.onto is None

    def prepare(self, inputs: Inputs, how: Orientation) -> Callable[[Inputs], Tensor]:
        backend = backend_for(inputs.x.device, inputs.x.dtype)
        weight = how.by_tap(inputs.weight)
        convolve = backend.convolution(inputs.x, weight, inputs.table, how.weight_transposed, how.taps_flipped)
        needed = ["x"] * (inputs.reverse_order is not None) + ["weight"] * (inputs.sources is not None)
        if backend.path == "triton" and needed:
            compile_ahead(lambda: self._backward(inputs, how, needed), inputs.x.device)
        return lambda inputs: convolve(inputs.x, how.by_tap(inputs.weight), inputs.bias, inputs.table)

    @torch.no_grad()
    def _backward(self, inputs: Inputs, how: Orientation, needed: Container[str]) -> None:
        """To rehearse. A network's gradients take twice as many kernels as its forward pass, which can hide them."""
        self.gradients(inputs, how, needed, self.allocate(inputs, how))

    def flops(self, inputs: Inputs, how: Orientation) -> int:
        """While a compiler traces, the table has no contents, and every tap counts."""
        neighbors = inputs.table.neighbors
        is_real = type(neighbors) is Tensor and not neighbors.is_meta
        pairs = int((neighbors >= 0).sum()) if is_real else neighbors.numel()
        return 2 * pairs * inputs.x.shape[1] * how.out_channels(inputs.weight)

    def not_saved(self, inputs: Inputs) -> Iterable[str]:
        return _ONLY_FORWARD if inputs.weight.requires_grad else (*_ONLY_FORWARD, "x")

    def gradients(self, inputs: Inputs, how: Orientation, needed: Container[str], *results: Tensor) -> Gradients:
        if torch.is_grad_enabled():
            raise RuntimeError("sparse convolution has no double backward through autograd; use torch.func for that")
        (out_grad,), grads = results, {}
        if "x" in needed:
            back = Inputs(out_grad, inputs.weight, None, *inputs.reverse_table, *_NO_TABLE, *_NO_PAIRS)
            grads["x"] = self(back, how.backwards())
        if "weight" in needed:
            x, (sources, targets, starts) = inputs.x, inputs.pairs
            factors = (out_grad, x, targets, sources) if how.outputs_first else (x, out_grad, sources, targets)
            settings = GradientSettings(inputs.weight.dtype, taps_inside=how.outputs_first)
            grads["weight"] = WEIGHT_GRADIENT(GradientInputs(*factors, starts), settings).view_as(inputs.weight)
        if "bias" in needed:
            grads["bias"] = out_grad.sum(0, dtype=torch.promote_types(out_grad.dtype, torch.float32))
        return grads


class _WeightGradient(Op[GradientInputs, GradientSettings, Tensor]):
    sizes_repeat = False
    checked_tensors = 2

    def allocate(self, inputs: GradientInputs, settings: GradientSettings) -> Tensor:
        outer = inputs.starts.shape[0] - 1, inputs.x.shape[1]
        shape = *(outer[::-1] if settings.taps_inside else outer), inputs.grad.shape[1]
        return inputs.x.new_empty(shape, dtype=settings.dtype)

    def in_pytorch(self, inputs: GradientInputs, settings: GradientSettings) -> Tensor:
        return pytorch.weight_gradient(inputs.x, inputs.grad, inputs.pairs, *settings)

    def fixed_sizes(self, inputs: GradientInputs) -> Hashable:
        return inputs.x.shape[1], inputs.grad.shape[1], inputs.starts.shape

    def prepare(self, inputs: GradientInputs, settings: GradientSettings) -> Callable[[GradientInputs], Tensor]:
        backend = backend_for(inputs.x.device, torch.promote_types(inputs.x.dtype, settings.dtype))
        gradient = backend.weight_gradient(inputs.x, inputs.grad, inputs.pairs, *settings)
        return lambda inputs: gradient(inputs.x, inputs.grad, inputs.pairs)

    def flops(self, inputs: GradientInputs, settings: GradientSettings) -> int:
        return 2 * inputs.sources.shape[0] * inputs.x.shape[1] * inputs.grad.shape[1]


CONVOLUTION = _Convolution("sparse_convolution", Inputs, Orientation)
WEIGHT_GRADIENT = _WeightGradient("sparse_weight_gradient", GradientInputs, GradientSettings)
