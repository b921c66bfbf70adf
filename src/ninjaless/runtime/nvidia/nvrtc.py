"""CUDA C++ to a cubin, by the NVRTC that came with torch. It needs no GPU, toolkit or host compiler.

The library is called through ctypes, because cuda-bindings would load the NVRTC of its own CUDA version, not torch's.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Mapping, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import NamedTuple

import torch


class CompileError(RuntimeError):
    """The compiler's own message about the user's source."""


class Binary(NamedTuple):
    image: bytes
    symbols: dict[str, str]  # the mangled name of each C++ expression that was asked for


class Toolkit(NamedTuple):
    library: ctypes.CDLL
    version: tuple[int, int]
    include_paths: tuple[Path, ...]
    archs: tuple[int, ...]

    def arch_for(self, gpu: int) -> int:
        """A GPU may be newer than its torch. It runs what was compiled for an earlier one of its major version."""
        return max((arch for arch in self.archs if gpu - gpu % 10 <= arch <= gpu), default=gpu)

    def install_line(self, *components: str) -> str:
        """The pip command for more headers, in this NVRTC's version."""
        major, minor = self.version
        if major < 13:  # crt was then a part of nvcc
            components = tuple(f"{'nvcc' if name == 'crt' else name}-cu{major}" for name in components)
        return "pip install " + " ".join(f'"nvidia-cuda-{name}=={major}.{minor}.*"' for name in components)


def _in_wheels(pattern: str) -> list[Path]:
    return [path for entry in sys.path for path in sorted(Path(entry).glob(pattern))]


def _open_library() -> ctypes.CDLL:
    major = (torch.version.cuda or "*").partition(".")[0]
    name = f"nvrtc64_{major}*_0.dll" if sys.platform == "win32" else f"libnvrtc.so.{major}"
    for path in [*Path(torch.__file__).parent.glob(f"lib/{name}"), *_in_wheels(f"nvidia/*/lib/{name}")]:
        for builtins in path.parent.glob("*nvrtc-builtins*"):  # NVRTC looks for these by bare name
            if ".alt" not in builtins.name and builtins.suffix != ".a":
                ctypes.CDLL(str(builtins))
        return ctypes.CDLL(str(path))
    try:
        return ctypes.CDLL(name)  # conda's and containers' torch use the system's
    except OSError:
        raise RuntimeError(
            f"torch {torch.__version__} came with no NVRTC; install a CUDA build of torch, "
            "or, only to compile, run: pip install nvidia-cuda-nvrtc nvidia-cuda-runtime"
        ) from None


@functools.cache
def toolkit() -> Toolkit:
    library, major, minor = _open_library(), c_int(), c_int()
    library.nvrtcVersion(byref(major), byref(minor))
    layouts = [f"cu{major.value}"] if major.value >= 13 else ["cuda_runtime", "cuda_cccl", "cuda_nvcc", "curand"]
    paths = [
        path for layout in layouts for end in ("", "/cccl") for path in _in_wheels(f"nvidia/{layout}/include{end}")
    ]
    library.nvrtcGetNumSupportedArchs(byref(count := c_int()))
    library.nvrtcGetSupportedArchs(archs := (c_int * count.value)())
    return Toolkit(library, (major.value, minor.value), tuple(dict.fromkeys(paths)), tuple(archs))


def compile_source(
    name: str, source: str, headers: Mapping[str, str], options: Sequence[str], expressions: Sequence[str]
) -> Binary:
    """`headers` are texts by the name that includes them. `expressions` name kernels, and instantiate templates."""
    library, _, include_paths, _ = toolkit()
    program, size = c_void_p(), c_size_t()
    library.nvrtcCreateProgram(
        byref(program), source.encode(), name.encode(), len(headers), _strings(*headers.values()), _strings(*headers)
    )
    try:
        for expression in expressions:
            library.nvrtcAddNameExpression(program, expression.encode())
        flags = [*options, *(f"-I{path}" for path in include_paths)]
        if library.nvrtcCompileProgram(program, len(flags), _strings(*flags)):
            library.nvrtcGetProgramLogSize(program, byref(size))
            log = ctypes.create_string_buffer(size.value + 1)
            library.nvrtcGetProgramLog(program, log)
            raise CompileError(log.value.decode(errors="replace").strip())
        form = "PTX" if any(flag.startswith("-arch=compute_") for flag in flags) else "CUBIN"
        getattr(library, f"nvrtcGet{form}Size")(program, byref(size))
        image = ctypes.create_string_buffer(size.value)
        getattr(library, f"nvrtcGet{form}")(program, image)
        symbols = {}
        for expression in expressions:
            symbol = c_char_p()
            library.nvrtcGetLoweredName(program, expression.encode(), byref(symbol))
            symbols[expression] = (symbol.value or b"").decode()
        return Binary(image.raw, symbols)
    finally:
        library.nvrtcDestroyProgram(byref(program))


def _strings(*texts: str) -> ctypes.Array[c_char_p]:
    return (c_char_p * len(texts))(*(text.encode() for text in texts))
