"""NVRTC behind the cache, for one user's sources and options."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path

import torch

from ninjaless.jit import advice, caching
from ninjaless.jit.sources import Sources
from ninjaless.jit.standard_headers import HEADERS
from ninjaless.runtime.device import OLDEST_ARCH
from ninjaless.runtime.nvidia import nvrtc
from ninjaless.runtime.nvidia.nvrtc import Binary, CompileError


def has_gpu() -> bool:
    return torch.cuda.is_available() and not torch.version.hip


def arch_of(index: int | None = None) -> str:
    major, minor = torch.cuda.get_device_capability(index)
    return f"sm_{nvrtc.toolkit().arch_for(10 * major + minor)}"


class Compiler:
    def __init__(self, sources: Sources, options: Sequence[str], arch: str | None, epilogue: str = "") -> None:
        if arch is not None and not (isinstance(arch, str) and re.fullmatch(r"sm_\d{2,3}[af]?", arch)):
            raise ValueError(f"arch is {arch!r}; give one such as 'sm_90' or 'sm_90a', or None for this GPU's")
        toolkit = nvrtc.toolkit()
        if arch and int(arch[3:].rstrip("af")) not in toolkit.archs:
            raise ValueError(
                f"arch is {arch!r}, which NVRTC {toolkit.version[0]}.{toolkit.version[1]} lacks; give one of "
                f"{', '.join(f'sm_{each}' for each in toolkit.archs)}, or install a torch built for another CUDA"
            )
        self.sources, self._epilogue = sources, epilogue
        self.arch = arch or (arch_of() if has_gpu() else f"sm_{OLDEST_ARCH}")
        standard = [] if any(option.lstrip("-").startswith("std") for option in options) else ["-std=c++17"]
        self._options = [*standard, "-default-device", "-w", *options]

    def arch_for(self, index: int) -> str:
        """The target as the user spelled it, unless this device is of another kind."""
        return self.arch if self.arch.rstrip("af") == arch_of(index) else arch_of(index)

    def __call__(self, expressions: Sequence[str], arch: str) -> Binary:
        name, text, headers, folders, is_complete = self.sources
        toolkit = nvrtc.toolkit()
        flags = [f"-arch={arch}", *self._options, *(f"-I{folder}" for folder in folders)]
        job = name, text + self._epilogue, {**HEADERS, **headers}, flags, expressions

        def build() -> bytes:
            try:
                image, symbols = nvrtc.compile_source(*job)
            except CompileError as error:
                raise CompileError(advice.explained(str(error), self.sources)) from None
            return json.dumps(symbols).encode() + b"\n" + image

        installed = [caching.stamp(path) for path in (Path(toolkit.library._name), *toolkit.include_paths)]
        switches = caching.switches("NVRTC_")
        if is_complete and not re.search(r"-(pre-)?include\b(?!-path)", f"{self._options} {switches}"):
            stored = caching.cached([toolkit.version, installed, switches, job], build)
        else:  # a macro or a flag names a header, which only the compiler can follow
            stored = build()
        symbols, image = stored.split(b"\n", 1)
        return Binary(image, json.loads(symbols))
