"""Letting transformers' `generate` compile a `QuantoConfig` model, as it does a float one with a static cache."""

from __future__ import annotations

import contextlib
import importlib.util
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ninjaless.compat import patching, triton
from ninjaless.diagnose import machine


def install(is_untouched: Callable[[], bool]) -> None:
    """A program's own functions may not compile, so with those it stays eager."""

    def patch(module: Any) -> None:
        module.QuantoHfQuantizer.is_compileable = property(lambda _: is_untouched() and _can_build_launchers())

    patching.watch("transformers.quantizers.quantizer_quanto", patch)


def _can_build_launchers() -> bool:
    """Without our patch, Triton builds its launchers from C. Where that would fail, a program must stay eager."""
    if not importlib.util.find_spec("triton"):
        return False
    with contextlib.suppress(Exception):
        importlib.import_module("triton")  # which applies the patch, if one is waiting
    has_headers = Path(sysconfig.get_path("include"), "Python.h").is_file()
    return triton.is_patched() or (machine.has_compiler_for_triton() and has_headers)
