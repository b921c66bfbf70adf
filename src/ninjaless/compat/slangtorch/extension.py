"""What slangtorch would have built: a module of launch functions, and of the descriptions that `wrapModule` reads."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ninjaless.compat.slangtorch import host
from ninjaless.jit.kernel import Kernel
from ninjaless.jit.launching import checked_shape, three
from ninjaless.jit.parameters import DiffView, Struct, View, check_gradient
from ninjaless.jit.slang_module import SlangKernel, SlangModule


def of(module: SlangModule, name: str) -> ModuleType:
    builtin = importlib.import_module("slangtorch.util.builtin_wrappers")
    members = {**module._members, **host.functions(module), "DiffTensorView": builtin.DiffTensorView}
    # slangtorch converts an argument by its type's name. Given "", it passes the value on, for our kernel to check.
    types: dict[str, tuple[str, ...]] = {}
    for kernel in [member for member in members.values() if isinstance(member, SlangKernel)]:
        type_names = []
        for _, kind in kernel.parameters:
            type_name = ""
            if isinstance(kind, DiffView):
                types[type_name := "DiffTensorView"] = "primal", "diff"
            elif isinstance(kind, Struct) and _can_wrap(kind, members[kind.name]):
                types[type_name := kind.name] = tuple(kind.fields)
            type_names.append(type_name)
        derivatives = [each.name if (each := kernel.derivatives.get(mode)) else "" for mode in ("fwd", "bwd")]
        names = "__blockSize", "__gridSize", *(name for name, _ in kernel.parameters)
        members[f"__funcinfo__{kernel.name}"] = _returning(names, tuple(type_names), *derivatives)
        members |= {each.name: _handle(kernel, each) for each in (kernel, *kernel.derivatives.values())}
    members |= {f"__typeinfo__{name}": _returning(fields, ("",) * len(fields)) for name, fields in types.items()}
    vars(extension := ModuleType(name)).update(members)
    return extension


def _can_wrap(struct: Struct, named_tuple: object) -> bool:
    """slangtorch reserves some type names, and cannot wrap a struct with a field named like a Python keyword."""
    is_reserved = struct.name.startswith(("Array", "DiffTensorView"))
    return not is_reserved and getattr(named_tuple, "_fields", None) == tuple(struct.fields)


def _returning(*description: object) -> Callable[[], tuple[object, ...]]:
    return lambda: description


def _handle(primal: Kernel, kernel: Kernel) -> Callable[..., None]:
    """A launch of a kernel or of its derivative, which takes the same arguments."""

    def launch(blockSize: object, gridSize: object, *arguments: object) -> None:
        leaves = primal.flatten(arguments, {})
        if kernel is not primal:
            _fill_in_gradients(kernel, leaves)
        kernel.run(checked_shape(three(gridSize), three(blockSize), 0), leaves)

    return launch


def _fill_in_gradients(kernel: Kernel, leaves: list[Any]) -> None:
    """A gradient that was left out gets scratch memory. slangtorch would write past the end of a dummy tensor."""
    for slot, (name, kind) in enumerate(kernel.leaves):
        if isinstance(kind, View) and kind.is_gradient:
            value, gradient = leaves[slot - 1 : slot + 1]
            if gradient is None:
                leaves[slot] = value.new_zeros(value.shape, dtype=torch.float32)
            check_gradient(name, value, leaves[slot])
