"""What a rule is, and the patterns and steps that several share. `patterns.py` has the language."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ninjaless.diagnose.versions import release

Condition = Callable[[Mapping[str, str]], bool]


class Sign(NamedTuple):
    """A pattern beside a line that it must match, as a tool really prints it.

    A sign of "low" confidence may also be a harmless warning, so it counts only in a log that shows nothing better.
    """

    pattern: str
    sample: str
    confidence: str = "high"


class Either(NamedTuple):
    """Steps that depend on what the log reveals."""

    when: Condition
    then: tuple[Step, ...]
    otherwise: tuple[Step, ...] = ()


Step = str | Either


class Rule(NamedTuple):
    """One cause of failure. Rules may share a code. A sentence that names an unknown `{fact}` is left out.

    A step of the fix may start with "Linux:" or "Windows:", and a command with "$ ".
    """

    code: str
    cause: tuple[str, ...]  # the first sentence that can be filled in
    fix: tuple[Step, ...]
    signs: tuple[Sign, ...]
    when: Condition = lambda _: True  # is given the log's facts, the sign's captures, and its "line"
    explains: tuple[str, ...] = ()  # codes that follow from this one, and so are left out beside it
    stops_torch: bool = False  # so that no stand-in would run either


def where(**expressions: str) -> Condition:
    """A condition on what a sign captured. Signs that capture no such thing pass."""
    return lambda facts: all(re.fullmatch(expressions[name], facts[name].replace("\\", "/"), re.I) for name in expressions.keys() & facts.keys())


def says(expression: str) -> Condition:
    """A condition on the line that a sign matched."""
    return lambda facts: bool(re.search(expression, facts.get("line", "").replace("\\", "/"), re.I))


def also_if_first_error_is_in(folders: str, sample: str, rule: Rule) -> tuple[Rule, Rule]:
    """The rule, and a weaker copy for any nvcc error in these folders, whose headers are known to compile."""
    sign = Sign("({number}): error: ", f"{sample}(90): error: expected an expression", "low")
    return rule, rule._replace(signs=(sign,), when=says(rf"/({folders})/\S*\(\d+\): error"))


def known(fact: str) -> Condition:
    return lambda facts: fact in facts


def older(fact: str, *version: int) -> Condition:
    return lambda facts: fact in facts and release(facts[fact]) < version


def missing_header(header: str) -> tuple[Sign, ...]:
    return (
        Sign("fatal error: {header}:", f"kernel.cu:1:10: fatal error: {header}: No such file or directory"),
        Sign("致命错误：{header}：", f"kernel.cu:1:10: 致命错误：{header}：没有那个文件或目录"),  # noqa: RUF001
        Sign("fatal error: '{header}' file not found", f"kernel.cpp:1:10: fatal error: '{header}' file not found"),
        Sign("c1083<:| :> *'{header}'<:| :> no such", f"kernel.cu(1): fatal error C1083: 无法打开包括文件: “{header}”: No such file or directory"),
        Sign("cannot open <source|include> file<:|> '{header}'", f'kernel.cu(1): catastrophic error: cannot open source file "{header}"'),
    )


def missing_library(library: str) -> tuple[Sign, ...]:
    return (
        Sign("<cannot find|找不到|not found for|unable to find library> -l{library}", f"/usr/bin/ld: cannot find -l{library}: No such file or directory"),
        Sign("lnk<1104|1181>*<:| >'{library}.lib", f"LINK : fatal error LNK1104: cannot open file '{library}.lib'"),
    )


def missing_shared_object(library: str) -> Sign:
    return Sign(" lib{library}: <cannot open shared object|无法打开共享对象>", f"ImportError: lib{library}: cannot open shared object file: No such file or directory")


def missing_module(module: str, confidence: str = "high") -> Sign:
    return Sign("no module named '{module}", f"ModuleNotFoundError: No module named '{module}'", confidence)


def missing_symbol(symbol: str, confidence: str = "high") -> Sign:
    return Sign("<undefined symbol:|symbol not found:|symbol not found in flat namespace> '{symbol}", f"ImportError: ops.so: undefined symbol: {symbol}", confidence)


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


def set_variable(name: str, value: str) -> tuple[str, ...]:
    return f'Linux: $ export {name}="{value}"', f'Windows: $ set "{name}={value}"'


def has_cuda_11(facts: Mapping[str, str]) -> bool:
    """Or an older one. torch was first built with CUDA 12 in 2.1."""
    return older("torch_cuda", 12)(facts) or older("torch", 2, 1)(facts)


_IN_VAIN = {
    "had_toolchain": "ninjaless's toolchain did not cure this. Look in the project's build files for a compiler or toolkit of its own.",
    "had_repairs": "ninjaless's repairs did not reach this.",
}


def build(benefit: str, otherwise: tuple[Step, ...] = (), tried: str = "had_toolchain") -> Either:
    """Offer `ninjaless build` if it can get an nvcc, unless the fact `tried` says that it made this log."""
    offer = (
        f"Linux: Put `ninjaless build` before your build command. It {benefit}:",
        "Linux: $ ninjaless build pip install .",
        Either(lambda facts: older("cuda", 12)(facts) and "torch_cuda" not in facts, ("Linux: That needs a torch built with CUDA 12 or later.",)),
    )
    for_good = f"Linux: The program builds this as it runs. Run this once; it {benefit}:", "Linux: $ ninjaless build --keep"
    fitting = Either(lambda facts: "builds_at_run_time" in facts and "runs_setup" not in facts, for_good, offer)
    return Either(known(tried), (_IN_VAIN[tried],), (Either(has_cuda_11, otherwise, (fitting,)),))


BUILD = build("sets up an nvcc and a compiler that match torch", ("Linux: With a torch built for CUDA 12 or later, ninjaless could fetch the toolchain. An older nvcc comes only from NVIDIA.",))
REPAIR = build("repairs this without editing the project", tried="had_repairs")
CUDA_ON_WINDOWS = (
    "Windows: Install the CUDA toolkit that matches `torch.version.cuda`, with its compiler, and point CUDA_HOME at it.",
    r'Windows: $ set "CUDA_HOME=C:\Program Files\NVIDIA GPU Computing Toolkit\CUDA\v{wanted_cuda}"',
)
CUDA_ON_LINUX = ("Linux: To use your own CUDA {torch_cuda} toolkit:", "Linux: $ export CUDA_HOME=/usr/local/cuda-{torch_cuda}")
TOOLKIT = (BUILD, *CUDA_ON_LINUX, *CUDA_ON_WINDOWS)
MSVC_PROMPT = (
    'Windows: Install Visual Studio\'s Build Tools with "Desktop development with C++". Then build in the "x64 Native '
    'Tools Command Prompt", after:',
    "Windows: $ set DISTUTILS_USE_SDK=1",
)
_AFRESH = "pip install --no-build-isolation --no-cache-dir --force-reinstall --no-deps ."
REBUILD = (
    "To build it against the torch that is installed, delete its build folder, and run this in its source:",
    Either(has_cuda_11, (f"$ {_AFRESH}",), (f"Linux: $ ninjaless build {_AFRESH}", f"Windows: $ {_AFRESH}")),
)
SHOW_TORCH = '$ python -c "import sys, torch; print(torch.__version__, torch.version.cuda, sys.version)"'
