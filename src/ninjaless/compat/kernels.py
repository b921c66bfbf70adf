"""The patch for Hugging Face's `kernels`: asked for NATTEN, it gives the stand-in, and downloads nothing."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

REPOSITORY = "shi-labs/natten"


def _natten() -> ModuleType:
    return importlib.import_module("ninjaless.compat.natten").as_on_the_hub()  # imports torch


_ANSWERS: dict[str, Callable[[], Any]] = {
    "get_kernel": _natten,
    "get_locked_kernel": _natten,
    "load_kernel": _natten,
    "has_kernel": lambda: True,
}


def patch(package: ModuleType) -> None:
    names = vars(package)
    if "get_kernel" in names and "get_locked_kernel" in names:  # many programs have a `kernels` of their own
        for name, answer in _ANSWERS.items():
            if name in names and not hasattr(names[name], "__ninjaless__"):
                names[name] = _answering(names[name], answer)


def _answering(original: Callable[..., Any], answer: Callable[[], Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def function(repo_id: str, *args: Any, **kwargs: Any) -> Any:
        return answer() if str(repo_id).lower() == REPOSITORY else original(repo_id, *args, **kwargs)

    vars(function)["__ninjaless__"] = True
    return function
