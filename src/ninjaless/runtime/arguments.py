"""Kernel arguments as data: what the compiler may assume of each, apart from the value that it has in one launch.

A launch's arguments are a tree of tuples. Besides the classes here, a leaf may be a float (32 bits), an int (32 bits,
nothing assumed, so that a new size compiles nothing) or None.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

VECTOR_BYTES = 16  # the widest load
INT32_LIMIT = 2**31


class Operand(NamedTuple):
    """A tensor without its address: all that a plan may depend on."""

    slot: int  # its place among the call's tensors
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    misalignment: int  # its address modulo VECTOR_BYTES

    @property
    def live_strides(self) -> tuple[int, ...]:
        """The strides, with 0 for an axis of length 1, where torch's is arbitrary."""
        return tuple(stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def span(self) -> int:
        """Elements from the first to just past the last."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def row_alignment(self) -> int:
        """The largest power of two of elements, up to a vector's, that divides the address of every row."""
        itemsize = self.dtype.itemsize
        return math.gcd(VECTOR_BYTES // itemsize, self.misalignment // itemsize, *self.live_strides[:-1])


def facts_of(tensor: torch.Tensor) -> tuple[torch.dtype, tuple[int, ...], tuple[int, ...], int]:
    """An operand's fields after the slot."""
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.data_ptr() % VECTOR_BYTES


def has_aligned_rows(tensor: torch.Tensor) -> bool:
    """Whether its last axis can be read a vector at a time."""
    return tensor.stride(-1) == 1 and Operand(0, *facts_of(tensor)).row_alignment * tensor.itemsize == VECTOR_BYTES


def need_wide_offsets(operands: Iterable[Operand | None]) -> bool:
    return any(operand is not None and operand.span >= INT32_LIMIT for operand in operands)


@dataclass(frozen=True)
class Constant:
    """Compiled into the kernel."""

    value: Any


@dataclass(frozen=True)
class Integer:
    value: int
    multiple_of: int = 1
    wide: bool = False


@dataclass(frozen=True)
class Pointer:
    operand: Operand
    multiple_of: int = 1  # in elements


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor over an operand's memory, for Gluon kernels. `box` is what one copy moves."""

    operand: Operand
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]


def aligned_pointer(operand: Operand) -> Pointer:
    """To a contiguous tensor."""
    return Pointer(operand, math.gcd(VECTOR_BYTES, operand.misalignment) // operand.dtype.itemsize)


def fixed_size(value: int, wide: bool = False) -> Integer:
    """One of a layer's sizes. It is the same in every call, so the compiler may know what divides it."""
    return Integer(value, math.gcd(value, 16), wide)


def constants(*values: Any) -> tuple[Constant, ...]:
    return tuple(map(Constant, values))


def ceil_div(a: Any, b: int) -> Any:
    """For ints and integer tensors alike."""
    return -(-a // b)


def power_of_two_above(n: int) -> int:
    return 1 << (n - 1).bit_length()


def leaves(tree: tuple[Any, ...], path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    """Each leaf in order, with the indices that lead to it."""
    for index, node in enumerate(tree):
        if isinstance(node, tuple):
            yield from leaves(node, (*path, index))
        else:
            yield (*path, index), node


def map_leaves(function: Any, tree: tuple[Any, ...]) -> tuple[Any, ...]:
    mapped = (map_leaves(function, node) if isinstance(node, tuple) else function(node) for node in tree)
    return type(tree)(*mapped) if hasattr(tree, "_fields") else tuple(mapped)
