"""ninjaless and spconv-triton behind one interface, so that both run the same networks."""

from __future__ import annotations

import importlib
from typing import Any

import torch
from torch import Tensor, nn

from ninjaless import sparse
from ninjaless.bench.scans import Scan
from ninjaless.sparse.geometry import stencil_of
from ninjaless.sparse.maps.sites import Sites


class Ours:
    """What the cases need of a library. `key` names a map, for libraries that share maps by name."""

    def tensor(self, features: Tensor, scan: Scan) -> Any:
        return sparse.SparseTensor(features, scan.cells.clone())  # or it would find the last call's maps

    def replaced(self, x: Any, features: Tensor) -> Any:
        return x.with_features(features)

    def submanifold(self, inputs: int, outputs: int, key: str) -> nn.Module:
        return sparse.Conv3d(inputs, outputs, bias=False)

    def down(self, channels: int, key: str) -> nn.Module:
        return sparse.Conv3d(channels, channels, 2, 2, bias=False)

    def up(self, inputs: int, outputs: int, key: str) -> nn.Module:
        return sparse.ConvTranspose3d(inputs, outputs, bias=False)

    def build_map(self, scan: Scan) -> Any:
        sites = Sites(scan.cells)
        return sites.map_to(sites, stencil_of((3, 3, 3), (1, 1, 1), (1, 1, 1))).table(False)[0]

    def neighbors_in(self, map: Any) -> Tensor:
        """`[taps, rows]`."""
        return map.neighbors[:, map.order.argsort()]


class SpconvTriton(Ours):
    def __init__(self) -> None:
        self._layers = importlib.import_module("spconv_triton.pytorch")
        self._ops = importlib.import_module("spconv_triton.pytorch.ops")

    def tensor(self, features: Tensor, scan: Scan) -> Any:
        return self._layers.SparseConvTensor(features, scan.cells, scan.shape, scan.copies)

    def replaced(self, x: Any, features: Tensor) -> Any:
        return x.replace_feature(features)

    def submanifold(self, inputs: int, outputs: int, key: str) -> nn.Module:
        return _like(
            super().submanifold(inputs, outputs, key), self._layers.SubMConv3d, inputs, outputs, 3, indice_key=key
        )

    def down(self, channels: int, key: str) -> nn.Module:
        return _like(super().down(channels, key), self._layers.SparseConv3d, channels, channels, 2, 2, indice_key=key)

    def up(self, inputs: int, outputs: int, key: str) -> nn.Module:
        return _like(super().up(inputs, outputs, key), self._layers.SparseInverseConv3d, inputs, outputs, 2, key)

    def build_map(self, scan: Scan) -> Any:
        geometry = [3] * 3, [1] * 3, [1] * 3, [1] * 3, [0] * 3
        algorithm = self._ops.ConvAlgo.MaskImplicitGemm
        return self._ops.get_indice_pairs_implicit_gemm(*scan, algorithm, *geometry, subm=True, is_train=False)

    def neighbors_in(self, map: Any) -> Tensor:
        return map[2]


def _like(ours: Any, kind: Any, *arguments: Any, **more: Any) -> nn.Module:
    """With our layer's weight, and no random numbers drawn beyond those."""
    with torch.random.fork_rng([]):
        layer = kind(*arguments, bias=False, **more)
    layer.weight.data.copy_(ours.weight.movedim(-1, 0))
    return layer
