"""What works on this machine, and what a source build would trip over. It runs the tools, as tables go stale."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ninjaless.diagnose import machine, versions
from ninjaless.diagnose.explanation import explain_text, filled
from ninjaless.diagnose.machine import IS_WINDOWS, ProbeError, Torch
from ninjaless.diagnose.reading import inert
from ninjaless.diagnose.redaction import without_secrets
from ninjaless.diagnose.rules import KNOWN
from ninjaless.diagnose.versions import Target

OK, WARNING, BROKEN = "ok", "warning", "broken"
# torch's own headers include these.
_USUAL_HEADERS = "cuda_runtime.h", "cusparse.h", "cublas_v2.h", "cusolverDn.h", "thrust/complex.h"


class Check(NamedTuple):
    name: str
    status: str
    detail: str
    code: str | None = None  # as `explain` would name the failure
    fix: str = ""


Checks = Iterator[Check]


def _problem(name: str, detail: str, code: str, status: str = BROKEN, **facts: str) -> Check:
    steps = next(rule.fix for rule in KNOWN if rule.code == code)
    return Check(
        name, status, detail, code, "\n".join(filled(steps, {"system": "Windows" if IS_WINDOWS else "Linux", **facts}))
    )


def examine(routes_module: str, source: Path | None = None) -> Checks:
    """`routes_module` prints the path of each of ninjaless's ops. A check that crashes or hangs is a finding."""
    yield from _guarded("ops", _ops, routes_module)
    try:
        torch = machine.torch()
    except ProbeError as error:
        yield Check(
            "torch",
            BROKEN,
            f"it does not import: {error}",
            fix="Install it, or install it again:\n    pip install --force-reinstall torch",
        )
    else:
        kind = (
            f"built with CUDA {torch.cuda}" if torch.cuda else "built without CUDA, so only C++ extensions can be built"
        )
        yield Check("torch", OK if torch.cuda else WARNING, f"{torch.version}, {kind}")
        for name, check in [
            *(_CUDA_CHECKS if torch.cuda else ()),
            ("C++ compiler", _compiler),
            ("Python.h", _python_headers),
        ]:
            yield from _guarded(name, check, torch)
    yield from _guarded("ninja", _ninja)
    yield from _guarded("memory", _memory)
    if source:
        yield from _guarded("submodules", _submodules, source)


def _guarded(name: str, checks: Callable[..., Checks], *arguments: object) -> Checks:
    try:
        yield from (check._replace(detail=without_secrets(inert(check.detail))) for check in checks(*arguments))
    except Exception as error:
        findings = explain_text(getattr(error, "output", ""), without_secrets).findings
        known = [each for each in findings if each.confidence != "low"]
        if known:
            yield Check(name, BROKEN, f"{known[0].cause} {known[0].evidence}", known[0].code, known[0].fix)
        else:
            yield Check(name, BROKEN, without_secrets(inert(f"the check failed: {error}")))


def _ops(routes_module: str) -> Checks:
    for name, path, reason, has_gpu in machine.ask_python("-m", routes_module):
        yield Check(
            name,
            WARNING if has_gpu and path in ("torch", None) else OK,
            f"{f'{path} path' if path else 'compile only'}, as {reason}",
        )


