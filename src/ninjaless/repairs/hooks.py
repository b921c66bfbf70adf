"""The patch to `torch.utils.cpp_extension`: its two ways to build get the kept toolchain, and the repairs."""

from __future__ import annotations

import functools
import inspect
import os
import re
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from ninjaless.diagnose import machine, torch_probe, versions
from ninjaless.repairs import sources
from ninjaless.repairs.language import HEADERS, Compilation
from ninjaless.repairs.settings import Settings
from ninjaless.repairs.targets import Targets

Flags = dict[str, list[str]]  # by compiler, as in `extra_compile_args`


def patch(module: Any, encoded: str, arch_list: str) -> None:
    """`arch_list` is TORCH_CUDA_ARCH_LIST as Python started."""
    settings = Settings.loads(encoded)
    if not settings.journal:
        settings = settings._replace(arch_list=arch_list, is_own_list=bool(arch_list))
        if not _use_kept_toolchain(module, settings):
            return
    if settings.repairs and not torch.version.hip:
        targets = Targets(module._get_cuda_arch_flags, settings, versions.release(torch.version.cuda))
        builds = _Builds(module, settings, targets)
        module._get_cuda_arch_flags = targets.from_environment
        module._jit_compile = builds.around_load(module._jit_compile)
        command = vars(module).get("_BUILD_EXTENSION_CLASS") or module.BuildExtension  # the public name is lazy
        command.build_extensions = builds.around_setup(command.build_extensions)


def _use_kept_toolchain(module: Any, settings: Settings) -> bool:
    needed = [settings.variables[name] for name in ("CUDACXX", "CXX") if name in settings.variables]
    gone = [path for path in (*needed, *settings.additions["PATH"].split(os.pathsep)) if not os.path.exists(path)]
    if gone or settings.torch != str(torch.__version__):
        reason = f"{gone[0]} is gone" if gone else f"it is for torch {settings.torch}, and this is {torch.__version__}"
        remedy = "run `ninjaless build --keep` again, or `ninjaless build --undo`"
        warnings.warn(f"the toolchain that ninjaless kept is not used, since {reason}; {remedy}", stacklevel=1)
        return False
    os.environ.update(settings.variables)
    os.environ.setdefault("MAX_JOBS", str(machine.jobs_that_fit()))
    for name, first in settings.additions.items():
        entries = [*first.split(os.pathsep), *filter(None, os.environ.get(name, "").split(os.pathsep))]
        os.environ[name] = os.pathsep.join(dict.fromkeys(entries))
    module.CUDA_HOME = settings.variables.get("CUDA_HOME", module.CUDA_HOME)
    return True


class _Builds:
    def __init__(self, module: Any, settings: Settings, targets: Targets) -> None:
        self._module, self._settings, self._targets = module, settings, targets

    def around_setup(self, build: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(build)
        def build_extensions(command: Any) -> None:
            for line in machine.submodule_warnings(Path.cwd()):
                self._settings.say(line)
            for each in command.extensions:
                given = each.extra_compile_args
                flags = given if isinstance(given, dict) else {"cxx": given, "nvcc": given}
                folders, macros = [*each.include_dirs, *command.include_dirs], [name for name, *_ in each.define_macros]
                mended, more_folders = self._mended(each.sources, flags, folders, macros)
                each.extra_compile_args = given if mended == flags else mended
                each.include_dirs = [*each.include_dirs, *more_folders]
            build(command)

        return build_extensions

    def around_load(self, build: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(build)
        def jit_compile(*args: Any, **kwargs: Any) -> Any:
            call = inspect.signature(build).bind(*args, **kwargs)
            given = call.arguments
            folders = list(given["extra_include_paths"] or ())
            flags = {"cxx": given["extra_cflags"], "nvcc": given["extra_cuda_cflags"]}
            flags, more_folders = self._mended(given["sources"], flags, folders, [])
            given.update(extra_cflags=flags["cxx"], extra_cuda_cflags=flags["nvcc"])
            given.update(extra_include_paths=folders + more_folders)
            return build(*call.args, **call.kwargs)

        return jit_compile

    def _mended(
        self, files: Iterable[Any], flags: Flags, folders: list[Any], macros: list[str]
    ) -> tuple[Flags, list[str]]:
        """New flags, and folders to add to the include path. The given lists may be shared, so they are copied."""
        root, mended, needs_headers = Path(torch.__path__[0]), dict(flags), False
        standard = torch_probe.least_cplusplus(root) // 100 % 100
        foreign = [root, *filter(None, [self._module.CUDA_HOME])]
        for compiler in ("cxx", "nvcc"):
            is_cuda, given = compiler == "nvcc", [str(flag) for flag in flags.get(compiler) or ()]
            if not (paths := [str(file) for file in files if self._module._is_cuda_file(str(file)) == is_cuda]):
                continue
            searched = [*map(str, folders), *(found[1] for flag in given if (found := re.match(r"[-/]I *(.+)", flag)))]
            own = [folder for folder in searched if not any(map(Path(folder).is_relative_to, foreign))]
            compilation = Compilation(sources.units(paths, own), given, is_cuda, macros)
            for repair in compilation.repair(standard, versions.release(torch.__version__), self._targets.cuda):
                self._settings.say(f"repair: {repair}")
            mended[compiler] = self._targets.in_flags(compilation.flags) if is_cuda else compilation.flags
            needs_headers |= compilation.needs_headers
        if "nvcc_dlink" in flags:
            mended["nvcc_dlink"] = self._targets.in_flags(flags["nvcc_dlink"])
        return mended, [str(HEADERS)] * needs_headers
