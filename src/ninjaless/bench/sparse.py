"""The sparse convolution cases: float16, on copies of one scan in 5 cm voxels. Times are wall times with a sync."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ninjaless import sparse
from ninjaless.bench import scans, timing
from ninjaless.bench.cases import Call, Case, HostTrial, Peer
from ninjaless.sparse.geometry import stencil_of
from ninjaless.sparse.maps import Sites


class Ours:
    """What the cases need of a library. `key` names a map, for libraries that share maps by name."""

    def tensor(self, features: Tensor, cells: Tensor, copies: int, shape: list[int]) -> Any:
        return sparse.SparseTensor(features, cells)

    def replaced(self, x: Any, features: Tensor) -> Any:
        return x.with_features(features)

    def submanifold(self, inputs: int, outputs: int, key: str) -> nn.Module:
        return sparse.Conv3d(inputs, outputs, bias=False)

    def down(self, channels: int, key: str) -> nn.Module:
        return sparse.Conv3d(channels, channels, 2, 2, bias=False)

    def up(self, inputs: int, outputs: int, key: str) -> nn.Module:
        return sparse.ConvTranspose3d(inputs, outputs, bias=False)

    def build_map(self, cells: Tensor, copies: int, shape: list[int]) -> Any:
        sites = Sites(cells)
        return sites.map_to(sites, stencil_of((3, 3, 3), (1, 1, 1), (1, 1, 1))).table(False)


class SpconvTriton(Ours):
    def __init__(self) -> None:
        self._layers = importlib.import_module("spconv_triton.pytorch")
        self._ops = importlib.import_module("spconv_triton.pytorch.ops")

    def tensor(self, features: Tensor, cells: Tensor, copies: int, shape: list[int]) -> Any:
        return self._layers.SparseConvTensor(features, cells, shape, copies)

    def replaced(self, x: Any, features: Tensor) -> Any:
        return x.replace_feature(features)

    def submanifold(self, inputs: int, outputs: int, key: str) -> nn.Module:
        return self._layers.SubMConv3d(inputs, outputs, 3, bias=False, indice_key=key)

    def down(self, channels: int, key: str) -> nn.Module:
        return self._layers.SparseConv3d(channels, channels, 2, 2, bias=False, indice_key=key)

    def up(self, inputs: int, outputs: int, key: str) -> nn.Module:
        return self._layers.SparseInverseConv3d(inputs, outputs, 2, key, bias=False)

    def build_map(self, cells: Tensor, copies: int, shape: list[int]) -> Any:
        geometry = [3] * 3, [1] * 3, [1] * 3, [1] * 3, [0] * 3
        algorithm = self._ops.ConvAlgo.MaskImplicitGemm
        return self._ops.get_indice_pairs_implicit_gemm(
            cells, copies, shape, algorithm, *geometry, subm=True, is_train=False
        )


class _Normalized(nn.Module):
    def __init__(self, library: Ours, convolution: Any) -> None:
        super().__init__()
        self.library, self.convolution, self.norm = library, convolution, nn.BatchNorm1d(convolution.out_channels)

    def forward(self, x: Any, residual: Tensor | None = None) -> Any:
        x = self.convolution(x)
        features = self.norm(x.features)
        return self.library.replaced(x, (features if residual is None else features + residual).relu_())


class _Residual(nn.Module):
    def __init__(self, library: Ours, inputs: int, outputs: int, key: str) -> None:
        super().__init__()
        self.first, self.second = (
            _Normalized(library, library.submanifold(n, outputs, key)) for n in (inputs, outputs)
        )
        self.shortcut = nn.Sequential(
            *[nn.Linear(inputs, outputs, False), nn.BatchNorm1d(outputs)] * (inputs != outputs)
        )

    def forward(self, x: Any) -> Any:
        return self.second(self.first(x), self.shortcut(x.features))


class MinkUNet(nn.Module):
    """TorchSparse's SparseResUNet42, on any library's layers."""

    def __init__(self, library: Ours) -> None:
        super().__init__()
        self.library, widths = library, (32, 32, 64, 128, 256, 256, 128, 96, 96)

        def blocks(inputs: int, outputs: int, level: int) -> list[nn.Module]:
            return [_Residual(library, n, outputs, f"same{level}") for n in (inputs, outputs)]

        self.stem = nn.Sequential(*(_Normalized(library, library.submanifold(n, 32, "same0")) for n in (4, 32)))
        self.encoders, self.ups, self.decoders = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for i in range(4):
            down = _Normalized(library, library.down(widths[i], f"down{i}"))
            self.encoders.append(nn.Sequential(down, *blocks(widths[i], widths[i + 1], i + 1)))
            self.ups.append(_Normalized(library, library.up(widths[i + 4], widths[i + 5], f"down{3 - i}")))
            self.decoders.append(nn.Sequential(*blocks(widths[i + 5] + widths[3 - i], widths[i + 5], 3 - i)))

    def forward(self, x: Any) -> Tensor:
        skips = [x := self.stem(x), *[x := encoder(x) for encoder in self.encoders]][:-1]
        for up, decoder in zip(self.ups, self.decoders, strict=True):
            x = up(x)
            x = decoder(self.library.replaced(x, torch.cat([x.features, skips.pop().features], 1)))
        return x.features


def voxels(points: Tensor, copies: int, device: torch.device) -> tuple[Tensor, int, list[int]]:
    """Coordinates from 0, the number of samples, and a shape that four halvings leave whole."""
    cells = sparse.voxelize(points, points, 0.05)[0].coordinates
    cells = torch.cat([cells - cells.amin(0) + cells.new_tensor([copy, 0, 0, 0]) for copy in range(copies)])
    return cells.to(device), copies, (cells[:, 1:].amax(0) // 16 * 16 + 16).tolist()


def _map(library: Ours, scan: Any) -> Call:
    return lambda: library.build_map(*scan)


def _layer(channels: int, training: bool, library: Ours, scan: Any) -> Call:
    layer = library.submanifold(channels, channels, "same").to(scan[0].device, torch.float16).train(training)
    features = torch.randn(len(scan[0]), channels, dtype=torch.float16, device=scan[0].device)
    x = library.replaced(layer(library.tensor(features, *scan)), features.requires_grad_(training))  # it has the map
    if not training:
        return torch.no_grad()(lambda: layer(x))
    return lambda: torch.autograd.grad(layer(x).features, [features, *layer.parameters()], features)


def _network(training: bool, library: Ours, scan: Any) -> Call:
    model = MinkUNet(library).to(scan[0].device, torch.float16).train(training)
    features = torch.randn(len(scan[0]), 4, dtype=torch.float16, device=scan[0].device)

    def call() -> Any:
        with torch.set_grad_enabled(training):
            out = model(library.tensor(features, *scan))
        return torch.autograd.grad(out, list(model.parameters()), out.detach()) if training else out

    return call


def _trial(work: Callable[[Ours, Any], Call], points: Tensor, copies: int, device: torch.device) -> HostTrial:
    scan = voxels(points, copies, device)
    peers = {"spconv-triton": Peer(lambda: work(SpconvTriton(), scan))}
    return HostTrial(work(Ours(), scan), timing.wall_milliseconds, peers, reports_memory=True)


def cases(scan: Path | None = None) -> list[Case]:
    points = scans.read_scan(scan) if scan else scans.simulated_sweep()
    works: list[tuple[str, str, Any, int]] = [("sparse-map", "the map of a 3x3x3 submanifold layer", _map, 4)]
    for suffix, training in (("", False), ("-train", True)):
        for channels in (64, 256):
            about = f"one such layer of {channels} channels, on a built map"
            works.append((f"sparse-conv{channels}{suffix}", about, functools.partial(_layer, channels, training), 4))
        works.append(
            (f"minkunet{suffix}", "a whole network, with fresh maps", functools.partial(_network, training), 4)
        )
    works += [(f"minkunet-x{n}", "the same in inference", functools.partial(_network, False), n) for n in (18, 72)]
    source = scan.name if scan else "a simulated sweep"
    return [
        Case(name, f"{about}; {n} copies of {source}", functools.partial(_trial, work, points, n))
        for name, about, work, n in works
    ]
