"""Importing slangtorch's own code, which programs reach into, even where what it builds with is missing."""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
import sys
from pathlib import Path
from types import ModuleType


def implementation() -> ModuleType:
    try:
        importlib.import_module("slangtorch.util")
    # It takes private names from torch's extension builder, which needs setuptools. In 1.3.9 and 1.3.10 it has a typo.
    except (ImportError, SyntaxError) as error:
        sys.modules["slangtorch.util.compile"] = _builder_that_raises(error)
    if sys.modules.get("pkg_resources") or importlib.util.find_spec("pkg_resources"):
        return importlib.import_module("slangtorch.slangtorch")
    sys.modules["pkg_resources"] = _pkg_resources()
    try:
        return importlib.import_module("slangtorch.slangtorch")
    finally:
        del sys.modules["pkg_resources"]


def _builder_that_raises(error: Exception) -> ModuleType:
    def build(*_: object, **__: object) -> None:
        raise ImportError(f"slangtorch's own build cannot run here: {error}. slangtorch.loadModule needs none")

    return _module("slangtorch.util.compile", jit_compile=build, run_ninja=build, NinjaResult=None)


def _pkg_resources() -> ModuleType:
    """The two calls that older releases make as they are imported. setuptools no longer has this module."""

    def resource_filename(module: str, name: str) -> str:
        return str(Path(sys.modules[module].__file__ or "").parent / name)

    return _module(
        "pkg_resources", resource_filename=resource_filename, get_distribution=importlib.metadata.distribution
    )


def _module(name: str, /, **members: object) -> ModuleType:
    vars(module := ModuleType(name)).update(members)
    return module
