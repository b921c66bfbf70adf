"""Letting PyTorch find the features inside a sparse tensor.

DDP, FSDP and torch.func each search a model's inputs and outputs for tensors, some as pytrees and some as dataclasses,
and skip the gradients of what they do not find. They are shown the features alone, since FSDP would round floating
coordinates to its parameters' dtype. The coordinates follow the features' device.
"""

from __future__ import annotations

import dataclasses
import functools
import traceback
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ninjaless.runtime import internals

Move = Callable[[Tensor], Tensor]


class Container:
    """Each subclass is a pytree and a dataclass, whatever its constructor takes."""

    __slots__ = ()
    _FEATURES: str  # the attribute that holds them

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "_FEATURES" in vars(cls):
            model: Any = dataclasses.make_dataclass(cls.__name__, [cls._FEATURES, "_rest"], repr=False, eq=False)
            for name in ("__dataclass_fields__", "__dataclass_params__"):
                setattr(cls, name, getattr(model, name))
        if "__init__" in vars(cls):
            cls.__init__ = _serving_replace(cls.__init__)  # type: ignore[method-assign]
        internals.register_container(cls, getattr(cls, "_FEATURES", ""), _flatten, _unflatten)

    def _attributes(self) -> dict[str, Any]:
        """A new dict of them all."""
        return dict(vars(self))

    def _move_coordinates(self, move: Move) -> None:
        raise NotImplementedError

    @property
    def _rest(self) -> _Rest:
        attributes = self._attributes()
        features = attributes.pop(self._FEATURES)
        return _Rest(type(self), attributes, features.device if isinstance(features, Tensor) else None)

    @_rest.setter
    def _rest(self, rest: _Rest) -> None:
        for name, value in rest.attributes.items():
            setattr(self, name, value)

    def _fill(self, features: Any, rest: _Rest) -> None:
        self._rest = rest
        setattr(self, self._FEATURES, features)
        if isinstance(features, Tensor) and rest.device not in (None, features.device):
            self._move_coordinates(lambda coordinates: coordinates.to(features.device))

    def pin_memory(self) -> Any:
        """A DataLoader calls this."""
        features = getattr(self, self._FEATURES)
        pinned = _unflatten([features.pin_memory() if isinstance(features, Tensor) else features], self._rest)
        pinned._move_coordinates(Tensor.pin_memory)
        return pinned


class _Rest:
    """All of a container but its features, in a form that no search enters."""

    def __init__(self, kind: type[Container], attributes: dict[str, Any], device: torch.device | None) -> None:
        self.kind, self.attributes, self.device = kind, attributes, device

    def __eq__(self, other: Any) -> bool:
        return type(other) is _Rest and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self.kind)

    def _identity(self) -> dict[str, Any]:
        return {name: value if isinstance(value, tuple) else id(value) for name, value in self.attributes.items()}


def _serving_replace(constructor: Callable[..., None]) -> Any:
    """`dataclasses.replace` calls the constructor with the fields."""

    @functools.wraps(constructor)
    def __init__(self: Container, *args: Any, _rest: _Rest | None = None, **kwargs: Any) -> None:
        if _rest is None:
            constructor(self, *args, **kwargs)
        elif set(kwargs) == {self._FEATURES}:
            self._fill(kwargs[self._FEATURES], _rest)
        else:
            raise TypeError(f"got {sorted(kwargs)}, but only {self._FEATURES} can be replaced; make a new tensor")

    return __init__


def _flatten(container: Container) -> tuple[list[Any], _Rest]:
    features = getattr(container, container._FEATURES)
    if not torch.is_grad_enabled() and not torch.compiler.is_compiling() and getattr(features, "requires_grad", False):
        _refuse_reentrant_checkpoint(container)
    return [features], container._rest


def _unflatten(leaves: Iterable[Any], rest: _Rest) -> Any:
    (features,), container = leaves, object.__new__(rest.kind)
    container._fill(features, rest)
    return container


def _refuse_reentrant_checkpoint(container: Container) -> None:
    """It flattens its arguments to find their devices, yet differentiates only those that are tensors themselves."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    callers = [frame.f_code.co_name for frame in frames if frame.f_globals.get("__name__") == "torch.utils.checkpoint"]
    if callers[:2] == ["_infer_device_type", "forward"]:
        raise RuntimeError(
            f"checkpoint(use_reentrant=True) was given a {type(container).__name__}, and would drop its gradient; "
            "pass use_reentrant=False, or checkpoint a function that takes and returns the features"
        )


def is_left_behind(features: Tensor, weight: Tensor) -> bool:
    """Whether DDP was to move this input to the GPU. It looks only in tuples, lists and dicts, and has no hook."""
    if weight.is_cpu or not features.is_cpu:
        return False
    return bool(getattr(internals.active_ddp(), "device_ids", None))
