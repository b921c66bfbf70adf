"""Finding the NVRTC that goes with torch, and the headers that go with it."""

from __future__ import annotations

import ctypes
import ctypes.util
import os
import sys
from pathlib import Path

import torch

_IN_WHEELS = ("lib", "bin", "bin/x86_64")  # on Linux; on Windows, up to CUDA 12 and from 13


def _in_wheels(pattern: str) -> list[Path]:
    return [path for entry in sys.path for path in sorted(Path(entry).glob(pattern))]


def locate(cuda: str | None, platform: str) -> str | None:
    """The library of this CUDA's major version, or with None of any: a path, or a name for the system to find."""
    major = cuda.partition(".")[0] if cuda else "[0-9][0-9]"
    folders = [Path(torch.__file__).with_name("lib")]
    folders += [folder for place in _IN_WHEELS for folder in _in_wheels(f"nvidia/*/{place}")]
    if platform == "win32":
        names = [f"nvrtc64_{major}?_0.dll"]
        # conda's torch uses the system's, and Python looks for no DLL on PATH.
        homes = [Path(sys.prefix, "Library"), *map(Path, filter(None, [os.environ.get("CUDA_PATH")]))]
        folders += [home / place for home in homes for place in ("bin", "bin/x64")]
        folders += map(Path, filter(os.path.isabs, os.get_exec_path()))
    else:  # all of CUDA 11 from 11.2 on has one name
        names = [f"libnvrtc.so.{major}{minor}" for minor in {"11": [".2"]}.get(major, [""] if cuda else ["", ".2"])]
    for path in (path for folder in folders for name in names for path in sorted(folder.glob(name))):
        return str(path)
    if platform == "win32":
        return None
    return names[0] if cuda else ctypes.util.find_library("nvrtc")  # for conda's and containers' torch


def load() -> ctypes.CDLL:
    remedy = (
        "install a CUDA build of torch, or, only to compile, run: pip install nvidia-cuda-nvrtc nvidia-cuda-runtime"
    )
    if found := locate(torch.version.cuda, sys.platform):
        try:
            beside = Path(found).parent.glob("*nvrtc-builtins*") if os.path.dirname(found) else ()
            for builtins in beside:  # NVRTC looks for these by bare name
                if ".alt" not in builtins.name and builtins.suffix not in (".a", ".lib"):
                    ctypes.CDLL(str(builtins))
            return ctypes.CDLL(found)
        except OSError as error:
            if os.path.dirname(found):
                raise RuntimeError(f"{found} does not load ({error}); install its package again") from None
    raise RuntimeError(f"torch {torch.__version__} came with no NVRTC; {remedy}")


def include_paths(major: int) -> tuple[Path, ...]:
    layouts = [f"cu{major}"] if major >= 13 else ["cuda_runtime", "cuda_cccl", "cuda_nvcc", "curand"]
    patterns = [f"nvidia/{layout}/include{end}" for layout in layouts for end in ("", "/cccl")]
    return tuple(dict.fromkeys(path for pattern in patterns for path in _in_wheels(pattern)))
