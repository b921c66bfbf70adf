"""Kernel parameters: how a Python value is checked, and which bytes it becomes.

A value is first flattened to leaves (tensors and numbers), which is also how an op passes it; each leaf then packs.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

MOST_DIMENSIONS = 5
VIEW_LIMIT = 2**32  # bytes: Slang multiplies offsets in 32 bits


class ArgumentError(TypeError, ValueError, RuntimeError):
    """An argument does not fit its parameter. It is all three, as slangtorch's callers catch any of them."""


class Kind:
    """A parameter's type. `format` is for `struct`, with its padding."""

    format: str
    alignment: int

    def leaves(self, name: str) -> list[tuple[str, Leaf]]:
        raise NotImplementedError

    def flatten(self, name: str, value: Any) -> list[Any]:
        raise NotImplementedError

    @property
    def size(self) -> int:
        return struct.calcsize("<" + self.format)


class Leaf(Kind):
    schema: str  # its type in an op's schema

    def leaves(self, name: str) -> list[tuple[str, Leaf]]:
        return [(name, self)]

    def flatten(self, name: str, value: Any) -> list[Any]:
        return [value]

    def pack(self, name: str, value: Any) -> Sequence[Any]:
        raise NotImplementedError


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)} on {value.device}"
    return f"{value!r:.60}"


class Scalar(Leaf):
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self.alignment = dtype, dtype.itemsize
        self.format = _FORMATS.get(dtype, f"{dtype.itemsize}s")
        self.schema = "bool" if dtype == torch.bool else "float" if dtype.is_floating_point else "SymInt"

    def pack(self, name: str, value: Any) -> Sequence[Any]:
        wanted = str(self.dtype).removeprefix("torch.")
        if not isinstance(value, Real if self.dtype.is_floating_point else Integral):
            remedy = (
                "use .item()" if isinstance(value, Tensor) else f"give a Python {self.schema.replace('SymInt', 'int')}"
            )
            raise ArgumentError(f"{name} is {_described(value)}, but the kernel takes {wanted}; {remedy}")
        number: Any = value
        if self.dtype.is_floating_point:
            highest = torch.finfo(self.dtype).max
            fits, lowest = not highest < abs(number) < float("inf"), -highest
        else:
            lowest, highest = (
                (0, 1) if self.dtype == torch.bool else (torch.iinfo(self.dtype).min, torch.iinfo(self.dtype).max)
            )
            fits = lowest <= number <= highest
        if not fits:
            raise ArgumentError(f"{name} is {value}, outside {wanted}'s range of {lowest} to {highest}; widen its type")
        if self.dtype in _FORMATS:
            return (value,)
        return (bytes(torch.tensor([float(number)], device="cpu").to(self.dtype).view(torch.uint8).tolist()),)


_FORMATS = {
    torch.bool: "?",
    torch.int8: "b",
    torch.uint8: "B",
    torch.int16: "h",
    torch.uint16: "H",
    torch.int32: "i",
    torch.uint32: "I",
    torch.int64: "q",
    torch.uint64: "Q",
    torch.float16: "e",
    torch.float32: "f",
    torch.float64: "d",
}


def _check_tensor(name: str, value: Any, dtypes: Sequence[torch.dtype], note: str = "") -> None:
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        raise ArgumentError(f"{name} is {_described(value)}; give a dense tensor")
    if dtypes and value.dtype not in dtypes:
        raise ArgumentError(f"{name} is {value.dtype}, but the kernel takes {dtypes[0]}{note}; use .to({dtypes[0]})")


@dataclass
class Pointer(Leaf):
    """A C++ pointer: a contiguous tensor, or None for null. With no `dtypes`, any will do."""

    dtypes: tuple[torch.dtype, ...]
    element_size: int
    element_alignment: int
    is_const: bool
    format, alignment, schema = "Q", 8, "Tensor?"

    def pack(self, name: str, value: Any) -> Sequence[Any]:
        if value is None:
            return (0,)
        _check_tensor(name, value, self.dtypes)
        if not value.is_contiguous():
            raise ArgumentError(f"{name} has strides {value.stride()}, but a pointer has none; use .contiguous()")
        if value.nbytes % self.element_size or value.data_ptr() % self.element_alignment:
            raise ArgumentError(
                f"{name} is {_described(value)}, but the kernel takes whole elements of {self.element_size} bytes, "
                f"aligned to {self.element_alignment}; pad it, or .clone() a slice"
            )
        return (value.data_ptr(),)


@dataclass
class Opaque(Leaf):
    """A C++ struct passed by value: bytes, or a ctypes.Structure."""

    length: int
    alignment: int
    schema = "int[]"

    def __post_init__(self) -> None:
        self.format = f"{self.length}s"

    def flatten(self, name: str, value: Any) -> list[Any]:
        if not isinstance(value, bytes | ctypes.Structure) or len(bytes(value)) != self.length:
            raise ArgumentError(
                f"{name} is {_described(value)}; give a ctypes.Structure or bytes of size {self.length}"
            )
        return [list(bytes(value))]

    def pack(self, name: str, value: Any) -> Sequence[Any]:
        return (bytes(value),)


