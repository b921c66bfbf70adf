"""Hooks in `torch.utils.cpp_extension` that mend an old extension's build, and give it the toolchain that was kept.

The files that `ninjaless build` generates call `start` as Python starts. So keep that name, and import nothing heavy.
"""

from __future__ import annotations

import os
from importlib import import_module

from ninjaless.compat.patching import watch

VARIABLE = "_NINJALESS_BUILD"  # the settings that `build` gives the Pythons below it
ARCH_LIST = "TORCH_CUDA_ARCH_LIST"


def start(kept: str = "") -> None:
    """Use the settings of the `ninjaless build` that is running, or else `kept`, which `build --keep` stored."""
    building, arch_list = os.environ.get(VARIABLE), os.environ.get(ARCH_LIST, "")  # before a project can change it
    if settings := building or kept:
        watch("torch.utils.cpp_extension", lambda it: import_module(f"{__name__}.hooks").patch(it, settings, arch_list))
    if building:
        watch("torch.cuda", lambda it: import_module(f"{__name__}.absent_gpu").patch(it, building))
