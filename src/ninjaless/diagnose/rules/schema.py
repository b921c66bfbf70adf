"""What a rule is, and the patterns and steps that several share. `patterns.py` has the language."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple


class Sign(NamedTuple):
    """A pattern beside a line that it must match, as a tool really prints it.

    A sign of "low" confidence may also be a harmless warning, so it counts only in a log that shows nothing better.
    """

    pattern: str
    sample: str
    confidence: str = "high"


class Rule(NamedTuple):
    """Rules may share a code. A sentence that names an unknown `{fact}` is left out.

    A step of the fix may start with "Linux:" or "Windows:", and a command with "$ ".
    """

    code: str
    cause: tuple[str, ...]  # the first sentence that can be filled in
    fix: tuple[str, ...]
    signs: tuple[Sign, ...]
    when: Callable[[Mapping[str, str]], bool] = lambda _: True
    explains: tuple[str, ...] = ()  # codes that follow from this one


def where(**expressions: str) -> Callable[[Mapping[str, str]], bool]:
    """A condition on what a sign captured. Signs that capture no such thing pass."""
    return lambda facts: all(re.fullmatch(expressions[name], facts[name].replace("\\", "/"), re.I) for name in expressions.keys() & facts.keys())


def missing_header(header: str) -> tuple[Sign, ...]:
    return (
        Sign("fatal error: {header}:", f"kernel.cu:1:10: fatal error: {header}: No such file or directory"),
        Sign("致命错误：{header}：", f"kernel.cu:1:10: 致命错误：{header}：没有那个文件或目录"),  # noqa: RUF001
        Sign("fatal error: '{header}' file not found", f"kernel.cpp:1:10: fatal error: '{header}' file not found"),
        Sign("c1083<:| :> *<:| :> '{header}'<:| :> no such", f"kernel.cu(1): fatal error C1083: 无法打开包括文件: “{header}”: No such file or directory"),
        Sign("cannot open <source|include> file<:|> '{header}'", f'kernel.cu(1): catastrophic error: cannot open source file "{header}"'),
    )


def missing_library(library: str) -> tuple[Sign, ...]:
    return (
        Sign("<cannot find|找不到|not found for|unable to find library> -l{library}", f"/usr/bin/ld: cannot find -l{library}: No such file or directory"),
        Sign("lnk<1104|1181>*<:| >'{library}.lib", f"LINK : fatal error LNK1104: cannot open file '{library}.lib'"),
    )


def missing_shared_object(library: str) -> Sign:
    return Sign(" lib{library}: <cannot open shared object|无法打开共享对象>", f"ImportError: lib{library}: cannot open shared object file: No such file or directory")


def undefined(name: str) -> tuple[Sign, ...]:
    return (
        Sign("error: identifier '{name}' is undefined", f'kernel.cu(9): error: identifier "{name}" is undefined'),
        Sign("error: '{name}' <was not declared|does not name a type|has not been declared>", f"ops.cpp:9:3: error: ‘{name}’ was not declared in this scope"),  # noqa: RUF001
        Sign("error: use of undeclared identifier '{name}'", f"ops.cpp:9:3: error: use of undeclared identifier '{name}'"),
        Sign("error c<3861|2065>: '{name}':", f"ops.cpp(9): error C3861: '{name}': identifier not found"),
    )


def not_in_std(name: str) -> tuple[Sign, ...]:
    return (
        Sign("error: namespace 'std' has no member '{name}'", f'types.cuh(123): error: namespace "std" has no member "{name}"'),
        Sign("error<| c2039>: '{name}'<:|> <is not a member of|in namespace> 'std'", f"ops.cpp:9:8: error: '{name}' is not a member of 'std'"),
    )


BUILD = (
    "Linux: Put `ninjaless build` before your build command. It sets up an nvcc and a compiler that match torch:",
    "Linux: $ ninjaless build pip install .",
)
CUDA_ON_WINDOWS = (
    "Windows: Install the CUDA toolkit that matches `torch.version.cuda`, with its compiler, and point CUDA_HOME at it.",
    r'Windows: $ set "CUDA_HOME=C:\Program Files\NVIDIA GPU Computing Toolkit\CUDA\v{wanted_cuda}"',
)
CUDA_ON_LINUX = ("Linux: Or, if CUDA {torch_cuda} is installed:", "Linux: $ export CUDA_HOME=/usr/local/cuda-{torch_cuda}")
TOOLKIT = (*BUILD, *CUDA_ON_LINUX, *CUDA_ON_WINDOWS)
MSVC_PROMPT = (
    'Windows: Install Visual Studio\'s Build Tools with "Desktop development with C++". Then build in the "x64 Native '
    'Tools Command Prompt", after:',
    "Windows: $ set DISTUTILS_USE_SDK=1",
)
REBUILD = (
    "Delete the project's build folder, and build it again against the torch that is installed:",
    "$ pip install --no-build-isolation --no-cache-dir --force-reinstall --no-deps .",
)
