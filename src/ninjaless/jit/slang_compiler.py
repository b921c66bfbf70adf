"""Slang to C++, behind the cache."""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

from ninjaless.jit import caching
from ninjaless.jit.advice import printable
from ninjaless.jit.sources import PathLike, absolute
from ninjaless.runtime.nvidia.nvrtc import CompileError

_WORKER = Path(__file__).with_name("slang_worker.py")
_LIBRARIES = ["slang-compiler.dll", "slang.dll"] if sys.platform == "win32" else ["libslang-compiler.*", "libslang.*"]
# The library's default for matrices is not slangc's, and would transpose them.
_FLAGS = ["-ignore-capabilities", "-matrix-layout-column-major"]
_DIAGNOSTIC = re.compile(
    r"^(?=(?:.*\(\d+(?:, *\d+)?\): )?(?:fatal |internal )?(?:error|warning)(?:\[| \d+:|:))", re.MULTILINE
)

Reflected = dict[str, Any]  # a type: its "name", and an array's "length" and "of", or a struct's "fields"
Declared = list[tuple[str, Reflected]]


class Translation(TypedDict):
    code: str
    files: list[str]  # the sources
    digests: dict[str, str | None]  # of every path that the compiler tried
    kernels: dict[str, Declared | None]  # by symbol; a derivative has no declaration


def find_library(compiler: PathLike | None) -> Path:
    """The compiler's library: beside a given slangc, or else in slangtorch's wheel, which is not imported."""
    given = compiler or os.environ.get("SLANGC_PATH")
    if given:
        path = absolute(given).resolve()
        folder = path if path.is_dir() else path.parent
    elif (spec := importlib.util.find_spec("slangtorch")) and spec.origin:
        folder = Path(spec.origin).with_name("bin")
    else:
        raise RuntimeError(
            "there is no Slang compiler; run `pip install slangtorch`, or pass compiler= a slangc's path"
        )
    for pattern in _LIBRARIES:
        for library in (
            path for place in (".", "lib", "bin", "../lib") for path in sorted((folder / place).glob(pattern))
        ):
            return library.resolve()
    raise ValueError(
        f"compiler is {str(given or folder)!r}, which has no {_LIBRARIES[0]} near it; give a Slang release's slangc"
    )


def translate(path: Path, flags: Sequence[str], library: Path, target: str = "cuda") -> Translation:
    """An entry of the cache is good while every path that the compiler tried holds what it did."""
    arguments = [str(path), "-target", target, *_FLAGS, *flags]
    if target == "torch-binding":  # so modules that differ only in their kernels have the same host code
        arguments += ["-line-directive-mode", "none"]
    tools = [caching.stamp(each) for each in (library, *sorted(library.parent.glob("*slang-glsl-module*.[sd]*")))]

    def is_current(stored: bytes) -> bool:
        return all(_digest(Path(file)) == digest for file, digest in json.loads(stored)["digests"].items())

    inputs = [arguments, tools, caching.switches("SLANG_"), _digest(_WORKER)]
    return json.loads(caching.cached(inputs, lambda: _run_worker(library, arguments), is_current))


def _run_worker(library: Path, arguments: list[str]) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        result_file = Path(scratch, "result.json")
        request = json.dumps({"library": str(library), "arguments": arguments, "result": str(result_file)}).encode()
        worker = subprocess.run(
            [sys.executable, "-I", "-S", str(_WORKER)], input=request, capture_output=True, check=False
        )
        if worker.returncode:
            output = printable(worker.stderr.decode(errors="replace")[-2000:])
            raise CompileError(f"{arguments[0]}: the Slang compiler stopped with status {worker.returncode}\n{output}")
        result = result_file.read_bytes()
    if (log := json.loads(result).get("error")) is not None:
        raise CompileError(_errors_first(printable(log)))
    return result


def _errors_first(log: str) -> str:
    """Each diagnostic keeps its quoted source and its notes."""
    diagnostics = [each.rstrip() for each in _DIAGNOSTIC.split(log) if each.strip()]
    return "\n".join(sorted(diagnostics, key=lambda each: bool(re.match(r"(.*\): )?warning", each))))


def _digest(path: Path) -> str | None:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return None
