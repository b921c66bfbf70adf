"""What a benchmark case is, and how one is measured."""

from __future__ import annotations

import importlib.metadata
import platform
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

import ninjaless
from ninjaless.bench import timing

Call = Callable[[], Any]
Clock = Callable[[Call, torch.device], float]


@dataclass(frozen=True)
class Peer:
    """Another way to do the job. `prepare` raises ModuleNotFoundError if it is not installed."""

    prepare: Callable[[], Call]
    same_result: bool = True


@dataclass(frozen=True)
class Trial:
    """A case with its inputs made."""

    ours: Call
    moved_bytes: int  # each input read once and each output written once
    operations: int
    peers: Mapping[str, Peer] = field(default_factory=dict)
    clock: Clock = timing.milliseconds


@dataclass(frozen=True)
class HostTrial:
    """A case that times the CPU's work, by its own `clock`."""

    ours: Call
    clock: Clock
    peers: Mapping[str, Peer] = field(default_factory=dict)
    reports_memory: bool = False


@dataclass(frozen=True)
class Case:
    name: str
    description: str
    build: Callable[[torch.device], Trial | HostTrial]


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float(torch.dist(actual.float(), expected.float()) / torch.linalg.vector_norm(expected.float()))


def measure(case: Case, device: torch.device, report: Callable[[str], None]) -> dict[str, Any]:
    report(case.name)
    torch.manual_seed(0)
    trial = case.build(device)

    def cost(call: Call) -> dict[str, float]:
        time = {"ms": trial.clock(call, device)}
        return time | ({"peak_bytes": timing.peak_bytes(call)} if getattr(trial, "reports_memory", False) else {})

    result = None if isinstance(trial, HostTrial) else trial.ours()
    figures: dict[str, Any] = {"case": case.name, "description": case.description, **cost(trial.ours)}
    if isinstance(trial, Trial):
        figures |= {
            "path": ninjaless.which_path(trial.ours).path,
            "copy_ms": timing.copy_milliseconds(trial.moved_bytes, device),
            "matrix_ms": trial.operations / timing.matrix_rate(device),
            "operations": trial.operations,
        }
    figures["peers"] = {}
    for name, peer in trial.peers.items():
        report(f"{case.name}: {name}")
        figures["peers"][name] = _measure_peer(peer, result, cost)
    return figures


def _measure_peer(peer: Peer, our_result: torch.Tensor | None, cost: Callable[[Call], Any]) -> dict[str, Any]:
    try:
        call = peer.prepare()
        agreement = {}
        if peer.same_result and our_result is not None:
            agreement["difference"] = relative_error(call(), our_result)
        return cost(call) | agreement
    except ModuleNotFoundError as error:
        return {"skipped": f"{error.name} is not installed"}
    except Exception as error:  # a peer that cannot build is the reason this package exists
        first_line = next(iter(str(error).strip().splitlines()), "")
        return {"skipped": f"{type(error).__name__}: {first_line[:200]}"}


def machine(device: torch.device) -> dict[str, Any]:
    versions = {
        "python": platform.python_version(),
        "ninjaless": ninjaless.__version__,
        "torch": str(torch.__version__),
    }
    installed = {
        distribution.name.replace("_", "-"): distribution for distribution in importlib.metadata.distributions()
    }
    for name in (
        "triton",
        "triton-windows",
        "fastvideo-kernel",
        "natten",
        "gemlite",
        "spconv-triton",
        "slangtorch",
        "cupy-cuda12x",
        "cupy-cuda13x",
    ):
        if name in installed:
            versions[name] = installed[name].version
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return {"card": card, "cuda": torch.version.cuda, "versions": versions}
