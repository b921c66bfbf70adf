"""The patch for slangtorch: its own Python and its Slang compiler, with NVRTC in place of ninja and nvcc."""

from __future__ import annotations

import functools
import importlib
import itertools
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType

from packaging.version import Version

from ninjaless import jit
from ninjaless.compat.slangtorch import extension, importing
from ninjaless.jit import caching
from ninjaless.jit.launching import sizes_of
from ninjaless.jit.sources import absolute

# So the patch also serves where slangtorch's own `__init__` fails: `importing` loads the rest of the package.
REPLACES_EVERY_NAME = True
_PUBLIC = "loadModule", "clearPersistentShaderCache", "clearSessionShaderCache", "clearShaderCaches"
_FIRST_WITH_FAST_MATH = Version("1.2.8")
_HOST_FLAGS_WITH_A_VALUE = (
    *("-Xcompiler", "--compiler-options", "-ccbin", "--compiler-bindir", "-t", "--threads", "--optimize"),
    *("-gencode", "--generate-code", "-arch", "--gpu-architecture", "-code", "--gpu-code"),
)
_HOST_PREFIXES = (
    *("-O", "-g", "--expt-", "-expt-", "--extended-lambda", "-extended-lambda"),
    *("--allow-unsupported", "-allow-unsupported", "-U__CUDA_NO_"),
)


def patch(package: ModuleType) -> None:
    stock = importing.implementation()
    if stock.loadModule.__module__ == stock.__name__:  # not yet patched
        launchable = importlib.import_module("slangtorch.util.wrapper").LaunchableObject
        launchable.launchRaw = _taking_any_integers(launchable.launchRaw)
        vars(stock)["clearPersistentShaderCache"] = _clearing_ours_too(stock.clearPersistentShaderCache)
    has_fast_math = Version(stock.versionCode) >= _FIRST_WITH_FAST_MATH
    without_fast_math = functools.update_wrapper(functools.partial(loadModule, cudaFastMath=False), loadModule)
    vars(stock)["loadModule"] = loadModule if has_fast_math else without_fast_math
    vars(package).update({name: getattr(stock, name) for name in _PUBLIC})


def loadModule(
    fileName: str,
    skipSlang: object = None,
    verbose: bool = False,
    defines: Mapping[str, object] | None = None,
    includePaths: Sequence[str] | None = None,
    skipNinjaCheck: bool = False,
    slangGenLineInfo: bool = True,
    cudaFastMath: bool = True,
    cudaGenLineInfo: bool = True,
    extraSlangFlags: Sequence[str] | None = None,
    extraCudaFlags: Sequence[str] | None = None,
) -> type:
    if skipSlang is not None:
        warnings.warn("skipSlang has no effect: a file is compiled whenever it or an import changed", stacklevel=2)
    if verbose:
        print(f"ninjaless is loading {str(fileName)!r}", file=sys.stderr)
    stock = importlib.import_module("slangtorch.slangtorch")
    chosen = ["--use_fast_math"] * cudaFastMath + ["--generate-line-info"] * cudaGenLineInfo
    module = jit.slang(
        fileName,
        defines=dict(defines or {}),
        include_paths=[path for path in includePaths or () if absolute(path).is_dir()],
        options=[*_for_nvrtc(extraCudaFlags or ()), *chosen],
        slang_options=[*(extraSlangFlags or ()), *([] if slangGenLineInfo else ["-line-directive-mode", "none"])],
        compiler=stock.slangcPath,
    )
    return stock.wrapModule(extension.of(module, Path(fileName).stem))


def _for_nvrtc(flags: Sequence[str]) -> list[str]:
    """nvcc's flags, without those that concern only its host side or its targets."""
    kept, remaining = [], iter(flags)
    for flag in remaining:
        if flag in _HOST_FLAGS_WITH_A_VALUE:
            next(remaining, None)
        elif flag in ("-Xptxas", "--ptxas-options"):  # its value, such as -O3, may look like a host flag
            kept += [flag, *itertools.islice(remaining, 1)]
        elif not flag.startswith(_HOST_PREFIXES) and flag.partition("=")[0] not in _HOST_FLAGS_WITH_A_VALUE:
            kept.append(flag)
    return kept


def _taking_any_integers(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def launchRaw(self: object, blockSize: object, gridSize: object) -> None:
        return stock(self, *[sizes_of(size) if isinstance(size, tuple) else size for size in (blockSize, gridSize)])

    return launchRaw


def _clearing_ours_too(stock: Callable[[], None]) -> Callable[[], None]:
    @functools.wraps(stock)
    def clearPersistentShaderCache() -> None:
        stock()
        caching.clear()

    return clearPersistentShaderCache
