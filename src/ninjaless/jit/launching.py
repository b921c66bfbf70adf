"""The `kernel[grid, block](...)` syntax, and matching arguments to parameters."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ninjaless.jit.parameters import ArgumentError, Kind, plain
from ninjaless.runtime.nvidia.cubin import Shape

Extent = int | Sequence[int]
Sizes = Sequence[int]
_LARGEST_GRID, _LARGEST_BLOCK, _MOST_THREADS = (2**31 - 1, 65535, 65535), (1024, 1024, 64), 1024
_DEFAULT_BLOCKS = {1: (256,), 2: (16, 16), 3: (8, 8, 4)}


def sizes_of(extent: object) -> tuple[int, ...]:
    """One number or several, from Python, NumPy or torch. Nothing is checked yet."""
    sizes = plain(extent)
    if not isinstance(sizes, (tuple, list)):
        return (sizes,)
    return tuple([size if type(size) is int else plain(size) for size in sizes])


def three(extent: object) -> tuple[int, ...]:
    sizes = sizes_of(extent)
    return sizes + (1,) * (3 - len(sizes))


def checked_shape(grid: Sizes, block: Sizes, shared_memory: int) -> Shape:
    for name, sizes, lowest, limits in (("grid", grid, 0, _LARGEST_GRID), ("block", block, 1, _LARGEST_BLOCK)):
        if len(sizes) != 3 or not all(
            isinstance(size, int) and lowest <= size <= limit for size, limit in zip(sizes, limits, strict=True)
        ):
            raise ArgumentError(f"{name} is {tuple(sizes)}; give one to three ints from {lowest}, up to {limits}")
    if math.prod(block) > _MOST_THREADS:
        raise ArgumentError(
            f"block is {tuple(block)}, which is {math.prod(block)} threads; use at most {_MOST_THREADS}"
        )
    if not isinstance(shared_memory, int) or not 0 <= shared_memory < 2**31:
        raise ArgumentError(f"the shared memory is {shared_memory!r}; give a number of bytes")
    return Shape(tuple(grid), tuple(block), shared_memory)


class Launchable:
    """`self[grid, block]`, `self[grid, block, shared memory]` and `self.over(threads)` each return a function."""

    name: str
    parameters: Sequence[tuple[str, Kind]]

    def __getitem__(self, shape: tuple[Extent, ...]) -> Callable[..., Any]:
        return functools.partial(self._launch, *self._parts_of(shape))

    def __call__(self, *_: object, **__: object) -> None:
        raise ArgumentError(
            f"{self.name} needs a launch: {self.name}[grid, block](...) or {self.name}.over(threads)(...)"
        )

    def over(self, threads: Extent, block: Extent | None = None, shared_memory: int = 0) -> Callable[..., Any]:
        """Launch at least this many threads along x, y and z. Blocks are whole, so the kernel must check its index."""
        counts = (threads,) if type(threads) is int else sizes_of(threads)
        if len(counts) not in _DEFAULT_BLOCKS or not _are_at_least(0, counts):
            raise ArgumentError(f"threads is {threads!r}; give one to three ints from 0")
        sides = _DEFAULT_BLOCKS[len(counts)] if block is None else sizes_of(block)
        if block is not None and (len(sides) not in _DEFAULT_BLOCKS or not _are_at_least(1, sides)):
            raise ArgumentError(f"block is {block!r}; give one to three ints from 1")
        (x, y, z), (width, height, depth) = (*counts, 1, 1)[:3], (*sides, 1, 1)[:3]
        grid = (x + width - 1) // width, (y + height - 1) // height, (z + depth - 1) // depth
        return self[grid, (width, height, depth), shared_memory]

    def _parts_of(self, shape: tuple[Extent, ...]) -> tuple[Sizes, Sizes, int]:
        if not isinstance(shape, tuple) or len(shape) not in (2, 3):
            raise ArgumentError(f"{self.name}[{shape!r}] is no launch; write {self.name}[grid, block](...)")
        return three(shape[0]), three(shape[1]), plain(shape[2]) if len(shape) == 3 else 0

    def _launch(self, grid: Sizes, block: Sizes, shared_memory: int, /, *arguments: object, **named: object) -> object:
        raise NotImplementedError

    def flatten(self, arguments: Sequence[object], named: Mapping[str, object]) -> list[object]:
        """The leaves of every argument, in the kernel's order."""
        names = [name for name, _ in self.parameters]
        remaining = names[len(arguments) :]
        if len(arguments) > len(names) or sorted(named) != sorted(remaining):
            raise ArgumentError(
                f"{self.name} takes ({', '.join(names)}), but was given {len(arguments)} arguments by position "
                f"and {list(named)} by name"
            )
        pairs = zip(self.parameters, [*arguments, *[named[name] for name in remaining]], strict=True)
        return [leaf for (name, kind), value in pairs for leaf in kind.flatten(name, value)]


def _are_at_least(lowest: int, sizes: Sizes) -> bool:
    """A traced size is taken on trust: comparing it would add a guard, or fail if it depends on data."""
    return torch.compiler.is_compiling() or False not in [
        isinstance(size, torch.SymInt) or (isinstance(size, int) and size >= lowest) for size in sizes
    ]
