"""The patch for Triton. Its NVIDIA driver builds two parts from C, a helper module and a launcher; these are Python."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any

_DRIVER = "triton.backends.nvidia.driver"


def patch(triton: ModuleType) -> None:
    if not (stock := sys.modules.get(_DRIVER)):  # a build for other GPUs, or a left-over folder
        return
    vars(stock).update(CudaUtils=_Utils, CudaLauncher=_Launcher)
    for made in vars(triton.runtime.driver).values():
        if type(made) is stock.CudaDriver:
            made.utils, made.launcher_cls = _Utils(), _Launcher


def is_patched() -> bool:
    return getattr(sys.modules.get(_DRIVER), "CudaLauncher", None) is _Launcher


class _Utils:
    """These two stand for the real ones, which import torch, as `import triton` must not."""

    def __new__(cls) -> Any:
        return importlib.import_module(f"{__name__}.utils").Utils()


class _Launcher:
    def __new__(cls, source: Any, metadata: Any) -> Any:
        return importlib.import_module(f"{__name__}.launching").launcher(source, metadata)
