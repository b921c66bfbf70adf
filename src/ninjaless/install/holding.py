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
COMPANIONS = ("torchvision", "torchaudio", "xformers")  # each release of these is built for one of torch
FLAG = "--change-torch"


def held(installed: Mapping[str, str]) -> dict[str, str]:
    return {name: version for name, version in installed.items() if _HELD.fullmatch(name)}


def apply(lines: Sequence[Line], kept: Mapping[str, str]) -> tuple[list[Line], list[str]]:
    """The lines that are left for pip, and a note on each that is overruled."""
    if "torch" not in kept:
        return [line for line in lines if line.name not in kept], []
    pins = [line for line in lines if line.name == "torch" and "==" in str(line.specifier)]
    is_same_torch = bool(pins) and not any(_overruled(line, kept) for line in pins)
    left, notes = [], []
    for line in lines:
        if line.name in kept:
            notes += [f"{line.name} stays at {kept[line.name]}, though {line.origin} asks for {line}"] * _overruled(
                line, kept
            )
        elif _HELD.fullmatch(line.name) and not is_same_torch and any(_overruled(each, kept) for each in pins):
            notes.append(f"{line} is left out, since it belongs to the torch that {pins[0].origin} asks for")
        elif line.name in COMPANIONS and (line.specifier or line.url) and not (is_same_torch or line.options):
            notes.append(f"{line.name} is the release for torch {kept['torch']}, though {line.origin} asks for {line}")
            left.append(line._replace(specifier=SpecifierSet(), url=""))
        else:
            left.append(line)
    return left, notes


def _overruled(line: Line, kept: Mapping[str, str]) -> bool:
    return bool(line.url) or not line.specifier.contains(kept[line.name], prereleases=True)
