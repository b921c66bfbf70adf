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

from ninjaless.runtime.internals import is_lazy_zeros

MOST_DIMENSIONS = 5
# With no memory behind a tensor its address is only its offset, so one below this needs a closer look.
LOWEST_ADDRESS = 2**33
VIEW_LIMIT = 2**32  # bytes: Slang multiplies offsets in 32 bits


class ArgumentError(TypeError, ValueError, RuntimeError):
    """An argument does not fit its parameter. It is all three, as slangtorch's callers catch any of them."""


def plain(value: Any) -> Any:
    """NumPy's and torch's numbers and arrays as Python's. Reading a tensor that is on a GPU waits for it."""
    if type(value) in (int, float, bool, tuple):
        return value
    return value.tolist() if hasattr(value, "tolist") else value


class Kind:
    """A parameter's type. `format` is for `struct`, with its padding."""

    format: str
    alignment: int

    def leaves(self, name: str) -> list[tuple[str, Leaf]]:
        raise NotImplementedError

    def flatten(self, name: str, value: object) -> list[object]:
        raise NotImplementedError

    @property
    def size(self) -> int:
        return struct.calcsize("<" + self.format)


class Leaf(Kind):
    schema: str  # its type in an op's schema

    def leaves(self, name: str) -> list[tuple[str, Leaf]]:
        return [(name, self)]

    def flatten(self, name: str, value: object) -> list[object]:
        return [value]

    def materialized(self, value: object) -> object:
        """The value, or a copy with real memory behind it where the kernel could not tell the two apart."""
        return value

    def pack(self, name: str, value: object) -> Sequence[object]:
        raise NotImplementedError


def _described(value: object) -> str:
    if isinstance(value, Tensor) and value.is_nested:
        return "a nested tensor"
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)} on {value.device}"
    return f"{value!r:.60}"


class Scalar(Leaf):
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self.alignment = dtype, dtype.itemsize
        self.format = _FORMATS.get(dtype, f"{dtype.itemsize}s")
        self.schema = "bool" if dtype == torch.bool else "float" if dtype.is_floating_point else "SymInt"
        limits = torch.finfo(dtype) if dtype.is_floating_point else None if dtype == torch.bool else torch.iinfo(dtype)
        self._range = (limits.min, limits.max) if limits else (0, 1)

    def flatten(self, name: str, value: object) -> list[object]:
        if isinstance(value, Tensor):
            if value.numel() != 1:
                raise ArgumentError(f"{name} is {_described(value)}, but the kernel takes one number")
            return [value.item()]
        return [plain(value)]

    def pack(self, name: str, value: object) -> Sequence[object]:
        wanted, (lowest, highest) = str(self.dtype).removeprefix("torch."), self._range
        if not isinstance(value, Real if self.dtype.is_floating_point else Integral):
            remedy = f"give a Python {self.schema.replace('SymInt', 'int')}"
            raise ArgumentError(f"{name} is {_described(value)}, but the kernel takes {wanted}; {remedy}")
        number: Any = value
        fits = not highest < abs(number) < float("inf") if self.dtype.is_floating_point else lowest <= number <= highest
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


def _checked_tensor(name: str, value: object, dtypes: Sequence[torch.dtype], note: str = "") -> Tensor:
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_nested:
        raise ArgumentError(f"{name} is {_described(value)}; give a dense tensor")
    if dtypes and value.dtype not in dtypes:
        raise ArgumentError(f"{name} is {value.dtype}, but the kernel takes {dtypes[0]}{note}; use .to({dtypes[0]})")
    return value


