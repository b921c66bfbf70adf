"""A toolchain that matches the installed torch: what to fetch, and the variables that make a build use it."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import platform
import re
import shutil
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

from ninjaless.diagnose import machine, versions
from ninjaless.diagnose.downloads import Download, conda_solver
from ninjaless.diagnose.machine import IS_WINDOWS, ProbeError, Torch

_NO_MSVC = (
    "MSVC cannot be fetched, and cl.exe is not on PATH. Install Visual Studio 2022's Build Tools with \"Desktop "
    'development with C++", then run this command in the "x64 Native Tools Command Prompt for VS 2022".'
)
_CONDA_GCC = 11  # the oldest that does C++20, so that its output asks the least of the system's libstdc++


class Toolchain:
    """The constructor only plans. Call `fetch` before running anything with `variables`."""

    def __init__(self, torch: Torch, root: Path) -> None:
        if os.pathsep in str(root):
            raise ValueError(
                f"the toolchain would go in {str(root)!r}, and PATH cannot hold a path with {os.pathsep!r}; "
                "set NINJALESS_CACHE to a folder without one"
            )
        self.torch, self._root, self._cuda = torch, root, versions.release(torch.cuda)
        self.downloads: list[Download] = []
        self.settings: dict[str, str] = {}
        self.notes: list[str] = []
        self._prefixes: dict[str, list[Path]] = {}  # of lists such as PATH
        self._links: dict[Path, Path] = {}
        self._own = root / ("links-" + hashlib.sha256(repr(torch).encode()).hexdigest()[:10])
        self._add_compiler()
        if self._cuda:
            self._add_toolkit()
            self._add_architectures()
        self._add_python()

    def _download(self, source: str, megabytes: int, *packages: str) -> Path:
        wanted = [conda_solver(self._root)] * (source != "PyPI") + [Download(source, packages, megabytes, self._root)]
        self.downloads += [each for each in wanted if each not in self.downloads]
        return wanted[-1].folder

    def _prepend(self, variable: str, *folders: Path) -> None:
        self._prefixes.setdefault(variable, []).extend(folders)

    def _add_compiler(self) -> None:
        if IS_WINDOWS:
            if not (compiler := shutil.which("cl")):
                raise ValueError(_NO_MSVC)
            self._check_msvc(compiler)
            self.settings["DISTUTILS_USE_SDK"] = "1"
        elif sys.platform == "linux":
            cc, cxx = self._fitting_system_gcc() or self._conda_gcc()
            self.settings |= {"CC": str(cc), "CXX": str(cxx)} | ({"CUDAHOSTCXX": str(cxx)} if self._cuda else {})

    def _check_msvc(self, compiler: str) -> None:
        """Its toolset's version is a folder in its path."""
        toolset = re.search(r"(?i)MSVC[\\/]14\.(\d+)", compiler)
        if toolset and self._cuda and self._cuda < (needed := versions.first_toolkit_for_msvc(int(toolset[1]))):
            older = "14.44" if self._cuda >= versions.first_toolkit_for_msvc(44) else "14.39"
            raise ValueError(
                f"MSVC 14.{toolset[1]} needs CUDA {needed[0]}.{needed[1]} or later, and torch is built with "
                f"{self.torch.cuda}. Install such a torch, or add the v{older} toolset in the Visual Studio installer "
                f"and select it: vcvars64.bat -vcvars_ver={older}"
            )

    def _fitting_system_gcc(self) -> tuple[Path, Path] | None:
        # From these releases on, glibc's declarations of some functions conflict with the toolkit's.
        if self._cuda and self._cuda < (13, 2) and _glibc() >= ((2, 41) if self._cuda < (13, 0) else (2, 42)):
            return None
        newest = versions.newest_gcc(self._cuda) if self._cuda else 99
        newest = min(newest, 11) if (12, 0) <= self._cuda < (12, 2) else newest  # these mishandle pybind11 with gcc 12
        numbered = [f"g++-{major}" for major in range(min(newest, 16), self.torch.oldest_gcc - 1, -1)]
        for name in filter(None, (os.environ.get("CXX"), "g++", *numbered)):
            with suppress(ProbeError):
                cxx = Path(shutil.which(name) or "missing").absolute()
                cc = cxx.with_name(re.sub(r"[gc]\+\+", "gcc", cxx.name))
                found = {machine.compiler(str(program))[1:] for program in (cc, cxx)}
                if len(found) == 1 and all(
                    family == "gcc" and self.torch.oldest_gcc <= major <= newest for family, major in found
                ):
                    return cc, cxx
        return None

    def _conda_gcc(self) -> tuple[Path, Path]:
        cpu = platform.machine()
        subdir, sysroot = "linux-64" if cpu == "x86_64" else f"linux-{cpu}", "2.28" if _glibc() >= (2, 28) else "2.17"
        prefix = self._download("conda-forge", 950, f"gxx_{subdir} {_CONDA_GCC}.*", f"sysroot_{subdir} {sysroot}.*")
        # Debian's pyconfig.h includes this folder, which a compiler with its own sysroot does not search.
        for folder in Path("/usr/include").glob(f"{cpu}-linux-gnu/python3*"):
            self._links[self._own / "include" / folder.parent.name / folder.name] = folder
        self._prepend("CPATH", self._own / "include")
        return prefix / "bin" / f"{cpu}-conda-linux-gnu-gcc", prefix / "bin" / f"{cpu}-conda-linux-gnu-g++"

    def _add_toolkit(self) -> None:
        version, wheels = self.torch.cuda, [Path(folder) for folder in self.torch.nvidia_folders]
        # torch's headers include those of cuBLAS, cuSPARSE and cuSOLVER. On Linux its own wheels have them.
        has_libraries = any((folder / "include" / "cusparse.h").exists() for folder in wheels)
        if self._cuda >= (13,):
            # The metapackage pins nvcc's parts to one release. nvcc itself does not, and a newer nvvm breaks it.
            extras = "nvcc,cccl,cudart" + ",cublas,cusparse,cusolver,curand" * (not has_libraries)
            home = (
                self._download("PyPI", 300 if has_libraries else 1800, f"cuda-toolkit[{extras}]=={version}.*")
                / "nvidia"
                / f"cu{self._cuda[0]}"
            )
            if not IS_WINDOWS:
                self._links[home / "lib" / "libcudart.so"] = home / "lib" / f"libcudart.so.{self._cuda[0]}"
        elif self._cuda >= (12,):
            packages = (
                f"cuda-version {version}.*",
                "cuda-nvcc-impl",
                "cuda-cudart-dev",
                "cuda-driver-dev" if not IS_WINDOWS else "cuda-cccl",
            )
            home = self._download(
                "conda-forge", 400 if has_libraries else 3000, *packages, *["cuda-libraries-dev"] * (not has_libraries)
            )
            if IS_WINDOWS:
                home /= "Library"
                self._prepend("LIB", home / "lib")  # torch searches only lib\x64
                self._prepend("INCLUDE", home / "include", home / "include" / "targets" / "x64")
            else:
                target = home / "targets" / f"{'sbsa' if platform.machine() == 'aarch64' else platform.machine()}-linux"
                self._prepend("CPATH", target / "include")
                self._prepend("LIBRARY_PATH", target / "lib", target / "lib" / "stubs")
        else:
            raise ValueError(
                f"torch {self.torch.version} is built with CUDA {version}, whose nvcc is on neither PyPI nor "
                "conda-forge; install a torch built with CUDA 12 or later, or NVIDIA's own toolkit"
            )
        for library in (path for folder in wheels for path in sorted(folder.glob("lib/lib*.so.*"))):
            self._links.setdefault(self._own / "lib" / f"{library.name.partition('.so')[0]}.so", library)
        self._prepend("PATH", home / "bin")
        for variable in ("INCLUDE" if IS_WINDOWS else "CPATH", "CMAKE_INCLUDE_PATH"):
            self._prepend(variable, *(folder / "include" for folder in wheels))
        for variable in ("LIBRARY_PATH", "CMAKE_LIBRARY_PATH"):
            self._prepend(variable, *[self._own / "lib"] * bool(wheels))
        self.settings |= dict.fromkeys(("CUDA_HOME", "CUDA_PATH", "CUDAToolkit_ROOT"), str(home))
        self.settings |= {"CUDACXX": str(machine.nvcc_of(home)), "FORCE_CUDA": "1"}

    def _add_architectures(self) -> None:
        if not (arches := os.environ.get("TORCH_CUDA_ARCH_LIST")):
            arches = versions.arch_list((capability for _, capability in self.torch.gpus), self._cuda)
            if not self.torch.gpus:
                self.notes.append(
                    "No GPU is visible, so this builds for sm_80 and, through PTX, later ones. "
                    "Set TORCH_CUDA_ARCH_LIST to choose."
                )
        numbers = ";".join(major + minor for major, minor in re.findall(r"(\d+)\.(\d[af]?)", arches))
        self.settings |= {"TORCH_CUDA_ARCH_LIST": arches} | ({"CUDAARCHS": numbers} if numbers else {})

    def _add_python(self) -> None:
        """The build runs in this environment, where torch is, and not in an isolated one."""
        self._prepend("PATH", Path(sysconfig.get_path("scripts")), self._download("PyPI", 1, "ninja") / "bin")
        if missing := [name for name in ("setuptools", "wheel") if not importlib.util.find_spec(name)]:
            self._prepend("PYTHONPATH", self._download("PyPI", 10, *missing))
            if sys.flags.ignore_environment:  # as in an embedded Python, such as ComfyUI's
                self.notes.append(
                    "This Python ignores PYTHONPATH. If the build needs them, first run: "
                    f'"{sys.executable}" -m pip install {" ".join(missing)}'
                )
        given = os.environ.get("MAX_JOBS", "")
        jobs = given if given.isdecimal() else str(machine.jobs_that_fit())
        # Despite its name, PIP_NO_BUILD_ISOLATION says whether to isolate, so "0" turns isolation off.
        self.settings |= {
            "MAX_JOBS": jobs,
            "CMAKE_BUILD_PARALLEL_LEVEL": jobs,
            "PIP_NO_BUILD_ISOLATION": "0",
            "UV_NO_BUILD_ISOLATION": "1",
        }

    @property
    def additions(self) -> dict[str, str]:
        """What goes in front of variables that are lists."""
        return {name: os.pathsep.join(map(str, folders)) for name, folders in self._prefixes.items() if folders}

    @property
    def variables(self) -> dict[str, str]:
        lists = {
            name: os.pathsep.join(filter(None, (value, os.environ.get(name)))) for name, value in self.additions.items()
        }
        return {**os.environ, **self.settings, **lists}

    def fetch(self) -> None:
        for download in self.downloads:
            download.fetch()
        for link, target in self._links.items():
            link.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                link.symlink_to(target)


def _glibc() -> versions.Release:
    return versions.release(platform.libc_ver()[1])
