"""From the signature of a compiled Triton kernel to the parameters of its machine code."""

from __future__ import annotations

import ctypes
import operator
import re
import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from cuda.bindings import driver as cuda

from ninjaless.runtime.device import triton_release
from ninjaless.runtime.nvidia import driver, tensor_maps

POINTER, TENSOR_MAP = "*", "nvTmaDesc"
_FORMATS = {
    **dict(zip(("i1", "i8", "i16", "i32", "i64"), "bbhiq", strict=True)),
    **dict(zip(("u1", "u8", "u16", "u32", "u64"), "BBHIQ", strict=True)),
    **dict(zip(("fp16", "bf16", "fp32", "f32", "fp64"), "eHffd", strict=True)),
    POINTER: "Q",
    TENSOR_MAP: f"{tensor_maps.SIZE}s",
}


class Parameter(NamedTuple):
    name: str  # of the argument that it comes from
    kind: str  # Triton's name for its type
    value: str  # as an expression

    @property
    def format(self) -> str:
        return _FORMATS[self.kind]

    @property
    def quickly(self) -> str:
        """An expression for what `struct` packs. It fails, or makes `struct` fail, on what needs `carefully`."""
        forms = {POINTER: "{0}.data_ptr() if {0}.is_cuda else None", TENSOR_MAP: "{}.encoded", "bf16": "bfloat16({})"}
        return forms.get(self.kind, "{}").format(self.value)

    def carefully(self, value: Any) -> object:
        """What C would make of it, except that an integer which fits neither signed nor unsigned is refused."""
        try:
            if self.kind == POINTER:
                return address(value)
            if self.kind == TENSOR_MAP:
                return ctypes.string_at(value.tma_desc_cpu_ptr(), tensor_maps.SIZE)
            if self.kind[0] in "iu":
                return _wrapped(operator.index(value), 8 * struct.calcsize(self.format), self.kind[0] == "i")
            return {"bf16": bfloat16, "fp32": _float32, "f32": _float32}.get(self.kind, float)(value)
        except (AttributeError, TypeError) as error:
            raise TypeError(f"{self.name} is a {type(value).__name__}, but was compiled as {self.kind}") from error
        except ValueError as error:
            raise ValueError(f"{self.name} {error}") from None


class Signature:
    """Its expressions read the arguments `a0`, `a1`..., and `d0`, `d1`... for the members of each of `descriptors`."""

    def __init__(self, kinds: Mapping[object, object], has_tensor_maps: bool) -> None:
        self._has_tensor_maps = has_tensor_maps
        self.arguments = [f"a{place}" for place in range(len(kinds))]
        self.descriptors: list[str] = []
        self.parameters = [
            parameter
            for (name, kind), value in zip(kinds.items(), self.arguments, strict=True)
            for parameter in self._flattened(f"argument {name!r}", kind, value)
        ]

    def _flattened(self, name: str, kind: Any, value: str) -> Iterator[Parameter]:
        if isinstance(kind, tuple):
            for place, member in enumerate(kind):
                yield from self._flattened(f"{name}[{place}]", member, f"{value}[{place}]")
        elif kind.startswith("tensordesc"):
            members = f"d{len(self.descriptors)}"
            self.descriptors.append(value)
            yield from (Parameter(name, each, f"{members}[{at}]") for at, each in enumerate(self._members(kind)))
        elif kind != "constexpr":
            yield Parameter(name, POINTER if kind.startswith(POINTER) else kind, value)

    def _members(self, descriptor: str) -> list[str]:
        """A descriptor ends in its shape and strides. Without TMA, it also starts with them."""
        stated = re.search(r"input_rank=(\d+)", descriptor)
        rank = int(stated[1]) if stated else descriptor.partition("]")[0].count(",") + 1
        flags = (triton_release() >= (3, 5)) + (triton_release() >= (3, 7))  # to pad with NaN; to round to TF32
        first = [TENSOR_MAP] if self._has_tensor_maps else [POINTER, *["i64"] * 2 * rank, *["i1"] * flags]
        return [*first, *["i32"] * rank, *["i64"] * rank]


def address(pointer: Any) -> int:
    if pointer is None or isinstance(pointer, int):
        return pointer or 0
    if not (given := pointer.data_ptr()) or getattr(pointer, "is_cuda", False):
        return given
    on_device = ctypes.c_uint64()  # pinned memory has an address there
    attribute = int(cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_POINTER)
    with driver.current_of_torch():
        status = driver.library().cuPointerGetAttribute(ctypes.byref(on_device), attribute, ctypes.c_uint64(given))
    if status == cuda.CUresult.CUDA_ERROR_INVALID_VALUE:  # programs look for Triton's own words
        raise ValueError("cannot be accessed from Triton (cpu tensor?); move it to the GPU")
    return driver.check((status, on_device.value))


def bfloat16(value: float) -> int:
    """Its bits, cut off and not rounded, as Triton's own launcher gives them."""
    return int.from_bytes(ctypes.c_float(float(value)), "little") >> 16


def _float32(value: float) -> float:
    return ctypes.c_float(float(value)).value  # which may be infinite


def _wrapped(value: int, bits: int, is_signed: bool) -> int:
    half = 1 << (bits - 1)
    if not -half <= value < 2 * half:
        raise ValueError(f"is {value}, but was compiled with {bits} bits; annotate it with a wider type")
    return (value + half * is_signed) % (2 * half) - half * is_signed