def _driver(torch: Torch) -> Checks:
    if not shutil.which("nvidia-smi"):
        yield Check("driver", OK if torch.gpus else WARNING, "nvidia-smi is not on PATH")
        return
    version = machine.ask(["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]).split()[0]
    needed = versions.OLDEST_DRIVER.get(versions.release(torch.cuda)[0], 0)
    if versions.release(version)[0] < needed:
        fix = f"Update the driver to {needed} or later, or install a torch built with an older CUDA."
        yield Check("driver", BROKEN, f"{version} is too old for torch's CUDA {torch.cuda}", fix=fix)
    else:
        yield Check("driver", OK, version)


def _gpus(torch: Torch) -> Checks:
    if not torch.gpus and not os.environ.get("TORCH_CUDA_ARCH_LIST"):
        yield _problem("GPUs", "torch sees none, and TORCH_CUDA_ARCH_LIST is not set", "no-gpu-no-arch-list", WARNING)
    for name, capability in dict.fromkeys(map(tuple, torch.gpus)):
        arch = int(capability.replace(".", ""))
        if any(Target.named(each).serves(Target.named(f"sm_{arch}"), through_ptx=True) for each in torch.arches):
            yield Check("GPUs", OK, f"{name}, sm_{arch}")
        else:
            yield _problem(
                "GPUs", f"{name} is sm_{arch}, and torch has only {' '.join(torch.arches)}", "no-kernel-image"
            )


def _toolkits(torch: Torch) -> Checks:
    wanted = {"torch_cuda": str(torch.cuda), "wanted_cuda": str(torch.cuda)}
    if not (folders := machine.toolkits()):
        yield _problem("toolkit", "no nvcc was found", "cuda-toolkit-not-found", **wanted)
    for place, folder in enumerate(folders):
        name, status = ("other toolkit", WARNING) if place else ("toolkit", BROKEN)
        try:
            version = machine.nvcc_version(folder)
        except ProbeError as error:
            yield _problem(name, f"{folder}: {error}", "cuda-home-wrong", status, **wanted)
            continue
        detail = f"{version} in {folder}; torch's is {torch.cuda}"
        if place == 0 and versions.release(version)[0] != versions.release(torch.cuda)[0]:
            yield _problem(name, detail, "cuda-torch-mismatch", **wanted)
        else:
            yield Check(name, OK if version == torch.cuda else WARNING, detail)


def _chosen_nvcc() -> Path | None:
    return next((nvcc for nvcc in map(machine.nvcc_of, machine.toolkits()[:1]) if nvcc.is_file()), None)


def _architectures(torch: Torch) -> Checks:
    if nvcc := _chosen_nvcc():
        known = list(map(int, re.findall(r"compute_(\d+)", machine.ask([nvcc, "--list-gpu-arch"]))))
        asked = os.environ.get("TORCH_CUDA_ARCH_LIST") or " ".join(capability for _, capability in torch.gpus)
        for major, minor in dict.fromkeys(re.findall(r"(\d+)\.(\d)", asked)):
            if (arch := int(major + minor)) in known:
                yield Check("nvcc's targets", OK, f"it knows sm_{arch}")
            else:
                code = "arch-dropped-by-nvcc" if arch < min(known) else "arch-too-new-for-nvcc"
                facts = {"arch": str(arch), "dotted_arch": f"{major}.{minor}", "older_arch": f"{max(known) / 10}"}
                yield _problem("nvcc's targets", f"it does not know sm_{arch}", code, **facts)


def _try(command: Sequence[str | Path], name: str, source: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_text(source)
        machine.ask([*command, name], folder)


def _nvcc(torch: Torch) -> Checks:
    """torch gives nvcc the compiler in CC, though it checks the one in CXX."""
    if nvcc := _chosen_nvcc():
        host = ["-ccbin", os.environ["CC"]] if os.environ.get("CC") and not IS_WINDOWS else []
        command = [str(nvcc), *host, f"-std=c++{torch.standard}"]
        _try(
            [*command, "-c"],
            "probe.cu",
            f"#include <functional>\n{_standard_guard(torch)}__global__ void probe() {{}}\n",
        )
        yield Check(
            "nvcc", OK, f"compiles C++{torch.standard} with {host[-1] if host else 'the default host compiler'}"
        )
        _try([*command, "-M"], "probe.cu", "".join(f"#include <{header}>\n" for header in _USUAL_HEADERS))
        yield Check("nvcc", OK, f"finds {', '.join(_USUAL_HEADERS)}")


def _cudart(torch: Torch) -> Checks:
    if (nvcc := _chosen_nvcc()) and not IS_WINDOWS and shutil.which(os.environ.get("CXX", "c++")):
        folders = [f"-L{nvcc.parents[1] / name}" for name in ("lib64", "lib")]
        _try([os.environ.get("CXX", "c++"), "-shared", *folders, "-lcudart"], "probe.cpp", "")
        yield Check("linker", OK, "finds libcudart.so")


def _standard_guard(torch: Torch) -> str:
    needed = torch.least_cplusplus
    error = f"#error C++{needed // 100 % 100} or later compatible compiler is required"
    return f"#if !defined(_MSC_VER) && __cplusplus < {needed}L\n{error}\n#endif\n"


def _compiler(torch: Torch) -> Checks:
    if IS_WINDOWS:
        if not shutil.which("cl"):
            yield _problem("C++ compiler", "cl.exe is not on PATH", "host-compiler-missing")
        elif "VSCMD_ARG_TGT_ARCH" in os.environ and "DISTUTILS_USE_SDK" not in os.environ:
            yield _problem("C++ compiler", "DISTUTILS_USE_SDK is not set", "host-compiler-missing")
        else:
            _try(["cl", "/nologo", "/c", f"/std:c++{torch.standard}"], "probe.cpp", "#include <functional>\n")
            yield Check("C++ compiler", OK, f"MSVC compiles C++{torch.standard}")
        return
    try:
        cxx = machine.compiler(os.environ.get("CXX") or "c++")
    except ProbeError as error:
        yield _problem("C++ compiler", str(error), "host-compiler-missing")
        return
    try:
        _try([*cxx.command, "-c", f"-std=c++{torch.standard}"], "probe.cpp", _standard_guard(torch))
    except ProbeError:
        yield _problem(
            "C++ compiler", f"{cxx} cannot do the C++{torch.standard} that torch needs", "host-compiler-too-old"
        )
        return
    yield Check("C++ compiler", OK, f"{cxx} compiles C++{torch.standard}")
    if os.environ.get("CC") and (cc := machine.compiler(os.environ["CC"]))[1:] != cxx[1:]:
        yield Check("C++ compiler", WARNING, f"CC is {cc} and CXX is {cxx}", fix="Set both to the same compiler.")


def _python_headers(torch: Torch) -> Checks:
    if Path(torch.python_include, "Python.h").is_file():
        yield Check("Python.h", OK, f"in {torch.python_include}")
    else:
        python = "{}.{}".format(*sys.version_info)
        yield _problem("Python.h", f"not in {torch.python_include}", "python-dev-files-missing", python=python)


def _triton(torch: Torch) -> Checks:
    """torch.compile and a program's own Triton kernels need Triton's launcher. ninjaless's kernels do not."""
    if not importlib.util.find_spec("triton"):
        return
    has_compiler = IS_WINDOWS or machine.has_compiler_for_triton()  # triton-windows brings its own
    has_headers = Path(torch.python_include, "Python.h").is_file()
    lacks = ["a C compiler"] * (not has_compiler) + ["Python.h"] * (not has_headers)
    if any(getattr(finder, "name", None) == "triton" for finder in sys.meta_path):  # the patch, waiting for its import
        yield Check("Triton's launcher", OK, "ninjaless's, which builds nothing")
    elif lacks:
        detail = f"without {' and '.join(lacks)}, torch.compile and other packages' Triton kernels fail"
        has_spec = versions.release(torch.version) >= (2, 8)
        fix = "Use ninjaless's:\n    ninjaless provide triton" if has_spec else "From torch 2.8, ninjaless has its own."
        yield Check("Triton's launcher", WARNING, detail, fix=fix)
    else:
        yield Check("Triton's launcher", OK, "Triton's own, which it builds from C")


def _ninja() -> Checks:
    if shutil.which("ninja"):
        yield Check("ninja", OK, machine.ask(["ninja", "--version"]))
    else:
        yield _problem("ninja", "not on PATH", "ninja-missing")


def _memory() -> Checks:
    given = os.environ.get("MAX_JOBS", "")
    jobs = int(given) if given.isdecimal() and int(given) else machine.processors() + 2  # ninja's default
    detail = f"{machine.memory() / jobs / 2**30:.1f} GiB for each of {jobs} jobs"
    if jobs <= max(machine.memory() // machine.MEMORY_PER_JOB, 1):
        yield Check("memory", OK, detail)
    else:
        setting = f"{'set' if IS_WINDOWS else 'export'} MAX_JOBS={machine.jobs_that_fit()}"
        yield Check("memory", WARNING, detail, "out-of-memory", f"Large projects need more:\n    {setting}")


def _submodules(source: Path) -> Checks:
    for folder, is_empty in machine.submodules(source):
        if is_empty:
            yield _problem("submodules", f"{folder} is empty", "submodule-missing")
        else:
            yield Check("submodules", OK, f"{folder} is there")


_CUDA_CHECKS = (
    ("driver", _driver),
    ("GPUs", _gpus),
    ("Triton's launcher", _triton),
    ("toolkit", _toolkits),
    ("nvcc's targets", _architectures),
    ("nvcc", _nvcc),
    ("linker", _cudart),
)
