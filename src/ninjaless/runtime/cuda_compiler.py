"""Our own CUDA C++ kernels to cubins, through NVRTC and the cache."""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ninjaless.runtime import cache, nvrtc
from ninjaless.runtime.cubin import Cubin

TYPE_NAMES = {torch.float16: "Half", torch.bfloat16: "BFloat", torch.float32: "float"}
_INCLUDE = Path(__file__).parent / "include"


class CudaKernel(NamedTuple):
    """An `extern "C"` kernel that is named as its file. A launch's options are its macros.

    It may include the `.cuh` files beside it and in `include/`. One that `starts_early` is launched while the kernel
    before it still runs, and calls `wait_for_previous_kernel`.
    """

    source: Path
    threads: int
    shared_memory: int
    starts_early: bool = False

    def compile(self, defines: dict[str, Any], arch: int) -> Cubin:
        target = "90a" if arch == 90 else nvrtc.toolkit().arch_for(arch)  # "a" allows wgmma
        flags = f"-arch=sm_{target}", "-std=c++17", *(f"-D{name}={value}" for name, value in defines.items())
        return Cubin(_image(self.source, flags), self.source.stem, self.threads, self.shared_memory)


@functools.cache
def _image(source: Path, flags: tuple[str, ...]) -> bytes:
    headers = {
        path.name: path.read_text("utf-8") for path in sorted([*_INCLUDE.glob("*.cuh"), *source.parent.glob("*.cuh")])
    }
    job = source.name, source.read_text("utf-8"), headers, flags, ()
    return cache.cached(json.dumps([nvrtc.toolkit().version, job]), lambda: nvrtc.compile_source(*job).image)
