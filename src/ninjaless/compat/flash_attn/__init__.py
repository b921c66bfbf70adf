"""The stand-in for flash-attn, 2.6 to 2.8."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any

from packaging.version import Version

from ninjaless.compat import namespace
from ninjaless.compat.flash_attn.table import EXPORTS


def populate(name: str, version: str) -> None:
    # Programs try optional modules and 1.x's names as a matter of course, so a miss must not be logged.
    namespace.populate(name, version, EXPORTS, raises=True)
    vars(sys.modules[name])["__version__"] = Version(version).public  # only the metadata has a wheel's suffix
    _lend_einops(sys.modules[f"{name}.bert_padding"])


def _lend_einops(module: ModuleType) -> None:
    """Programs import these from here. ninjaless does not depend on einops, so they are fetched when asked for."""
    missing = module.__getattr__

    def fetch(name: str) -> Any:
        if name not in ("rearrange", "repeat"):
            return missing(name)
        try:
            return getattr(importlib.import_module("einops"), name)
        except ModuleNotFoundError:
            raise ModuleNotFoundError(f"{module.__name__}.{name} is einops'; run: pip install einops") from None

    vars(module)["__getattr__"] = fetch
