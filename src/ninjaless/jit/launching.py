"""The `kernel[grid, block](...)` syntax, and matching arguments to parameters."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

from ninjaless.jit.parameters import ArgumentError, Kind
from ninjaless.runtime.cubin import Shape

Extent = int | Sequence[int]
_LARGEST_GRID, _LARGEST_BLOCK, _MOST_THREADS = (2**31 - 1, 65535, 65535), (1024, 1024, 64), 1024
_DEFAULT_BLOCKS = {1: (256,), 2: (16, 16), 3: (8, 8, 4)}


def three(extent: Any) -> tuple[Any, ...]:
    sizes = tuple(extent) if isinstance(extent, (tuple, list)) else (extent,)
    return sizes + (1,) * (3 - len(sizes))


def checked_shape(grid: Any, block: Any, shared_memory: Any) -> Shape:
    for name, sizes, lowest, limits in (("grid", grid, 0, _LARGEST_GRID), ("block", block, 1, _LARGEST_BLOCK)):
        if len(sizes) != 3 or not all(
            isinstance(size, Integral) and lowest <= int(size) <= limit
            for size, limit in zip(sizes, limits, strict=True)
        ):
            raise ArgumentError(f"{name} is {tuple(sizes)}; give one to three ints from {lowest}, up to {limits}")
    if math.prod(block) > _MOST_THREADS:
        raise ArgumentError(
            f"block is {tuple(block)}, which is {math.prod(block)} threads; use at most {_MOST_THREADS}"
        )
    if not isinstance(shared_memory, Integral) or not 0 <= int(shared_memory) < 2**31:
        raise ArgumentError(f"the shared memory is {shared_memory!r}; give a number of bytes")
    return Shape(tuple(map(int, grid)), tuple(map(int, block)), int(shared_memory))


class Launchable:
    """`self[grid, block]`, `self[grid, block, shared memory]` and `self.over(threads)` each return a function."""

    name: str
    parameters: Sequence[tuple[str, Kind]]

    def __getitem__(self, shape: tuple[Any, ...]) -> Callable[..., Any]:
        if not isinstance(shape, tuple) or len(shape) not in (2, 3):
            raise ArgumentError(f"{self.name}[{shape!r}] is no launch; write {self.name}[grid, block](...)")
        return functools.partial(self._launch, three(shape[0]), three(shape[1]), shape[2] if len(shape) == 3 else 0)

    def __call__(self, *_: Any, **__: Any) -> Any:
        raise ArgumentError(
            f"{self.name} needs a launch: {self.name}[grid, block](...) or {self.name}.over(threads)(...)"
        )

    def over(self, threads: Extent, block: Extent | None = None, shared_memory: int = 0) -> Callable[..., Any]:
        """Launch at least this many threads along x, y and z. Blocks are whole, so the kernel must check its index."""
        rank = len(threads) if isinstance(threads, (tuple, list)) else 1
        if rank not in _DEFAULT_BLOCKS:
            raise ArgumentError(f"threads is {threads!r}; give one to three ints")
        sides = three(_DEFAULT_BLOCKS[rank] if block is None else block)
        return self[
            tuple((count + side - 1) // side for count, side in zip(three(threads), sides, strict=True)),
            sides,
            shared_memory,
        ]

    def _launch(self, grid: Any, block: Any, shared_memory: Any, /, *arguments: Any, **named: Any) -> Any:
        raise NotImplementedError

    def flatten(self, arguments: Sequence[Any], named: dict[str, Any]) -> list[Any]:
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
