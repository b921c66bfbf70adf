"""CUDA C++ to a cubin, by the NVRTC that came with torch. It needs no GPU, toolkit or host compiler.

The library is called through ctypes, because cuda-bindings would load the NVRTC of its own CUDA version, not torch's.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import NamedTuple

from ninjaless.diagnose import versions
from ninjaless.runtime.nvidia import nvrtc_library
from ninjaless.runtime.nvidia.nvrtc_paths import Spelling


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
        """A GPU may be newer than its torch, and run what was compiled for an earlier one. Raises if it runs none."""
        if usable := [arch for arch in self.archs if versions.runs_on(arch, gpu)]:
            return max(usable)
        first, (major, minor) = versions.first_toolkit_for(gpu), self.version
        wanted = f"CUDA {first} or later" if first else "a newer CUDA"
        raise RuntimeError(
            f"torch's NVRTC, of CUDA {major}.{minor}, cannot compile for this GPU, which is sm_{gpu}; "
            f"install a torch built for {'an older CUDA' if gpu < min(self.archs) else wanted}"
        )

    def install_line(self, *components: str) -> str:
        """The pip command for more headers, in this NVRTC's version."""
        major, minor = self.version
        if major < 13:  # crt was then a part of nvcc
            components = tuple(f"{'nvcc' if name == 'crt' else name}-cu{major}" for name in components)
        return "pip install " + " ".join(f'"nvidia-cuda-{name}=={major}.{minor}.*"' for name in components)


@functools.cache
def toolkit() -> Toolkit:
    library, major, minor = nvrtc_library.load(), c_int(), c_int()
    library.nvrtcVersion(byref(major), byref(minor))
    library.nvrtcGetNumSupportedArchs(byref(count := c_int()))
    library.nvrtcGetSupportedArchs(archs := (c_int * count.value)())
    return Toolkit(library, (major.value, minor.value), nvrtc_library.include_paths(major.value), tuple(archs))


def compile_source(
    name: str, source: str, headers: Mapping[str, str], options: Sequence[str], expressions: Sequence[str]
) -> Binary:
    """`headers` are texts by the name that includes them. `expressions` name kernels, and instantiate templates."""
    library, _, include_paths, _ = toolkit()
    program, size, spelling = c_void_p(), c_size_t(), Spelling(name, *headers)
    texts, names = _strings(*map(spelling.text, headers.values())), _strings(*map(spelling.name, headers))
    library.nvrtcCreateProgram(byref(program), spelling.text(source), spelling.name(name), len(headers), texts, names)
    try:
        for expression in expressions:
            library.nvrtcAddNameExpression(program, expression.encode())
        flags = [*options, *(f"-I{path}" for path in include_paths)]
        if library.nvrtcCompileProgram(program, len(flags), _strings(*map(spelling.flag, flags))):
            library.nvrtcGetProgramLogSize(program, byref(size))
            log = ctypes.create_string_buffer(size.value + 1)
            library.nvrtcGetProgramLog(program, log)
            raise CompileError(spelling.log(log.value))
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


def _strings(*texts: bytes) -> ctypes.Array[c_char_p]:
    return (c_char_p * len(texts))(*texts)