def address_of(name: str, tensor: Tensor, alignment: int) -> int:
    """Where a tensor's values are. Some tensors' are nowhere, and some differ from what the memory holds."""
    if tensor.is_neg() or tensor.is_conj():
        change, method = ("negated", "resolve_neg") if tensor.is_neg() else ("conjugated", "resolve_conj")
        raise ArgumentError(f"{name} is a lazily {change} view, which a kernel would misread; use .{method}()")
    try:
        address = tensor.data_ptr()
        has_memory = address >= LOWEST_ADDRESS or address > tensor.storage_offset() * tensor.itemsize
        has_memory = has_memory or not tensor.numel() or tensor.is_meta
    except RuntimeError:
        has_memory = False
    if not has_memory:
        if is_lazy_zeros(tensor):
            raise ArgumentError(f"{name} is a ZeroTensor, which has no memory; use .clone()")
        raise ArgumentError(
            f"{name} is a {type(tensor).__name__} with no memory of its own, as under vmap or torch.func, in a wrapper "
            "such as DTensor, or once its storage is freed; give the plain tensor that holds its values"
        )
    if address % alignment:
        raise ArgumentError(f"{name} is at {address:#x}, but must be aligned to {alignment} bytes; use .clone()")
    return address


@dataclass
class Pointer(Leaf):
    """A C++ pointer: a contiguous tensor, or None for null. With no `dtypes`, any will do."""

    dtypes: tuple[torch.dtype, ...]
    element_size: int
    element_alignment: int
    is_const: bool
    format, alignment, schema = "Q", 8, "Tensor?"

    def materialized(self, value: object) -> object:
        if self.is_const and isinstance(value, Tensor) and (value.is_neg() or value.is_conj() or is_lazy_zeros(value)):
            return value.clone()
        return value

    def pack(self, name: str, value: object) -> Sequence[object]:
        if value is None:
            return (0,)
        value = _checked_tensor(name, value, self.dtypes)
        if not value.is_contiguous():
            raise ArgumentError(f"{name} has strides {value.stride()}, but a pointer has none; use .contiguous()")
        address = address_of(name, value, self.element_alignment)
        if value.nbytes % self.element_size:
            raise ArgumentError(
                f"{name} is {_described(value)}, but the kernel takes elements of {self.element_size} bytes; pad it"
            )
        return (address,)


@dataclass
class Opaque(Leaf):
    """A C++ struct passed by value: bytes, or a ctypes.Structure."""

    length: int
    alignment: int
    schema = "int[]"

    def __post_init__(self) -> None:
        self.format = f"{self.length}s"

    def flatten(self, name: str, value: object) -> list[object]:
        if not isinstance(value, bytes | ctypes.Structure) or len(bytes(value)) != self.length:
            raise ArgumentError(
                f"{name} is {_described(value)}; give a ctypes.Structure or bytes of size {self.length}"
            )
        return [list(bytes(value))]

    def pack(self, name: str, value: Any) -> Sequence[object]:
        return (bytes(value),)


