"""The stand-in for natten, 0.14 to 0.21."""

from __future__ import annotations

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from packaging.version import Version

from ninjaless.compat import catalog, namespace, patching
from ninjaless.compat.natten import switches
from ninjaless.compat.natten.table import EXPORTS

_NEWEST = "_ninjaless_newest_natten"


def populate(name: str, version: str) -> None:
    switches.start(kv_parallelism=Version(version).release >= (0, 20))
    namespace.populate(name, version, EXPORTS)
    for module in catalog.NATTEN.also_patches:  # what 0.1.0 provided has no start-up file to do this
        patching.watch(module)


def as_on_the_hub() -> ModuleType:
    """The Hub's natten is 0.21, so an older SPEC must not change how its arguments are read."""
    served = importlib.import_module("natten")
    if Version(getattr(served, "__ninjaless__", "0")).release >= (0, 21, 5):
        return served
    if _NEWEST not in sys.modules:
        sys.modules[_NEWEST] = importlib.util.module_from_spec(ModuleSpec(_NEWEST, None, is_package=True))
        namespace.populate(_NEWEST, catalog.NATTEN.releases[-1], EXPORTS)
    return sys.modules[_NEWEST]
