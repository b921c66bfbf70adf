"""Keeping the installed torch, Triton and NVIDIA wheels, whatever a project pins."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from packaging.specifiers import SpecifierSet

from ninjaless.install import dependencies
from ninjaless.install.lines import Line

# One package, under several names.
TRITONS = (
    *("triton", "triton-windows", "triton-nightly", "triton-rocm", "triton-xpu"),
    *("pytorch-triton", "pytorch-triton-rocm", "pytorch-triton-xpu"),
)
# Of the nvidia- packages, these are CUDA's libraries. Others, such as nvidia-ml-py, have nothing to do with torch.
_HELD = re.compile(
    f"torch|{'|'.join(TRITONS)}|cuda-toolkit"
    r"|nvidia-(cuda-.+|cu(blas|dnn|fft|file|rand|solver|sparse|sparselt)|nccl|nvjitlink|nvshmem|nvtx)(-cu\d+)?"
)
COMPANIONS = ("torchvision", "torchaudio", "xformers")  # each release of these is built for one of torch
FLAG = "--change-torch"


def held(installed: Mapping[str, str]) -> dict[str, str]:
    """The installed packages that must stay, with their versions. Triton is listed under each of its names."""
    kept = {name: version for name, version in installed.items() if _HELD.fullmatch(name)}
    triton = next((kept[name] for name in TRITONS if name in kept), None)
    return (dict.fromkeys(TRITONS, triton) if triton else {}) | kept


def vital(installed: Mapping[str, str], kept: Mapping[str, str]) -> list[Line]:
    """What ninjaless and a held torch require, and have. pip may change those only within these bounds."""
    lines = [*(dependencies.of_installed("torch") if kept else ()), *dependencies.of_installed("ninjaless")]
    return [line for line in lines if line.is_met_by(installed) and not _HELD.fullmatch(line.name)]


def clash(line: Line, kept: Mapping[str, str]) -> str | None:
    """A note, if it must be left out: a library's wheels for CUDA 12 and 13 install into one folder."""
    library, has_suffix = re.subn(r"-cu\d+$", "", line.name)
    twins = (each for each in kept if has_suffix and each != line.name and re.fullmatch(rf"{library}-cu\d+", each))
    return next((f"{line} is left out, since it would overwrite {twin}" for twin in twins), None)


def apply(lines: Sequence[Line], kept: Mapping[str, str], needs: Sequence[Line] = ()) -> tuple[list[Line], list[str]]:
    """The lines that are left for pip, and a note on each that is overruled. `needs` are the `vital` ones."""

    def is_overruled(line: Line) -> bool:
        return bool(line.url) or not line.is_met_by(kept)

    pins = [line for line in lines if line.name == "torch" and "torch" in kept and "==" in str(line.specifier)]
    other_torch = next(filter(is_overruled, pins), None)
    follows_torch = "torch" in kept and bool(other_torch or not pins)
    left, notes = [], []
    for line in lines:
        if line.name in kept:
            if is_overruled(line):
                notes.append(f"{line.name} stays at {kept[line.name]}, though {line.origin} asks for {line}")
        elif note := clash(line, kept):
            notes.append(note)
        elif need := next((each for each in needs if _pins_outside(line, each)), None):
            notes.append(f"{line} is left out, since {need.origin} requires {need}")
        elif other_torch and _HELD.fullmatch(line.name):
            notes.append(f"{line} is left out, since it belongs to the torch that {other_torch.origin} asks for")
        elif follows_torch and line.name in COMPANIONS and _has_a_ceiling(line) and not line.options:
            notes.append(f"{line.name} is the release for torch {kept['torch']}, though {line.origin} asks for {line}")
            left.append(line._replace(specifier=SpecifierSet(), url=""))
        else:
            left.append(line)
    return left, notes


def _pins_outside(line: Line, need: Line) -> bool:
    pins = [each.version for each in line.specifier if each.operator == "==" and "*" not in each.version]
    return line.name == need.name and not all(map(need.allows, pins))


def _has_a_ceiling(line: Line) -> bool:
    return bool(line.url) or any(each.operator not in (">", ">=", "!=") for each in line.specifier)