@dataclass
class View(Leaf):
    """Slang's TensorView. With several `lanes` its elements are vectors, which are the tensor's last dimension.

    0 lanes are vectors of a length that the compiler did not tell.
    """

    dtype: torch.dtype
    lanes: int = 1
    is_gradient: bool = False
    format, alignment, schema = f"Q{2 * MOST_DIMENSIONS + 1}I4x", 8, "Tensor?"

    def materialized(self, value: object) -> object:
        """Autograd makes ZeroTensors, which a backward method passes on unawares."""
        return value.clone() if self.is_gradient and isinstance(value, Tensor) and is_lazy_zeros(value) else value

    def pack(self, name: str, value: object) -> Sequence[object]:
        if value is None and self.is_gradient:
            return (0,) * (2 * MOST_DIMENSIONS + 2)
        note = " (Slang's gradients are always float32)" if self.is_gradient else ""
        value = _checked_tensor(name, value, [self.dtype], note)
        itemsize = self.dtype.itemsize
        address = address_of(name, value, min(16, itemsize * (1 if self.lanes in (0, 3) else self.lanes)))
        shape, strides = value.shape, [stride * itemsize for stride in value.stride()]
        if len(shape) > MOST_DIMENSIONS:
            raise ArgumentError(f"{name} has {len(shape)} dimensions; reshape it to at most {MOST_DIMENSIONS}")
        if self.lanes != 1 or not value.is_contiguous() or value.nbytes >= VIEW_LIMIT:
            self._check_layout(name, value, strides)
        unused = (0,) * (MOST_DIMENSIONS - len(shape))
        # A stride is never used on an axis of length 1 or in an empty tensor, and may be of any size there.
        return address, *[s % VIEW_LIMIT for s in strides], *unused, *shape, *unused, len(shape)

    def _check_layout(self, name: str, value: Tensor, strides: list[int]) -> None:
        if not value.numel():
            return
        span = value.itemsize + sum((size - 1) * stride for size, stride in zip(value.shape, strides, strict=True))
        if span >= VIEW_LIMIT:
            raise ArgumentError(f"{name} spans {span} bytes, and a TensorView must be under 4 GiB; launch on slices")
        if any(size > 1 and not stride for size, stride in zip(value.shape, strides, strict=True)):
            raise ArgumentError(f"{name} is a broadcast view, with strides {value.stride()}; use .contiguous()")
        if self.lanes != 1 and not (value.is_contiguous() and (not self.lanes or value.shape[-1:] == (self.lanes,))):
            raise ArgumentError(
                f"{name} is {_described(value)}, but the kernel takes vectors; "
                f"give a contiguous tensor whose last dimension is {self.lanes or 'their length'}"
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

    def flatten(self, name: str, value: object) -> list[object]:
        items = plain(value) if getattr(value, "shape", ())[:1] == (len(self.members),) else value  # an array
        if not isinstance(items, tuple | list) or len(items) != len(self.members):
            raise ArgumentError(f"{name} is {_described(value)}; give a sequence of {len(self.members)}")
        pairs = zip(self.members, items, strict=True)
        return [leaf for (member, kind), item in pairs for leaf in kind.flatten(name + member, item)]


def array(element: Kind, length: int, alignment: int = 1) -> Aggregate:
    return Aggregate([(f"[{index}]", element) for index in range(length)], alignment)


class Struct(Aggregate):
    """A tuple in field order, or a dict."""

    def __init__(self, name: str, fields: Sequence[tuple[str, Kind]]) -> None:
        super().__init__([(f".{field}", kind) for field, kind in fields])
        self.name, self.fields = name, [field for field, _ in fields]

    def flatten(self, name: str, value: object) -> list[object]:
        if isinstance(value, Mapping):
            if sorted(value) != sorted(self.fields):
                raise ArgumentError(f"{name} has the keys {list(value)}; give exactly {self.fields}")
            value = [value[field] for field in self.fields]
        return super().flatten(name, value)


class DiffView(Aggregate):
    """Slang's DiffTensorView: a tensor, or (tensor, gradient). Only a derivative kernel touches the gradient."""

    def __init__(self, dtype: torch.dtype, is_derivative: bool) -> None:
        super().__init__([("", View(dtype)), (".grad", View(torch.float32, is_gradient=True))])
        self._is_derivative = is_derivative

    def flatten(self, name: str, value: object) -> list[object]:
        pair: list[object] = [*value, None] if isinstance(value, tuple | list) else [value, None]
        if len(pair) not in (2, 3) or not isinstance(pair[0], Tensor):
            raise ArgumentError(f"{name} is {_described(value)}; give a tensor, or (tensor, gradient)")
        tensor, gradient = pair[0], pair[1]
        if isinstance(gradient, tuple) and len(gradient) == 1:  # as Slang declares it: a struct of one view
            (gradient,) = gradient
        if self._is_derivative:
            check_gradient(f"{name}.grad", tensor, gradient)
        return [tensor, gradient]


def check_gradient(name: str, tensor: Tensor, gradient: object) -> None:
    if gradient is None:
        raise ArgumentError(f"{name} is missing, and a derivative kernel uses it; give (tensor, gradient)")
    if not isinstance(gradient, Tensor) or gradient.shape != tensor.shape:
        raise ArgumentError(f"{name} is {_described(gradient)}; give a tensor of shape {list(tensor.shape)}")
