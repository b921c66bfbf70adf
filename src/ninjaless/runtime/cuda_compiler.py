"""Our own CUDA C++ kernels to cubins, through NVRTC and the cache."""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

from ninjaless.runtime import cache, nvrtc
from ninjaless.runtime.cubin import Cubin


class CudaKernel(NamedTuple):
    """An `extern "C"` kernel, whose file may include the `.cuh` files beside it. A launch's options are its macros."""

    source: Path
    symbol: str
    threads: int
    shared_memory: int

    def compile(self, defines: dict[str, Any], arch: int) -> Cubin:
        flags = f"-arch=sm_{arch}", "-std=c++17", *(f"-D{name}={value}" for name, value in defines.items())
        return Cubin(_image(self.source, flags), self.symbol, self.threads, self.shared_memory)


@functools.cache
def _image(source: Path, flags: tuple[str, ...]) -> bytes:
    headers = {path.name: path.read_text("utf-8") for path in sorted(source.parent.glob("*.cuh"))}
    job = source.name, source.read_text("utf-8"), headers, flags, ()
    return cache.cached(json.dumps([nvrtc.toolkit().version, job]), lambda: nvrtc.compile_source(*job).image)
