"""The layers and functions that are the same in every generation."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ninjaless.compat.torchsparse.tensor import BaseTensor, check_sparse, fapply
from ninjaless.sparse import reductions
from ninjaless.sparse.geometry import plain
from ninjaless.sparse.tracing import untraced


class _OnFeatures(nn.Module):
    @untraced
    def forward(self, input: Any) -> Any:
        check_sparse(input)
        return input.like(super().forward(input.feats))


class BatchNorm(_OnFeatures, nn.BatchNorm1d): ...


class InstanceNorm(_OnFeatures, nn.InstanceNorm1d):
    """As upstream, it normalizes each voxel across its channels."""


class ReLU(_OnFeatures, nn.ReLU): ...


class LeakyReLU(_OnFeatures, nn.LeakyReLU): ...


class SiLU(_OnFeatures, nn.SiLU): ...


class GroupNorm(nn.GroupNorm):
    @untraced
    def forward(self, input: Any) -> Any:
        check_sparse(input)
        return input.like(reductions.group_norm(input.feats, input.batch_column, self))


@untraced
def relu(input: BaseTensor, inplace: bool = True) -> Any:
    return fapply(input, functional.relu, inplace=inplace)


@untraced
def silu(input: BaseTensor, inplace: bool = True) -> Any:
    return fapply(input, functional.silu, inplace=inplace)


@untraced
def leaky_relu(input: BaseTensor, negative_slope: float = 0.1, inplace: bool = True) -> Any:
    return fapply(input, functional.leaky_relu, negative_slope, inplace=inplace)


@untraced
def global_avg_pool(inputs: BaseTensor) -> Tensor:
    check_sparse(inputs)
    return reductions.pool(inputs.feats, inputs.batch_column, "mean")


@untraced
def global_max_pool(inputs: BaseTensor) -> Tensor:
    check_sparse(inputs)
    return reductions.pool(inputs.feats, inputs.batch_column, "max")


@untraced
def spcrop(input: BaseTensor, coords_min: Any = None, coords_max: Any = None) -> Any:
    """On x, y and z. 2.1 looks at the batch, x and y by mistake."""
    check_sparse(input)
    cells = input.batch_first(input.coords)[:, 1:]
    kept = torch.ones_like(cells, dtype=torch.bool)
    for limit, test in ((coords_min, cells.ge), (coords_max, cells.lt)):
        if limit is not None:
            kept &= test(torch.as_tensor(plain(limit), device=cells.device))
    rows = kept.all(1)
    return type(input.like(input.feats))(input.feats[rows], input.coords[rows], input.stride)


class GlobalAvgPool(nn.Module):
    def forward(self, input: BaseTensor) -> Tensor:
        return global_avg_pool(input)


class GlobalMaxPool(nn.Module):
    def forward(self, input: BaseTensor) -> Tensor:
        return global_max_pool(input)


class SparseCrop(nn.Module):
    def __init__(self, coords_min: Any = None, coords_max: Any = None) -> None:
        super().__init__()
        self.coords_min, self.coords_max = coords_min, coords_max

    def forward(self, input: BaseTensor) -> Any:
        return spcrop(input, self.coords_min, self.coords_max)
