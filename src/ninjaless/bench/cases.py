"""What a benchmark case is, and how one is measured."""

from __future__ import annotations

import functools
import gc
import importlib.metadata
import platform
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

import ninjaless
from ninjaless.bench import floors, timing

Call = Callable[[], Any]
Clock = Callable[[Call, torch.device], float]
_SAMPLED = 2**22  # elements of a result, at an odd stride
_PACKAGES = (
    *("triton", "triton-windows", "fastvideo-kernel", "natten", "gemlite", "optimum-quanto", "spconv-triton"),
    *("sageattention", "slangtorch", "cupy-cuda12x", "cupy-cuda13x"),
)


@dataclass(frozen=True)
class Peer:
    """Another way to do the job. `prepare` raises ModuleNotFoundError if it is not installed."""

    prepare: Callable[[], Call]
    same_result: bool = True  # if not, it does another job, and is only there for scale
    is_rival: bool = True  # if not, it is ninjaless itself in a slower way


@dataclass(frozen=True)
class Arranged:
    """A call whose result is laid out otherwise than ours. Arranging is not timed."""

    call: Call
    restore: Callable[[Any], torch.Tensor]
    setting: str = ""  # what tuning chose

    def __call__(self) -> Any:
        return self.call()


@dataclass(frozen=True)
class Trial:
    """A case with its inputs made."""

    ours: Call
    moved_bytes: int  # each input read once and each output written once
    operations: int
    peers: Mapping[str, Peer] = field(default_factory=dict)
    clock: Clock = timing.milliseconds
    bits: int = 16  # of the products' operands


@dataclass(frozen=True)
class HostTrial:
    """A case that times the CPU's work, by its own `clock`."""

    ours: Call
    clock: Clock
    peers: Mapping[str, Peer] = field(default_factory=dict)


@dataclass(frozen=True)
class ModelTrial:
    """A whole model, in wall time and peak memory. Each version is built, measured and freed in turn."""

    prepare: Callable[[], Call]
    peers: Mapping[str, Peer]


@dataclass(frozen=True)
class Case:
    name: str
    description: str
    build: Callable[[torch.device], Trial | HostTrial | ModelTrial]


def on_paths(call: Call, *paths: str) -> dict[str, Peer]:
    """ninjaless itself, forced onto slower paths."""
    names = {"triton": "portable kernel", "torch": "PyTorch path"}

    def forced(path: str) -> Call:
        on_path = ninjaless.force_path(path)(call)
        return replace(call, call=on_path) if isinstance(call, Arranged) else on_path

    return {names[path]: Peer(functools.partial(forced, path), is_rival=False) for path in paths}


def times(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes))


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float(torch.dist(actual.float(), expected.float()) / torch.linalg.vector_norm(expected.float()))


def _sample(call: Call) -> torch.Tensor:
    """Of its result, on the host, so that it adds to nobody's peak memory."""
    result = call.restore(call()) if isinstance(call, Arranged) else call()
    return result.detach().flatten()[:: result.numel() // _SAMPLED | 1].float().cpu()


def measure(
    case: Case, device: torch.device, report: Callable[[str], None], only_rivals: bool = False
) -> dict[str, Any]:
    report(case.name)
    torch.manual_seed(0)
    trial, samples = case.build(device), []

    def cost(prepare: Callable[[], Call], same_result: bool = True) -> dict[str, Any]:
        torch.manual_seed(1)  # each version of a model draws the same weights
        call = prepare()
        found: dict[str, Any] = {"setting": call.setting} if isinstance(call, Arranged) and call.setting else {}
        if same_result and not isinstance(trial, HostTrial):
            samples.append(_sample(call))
            found |= {"difference": relative_error(samples[-1], samples[0])} if samples[1:] else {}
        if not isinstance(trial, ModelTrial):
            return {"ms": trial.clock(call.call if isinstance(call, Arranged) else call, device), **found}
        time = timing.wall_milliseconds(call, device)
        gc.collect()  # or an earlier model's garbage would count against this one
        peak = timing.peak_bytes(call)
        del call
        gc.collect()  # what is left, such as cuBLAS's workspace, would count against whoever ran first
        return {"ms": time, "peak_bytes": peak - torch.cuda.memory_allocated(), **found}

    ours = trial.prepare if isinstance(trial, ModelTrial) else lambda: trial.ours
    figures: dict[str, Any] = {"case": case.name, "description": case.description, **cost(ours)}
    if isinstance(trial, Trial):
        with torch.autograd.set_multithreading_enabled(False):  # or a backward pass would not hear the question
            path = ninjaless.which_path(trial.ours).path
        figures |= {
            "path": path,
            "copy_ms": trial.moved_bytes / floors.bytes_per_millisecond(device),
            "matrix_ms": trial.operations / floors.operations_per_millisecond(device, trial.bits),
            "operations": trial.operations,
        }
    figures["peers"] = {}
    for name, peer in trial.peers.items():
        if only_rivals and not peer.is_rival:
            continue
        report(f"{case.name}: {name}")
        try:
            figures["peers"][name] = cost(peer.prepare, peer.same_result)
        except ModuleNotFoundError as error:
            figures["peers"][name] = {"skipped": f"{error.name} is not installed"}
        except Exception as error:  # a peer that cannot build is the reason this package exists
            first_line = next(iter(str(error).strip().splitlines()), "")
            figures["peers"][name] = {"skipped": f"{type(error).__name__}: {first_line[:200]}"}
    return figures


def machine(device: torch.device) -> dict[str, Any]:
    versions = {
        "python": platform.python_version(),
        "ninjaless": ninjaless.__version__,
        "torch": str(torch.__version__),
    }
    for name in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return {"card": card, "cuda": torch.version.cuda, "versions": versions}
