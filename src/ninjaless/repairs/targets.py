"""The two places where a build names its GPUs: nvcc's flags, and TORCH_CUDA_ARCH_LIST, which setup.py may set."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ninjaless.diagnose import torch_probe, versions
from ninjaless.diagnose.versions import Target
from ninjaless.repairs import ARCH_LIST, architectures
from ninjaless.repairs.architectures import described
from ninjaless.repairs.settings import Settings


@dataclass
class Targets:
    torch_flags: Callable[[], list[str]]  # torch's reading of TORCH_CUDA_ARCH_LIST
    settings: Settings
    cuda: versions.Release

    def in_flags(self, flags: list[str]) -> list[str]:
        given, others = architectures.split(flags)
        if not given or not self.cuda or (targets := self._mended(given)) == given:
            return flags
        return others + [target.flag for target in targets]

    def from_environment(self, cflags: list[str] | None = None) -> list[str]:
        """Replaces torch's `_get_cuda_arch_flags`."""
        if architectures.are_named_in(cflags or ()):
            return []
        if mistaken := [flag for flag in cflags or () if "arch" in flag and "TORCH_EXTENSION_NAME" not in flag]:
            self.settings.say(f"repair: architectures are passed, though torch takes {mistaken[0]} for one")
        arch_list = os.environ.get(ARCH_LIST, "")
        if arch_list in ("", "native", self._arch_list):
            return self._flags_for(self._arch_list)
        # torch refuses numbers such as 3.0, but only it knows names such as Ampere.
        given = architectures.listed(arch_list) or architectures.split(self._flags_for(arch_list))[0]
        return [target.flag for target in self._mended(given, overwrites_list=True)]

    def _mended(self, given: list[Target], overwrites_list: bool = False) -> list[Target]:
        try:
            wanted = architectures.split(self._flags_for(self._arch_list))[0]
        except (ValueError, IndexError):  # torch does not know a card, or finds none for `native`
            wanted = architectures.listed(self._arch_list)
        is_own, is_plain = self.settings.is_own_list, not any(target.is_specific for target in given)
        if is_own and overwrites_list and is_plain and wanted and architectures.may_add(wanted, given) == wanted:
            targets = wanted
        else:
            targets = architectures.mended(given, wanted, self.cuda, only_wanted=is_own)
        if set(targets) != set(given):
            self.settings.say(f"repair: it is built for {described(targets)}, in place of {described(given)}")
        if left := [each for each in wanted if not each.is_ptx and not any(it.serves(each, True) for it in targets)]:
            self.settings.say(
                f"an extension for {described(given)} is not built for {described(left)}, which it may not suit"
            )
        return targets

    @functools.cached_property
    def _arch_list(self) -> str:
        """Computed on first use, since asking for the cards may start CUDA."""
        return self.settings.arch_list or versions.arch_list((card for _, card in torch_probe.gpus(torch)), self.cuda)

    def _flags_for(self, arch_list: str) -> list[str]:
        before = {ARCH_LIST: os.environ[ARCH_LIST]} if ARCH_LIST in os.environ else {}
        os.environ[ARCH_LIST] = arch_list
        try:
            return self.torch_flags()
        finally:
            os.environ.pop(ARCH_LIST, None)
            os.environ.update(before)
