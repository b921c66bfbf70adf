"""A launch as data: a kernel, and what its compiler may assume of each argument, apart from that argument's value.

The arguments are a tree of tuples. Besides the classes here, a leaf may be a float (32 bits), an int (32 bits, with
nothing assumed, so that a new size compiles nothing) or None.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch


@dataclass(slots=True)
class Constant:
    """Compiled into the kernel: a number, or a function for it to call."""

    value: object


@dataclass(slots=True)
class Integer:
    value: int
    multiple_of: int = 1
    wide: bool = False  # 64 bits


@dataclass(slots=True)
class Pointer:
    slot: int  # the tensor's place among the call's
    dtype: torch.dtype
    multiple_of: int = 1  # in elements


@dataclass(slots=True)
class TensorMap:
    """A TMA descriptor over a tensor's memory. `box` is what one copy moves."""

    slot: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    span: int  # elements that are really there, which `shape` may overstate


def swizzle_bytes(dtype: torch.dtype, box: Sequence[int]) -> int:
    """The width of the panels in which TMA lays a box's rows out."""
    return min(box[-1] * dtype.itemsize, 128)


class Divisor(NamedTuple):
    """A divisor known at launch, with the reciprocal that turns a 20-instruction division into three."""

    value: Any
    reciprocal: Any  # None when the divisor is the constant 1
    shift: Any


class CudaKernel(NamedTuple):
    """An `extern "C"` kernel that is named as its file. A launch's options are its macros.

    It may include the `.cuh` files beside it and in `nvidia/include`. One that `starts_early` is a programmatic
    dependent launch: it starts while the kernel before it still runs, and calls `wait_for_previous_kernel`.
    """

    source: Path
    threads: int
    shared_memory: int
    starts_early: bool = False


class Launch(NamedTuple):
    kernel: Any  # a CudaKernel, or a Triton or Gluon function
    programs: int  # thread blocks
    arguments: tuple[object, ...]
    options: Mapping[str, object]
    tensors: Sequence[Any] = ()  # only in a rehearsal


Leaf = Constant | Integer | Pointer | TensorMap | int | float | None
Place = tuple[int, ...]  # the indices that lead to a leaf


def leaves(tree: tuple[Any, ...], path: Place = ()) -> Iterator[tuple[Place, Leaf]]:
    for index, node in enumerate(tree):
        if isinstance(node, tuple):
            yield from leaves(node, (*path, index))
        else:
            yield (*path, index), node


def map_leaves(function: Callable[[Leaf], object], tree: tuple[Any, ...]) -> tuple[object, ...]:
    mapped = (map_leaves(function, node) if isinstance(node, tuple) else function(node) for node in tree)
    return getattr(tree, "_make", tuple)(mapped)
