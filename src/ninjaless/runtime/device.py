"""Facts about GPUs, and whether kernels can run on a device at all."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from typing import NamedTuple

import torch
from packaging.version import Version

from ninjaless.runtime import nvrtc

OLDEST_ARCH = 80
OLDEST_TRITON = (3, 3)
OLDEST_GLUON = (3, 6)

# Triton reads this when a kernel is defined, so it cannot change within a process.
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"

_TRITON_OF_TORCH = {7: "3.3", 8: "3.4", 9: "3.5", 10: "3.6", 11: "3.6", 12: "3.7", 13: "3.7", 14: "3.8"}


class Gpu(NamedTuple):
    """All that a tile rule may know about a card."""

    arch: int
    shared_memory: int  # bytes that one block may opt in to
    processors: int

    @property
    def is_roomy(self) -> bool:
        """Whether it has the shared memory of data-center GPUs since Hopper."""
        return self.shared_memory >= 200 * 1024


# One card of each architecture, to compile for where there is none.
KNOWN_GPUS = {
    gpu.arch: gpu
    for gpu in (
        Gpu(80, 163 * 1024, 108),
        Gpu(86, 99 * 1024, 82),
        Gpu(89, 99 * 1024, 128),
        Gpu(90, 227 * 1024, 132),
        Gpu(100, 227 * 1024, 148),
        Gpu(120, 99 * 1024, 170),
    )
}


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return KNOWN_GPUS[OLDEST_ARCH]  # what Triton's interpreter stands in for
    from ninjaless.runtime import driver

    card = torch.cuda.get_device_properties(device)
    return Gpu(10 * card.major + card.minor, driver.shared_memory_limit(device.index), card.multi_processor_count)


@functools.cache
def triton_release() -> tuple[int, ...]:
    """The installed Triton's (major, minor), or () if none imports."""
    try:
        return Version(importlib.import_module("triton").__version__).release[:2]
    except ImportError:
        return ()


def triton_remedy() -> str:
    """How to get the Triton that matches this torch."""
    minor = Version(torch.__version__).minor
    if minor < min(_TRITON_OF_TORCH):
        return f"upgrade torch from {torch.__version__} to 2.{min(_TRITON_OF_TORCH)} or later"
    package = "triton-windows" if sys.platform == "win32" else "triton"
    pin = f"=={_TRITON_OF_TORCH[minor]}.*" if minor in _TRITON_OF_TORCH else ""
    return f'run: pip install -U "{package}{pin}"'


def dtype_obstacle(*dtypes: torch.dtype | None) -> str | None:
    return "kernels take float16, bfloat16 or float32, not float64" if torch.float64 in dtypes else None


@functools.cache
def _launch_obstacle(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"kernels need an NVIDIA GPU and the tensors are on {device.type}"
    if torch.version.hip:
        return "kernels need an NVIDIA GPU and this torch is built for ROCm"
    major, minor = torch.cuda.get_device_capability(device)
    if 10 * major + minor < OLDEST_ARCH:
        return f"kernels need sm_{OLDEST_ARCH} (Ampere) or later and this GPU is sm_{major}{minor}"
    try:
        importlib.import_module("cuda.bindings.driver")
    except ImportError:
        return "kernels need cuda-bindings; run: pip install cuda-bindings"
    return None


@functools.cache
def cuda_obstacle(device: torch.device) -> str | None:
    """Why CUDA C++ kernels cannot run on this device, or None if they can."""
    if obstacle := _launch_obstacle(device):
        return obstacle
    try:
        nvrtc.toolkit()
    except RuntimeError as error:
        return str(error)
    return None


@functools.cache
def own_cuda_obstacle(device: torch.device) -> str | None:
    """The same for ninjaless's own, which use instructions that came with CUDA 12."""
    if obstacle := cuda_obstacle(device):
        return obstacle
    return None if nvrtc.toolkit().version >= (12, 0) else "this kernel needs a torch built for CUDA 12 or later"


@functools.cache
def triton_obstacle(device: torch.device) -> str | None:
    """Why Triton kernels cannot run on this device, or None if they can."""
    if INTERPRETING and device.type == "cpu":
        return None
    if obstacle := _launch_obstacle(device):
        return obstacle
    if triton_release() < OLDEST_TRITON:
        return f"kernels need Triton 3.3 or later; {triton_remedy()}"
    return None


@functools.cache
def hopper_obstacle(device: torch.device) -> str | None:
    """Why Gluon kernels for Hopper cannot run on this device, or None if they can."""
    if obstacle := triton_obstacle(device):
        return obstacle
    if (arch := gpu_of(device).arch) != 90:
        return f"the Hopper kernel needs sm_90 and this GPU is sm_{arch}"
    if triton_release() < OLDEST_GLUON:
        return "the Hopper kernel needs Triton 3.6, which comes with torch 2.10 and later"
    return None
