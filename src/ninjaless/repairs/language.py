"""Repairs to what one compiler is told, each made only where the flags or the sources show the need.

No repair defines a name that the project defines itself, so none changes what the code computes.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ninjaless.diagnose import versions
from ninjaless.diagnose.machine import IS_WINDOWS
from ninjaless.repairs.sources import File, Unit

HEADERS = Path(__file__).with_name("include")

_YEARS = {"98": 0, "03": 3, "0x": 11, "11": 11, "1y": 14, "14": 14, "1z": 17, "17": 17}
_STANDARD = re.compile(rf"(?:^|[-/]std[=: ])((c|gnu)\+\+({'|'.join(_YEARS)}))\b")  # alone, it follows `-std`
# Patterns of names, by header. <cmath> and <cstdlib> are absent, since they would change which `abs` a call means.
_TORCH_INCLUDES = {
    "cstdint": r"(std::)?u?int(\d+|ptr)_t|U?INT\d+_(MAX|MIN)|SIZE_MAX",
    "climits": r"U?(CHAR|SHRT|INT|L?LONG)_(MAX|MIN)|CHAR_BIT",
    "limits": r"std::numeric_limits",
    "stdexcept": r"std::(runtime_error|invalid_argument|logic_error|out_of_range)",
    "array": r"std::array",
    "functional": r"std::function",
    "memory": r"std::(unique|shared)_ptr",
    "optional": r"std::optional",
}
_STANDARD_HEADERS = _TORCH_INCLUDES | {"cfloat": r"(FLT|L?DBL)_(MAX|MIN|EPSILON)", "iostream": r"std::(cout|cerr)"}
_THRUST_HEADERS = {
    "thrust/execution_policy.h": r"thrust::device",
    "thrust/sort.h": r"thrust::(stable_)?sort(_by_key)?",
    "thrust/unique.h": r"thrust::unique(_by_key)?",
    "thrust/remove.h": r"thrust::remove(_if)?",
    "thrust/reduce.h": r"thrust::reduce(_by_key)?",
    "thrust/scan.h": r"thrust::(in|ex)clusive_scan",
    "thrust/extrema.h": r"thrust::(min|max)_element",
    "thrust/count.h": r"thrust::count(_if)?",
    "thrust/sequence.h": r"thrust::sequence",
    "thrust/tuple.h": r"thrust::(make_)?tuple",
    "thrust/pair.h": r"thrust::(make_)?pair",
}
_RENAMED = {  # each old name's replacement, and the header that declares it
    "AT_CHECK": ("TORCH_CHECK", ""),
    "AT_WARN": ("TORCH_WARN", ""),
    "THCCeilDiv": ("at::ceil_div", "ATen/ceil_div.h"),
    "THCRoundUp": ("at::round_up", "ATen/ceil_div.h"),
}
_TYPE_AS_VALUE = re.compile(r"(?<!device\(\))(?:\.|->)type\(\)\s*[,;)]")


@dataclass
class Compilation:
    """An extension's files for one compiler. Repairs change `flags`."""

    units: list[Unit]
    flags: list[str]
    is_cuda: bool
    macros: list[str]  # defined by other means than `flags`
    needs_headers: bool = field(default=False, init=False)  # those in HEADERS

    def repair(self, standard: int, torch: versions.Release, cuda: versions.Release) -> Iterator[str]:
        """Yields a sentence for each repair that it makes."""
        yield from self._raise_standard(standard)
        yield from self._include_standard_headers()
        yield from self._restore_names()
        yield from self._restore_thc()
        if torch >= (2, 6):
            yield from self._dispatch_on_type()
        if self.is_cuda and cuda >= (13,):
            yield from self._share_template_stubs()

    @functools.cached_property
    def _files(self) -> list[File]:
        return list({file.path: file for unit in self.units for file, _ in unit.files}.values())

    def _claims(self, names: str) -> bool:
        """Whether any file defines or tests for such a name. One is enough, since flags apply to all files."""
        return any(re.fullmatch(names, name) for file in self._files for name in file.claims)

    def _users(self, names: str) -> dict[Path, str]:
        """The files that use a name of this pattern, unless the project has its own."""
        pattern = re.compile(rf"(?<!\S)(?:{names})(?!\S)")
        users = {file.path: found[0] for file in self._files if (found := pattern.search(file.words))}
        defined = " ".join([*self.macros, *re.findall(r"(?:^|\s)[-/]D\s*(\w+)", " ".join(self.flags))])
        return {} if not users or pattern.search(defined) or self._claims(names) else users

    def _include_first(self, header: str) -> None:
        """By name and not by path, which might need quoting."""
        self.flags += [f"/FI{header}"] if IS_WINDOWS and not self.is_cuda else ["-include", header]

    def _raise_standard(self, least: int) -> Iterator[str]:
        for index, flag in enumerate(self.flags):
            if (found := _STANDARD.search(flag)) and _YEARS[found[3]] < least:
                self.flags[index] = flag.replace(found[1], raised := f"{found[2]}++{least}")
                yield f"{found[1]} is raised to {raised}, the oldest that this torch takes"

    def _include_standard_headers(self) -> Iterator[str]:
        if any(unit.source.suffix == ".c" for unit in self.units) or self._claims("_GLIBCXX_USE_CXX11_ABI"):
            return
        # A header that comes first would miss what a file sets for it, such as whether `half` has operators.
        takes_thrust = self.is_cuda and not self._claims(r"(__CUDA_NO|THRUST|CUB)_\w+")
        for header, names in (_STANDARD_HEADERS | (_THRUST_HEADERS if takes_thrust else {})).items():
            users = self._users(names)
            for file, included in (each for unit in self.units for each in unit.files):
                if file.path in users and not _has(included, header, users[file.path]):
                    self._include_first(header)
                    yield f"<{header}> is included, for {users[file.path]} in {file.path.name}"
                    break

    def _restore_names(self) -> Iterator[str]:
        for old, (new, header) in _RENAMED.items():
            if self._users(old):
                self.flags.append(f"-D{old}={new}")
                if header:
                    self._include_first(header)
                yield f"{old}, which torch removed, stands for {new}"

    def _restore_thc(self) -> Iterator[str]:
        ours = {f"THC/{header.name}" for header in (HEADERS / "THC").iterdir()}
        for header in sorted(ours & {name for unit in self.units for name in unit.outside_headers}):
            self.needs_headers = True
            yield f"<{header}>, which torch removed, is supplied in terms of ATen"

    def _dispatch_on_type(self) -> Iterator[str]:
        file = next((file for file in self._files if _TYPE_AS_VALUE.search(file.code)), None)
        if file and any("AT_DISPATCH_" in each.words for each in self._files):
            self.needs_headers = True
            self._include_first("ninjaless/dispatch.h")
            yield f"AT_DISPATCH takes .type() again, for {file.path.name}"

    def _share_template_stubs(self) -> Iterator[str]:
        if any("static-global-template-stub" in flag for flag in self.flags):
            return
        files = self._files
        aliases = [name for file in files for name in re.findall(r"#[ \t]*define[ \t]+(\w+) .*__global__", file.code)]
        marks = "|".join(["__global__", *aliases])
        declared_only = re.compile(rf"\btemplate\s*<[^;{{}}#]*?\b(?:{marks})\b[^;{{}}#]*\)\s*;")
        if file := next((file for file in files if declared_only.search(file.code)), None):
            self.flags.append("-static-global-template-stub=false")
            yield f"kernel templates link across files as before CUDA 13, for {file.path.name}"


def _has(included: frozenset[str], header: str, name: str) -> bool:
    has_c_form = f"{header[1:]}.h" in included and "::" not in name
    has_torch = header in _TORCH_INCLUDES and any(each.startswith(("torch/", "ATen/")) for each in included)
    return header in included or has_c_form or has_torch
