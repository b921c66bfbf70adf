"""Whether the installed Triton works at all, and whether it can compile for a card."""

from __future__ import annotations

import functools
import importlib
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

import torch
from packaging.version import Version

from ninjaless.diagnose import versions
from ninjaless.runtime import cache, folders, internals

OLDEST_TRITON = (3, 3)
FIRST_BLACKWELL = 100  # every Triton that we take assembles for the cards before it, and every driver loads that

_TRITON_OF_TORCH = {7: "3.3", 8: "3.4", 9: "3.5", 10: "3.6", 11: "3.6", 12: "3.7", 13: "3.7", 14: "3.8"}
# By a ptxas's major version: the oldest Triton that works with it, its wheel, and its folder there.
_OTHER_PTXAS = {12: ((3, 4), "nvidia-cuda-nvcc-cu12", "cuda_nvcc"), 13: ((3, 5), "nvidia-cuda-nvcc", "cu13")}


class Installed(NamedTuple):
    release: tuple[int, ...]  # (major, minor), or () if none imports
    obstacle: str | None


@functools.cache
def installed() -> Installed:
    try:
        triton = importlib.import_module("triton")
        if not getattr(triton, "__file__", None):  # Python imports any folder of the name
            folder = next(iter(triton.__path__))
            return Installed(
                (), f"kernels need Triton, and {folder} is only a left-over folder; delete it, and {remedy()}"
            )
        release = Version(triton.__version__).release[:2]
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "triton":
            return Installed((), f"kernels need Triton, which is not installed; {remedy()}")
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        return Installed((), f"Triton is installed but does not import ({cause}); {remedy('--force-reinstall')}")
    if release < OLDEST_TRITON:
        return Installed(release, f"kernels need Triton 3.3 or later and this is {triton.__version__}; {remedy()}")
    return Installed(release, None)


def remedy(flag: str = "-U") -> str:
    """How to get the Triton that matches this torch."""
    minor = Version(torch.__version__).minor
    if minor < min(_TRITON_OF_TORCH):
        return f"upgrade torch from {torch.__version__} to 2.{min(_TRITON_OF_TORCH)} or later"
    package = "triton-windows" if sys.platform == "win32" else "triton"
    pin = f"=={_TRITON_OF_TORCH[minor]}.*" if minor in _TRITON_OF_TORCH else ""
    return f'run: pip install {flag} "{package}{pin}"'


def assembler_obstacle(arch: int, driver: tuple[int, int]) -> str | None:
    """Why Triton's ptxas makes nothing that this card can load. `driver` is the newest CUDA that its driver knows."""
    try:
        if not (ptxas := internals.triton_ptxas(arch)):
            return None
        path, version = ptxas
        asked = subprocess.run([path, f"--gpu-name=sm_{arch}a", "--version"], capture_output=True, check=False)
    except (RuntimeError, OSError) as error:
        return f"Triton cannot run its assembler ({error}); {remedy('--force-reinstall')}"
    if asked.returncode:
        return f"Triton's ptxas, of CUDA {version}, does not know this GPU, which is sm_{arch}; {_newer_ptxas(arch)}"
    if (major := versions.release(version)[0]) > driver[0]:
        return (
            f"Triton compiles for sm_{arch} with CUDA {version}, and the NVIDIA driver is for CUDA {driver[0]}."
            f"{driver[1]}; update the driver to {versions.OLDEST_DRIVER.get(major, 'the newest')} or later"
        )
    return None


def _newer_ptxas(arch: int) -> str:
    upgrade, toolkit = "upgrade torch, and Triton with it", versions.first_toolkit_for(arch)
    if not toolkit or (major := versions.release(toolkit)[0]) not in _OTHER_PTXAS:
        return upgrade
    oldest, wheel, place = _OTHER_PTXAS[major]
    if installed().release < oldest:
        return upgrade
    home = Path(folders.short_name(str(cache.folder())), f"ptxas-{toolkit}")  # Triton's variables must be ASCII
    suffix = sysconfig.get_config_var("EXE")
    programs = Path(importlib.import_module("triton").__path__[0], "backends", "nvidia", "bin")
    program = "ptxas-blackwell" if (programs / f"ptxas-blackwell{suffix}").exists() else "ptxas"
    variable = f"TRITON_{program}{suffix}_PATH".upper().replace("-", "_")  # as Triton spells it, even with ".EXE"
    return (
        f'{upgrade}, or run: pip install --no-deps --target "{home}" "{wheel}=={toolkit}.*" and set {variable} to '
        f'"{home / "nvidia" / place / "bin" / f"ptxas{suffix}"}"'
    )
