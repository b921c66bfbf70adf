"""The time to a first result with empty caches, each in a process of its own: `python -m` this module, with a name."""

from __future__ import annotations

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable

import torch

from ninjaless import sparse
from ninjaless.bench import attention, quant, scans, sparse_models, timing
from ninjaless.bench.cases import Call, Case, HostTrial
from ninjaless.bench.sparse_peers import Ours
from ninjaless.runtime import cache


def _linear(rows: int, device: torch.device) -> Call:
    layer = quant.layer_of("int4", None, (8192, 8192), device, torch.bfloat16)
    return functools.partial(layer, torch.randn(rows, 8192, device=device, dtype=torch.bfloat16))


def _convolution(device: torch.device) -> Call:
    cells = scans.voxelized(scans.simulated_sweep(), 4, device).cells
    x = sparse.SparseTensor(torch.randn(len(cells), 64, device=device, dtype=torch.float16), cells)
    return torch.no_grad()(functools.partial(sparse.Conv3d(64, 64).to(device, torch.float16), x))


_CALLS: dict[str, tuple[str, Callable[[torch.device], Call]]] = {
    "attention": (
        "sta-hunyuan",
        lambda device: functools.partial(attention.sliding_tiles(attention.HUNYUAN), *attention.hunyuan_inputs(device)),
    ),
    "decode": ("an int4 layer on one row", functools.partial(_linear, 1)),
    "prefill": ("an int4 layer on 4096 rows", functools.partial(_linear, 4096)),
    "convolution": ("a sparse layer, with its map", _convolution),
    "minkunet": (
        "a MinkUNet training step",
        lambda device: sparse_models.step(True, Ours(), scans.voxelized(scans.simulated_sweep(), 4, device)),
    ),
}


def _in_a_new_process(name: str) -> float:
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {cache.VARIABLE: empty, "CUDA_CACHE_PATH": empty}  # NVRTC has a cache too
        return float(subprocess.check_output([sys.executable, "-m", __name__, name], env=environment))


def _trial(name: str, _: torch.device) -> HostTrial:
    torch.cuda.empty_cache()  # the new process cannot use what earlier cases left reserved
    return HostTrial(functools.partial(_in_a_new_process, name), lambda timed, _: timed())


def cases() -> list[Case]:
    return [Case(f"first-{name}", about, functools.partial(_trial, name)) for name, (about, _) in _CALLS.items()]


if __name__ == "__main__":
    gpu = timing.default_device()
    print(timing.once(_CALLS[sys.argv[1]][1](gpu), gpu))
