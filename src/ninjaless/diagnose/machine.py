"""Asking this machine's tools. Nothing here changes anything or uses the network."""

from __future__ import annotations

import glob
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from ninjaless.diagnose.reading import inert
from ninjaless.diagnose.redaction import without_secrets

IS_WINDOWS = sys.platform == "win32"
PATIENCE_SECONDS = 120.0
MEMORY_PER_JOB = 6 * 2**30  # what nvcc takes on one file of a template-heavy project


class ProbeError(RuntimeError):
    """A tool is missing, failed or hung. `output` is all that it printed."""

    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message)
        self.output = output


class Torch(NamedTuple):
    version: str
    cuda: str | None
    arches: list[str]
    gpus: list[list[str]]  # name and capability
    standard: int  # the C++ standard that torch passes to compilers, such as 17
    least_cplusplus: int  # the lowest `__cplusplus` that its headers accept
    nvidia_folders: list[str]  # NVIDIA's wheels, each with `include` and `lib`
    python_include: str

    @property
    def oldest_gcc(self) -> int:
        return 11 if self.standard >= 20 else 9


class Compiler(NamedTuple):
    command: list[str]
    family: str
    major: int

    def __str__(self) -> str:
        return f"{self.family} {self.major} ({shlex.join(self.command)})"


def ask(command: Sequence[str | Path], folder: str | None = None) -> str:
    """A tool's standard output."""
    name, environment = Path(command[0]).name, os.environ | {"PYTHONDONTWRITEBYTECODE": "1", "LC_ALL": "C.UTF-8"}
    streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    try:
        process = psutil.Popen(command, cwd=folder, env=environment, errors="replace", **streams)
    except OSError as error:
        raise ProbeError(f"{command[0]} cannot be run: {error.strerror}") from None
    try:
        out, errors = process.communicate(timeout=PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        for each in (*process.children(recursive=True), process):
            with suppress(psutil.Error):
                each.kill()
        raise ProbeError(f"{name} did not answer within {PATIENCE_SECONDS:g} s") from None
    if process.returncode:
        last = without_secrets(inert(((errors.strip() or out.strip()).splitlines() or ["no message"])[-1]))[:300]
        raise ProbeError(f"{name} ended with status {process.returncode}: {last}", out + errors)
    return out


def ask_python(*arguments: str) -> Any:
    """The JSON on a Python program's last line."""
    try:
        return json.loads(ask([sys.executable, *arguments]).splitlines()[-1])
    except (ValueError, IndexError):
        raise ProbeError("Python stopped before it answered") from None


def torch() -> Torch:
    # Run as a script, it would put this folder on the import path, where our modules could hide others.
    script = str(Path(__file__).with_name("torch_probe.py"))
    return Torch(**ask_python("-c", "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')", script))


def compiler(command: str) -> Compiler:
    words = [command] if shutil.which(command) else shlex.split(command, posix=not IS_WINDOWS)
    macros = dict(
        re.findall(r"#define (__GNUC__|__clang_major__) (\d+)", ask([*words, "-dM", "-E", "-x", "c++", os.devnull]))
    )
    if not macros:
        raise ProbeError(f"{command} is neither gcc nor clang")
    return Compiler(
        words,
        "clang" if "__clang_major__" in macros else "gcc",
        int(macros.get("__clang_major__") or macros["__GNUC__"]),
    )


def toolkits() -> list[Path]:
    """The folders that may hold a toolkit, starting with the one that torch will choose."""
    named = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    on_path = [shutil.which("nvcc", path=entry) for entry in os.get_exec_path()]
    usual = "C:/Program Files/NVIDIA GPU Computing Toolkit/CUDA/v*.*" if IS_WINDOWS else "/usr/local/cuda*"
    folders = [
        *map(Path, filter(None, named)),
        *(Path(nvcc).parents[1] for nvcc in on_path if nvcc),
        *map(Path, sorted(glob.glob(usual))),
    ]
    return list(dict.fromkeys(folder.resolve() for folder in folders))


def nvcc_of(toolkit: Path) -> Path:
    return toolkit / "bin" / ("nvcc.exe" if IS_WINDOWS else "nvcc")


def nvcc_version(toolkit: Path) -> str:
    if match := re.search(r"release (\d+\.\d+)", ask([nvcc_of(toolkit), "--version"])):
        return match[1]
    raise ProbeError(f"{nvcc_of(toolkit)} names no release")


def submodules(source: Path, depth: int = 4) -> Iterator[tuple[Path, bool]]:
    """Each git submodule's folder, and whether it is empty."""
    listing = source / ".gitmodules"
    text = listing.read_text("utf-8-sig", "replace") if os.path.isfile(listing) else ""
    for name in re.findall(r'(?m)^\s*path\s*=\s*"?(.+?)"?\s*$', text):
        is_empty = not any(entry.name != ".git" for entry in (source / name).glob("*"))
        yield source / name, is_empty
        yield from submodules(source / name, depth - 1) if depth and not is_empty else ()


def submodule_warnings(source: Path) -> list[str]:
    """Only warnings, since a project may not need them all, or may fetch them itself."""
    source = source.resolve()
    root = next((each for each in (source, *source.parents) if os.path.exists(each / ".git")), source)
    remedy = "if the build needs it, run `git submodule update --init --recursive` in a git clone"
    found = [each for folder in dict.fromkeys((source, root)) for each in submodules(folder)]
    empty = [path for path, is_empty in found if is_empty and path.is_relative_to(source)]
    return [f"the submodule {path} is empty; {remedy}" for path in empty]


def memory() -> int:
    """Bytes that a build may use, within a container's limit."""
    limits = [psutil.virtual_memory().available]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


def has_compiler_for_triton() -> bool:
    """Triton looks in these places for the C compiler that builds its launchers."""
    return bool(os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"))


def processors() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def jobs_that_fit() -> int:
    return max(min(processors(), memory() // MEMORY_PER_JOB), 1)
