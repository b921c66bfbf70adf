"""The GPU architectures that a project hard-codes, and those that it should be built for."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ninjaless.diagnose import versions
from ninjaless.diagnose.versions import Target

_OPTIONS = "-gencode|--generate-code|-arch|--gpu-architecture|-code|--gpu-code"
_NAME = re.compile(r"(?:sm|compute|lto)_\d+[af]?")


def listed(arch_list: str) -> list[Target]:
    """The targets that a value of TORCH_CUDA_ARCH_LIST names by number."""
    return [
        Target.named(f"{kind}_{major}{minor}")
        for major, minor, ptx in re.findall(r"(\d+)\.(\d[af]?)(\+PTX)?", arch_list)
        for kind in ("sm", "compute")[: 1 + bool(ptx)]
    ]


def are_named_in(flags: Iterable[str]) -> bool:
    return any(re.search(rf"(^|\s)({_OPTIONS})([=\s]|$)", flag) for flag in flags)


def split(flags: list[str]) -> tuple[list[Target], list[str]]:
    """nvcc's flags as targets and the rest. No target is known with `-arch=native`, or several flags in one."""
    targets, others, arch, codes, remaining = [], [], "", [], iter(flags)
    for flag in remaining:
        if not are_named_in([flag]):
            others.append(flag)
            continue
        whole = flag if re.search(r"\S[=\s]+\S", flag) else f"{flag} {next(remaining, '')}"
        option = re.fullmatch(rf"({_OPTIONS})[=\s]+(\S+)", whole.strip())
        if not (option and (names := _NAME.findall(option[2]))):
            return [], flags
        if "gen" in option[1]:
            targets += [Target(names[0], code) for code in names[1:]]
        elif "arch" in option[1]:
            arch = names[0]
        else:
            codes += names
    if arch:
        virtual = arch.replace("sm", "compute")
        targets += [Target(virtual, code) for code in codes or (arch, virtual)]
    return list(dict.fromkeys(targets)), others


def may_add(wanted: list[Target], given: list[Target]) -> list[Target]:
    """None older than all that the project names: for such a card its kernels may compile to nothing, silently."""
    return [each for each in wanted if any(not target.is_specific and target.number <= each.number for target in given)]


def mended(given: list[Target], wanted: list[Target], cuda: versions.Release, only_wanted: bool) -> list[Target]:
    """`given`, without the targets that nvcc refuses, and with the `wanted` ones that none of the rest serves."""
    usable = [target for target in given if target.compiles_with(cuda)]
    missing = [
        each
        for each in may_add(wanted, given)
        if each.compiles_with(cuda) and not any(target.serves(each, through_ptx=not only_wanted) for target in usable)
    ]
    kept = [target for target in usable if not only_wanted or any(target.serves(each, False) for each in wanted)]
    return kept + missing or usable or given


def described(targets: Iterable[Target]) -> str:
    return ", ".join(target.code for target in targets)
