"""Launching a user's Triton kernel under the `triton` SPEC, beside Triton's own launcher, which it builds from C."""

import importlib
from typing import Any
from unittest import mock

import torch
import triton
import triton.language as tl

from ninjaless.bench import timing
from ninjaless.bench.cases import Call, HostTrial, Peer
from ninjaless.compat.triton import is_patched, launching, utils


def saxpy(x, y, a, count, BLOCK: tl.constexpr) -> None:  # type: ignore[no-untyped-def]  # Triton infers the types
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + place, tl.load(y + place, place < count) + a * tl.load(x + place, place < count), place < count)


def trial(device: torch.device) -> HostTrial:
    x, y = torch.randn(2, 256, device=device)
    stock = importlib.import_module("triton.backends.nvidia.driver")

    def launcher_of(driver: Any) -> Call:
        triton.runtime.driver.set_active(driver)
        kernel = triton.jit(saxpy)
        return lambda: kernel[1,](x, y, 2.0, 256, 256)

    def own() -> Call:
        if is_patched():
            raise RuntimeError("it is patched to call ninjaless")
        return launcher_of(stock.CudaDriver())

    with mock.patch.multiple(stock, CudaUtils=utils.Utils, CudaLauncher=launching.launcher):
        ours = launcher_of(stock.CudaDriver())
    return HostTrial(ours, timing.host_milliseconds, {"Triton's launcher": Peer(own)})
