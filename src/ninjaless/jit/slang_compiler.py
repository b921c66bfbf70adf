"""Slang to CUDA C++, behind the cache."""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ninjaless.jit.advice import printable
from ninjaless.jit.sources import PathLike
from ninjaless.runtime import cache
from ninjaless.runtime.nvrtc import CompileError

_WORKER = Path(__file__).with_name("slang_worker.py")
_LIBRARIES = ["slang-compiler.dll", "slang.dll"] if sys.platform == "win32" else ["libslang-compiler.*", "libslang.*"]
# The library's default for matrices is not slangc's, and would transpose them.
_FLAGS = ["-target", "cuda", "-ignore-capabilities", "-matrix-layout-column-major"]


def find_library(compiler: PathLike | None) -> Path:
    """The compiler's library: beside a given slangc, or else in slangtorch's wheel, which is not imported."""
    given = compiler or os.environ.get("SLANGC_PATH")
    if given:
        path = Path(given).resolve()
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


def translate(path: Path, flags: Sequence[str], library: Path) -> dict[str, Any]:
    """What `slang_worker.py` returns. An entry is good while every file that went into it is unchanged."""
    job = {"library": str(library), "arguments": [str(path), *_FLAGS, *flags]}
    key = json.dumps([job, library.stat().st_size, library.stat().st_mtime_ns, _digest(_WORKER)])

    def is_current(stored: bytes) -> bool:
        return all(_digest(Path(file)) == digest for file, digest in json.loads(stored)["digests"].items())

    return json.loads(cache.cached(key, lambda: json.dumps(_run_worker(job)).encode(), is_current))


def _run_worker(job: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        result_file, began = Path(scratch, "result.json"), Path(scratch).stat().st_mtime_ns
        request = json.dumps({**job, "result": str(result_file)}).encode()
        worker = subprocess.run(
            [sys.executable, "-I", "-S", str(_WORKER)], input=request, capture_output=True, check=False
        )
        if worker.returncode:
            output = printable(worker.stderr.decode(errors="replace")[-2000:])
            raise CompileError(
                f"{job['arguments'][0]}: the Slang compiler stopped with status {worker.returncode}\n{output}"
            )
        result, ended = json.loads(result_file.read_bytes()), result_file.stat().st_mtime_ns
    if "error" in result:
        raise CompileError(printable(result["error"]))
    files = [Path(file).absolute() for file in result["files"]]
    # A file that was saved during the compile gets no digest, so the next load compiles again.
    result["digests"] = {str(f): "" if began < f.stat().st_mtime_ns <= ended else _digest(f) for f in files}
    return result


def _digest(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None
