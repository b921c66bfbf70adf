"""Which toolkits, compilers, drivers and GPUs go together. The compilers' limits are from `crt/host_config.h`."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

Release = tuple[int, ...]

_NEWEST_GCC = {(11, 0): 9, (11, 1): 10, (11, 4): 11, (12, 0): 12, (12, 4): 13, (12, 8): 14, (13, 0): 15, (13, 4): 16}
_FIRST_TOOLKIT = {75: "10.0", 80: "11.0", 86: "11.1", 87: "11.4", 89: "11.8", 90: "11.8", 100: "12.8", 101: "12.8"}
_FIRST_TOOLKIT |= {120: "12.8", 103: "12.9", 121: "12.9", 88: "13.0", 110: "13.0", 107: "13.5"}
OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}  # by the toolkit's major version
_TEGRA = {53, 62, 72, 87, 88, 101, 110}
# By the toolset's minor version: 14.40 has the compiler 19.40, and 14.50 is Visual Studio 2026's.
_FIRST_TOOLKIT_FOR_MSVC = {40: (12, 4), 50: (13, 2)}


def release(version: object, parts: int = 2) -> Release:
    return tuple(map(int, re.findall(r"\d+", str(version or ""))[:parts]))


def arch_list(capabilities: Iterable[str], cuda: Release) -> str:
    """TORCH_CUDA_ARCH_LIST for these cards, or for none. One that is newer than the toolkit runs an older one's PTX."""
    known = {arch for arch, first in _FIRST_TOOLKIT.items() if release(first) <= cuda}

    def entry(capability: str) -> str:
        card = int(capability.replace(".", ""))
        older = max((arch for arch in known if arch % 10 == 0 and arch < card and arch not in _TEGRA), default=0)
        return f"{older // 10}.0+PTX" if older and card not in known else capability

    return ";".join(sorted(set(map(entry, capabilities)), key=release)) or "8.0+PTX"


def newest_gcc(cuda: Release) -> int:
    return max((gcc for first, gcc in _NEWEST_GCC.items() if first <= cuda), default=8)


def first_toolkit_for(arch: int) -> str | None:
    return _FIRST_TOOLKIT.get(arch)


def runs_on(target: int, gpu: int) -> bool:
    """A cubin serves the later cards of its major version, except that Tegra cards share none with others."""
    return target == gpu or (gpu - gpu % 10 <= target < gpu and _TEGRA.isdisjoint((target, gpu)))


def first_toolkit_for_msvc(toolset: int) -> Release:
    return max((cuda for first, cuda in _FIRST_TOOLKIT_FOR_MSVC.items() if first <= toolset), default=())


def has_dropped(cuda: Release, arch: int) -> bool:
    return arch < {11: 35, 12: 50}.get(cuda[0], 75 if cuda[0] > 12 else 30) or (arch == 101 and cuda[0] > 12)


class Target(NamedTuple):
    """What nvcc is asked to build for."""

    arch: str  # what the source is compiled as, such as compute_90a
    code: str  # what is stored: a cubin (sm_90a) or PTX (compute_90a)

    @classmethod
    def named(cls, code: str) -> Target:
        return cls(code.replace("sm", "compute"), code)

    @property
    def number(self) -> int:
        return release(self.code)[0]

    @property
    def is_ptx(self) -> bool:
        return self.code.startswith("compute")

    @property
    def is_specific(self) -> bool:
        """Whether it may use instructions that later cards lack."""
        return self.arch.endswith(("a", "f"))

    @property
    def flag(self) -> str:
        return f"-gencode=arch={self.arch},code={self.code}"

    def compiles_with(self, cuda: Release) -> bool:
        is_dropped = has_dropped(cuda, release(self.arch)[0])
        return not is_dropped and release(first_toolkit_for(self.number)) <= cuda

    def serves(self, wanted: Target, through_ptx: bool) -> bool:
        """Whether it runs wherever `wanted` would. With `through_ptx`, the driver may compile it for that card."""
        if self.arch.endswith("a") or wanted.is_specific:
            return self.number == wanted.number and self.is_specific
        if self.is_ptx and not self.is_specific:
            return self.number <= wanted.number and (through_ptx or wanted.is_ptx)
        return not wanted.is_ptx and runs_on(self.number, wanted.number)
