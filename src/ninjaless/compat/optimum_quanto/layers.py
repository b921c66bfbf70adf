"""A frozen `QLinear`, multiplied without touching its weight as a tensor.

Once `torch.compile` has seen a tensor subclass, each call checks and unwraps it in Python, which takes several times
as long as a small product. Here it sees only the plain tensors inside, which are looked up anew for each call.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional
from torch.overrides import has_torch_function_unary

from ninjaless.compat.optimum_quanto import products
from ninjaless.runtime import internals

Fields = dict[str, Any]
SHAPE = "_ninjaless_shape"  # among a weight's fields, since asking for it goes through `__torch_function__`


def install(qlinear: Any, checks: Mapping[Any, Callable[[], bool]]) -> Callable[[], bool]:
    """For each class of weight, `checks` has a test that no program has replaced its functions. Returns one for all."""
    stock, qweight, linear, (first, second) = qlinear.forward, qlinear.qweight, functional.linear, checks.values()

    def is_untouched(*_: object) -> bool:
        return first() and second() and qlinear.qweight is qweight and functional.linear is linear

    # One object, so that a compiled model asks once for all its layers.
    quanto: Any = type("Quanto", (), {"is_untouched": internals.untraced_property(is_untouched)})()

    def fields(layer: Any) -> Fields | None:
        """The weight's `__dict__` itself, since torch.compile skips its checks of a dictionary that has not changed.

        A compiled model runs this twice for each layer in every call, so it must stay cheap.
        """
        weight = layer._parameters.get("weight")
        if type(weight) not in checks or "weight" in layer.__dict__:
            return None
        own = weight.__dict__
        if SHAPE not in own:
            own[SHAPE] = tuple(weight.shape)
        return own

    def matrix_of(layer: Any) -> products.Matrix | None:
        """None if the weight needs a gradient, or is not one that our ops take."""
        if is_compiling() and not layer._is_weight_unseen():
            # Multiplied as a subclass, it would miss the traced code's writes to its inner tensors.
            weight = layer.weight
            is_ours = type(weight) in checks and weight.ndim == 2
            is_trained = torch.is_grad_enabled() and weight.requires_grad
            return products.matrix_in(weight, weight.shape) if is_ours and not is_trained else None
        found = layer._weight_fields
        return None if found is None or (torch.is_grad_enabled() and layer._trains_weight) else _matrix(layer, found)

    def forward(self: Any, input: Tensor) -> Tensor:
        is_plain = self._can_look_inside() if is_compiling() else not has_torch_function_unary(input)
        is_plain = is_plain and type(self) is qlinear and type(input) is Tensor and quanto.is_untouched
        if not is_plain or not (matrix := matrix_of(self)):
            return stock(self, input)
        own = self._parameters
        bias = own["bias"] if "bias" in own else self.bias  # noqa: SIM401  # `Module.__getattr__` is slow
        return products.multiply(input, matrix, bias)

    qlinear._weight_fields = internals.untraced_property(fields)
    qlinear._codes_fields = internals.untraced_property(lambda layer: layer._parameters["weight"]._data.__dict__)
    qlinear._trains_weight = internals.untraced_property(lambda layer: layer.weight.requires_grad)
    qlinear._can_look_inside, qlinear._is_weight_unseen, qlinear.forward = _can_look_inside, _is_weight_unseen, forward
    return lambda: is_untouched() and qlinear.forward is forward


def _matrix(layer: Any, own: Fields) -> products.Matrix | None:
    if len(shape := own[SHAPE]) != 2:
        return None
    if "_shift" not in own:
        return products.matrix_of(shape, own["_axis"], 8, own["_data"], own["_scale"], None)
    if "_bits" not in (packed := layer._codes_fields):
        return None
    return products.matrix_of(shape, own["_axis"], packed["_bits"], packed["_data"], own["_scale"], own["_shift"])


@internals.while_tracing
def _can_look_inside(_: Any) -> bool:
    """Not in an export, nor in a torch that has no untraced properties."""
    return internals.is_left_alone(unseen=[], unchanged=[])


@internals.while_tracing
def _is_weight_unseen(layer: Any) -> bool:
    """Traced code that changes a weight does so only when it runs, so an untraced property would find the old one."""
    own = layer._parameters
    return internals.is_left_alone(unseen=[own.get("weight")], unchanged=[layer, vars(layer), own])