@dataclass
class View(Leaf):
    """Slang's TensorView. With several `lanes` its elements are vectors, which are the tensor's last dimension."""

    dtype: torch.dtype
    lanes: int = 1
    is_gradient: bool = False
    format, alignment, schema = f"Q{2 * MOST_DIMENSIONS + 1}I4x", 8, "Tensor?"

    def pack(self, name: str, value: Any) -> Sequence[Any]:
        if value is None and self.is_gradient:
            return (0,) * (2 * MOST_DIMENSIONS + 2)
        _check_tensor(name, value, [self.dtype], " (Slang's gradients are always float32)" if self.is_gradient else "")
        shape, strides = value.shape, [stride * value.itemsize for stride in value.stride()]
        if len(shape) > MOST_DIMENSIONS:
            raise ArgumentError(f"{name} has {len(shape)} dimensions; reshape it to at most {MOST_DIMENSIONS}")
        if value.numel():
            self._check_layout(name, value, strides)
        unused = (0,) * (MOST_DIMENSIONS - len(shape))
        # A stride is never used on an axis of length 1 or in an empty tensor, and may be of any size there.
        return value.data_ptr(), *[s % VIEW_LIMIT for s in strides], *unused, *shape, *unused, len(shape)

    def _check_layout(self, name: str, value: Tensor, strides: list[int]) -> None:
        span = value.itemsize + sum((size - 1) * stride for size, stride in zip(value.shape, strides, strict=True))
        if span >= VIEW_LIMIT:
            raise ArgumentError(f"{name} spans {span} bytes, and a TensorView must be under 4 GiB; launch on slices")
        if any(size > 1 and not stride for size, stride in zip(value.shape, strides, strict=True)):
            raise ArgumentError(f"{name} is a broadcast view, with strides {value.stride()}; use .contiguous()")
        alignment = value.itemsize * (self.lanes if self.lanes != 3 else 1)
        if self.lanes > 1 and not (
            value.is_contiguous() and value.shape[-1:] == (self.lanes,) and value.data_ptr() % min(alignment, 16) == 0
        ):
            raise ArgumentError(
                f"{name} is {_described(value)}, but the kernel takes vectors of {self.lanes}; "
                f"give a contiguous, aligned tensor whose last dimension is {self.lanes}"
            )


class Aggregate(Kind):
    """Members laid out by C's rules."""

    def __init__(self, members: Sequence[tuple[str, Kind]], alignment: int = 1) -> None:
        self.members, self.format = list(members), ""
        self.alignment = max([alignment, *(kind.alignment for _, kind in members)])
        for _, kind in members:
            self.format += f"{-self.size % kind.alignment}x{kind.format}"
        self.format += f"{-self.size % self.alignment}x"

    def leaves(self, name: str) -> list[tuple[str, Leaf]]:
        return [leaf for member, kind in self.members for leaf in kind.leaves(name + member)]

    def flatten(self, name: str, value: Any) -> list[Any]:
        if not isinstance(value, tuple | list) or len(value) != len(self.members):
            raise ArgumentError(f"{name} is {_described(value)}; give a sequence of {len(self.members)}")
        pairs = zip(self.members, value, strict=True)
        return [leaf for (member, kind), item in pairs for leaf in kind.flatten(name + member, item)]


def array(element: Kind, length: int, alignment: int = 1) -> Aggregate:
    return Aggregate([(f"[{index}]", element) for index in range(length)], alignment)


class Struct(Aggregate):
    """A tuple in field order, or a dict."""

    def __init__(self, fields: Sequence[tuple[str, Kind]]) -> None:
        super().__init__([(f".{field}", kind) for field, kind in fields])
        self._fields = [field for field, _ in fields]

    def flatten(self, name: str, value: Any) -> list[Any]:
        if isinstance(value, Mapping):
            if sorted(value) != sorted(self._fields):
                raise ArgumentError(f"{name} has the keys {list(value)}; give exactly {self._fields}")
            value = [value[field] for field in self._fields]
        return super().flatten(name, value)


class DiffView(Aggregate):
    """Slang's DiffTensorView: a tensor, or (tensor, gradient). Only a derivative kernel touches the gradient."""

    def __init__(self, dtype: torch.dtype, is_derivative: bool) -> None:
        super().__init__([("", View(dtype)), (".grad", View(torch.float32, is_gradient=True))])
        self._is_derivative = is_derivative

    def flatten(self, name: str, value: Any) -> list[Any]:
        pair: list[Any] = [*value, None] if isinstance(value, tuple | list) else [value, None]
        if len(pair) not in (2, 3) or not isinstance(pair[0], Tensor):
            raise ArgumentError(f"{name} is {_described(value)}; give a tensor, or (tensor, gradient)")
        tensor, gradient = pair[0], pair[1]
        if self._is_derivative:
            check_gradient(f"{name}.grad", tensor, gradient)
        return [tensor, gradient]


def check_gradient(name: str, tensor: Tensor, gradient: Any) -> None:
    if gradient is None:
        raise ArgumentError(f"{name} is missing, and a derivative kernel uses it; give (tensor, gradient)")
    if not isinstance(gradient, Tensor) or gradient.shape != tensor.shape:
        raise ArgumentError(f"{name} is {_described(gradient)}; give a tensor of shape {list(tensor.shape)}")
