"""How long a one-line kernel takes to load and to launch."""

from __future__ import annotations

import functools
import importlib
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ninjaless import jit
from ninjaless.bench import timing
from ninjaless.bench.cases import Call, Case, HostTrial, Peer
from ninjaless.runtime import cache

Saxpy = Callable[[Tensor, Tensor], None]

_CUDA = """
extern "C" __global__ void saxpy(const float* x, float* y, float a, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}
"""
_HOST = """
void launch(torch::Tensor x, torch::Tensor y) {
    saxpy<<<1, 256>>>(x.data_ptr<float>(), y.data_ptr<float>(), 2, x.numel());
}
"""
_SLANG = """
[AutoPyBindCUDA] [CUDAKernel]
void saxpy(TensorView<float> x, TensorView<float> y, float a) {
    uint i = cudaBlockIdx().x * cudaBlockDim().x + cudaThreadIdx().x;
    if (i < y.size(0)) y[i] = y[i] + a * x[i];
}
"""


def cuda_saxpy(source: str = _CUDA) -> Saxpy:
    kernel = jit.cuda(source).saxpy
    return lambda x, y: kernel.over(len(x))(x, y, 2.0, len(x))


def slang_saxpy(path: Path | None = None) -> Saxpy:
    kernel = jit.slang(path or _saved(cache.folder(), _SLANG)).saxpy
    return lambda x, y: kernel.over(len(x))(x, y, 2.0)


def _saved(folder: Path, source: str) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "saxpy.slang").write_text(source)
    return folder / "saxpy.slang"


def _unseen(source: str) -> str:
    """With a name that no cache has met."""
    return (
        source.replace(" i ", f" i_{(name := uuid.uuid4().hex)} ")
        .replace("(i ", f"(i_{name} ")
        .replace("[i]", f"[i_{name}]")
    )


def _in_scratch(load: Callable[[Path], Any]) -> Call:
    def call() -> None:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            load(Path(folder))

    return call


def _load_inline() -> Call:
    from torch.utils.cpp_extension import load_inline

    declaration = "void launch(torch::Tensor x, torch::Tensor y);"
    return _in_scratch(
        lambda folder: load_inline(
            "saxpy", declaration, _unseen(_CUDA) + _HOST, functions="launch", build_directory=str(folder)
        )
    )


def _slangtorch() -> Call:
    load = importlib.import_module("slangtorch").loadModule
    if load.__module__.startswith("ninjaless"):
        raise RuntimeError("it is patched to call ninjaless")
    return _in_scratch(lambda folder: load(str(_saved(folder, _unseen(_SLANG)))))


def _cold_cuda(device: torch.device) -> HostTrial:
    x, y = torch.randn(2, 256, device=device)
    return HostTrial(lambda: cuda_saxpy(_unseen(_CUDA))(x, y), timing.once, {"load_inline": Peer(_load_inline)})


def _cold_slang(device: torch.device) -> HostTrial:
    x, y = torch.randn(2, 256, device=device)
    ours = _in_scratch(lambda folder: slang_saxpy(_saved(folder, _unseen(_SLANG)))(x, y))
    return HostTrial(ours, timing.once, {"slangtorch": Peer(_slangtorch)})


def _cached(load: Callable[[], Saxpy], device: torch.device) -> HostTrial:
    x, y = torch.randn(2, 256, device=device)
    load()
    return HostTrial(lambda: load()(x, y), timing.once)


def _launch(device: torch.device) -> HostTrial:
    module, (x, y) = jit.cuda(_CUDA), torch.randn(2, 256, device=device)

    def cupy() -> Call:
        library, numpy = importlib.import_module("cupy"), importlib.import_module("numpy")
        kernel = library.RawKernel(_CUDA, "saxpy")
        arguments = library.asarray(x), library.asarray(y), numpy.float32(2), numpy.int32(256)
        return lambda: kernel((1,), (256,), arguments)

    return HostTrial(lambda: module.saxpy[1, 256](x, y, 2.0, 256), timing.host_milliseconds, {"CuPy": Peer(cupy)})


def _triton_launch(device: torch.device) -> HostTrial:
    return importlib.import_module("ninjaless.bench.triton_launches").trial(device)  # imports Triton


def cases() -> list[Case]:
    return [
        Case("cuda-cold", "compile, load and launch a new source", _cold_cuda),
        Case("slang-cold", "compile, load and launch a new source", _cold_slang),
        Case("cuda-cached", "load from the disk cache, and launch", functools.partial(_cached, cuda_saxpy)),
        Case("slang-cached", "load from the disk cache, and launch", functools.partial(_cached, slang_saxpy)),
        Case("cuda-launch", "one launch, with its arguments checked", _launch),
        Case("triton-launch", "one launch of a Triton kernel, under the `triton` SPEC", _triton_launch),
    ]
