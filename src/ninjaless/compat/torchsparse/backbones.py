"""The networks that TorchSparse ships, with its state-dict keys, on the layers of the generation in use."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from torch import nn

from ninjaless.compat.torchsparse.layers import BatchNorm, ReLU, relu


def _normalized(in_channels: int, out_channels: int, kernel_size: Any, **options: Any) -> list[nn.Module]:
    return [
        sys.modules["torchsparse.nn"].Conv3d(in_channels, out_channels, kernel_size, **options),
        BatchNorm(out_channels),
    ]


class SparseConvBlock(nn.Sequential):
    IS_TRANSPOSED = False

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Any, stride: Any = 1, dilation: int = 1
    ) -> None:
        options = {"stride": stride, "dilation": dilation, "transposed": self.IS_TRANSPOSED}
        super().__init__(*_normalized(in_channels, out_channels, kernel_size, **options), ReLU(True))


class SparseConvTransposeBlock(SparseConvBlock):
    IS_TRANSPOSED = True


class SparseResBlock(nn.Module):
    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Any, stride: Any = 1, dilation: int = 1
    ) -> None:
        super().__init__()
        first = SparseConvBlock(in_channels, out_channels, kernel_size, stride, dilation)
        self.main = nn.Sequential(*first, *_normalized(out_channels, out_channels, kernel_size, dilation=dilation))
        changes = in_channels != out_channels or first[0].stride != (1, 1, 1)
        self.shortcut = (
            nn.Sequential(*_normalized(in_channels, out_channels, 1, stride=stride)) if changes else nn.Identity()
        )

    def forward(self, x: Any) -> Any:
        return relu(self.main(x) + self.shortcut(x))


class SparseResNet(nn.ModuleList):
    def __init__(
        self, blocks: Sequence[tuple[int, int, Any, Any]], *, in_channels: int = 4, width_multiplier: float = 1.0
    ) -> None:
        super().__init__()
        self.blocks, self.in_channels, self.width_multiplier = blocks, in_channels, width_multiplier
        for count, channels, kernel_size, stride in blocks:
            width = int(channels * width_multiplier)
            first = SparseConvBlock(in_channels, width, kernel_size, stride)
            self.append(nn.Sequential(first, *(SparseResBlock(width, width, kernel_size) for _ in range(count - 1))))
            in_channels = width

    def forward(self, x: Any) -> list[Any]:
        return [x := stage(x) for stage in self]


class SparseResNet21D(SparseResNet):
    def __init__(self, **kwargs: Any) -> None:
        stages = [(3, 16, 3, 1), (3, 32, 3, 2), (3, 64, 3, 2), (3, 128, 3, 2), (1, 128, (1, 3, 1), (1, 2, 1))]
        super().__init__(stages, **kwargs)


class SparseResUNet(nn.Module):
    def __init__(
        self,
        stem_channels: int,
        encoder_channels: Sequence[int],
        decoder_channels: Sequence[int],
        *,
        in_channels: int = 4,
        width_multiplier: float = 1.0,
    ) -> None:
        super().__init__()
        self.stem_channels, self.encoder_channels, self.decoder_channels = (
            stem_channels,
            encoder_channels,
            decoder_channels,
        )
        self.in_channels, self.width_multiplier = in_channels, width_multiplier
        width, skipped = int(stem_channels * width_multiplier), []
        self.stem = nn.Sequential(*SparseConvBlock(in_channels, width, 3), *SparseConvBlock(width, width, 3))
        self.encoders, self.decoders = nn.ModuleList(), nn.ModuleList()
        for wider in (int(channels * width_multiplier) for channels in encoder_channels):
            self.encoders.append(nn.Sequential(SparseConvBlock(width, width, 2, 2), *_two_blocks(width, wider)))
            skipped.append(width)
            width = wider
        for narrower in (int(channels * width_multiplier) for channels in decoder_channels):
            upsample = SparseConvTransposeBlock(width, narrower, 2, 2)
            fuse = nn.Sequential(*_two_blocks(narrower + skipped.pop(), narrower))
            self.decoders.append(nn.ModuleDict({"upsample": upsample, "fuse": fuse}))
            width = narrower

    def forward(self, x: Any) -> list[Any]:
        outputs = [x := self.stem(x), *[x := encoder(x) for encoder in self.encoders]]
        decoder: Any
        for decoder, skip in zip(self.decoders, outputs[-2::-1], strict=False):
            outputs.append(decoder["fuse"](sys.modules["torchsparse"].cat([decoder["upsample"](outputs[-1]), skip])))
        return outputs


def _two_blocks(in_channels: int, out_channels: int) -> list[nn.Module]:
    return [SparseResBlock(in_channels, out_channels, 3), SparseResBlock(out_channels, out_channels, 3)]


class SparseResUNet42(SparseResUNet):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(32, [32, 64, 128, 256], [256, 128, 96, 96], **kwargs)
