"""A MinkUNet in float16."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ninjaless.bench.cases import Call
from ninjaless.bench.scans import Scan
from ninjaless.bench.sparse_peers import Ours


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


def step(training: bool, library: Ours, scan: Scan) -> Call:
    """Each call builds its maps anew."""
    model = MinkUNet(library).to(scan.cells.device, torch.float16).train(training)
    features = torch.randn(len(scan.cells), 4, dtype=torch.float16, device=scan.cells.device)

    def call() -> Any:
        with torch.set_grad_enabled(training):
            out = model(library.tensor(features, scan))
        if training:
            torch.autograd.grad(out, list(model.parameters()), out.detach())
        return out

    return call
