"""`[TorchEntryPoint]` functions, which are host code: the one part of a module that needs a C++ compiler.

That code is fixed when the module loads, built at the first call, and cached, so that later runs need no compiler.
"""

from __future__ import annotations

import contextvars
import ctypes
import functools
import importlib
import importlib.util
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import ModuleType

import torch

from ninjaless.jit import CompileError, caching, sources
from ninjaless.jit.kernel import Kernel
from ninjaless.jit.launching import Sizes, checked_shape
from ninjaless.jit.parameters import address_of
from ninjaless.jit.slang_module import SlangModule

_HEADER = Path(__file__).with_name("host.h")
_CUDA_HEADERS = re.compile(r"^#include <ATen/cuda/.*", re.MULTILINE)
_kernel_of: contextvars.ContextVar[Callable[[str], Kernel]] = contextvars.ContextVar("kernel_of")


def functions(module: SlangModule) -> dict[str, Callable[..., object]]:
    if not module._host_functions:
        return {}
    try:
        code = _HEADER.read_text("utf-8") + _CUDA_HEADERS.sub("", module._translate("torch-binding")["code"])
    except CompileError as error:  # the kernels still work
        return {name: functools.partial(_raise, str(error)) for name in module._host_functions}
    home, *folders = module._compiler.sources.folders
    gathered = sources.gather("host.cpp", code, home, folders)
    extension, kernel_of = functools.cache(lambda: _extension(gathered)), functools.cache(module._taking_bytes)

    def call(name: str, /, *arguments: object) -> object:
        _check_tensors(f"an argument of {name}", arguments)
        previous = _kernel_of.set(kernel_of)
        try:
            return getattr(extension(), name)(*arguments)
        finally:
            _kernel_of.reset(previous)

    exported = re.findall(r'\bm\.def\("(?!__)(\w+)"', code)
    return {name: functools.partial(call, name) for name in exported if f"__kernel__{name}" not in module._symbols}


def dispatch(expression: str, grid: Sizes, block: Sizes, table: int) -> None:
    """What host.h calls for a `__dispatch_kernel`. `table` is the address of the pointers to the arguments."""
    kernel = _kernel_of.get()(re.findall(r"\w+", expression)[-1])
    pointers = (ctypes.c_void_p * len(kernel.parameters)).from_address(table)
    arguments = [ctypes.string_at(at, kind.size) for at, (_, kind) in zip(pointers, kernel.parameters, strict=True)]
    kernel.run(checked_shape(grid, block, 0), arguments)


def _raise(message: str, *_: object) -> None:
    raise CompileError(message)


def _check_tensors(name: str, values: Iterable[object]) -> None:
    for value in values:
        if isinstance(value, torch.Tensor):
            address_of(name, value, value.itemsize)
        elif isinstance(value, tuple | list):
            _check_tensors(name, value)


def _extension(code: sources.Sources) -> ModuleType:
    # The compiler is no part of the key: what `ninjaless build` made must serve the runs that have none.
    inputs = [code.text, code.headers, torch.__version__, caching.stamp(Path(torch.__file__)), EXTENSION_SUFFIXES[0]]
    name, binary = caching.cached(inputs, lambda: _build(code)).split(b"\n", 1)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        (library := Path(scratch, name.decode() + EXTENSION_SUFFIXES[-1])).write_bytes(binary)
        spec = importlib.util.spec_from_file_location(name.decode(), library)
        assert spec
        assert spec.loader
        spec.loader.exec_module(extension := importlib.util.module_from_spec(spec))
    return extension


def _build(code: sources.Sources) -> bytes:
    """The extension's name, then its file."""
    with tempfile.TemporaryDirectory(prefix="ninjaless_host_", ignore_cleanup_errors=True) as scratch:
        (source := Path(scratch, code.name)).write_text(code.text, "utf-8")
        try:
            built = importlib.import_module("torch.utils.cpp_extension").load(
                Path(scratch).name,
                [str(source)],
                extra_include_paths=list(map(str, code.folders)),
                build_directory=scratch,
            )
        except (RuntimeError, ImportError, OSError, subprocess.CalledProcessError) as error:
            join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
            raise RuntimeError(
                "a [TorchEntryPoint] is host code, which needs a C++ compiler and ninja, and its build failed for the "
                "reason above. Run this once; it supplies both, and later runs need neither:\n"
                f"  ninjaless build ninjaless run --as slangtorch {join([sys.executable, *sys.orig_argv[1:]])}"
            ) from error
        return built.__name__.encode() + b"\n" + Path(built.__file__).read_bytes()
