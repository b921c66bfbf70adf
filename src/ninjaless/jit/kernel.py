"""A user's compiled kernel."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ninjaless.jit import as_ops
from ninjaless.jit.compiler import Compiler, has_gpu
from ninjaless.jit.launching import Launchable, checked_shape
from ninjaless.jit.parameters import ArgumentError, Kind, Pointer, Scalar

_PLAIN_NUMBERS = {"bool": (bool,), "SymInt": (int,), "float": (float, int)}
_MOST_SHAPES = 1024


class Kernel(Launchable):
    """`binary(arch)` gives the kernel's cubin and its symbol there."""

    def __init__(
        self,
        name: str,
        parameters: Sequence[tuple[str, Kind]],
        compiler: Compiler,
        binary: Callable[[str], tuple[bytes, str]],
    ) -> None:
        self.name, self.parameters, self.compiler, self.binary = name, parameters, compiler, binary
        self.leaves = [leaf for name, kind in parameters for leaf in kind.leaves(name)]
        self._launchers: dict[int, Any] = {}
        self._shapes: dict[Any, Callable[..., Any]] = {}
        # Parameters that `_launch` can check in a few instructions.
        self._pointers: list[tuple[int, torch.dtype]] = []
        self._numbers: list[tuple[int, tuple[type, ...]]] = []
        for slot, (_, kind) in enumerate(parameters):
            if isinstance(kind, Pointer) and kind.dtypes and kind.element_size == kind.dtypes[0].itemsize:
                self._pointers.append((slot, kind.dtypes[0]))
            elif isinstance(kind, Scalar) and not kind.format.endswith("s"):
                self._numbers.append((slot, _PLAIN_NUMBERS[kind.schema]))
        is_simple = self._pointers and len(self._pointers) + len(self._numbers) == len(parameters)
        self._simple_count = len(parameters) if is_simple else None

    def __repr__(self) -> str:
        return f"<kernel {self.name}({', '.join(name for name, _ in self.parameters)})>"

    def __getitem__(self, shape: tuple[Any, ...]) -> Callable[..., Any]:
        try:
            return self._shapes[shape]
        except (KeyError, TypeError) as miss:
            is_hashable = isinstance(miss, KeyError)
        launch: Any = super().__getitem__(shape)
        launch = functools.partial(self._launch, *checked_shape(*launch.args))
        if len(self._shapes) >= _MOST_SHAPES:
            self._shapes.clear()
        if is_hashable:
            self._shapes[shape] = launch
        return launch

    def as_op(self, name: str | None = None, *, mutates: Sequence[str] | None = None) -> Launchable:
        """Register the kernel as a PyTorch op, which is launched the same way and which torch.compile can trace.

        `name` is "library::op". `mutates` lists the parameters that it writes to: by default, all that are not const.
        """
        return as_ops.KernelOp(self, name, mutates)

    def _launch(self, grid: Any, block: Any, shared_memory: Any, /, *arguments: Any, **named: Any) -> None:
        if len(arguments) == self._simple_count and not named and (found := self._plain_values(arguments)):
            try:
                return found[0](grid, block, shared_memory, found[1])
            except (struct.error, OverflowError, RuntimeError):
                pass  # nothing was launched, and the long way says why
        return self.run(grid, block, shared_memory, self.flatten(arguments, named))

    def _plain_values(self, arguments: Sequence[Any]) -> tuple[Any, list[Any]] | None:
        """The launcher and its values, if these arguments are plainly right."""
        values, index = list(arguments), None
        for slot, dtype in self._pointers:
            tensor = values[slot]
            if type(tensor) is not Tensor or tensor.dtype is not dtype or not tensor.is_contiguous():
                return None
            if index is None:
                index = tensor.get_device()
            elif index != tensor.get_device():
                return None
            values[slot] = tensor.data_ptr()
        for slot, types in self._numbers:
            if type(values[slot]) not in types:
                return None
        launcher = self._launchers.get(index)  # type: ignore[arg-type]
        return launcher and (launcher, values)

    def run(self, grid: Any, block: Any, shared_memory: int, leaves: Sequence[Any]) -> None:
        """Check every leaf, and launch."""
        values = [
            value for (name, kind), leaf in zip(self.leaves, leaves, strict=True) for value in kind.pack(name, leaf)
        ]
        if not has_gpu():
            raise RuntimeError(f"{self.name} compiled, but launching it needs an NVIDIA GPU, and torch sees none")
        from ninjaless.runtime import driver, launcher

        index = self._device_of(leaves)
        if shared_memory > (limit := driver.shared_memory_limit(index)):
            raise ArgumentError(f"the shared memory is {shared_memory} bytes; this GPU gives a block at most {limit}")
        if index not in self._launchers:
            formats = [kind.format for _, kind in self.parameters]
            self._launchers[index] = launcher.Launcher(*self.binary(self.compiler.arch_for(index)), index, formats)
        if all(grid):
            try:
                self._launchers[index](grid, block, shared_memory, values)
            except driver.DriverError as error:
                raise driver.DriverError(f"{self.name}[{grid}, {block}, {shared_memory}] failed: {error}") from None

    def _device_of(self, leaves: Sequence[Any]) -> int:
        devices = {
            name: leaf.device for (name, _), leaf in zip(self.leaves, leaves, strict=True) if isinstance(leaf, Tensor)
        }
        first = next((device for device in devices.values() if device.type == "cuda"), None)
        for name, device in devices.items():
            if device != first:
                raise ArgumentError(f"{name} is on {device}; move it with .to({str(first or 'cuda')!r})")
        return torch.cuda.current_device() if first is None else first.index
