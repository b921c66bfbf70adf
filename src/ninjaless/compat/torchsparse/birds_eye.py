"""The bird's-eye layers, as they are meant: 2.1's own raise. `dim` is the height's axis among x, y and z."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor, nn

from ninjaless.compat.torchsparse.tensor import BaseTensor, check_sparse, merged
from ninjaless.sparse import reductions
from ninjaless.sparse.geometry import integer, plain
from ninjaless.sparse.tracing import untraced


def _units(input: BaseTensor) -> Tensor:
    """What one cell of the input's grid measures, batch first. Before 2.1 coordinates are multiples of the stride."""
    return torch.tensor([1, 1, 1, 1] if input.IS_BATCH_FIRST else [1, *input.stride]).to(input.coords)


def _flattened(input: BaseTensor, dim: int) -> Tensor:
    return input.batch_first(input.coords).index_fill(1, torch.tensor([dim + 1], device=input.coords.device), 0)


class ToBEVReduction(nn.Module):
    def __init__(self, dim: int = 1) -> None:
        super().__init__()
        self.dim = plain(dim)

    @untraced
    def forward(self, input: BaseTensor) -> Any:
        check_sparse(input)
        return merged(input, input.feats, input.own_columns(_flattened(input, self.dim)), "mean")


class _ByHeight(nn.Module):
    """A matrix for each height."""

    def __init__(self, in_channels: int, out_channels: int, n_kernels: int, dim: int, bias: bool) -> None:
        super().__init__()
        self.in_channels, self.out_channels = integer(in_channels, "in_channels"), integer(out_channels, "out_channels")
        self.n_kernels, self.dim = integer(n_kernels, "n_kernels"), plain(dim)
        self.kernel = nn.Parameter(torch.empty(self.n_kernels, self.in_channels, self.out_channels))
        self.bias = nn.Parameter(torch.zeros(1, self.out_channels)) if bias else 0
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.kernel, -(self.in_channels**-0.5), self.in_channels**-0.5)

    def transformed(self, input: BaseTensor) -> Tensor:
        heights = (input.batch_first(input.coords) // _units(input))[:, self.dim + 1]
        if ((heights < 0) | (heights >= self.n_kernels)).any():
            raise ValueError(
                f"heights run from {heights.min()} to {heights.max()}; crop them to 0..{self.n_kernels - 1}"
            )
        layers, order = reductions.samples(input.feats, heights, self.n_kernels)
        products = [rows @ matrix.to(rows.dtype) for rows, matrix in zip(layers, self.kernel, strict=True)]
        return torch.cat(products)[order.argsort()] + self.bias


class ToBEVConvolution(_ByHeight):
    def __init__(
        self, in_channels: int, out_channels: int, n_kernels: int, stride: int = 1, dim: int = 1, bias: bool = False
    ) -> None:
        super().__init__(in_channels, out_channels, n_kernels, dim, bias)
        self.stride = integer(stride, "stride")

    @untraced
    def forward(self, input: BaseTensor) -> Any:
        check_sparse(input)
        cells = _flattened(input, self.dim)
        period = _units(input) * cells.new_tensor([1, *[self.stride] * 3])
        cells = cells // period * (1 if input.IS_BATCH_FIRST else period)
        output = merged(input, self.transformed(input), input.own_columns(cells))
        output.stride, output.spatial_range = tuple(side * self.stride for side in input.stride), None
        return output


class _OntoGrid(nn.Module):
    offset: Tensor
    shape: Tensor
    dim: int

    def set_grid(self, shape: Any, offset: Any) -> None:
        shape, offset = plain(shape), plain(offset)
        is_batch_first = sys.modules["torchsparse"].SparseTensor.IS_BATCH_FIRST
        self.register_buffer("offset", torch.tensor([[0, *offset] if is_batch_first else [*offset, 0]]).int())
        self.register_buffer("shape", torch.as_tensor(shape).int())
        self.bev_dims = [axis for axis in range(3) if axis != self.dim]
        self.bev_shape = self.shape[self.bev_dims]

    def picture(self, input: BaseTensor, feats: Tensor, heights: int) -> Tensor:
        """`[batch, heights * channels, *bev_shape]`. A voxel above or below goes to the nearest height."""
        cells = input.batch_first(input.coords - self.offset) // _units(input)
        cells = cells[:, [0, *(axis + 1 for axis in (*self.bev_dims, self.dim))]]
        cells[:, 3].clamp_(0, heights - 1)
        shape = int(cells[:, 0].max()) + 1 if len(cells) else 0, *self.shape[self.bev_dims].tolist(), heights
        return reductions.to_dense(feats, cells, shape, "the layer's shape").flatten(3).movedim(3, 1).contiguous()


class ToDenseBEVConvolution(_ByHeight, _OntoGrid):
    def __init__(
        self, in_channels: int, out_channels: int, shape: Any, offset: Any = (0, 0, 0), dim: int = 1, bias: bool = False
    ) -> None:
        super().__init__(in_channels, out_channels, int(shape[dim]), dim, bias)
        self.set_grid(shape, offset)

    @untraced
    def forward(self, input: BaseTensor) -> Tensor:
        check_sparse(input)
        return self.picture(input, self.transformed(input), 1)


class ToBEVHeightCompression(_OntoGrid):
    def __init__(self, channels: int, shape: Any, offset: Any = (0, 0, 0), dim: int = 1, bias: bool = False) -> None:
        super().__init__()
        self.channels, self.dim = plain(channels), plain(dim)
        self.set_grid(shape, offset)

    @untraced
    def forward(self, input: BaseTensor) -> Tensor:
        check_sparse(input)
        return self.picture(input, input.feats, int(self.shape[self.dim]))
