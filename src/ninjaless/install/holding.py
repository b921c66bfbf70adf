"""Keeping the installed torch, Triton and NVIDIA wheels, whatever a project pins."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from packaging.specifiers import SpecifierSet

from ninjaless.install.lines import Line

# Of the nvidia- packages, these are CUDA's libraries. Others, such as nvidia-ml-py, have nothing to do with torch.
_HELD = re.compile(
    r"torch|(pytorch-)?triton(-windows)?|cuda-toolkit"
    r"|nvidia-(cuda-.+|cu(blas|dnn|fft|file|rand|solver|sparse|sparselt)|nccl|nvjitlink|nvshmem|nvtx)(-cu\d+)?"
)
TRITONS = "triton", "triton-windows", "pytorch-triton"  # one package, under three names
COMPANIONS = ("torchvision", "torchaudio", "xformers")  # each release of these is built for one of torch
FLAG = "--change-torch"


def held(installed: Mapping[str, str]) -> dict[str, str]:
    """Their versions. Triton's stands under each of its names."""
    kept = {name: version for name, version in installed.items() if _HELD.fullmatch(name)}
    triton = next((kept[name] for name in TRITONS if name in kept), None)
    return (dict.fromkeys(TRITONS, triton) if triton else {}) | kept


def clash(line: Line, kept: Mapping[str, str]) -> str | None:
    """A note, if it must be left out: a library's wheels for CUDA 12 and 13 install into one folder."""
    library, has_suffix = re.subn(r"-cu\d+$", "", line.name)
    twins = (each for each in kept if has_suffix and each != line.name and re.fullmatch(rf"{library}-cu\d+", each))
    return next((f"{line} is left out, since it would overwrite {twin}" for twin in twins), None)


def apply(lines: Sequence[Line], kept: Mapping[str, str]) -> tuple[list[Line], list[str]]:
    """The lines that are left for pip, and a note on each that is overruled."""

    def is_overruled(line: Line) -> bool:
        return bool(line.url) or not line.specifier.contains(kept[line.name], prereleases=True)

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
        elif other_torch and _HELD.fullmatch(line.name):
            notes.append(f"{line} is left out, since it belongs to the torch that {other_torch.origin} asks for")
        elif follows_torch and line.name in COMPANIONS and (line.specifier or line.url) and not line.options:
            notes.append(f"{line.name} is the release for torch {kept['torch']}, though {line.origin} asks for {line}")
            left.append(line._replace(specifier=SpecifierSet(), url=""))
        else:
            left.append(line)
    return left, notes
