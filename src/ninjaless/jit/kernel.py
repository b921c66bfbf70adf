"""A user's compiled kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from numbers import Integral
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ninjaless.jit import as_ops, symbols
from ninjaless.jit.compiler import Compiler, has_gpu
from ninjaless.jit.launching import Extent, Launchable, checked_shape
from ninjaless.jit.parameters import LOWEST_ADDRESS, ArgumentError, Kind, Leaf, Pointer, Scalar
from ninjaless.runtime.nvidia.cubin import Shape

_PLAIN_NUMBERS = {"bool": (bool,), "SymInt": (int,), "float": (float, int)}
_MOST_SHAPES = 1024

Launch = Callable[..., None]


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
        self.leaves: Sequence[tuple[str, Leaf]] = [leaf for name, kind in parameters for leaf in kind.leaves(name)]
        self._launchers: dict[int, Launch] = {}
        self._shapes: dict[object, Launch] = {}
        self._launch_for = _quick_launch(parameters, self._launchers, self._launch_slowly)

    def __repr__(self) -> str:
        return f"<kernel {self.name}({', '.join(name for name, _ in self.parameters)})>"

    def __getitem__(self, shape: tuple[Extent, ...]) -> Launch:
        try:
            return self._shapes[shape]
        except (KeyError, TypeError):
            launch = self._launch_for(checked_shape(*self._parts_of(shape)).packed())
        if len(self._shapes) >= _MOST_SHAPES:
            self._shapes.clear()
        if _is_constant(shape):
            self._shapes[shape] = launch
        return launch

    def as_op(self, name: str | None = None, *, mutates: Sequence[str] | None = None) -> Launchable:
        """Register the kernel as a PyTorch op, which is launched the same way and which torch.compile can trace.

        `name` is "library::op". `mutates` lists the parameters that it writes to: by default, all that are not const.
        """
        return as_ops.KernelOp(self, name, mutates)

    def image(self) -> bytes:
        return self.binary(self.compiler.arch)[0]

    def variables(self) -> list[str]:
        return symbols.variables(self.image(), self.compiler.sources)

    def _launch_slowly(self, shape: bytes, /, *arguments: object, **named: object) -> None:
        self.run(Shape.unpacked(shape), self.flatten(arguments, named))

    def run(self, shape: Shape, leaves: Sequence[object]) -> None:
        """Check every leaf, and launch."""
        try:
            values = self._packed(leaves)
        except ArgumentError:  # some tensors have memory only once they are copied
            leaves = [kind.materialized(leaf) for (_, kind), leaf in zip(self.leaves, leaves, strict=True)]
            values = self._packed(leaves)
        if not self._launchers and not has_gpu():
            raise RuntimeError(f"{self.name} compiled, but launching it needs an NVIDIA GPU, and torch sees none")
        driver, launcher = _runtime()
        grid, block, shared_memory = shape
        index = self._device_of(leaves)
        if shared_memory > (limit := driver.shared_memory_limit(index)):
            raise ArgumentError(f"the shared memory is {shared_memory} bytes; this GPU gives a block at most {limit}")
        try:
            if index not in self._launchers:
                formats = [kind.format for _, kind in self.parameters]
                self._launchers[index] = launcher.launcher(*self.binary(self.compiler.arch_for(index)), index, formats)
            if all(grid):
                self._launchers[index](shape.packed(), *values)
        except driver.EarlierFault:  # not this kernel's, so it goes unnamed
            raise
        except driver.DriverError as error:
            raise driver.DriverError(f"{self.name}[{grid}, {block}, {shared_memory}] failed: {error}") from None

    def _packed(self, leaves: Sequence[object]) -> list[object]:
        pairs = zip(self.leaves, leaves, strict=True)
        return [value for (name, kind), leaf in pairs for value in kind.pack(name, leaf)]

    def _device_of(self, leaves: Sequence[object]) -> int:
        devices = {
            name: leaf.device for (name, _), leaf in zip(self.leaves, leaves, strict=True) if isinstance(leaf, Tensor)
        }
        first = next((device for device in devices.values() if device.type == "cuda"), None)
        for name, device in devices.items():
            if device != first:
                raise ArgumentError(f"{name} is on {device}; move it with .to({str(first or 'cuda')!r})")
        return torch.cuda.current_device() if first is None else first.index


@functools.cache
def _runtime() -> tuple[ModuleType, ModuleType]:
    """They need the GPU's driver, so they wait for a launch; and an import statement takes a microsecond each time."""
    from ninjaless.runtime.nvidia import driver, launcher

    return driver, launcher


def _is_constant(shape: object) -> bool:
    """A tensor can be a key too, but its value may change under it."""
    return all(map(_is_constant, shape)) if isinstance(shape, tuple) else isinstance(shape, Integral)


def _quick_launch(
    parameters: Sequence[tuple[str, Kind]], launchers: dict[int, Launch], slowly: Launch
) -> Callable[[bytes], Launch]:
    """From a packed shape to its launch.

    For plain pointers and numbers, the checks are straight-line code: a loop would cost a fifth of the launch.
    Whatever is not plainly right goes the slow way, which converts it or says what is wrong.
    """
    tests, values, devices = [], [], []
    scope: dict[str, Any] = {"Tensor": Tensor, "launchers": launchers, "slowly": slowly}
    for slot, (_, kind) in enumerate(parameters):
        if isinstance(kind, Pointer) and kind.dtypes and kind.element_size == kind.dtypes[0].itemsize:
            scope[f"type{slot}"] = kind.dtypes[0]
            tests.append(f"type(a{slot}) is Tensor and a{slot}.dtype is type{slot} and a{slot}.is_contiguous()")
            tests.append(f"(p{slot} := a{slot}.data_ptr()) >= {LOWEST_ADDRESS}")
            tests.append(f"not p{slot} % {kind.element_alignment} and not a{slot}.is_neg()")
            values.append(f"p{slot}")
            devices.append(f"a{slot}.get_device()")
        elif isinstance(kind, Scalar) and not kind.format.endswith("s"):
            scope[f"type{slot}"] = _PLAIN_NUMBERS[kind.schema]
            tests.append(f"type(a{slot}) in type{slot}")
            values.append(f"a{slot}")
        else:
            break
    if not devices or len(values) < len(parameters):
        return lambda shape: functools.partial(slowly, shape)
    tests.append(" == ".join([f"(index := {devices[0]})", *devices[1:]]) + " >= 0")
    source = f"""
def launch_for(shape):
    def launch(*arguments, **named):
        try:
            {"".join(f"a{slot}, " for slot in range(len(parameters)))}= arguments
            if not named and {" and ".join(tests)}:
                return launchers[index](shape, {", ".join(values)})
        except Exception:  # nothing was launched
            pass
        slowly(shape, *arguments, **named)

    return launch
"""
    exec(source, scope)
    return scope["launch_for"]
