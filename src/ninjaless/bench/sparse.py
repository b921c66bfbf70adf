"""The sparse convolution cases: float16, on copies of a scan in 5 cm voxels. Times are wall times with a sync."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from ninjaless.bench import scans, sparse_models, timing
from ninjaless.bench.cases import Arranged, Call, Case, ModelTrial, Peer, Trial, on_paths
from ninjaless.bench.scans import Scan
from ninjaless.bench.sparse_peers import Ours, SpconvTriton

_COPIES, _MANY_COPIES = 4, 18


def _beside_peers(work: Callable[[Ours], Call], moved_bytes: int, operations: int) -> Trial:
    torch.manual_seed(1)  # as before each peer
    ours = work(Ours())
    peers = {"spconv-triton": Peer(lambda: work(SpconvTriton())), **on_paths(ours, "torch")}
    return Trial(ours, moved_bytes, operations, peers, timing.wall_milliseconds)


def _map(scan: Scan) -> Trial:
    def work(library: Ours) -> Call:
        return Arranged(lambda: library.build_map(scan), library.neighbors_in)

    return _beside_peers(work, 4 * (4 + 27) * len(scan.cells), 0)


def _layer(channels: int, training: bool, scan: Scan) -> Trial:
    features = torch.randn(len(scan.cells), channels, dtype=torch.float16, device=scan.cells.device)

    def work(library: Ours) -> Call:
        layer = library.submanifold(channels, channels, "same").to(features).train(training)
        x = library.replaced(layer(library.tensor(features, scan)), features.requires_grad_(training))  # it has the map
        if not training:
            return torch.no_grad()(lambda: layer(x).features)
        return lambda: torch.autograd.grad(layer(x).features, [features, *layer.parameters()], features)[0]

    pairs, products = int((Ours().build_map(scan).neighbors >= 0).sum()), 3 if training else 1
    return _beside_peers(work, products * (2 * features.nbytes + 4 * pairs), products * 2 * pairs * channels**2)


def _network(training: bool, scan: Scan) -> ModelTrial:
    step = functools.partial(sparse_models.step, training, scan=scan)
    return ModelTrial(lambda: step(Ours()), {"spconv-triton": Peer(lambda: step(SpconvTriton()))})


def _case(name: str, about: str, trial: Callable[[Scan], Any], file: Path | None, copies: int) -> Case:
    points = functools.partial(torch.clone, scans.read_scan(file)) if file else scans.simulated_sweep
    source = f"{copies} copies of {file.name if file else 'a simulated sweep'}"
    return Case(name, f"{about}; {source}", lambda device: trial(scans.voxelized(points(), copies, device)))


def _layer_cases(prefix: str, widths: Sequence[int], file: Path | None, copies: int) -> list[Case]:
    return [
        _case(
            f"{prefix}-conv{channels}{'-train' * training}",
            f"a 3x3x3 submanifold layer of {channels} channels, on a built map",
            functools.partial(_layer, channels, training),
            file,
            copies,
        )
        for training in (False, True)
        for channels in widths
    ]


def cases(file: Path | None = None) -> list[Case]:
    network, inference = "a whole network, with fresh maps", functools.partial(_network, False)
    return [
        _case("sparse-map", "the map of a 3x3x3 submanifold layer", _map, file, _COPIES),
        *_layer_cases("sparse", (64, 256), file, _COPIES),
        _case("minkunet", network, inference, file, _COPIES),
        _case("minkunet-train", network, functools.partial(_network, True), file, _COPIES),
        *(_case(f"minkunet-x{n}", network, inference, file, n) for n in (_MANY_COPIES, 4 * _MANY_COPIES)),
    ]


def sweep(files: Sequence[Path]) -> list[Case]:
    """On so many voxels that the kernels take the time."""
    scans_and_prefixes: list[tuple[Path | None, str]] = [(file, file.stem) for file in files] or [(None, "simulated")]
    widths = 4, 16, 32, 64, 96, 128, 256, 512
    return [each for file, prefix in scans_and_prefixes for each in _layer_cases(prefix, widths, file, _MANY_COPIES)]
