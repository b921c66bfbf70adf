"""Our own CUDA C++ kernels to cubins, through NVRTC and the cache."""

from __future__ import annotations

import functools
import json
from pathlib import Path

import torch

from ninjaless.runtime import cache
from ninjaless.runtime.arguments import Launch
from ninjaless.runtime.nvidia import nvrtc
from ninjaless.runtime.nvidia.cubin import Cubin

TYPE_NAMES = {torch.float16: "Half", torch.bfloat16: "BFloat", torch.float32: "float"}
_INCLUDE = Path(__file__).parent / "include"


def cubin_for(launch: Launch, arch: int, keep_ptx: bool = False) -> Cubin:
    kernel, target = launch.kernel, "90a" if arch == 90 else nvrtc.toolkit().arch_for(arch)  # "a" allows wgmma
    flags = "-std=c++17", *(f"-D{name}={value}" for name, value in launch.options.items())
    image = _image(kernel.source, (f"-arch=sm_{target}", *flags))
    ptx = _image(kernel.source, (f"-arch=compute_{target}", *flags)).decode() if keep_ptx else ""
    return Cubin(image, kernel.source.stem, kernel.threads, kernel.shared_memory, ptx=ptx)


@functools.cache
def _image(source: Path, flags: tuple[str, ...]) -> bytes:
    headers = {
        path.name: path.read_text("utf-8") for path in sorted([*_INCLUDE.glob("*.cuh"), *source.parent.glob("*.cuh")])
    }
    job = source.name, source.read_text("utf-8"), headers, flags, ()
    return cache.cached(json.dumps([nvrtc.toolkit().version, job]), lambda: nvrtc.compile_source(*job).image)
