"""Patching an installed fastvideo-kernel: its attention becomes ours, and importing it builds nothing."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from ninjaless.compat import catalog
from ninjaless.compat.fastvideo_kernel.table import ENTRY_POINTS

# Importing these starts Triton's driver, for their autotuners, and that needs a C compiler and a GPU.
_AUTOTUNED = "triton_kernels.st_attn_triton", "triton_kernels.block_sparse_attn_triton"


@contextmanager
def while_importing(package: ModuleType) -> Iterator[None]:
    """The functions that the package takes from those modules import them when first called."""
    names = [name for path in _AUTOTUNED if (name := f"{package.__name__}.{path}") not in sys.modules]
    sys.modules.update({name: _deferred(name) for name in names})
    try:
        yield
    finally:
        for name in names:
            del sys.modules[name]


def _deferred(module: str) -> ModuleType:
    def function(name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: getattr(importlib.import_module(module), name)(*args, **kwargs)

    placeholder = ModuleType(module)
    vars(placeholder)["__getattr__"] = function
    return placeholder


def patch(package: ModuleType) -> None:
    if hasattr(package, "__ninjaless__"):  # the stand-in, which hides the installation
        return
    version = catalog.real_version(catalog.FASTVIDEO_KERNEL)
    if version and catalog.is_release(catalog.FASTVIDEO_KERNEL, version):
        # A build from git has names ahead of its version, so all are tried, and this release's own come last.
        exports = sorted(ENTRY_POINTS, key=lambda export: export.is_in(version))
    else:  # installed since `ninjaless provide`; only this signature has never changed
        exports = [export for export in ENTRY_POINTS if export.name == "sliding_tile_attention"]
    for export in exports:
        for module in (_submodule(package, path) for path in export.modules):
            if callable(getattr(module, export.name, None)):  # in 0.2, `block_sparse_attn` is only a module
                setattr(module, export.name, export.make(package.__name__))


def _submodule(package: ModuleType, path: str) -> ModuleType | None:
    name = f"{package.__name__}.{path}".rstrip(".")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            return None
        raise
