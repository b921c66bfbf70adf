"""The patch for slangtorch: its interface and its Slang compiler, with NVRTC in place of ninja and nvcc."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ninjaless import jit
from ninjaless.jit.kernel import Kernel
from ninjaless.jit.launching import checked_shape
from ninjaless.jit.parameters import View, check_gradient
from ninjaless.jit.slang_module import SlangKernel

# So slangtorch's own code need not run: it imports private parts of torch's extension builder.
REPLACES_EVERY_NAME = True
_HOST_FLAGS_WITH_A_VALUE = ("-Xcompiler", "--compiler-options", "-ccbin", "-gencode", "-arch", "-t", "--threads")
_HOST_FLAGS = ("-O", "-g", "--expt-", "--extended-lambda", "-allow-unsupported", "--allow-unsupported", "-U__CUDA_NO_")


class DiffTensorView(NamedTuple):
    value: Tensor
    grad: Tensor | None = None


def patch(package: Any) -> None:
    for module in filter(None, (package, sys.modules.get("slangtorch.slangtorch"))):
        clearers = "clearSessionShaderCache", "clearPersistentShaderCache", "clearShaderCaches"
        vars(module).update(dict.fromkeys(clearers, _clear), loadModule=loadModule)


def _clear() -> None:
    """ninjaless's cache is keyed by contents, so it holds nothing stale to clear."""


def loadModule(
    fileName: str,
    skipSlang: Any = None,
    verbose: bool = False,
    defines: dict[str, Any] | None = None,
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
    chosen = ["--use_fast_math"] * cudaFastMath + ["--generate-line-info"] * cudaGenLineInfo
    module = jit.slang(
        fileName,
        defines=defines,
        include_paths=[path for path in includePaths or () if Path(path).is_dir()],
        options=[*_for_nvrtc(extraCudaFlags or ()), *chosen],
        slang_options=[*(extraSlangFlags or ()), *([] if slangGenLineInfo else ["-line-directive-mode", "none"])],
    )
    members = {
        name: _Function(member) if isinstance(member, Kernel) else member for name, member in module._members.items()
    }
    return type(Path(fileName).stem, (), {"DiffTensorView": DiffTensorView, **members})


def _for_nvrtc(flags: Sequence[str]) -> list[str]:
    """Less those that concern only nvcc's host side or its targets."""
    kept, remaining = [], iter(flags)
    for flag in remaining:
        if flag in _HOST_FLAGS_WITH_A_VALUE:
            next(remaining, None)
        elif not flag.startswith(_HOST_FLAGS) and flag.partition("=")[0] not in _HOST_FLAGS_WITH_A_VALUE:
            kept.append(flag)
    return kept


class _Function:
    def __init__(self, kernel: Any) -> None:
        self._kernel: SlangKernel = kernel

    def __call__(self, *arguments: Any, **named: Any) -> _Launchable:
        return _Launchable(self._kernel, self._leaves(arguments, named))

    def fwd(self, *arguments: Any, **named: Any) -> _Launchable:
        return _Launchable(self._kernel.fwd, self._with_gradients(self._leaves(arguments, named)))

    def bwd(self, *arguments: Any, **named: Any) -> _Launchable:
        return _Launchable(self._kernel.bwd, self._with_gradients(self._leaves(arguments, named)))

    def _leaves(self, arguments: Sequence[Any], named: dict[str, Any]) -> list[Any]:
        if arguments:
            names = [name for name, _ in self._kernel.parameters]
            raise ValueError(f"{self._kernel.name} takes no positional arguments; pass {names} by keyword")
        return self._kernel.flatten((), named)

    def _with_gradients(self, leaves: list[Any]) -> list[Any]:
        """slangtorch lets a gradient be left out, and then writes past a dummy. Here it is real, and thrown away."""
        for slot, (name, kind) in enumerate(self._kernel.leaves):
            if isinstance(kind, View) and kind.is_gradient:
                value, gradient = leaves[slot - 1 : slot + 1]
                if gradient is None:
                    leaves[slot] = value.new_zeros(value.shape, dtype=torch.float32)
                check_gradient(name, value, leaves[slot])
        return leaves


class _Launchable:
    def __init__(self, kernel: Kernel, leaves: list[Any]) -> None:
        self._kernel, self._leaves, self.has_launched = kernel, leaves, False

    def launchRaw(self, blockSize: tuple[int, int, int], gridSize: tuple[int, int, int]) -> None:
        for name, size in (("blockSize", blockSize), ("gridSize", gridSize)):
            if not isinstance(size, tuple) or len(size) != 3:
                raise ValueError(f"{name} is {size!r}; give a tuple of three ints")
        self.has_launched = True
        self._kernel.run(checked_shape(gridSize, blockSize, 0), self._leaves)

    def launchTotal(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError("slangtorch implements only launchRaw(blockSize, gridSize)")

    autoLaunch = launchTotal

    def __del__(self) -> None:
        if not self.has_launched:
            print(f"[slangtorch] {self._kernel.name} was never launched; call launchRaw() on the result")
