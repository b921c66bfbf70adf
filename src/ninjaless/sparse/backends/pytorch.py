"""Sparse convolution in plain PyTorch: for each tap, gather, multiply and add. It is differentiable as it stands."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from ninjaless.sparse.maps.sorted_index import SortedIndex
from ninjaless.sparse.maps.tables import Pairs, Table


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, table: Table, weight_transposed: bool, taps_flipped: bool
) -> Tensor:
    weight = weight.flatten(0, -3).mT if weight_transposed else weight.flatten(0, -3)
    weight = weight.flip(0) if taps_flipped else weight
    precise = torch.promote_types(x.dtype, torch.float32)
    with torch.autocast(x.device.type, enabled=False):
        out = x.new_zeros((table.outputs, weight.shape[2]), dtype=precise)
        for matrix, neighbors in zip(weight.to(x.dtype).to(precise), table.neighbors, strict=True):
            (places,) = (neighbors >= 0).nonzero(as_tuple=True)
            ends = neighbors[places].long(), table.order[places]
            read, written = ends if table.onto is None else ends[::-1]
            out.index_add_(0, written, x.index_select(0, read).to(precise) @ matrix)
        return (out if bias is None else out + bias).to(x.dtype)


def weight_gradient(x: Tensor, out_grad: Tensor, pairs: Pairs, dtype: torch.dtype, taps_inside: bool) -> Tensor:
    precise = torch.promote_types(x.dtype, torch.float32)
    with torch.autocast(x.device.type, enabled=False):
        products = [
            x.index_select(0, pairs.sources[start:stop]).to(precise).T
            @ out_grad.index_select(0, pairs.targets[start:stop]).to(precise)
            for start, stop in itertools.pairwise(pairs.starts.tolist())
        ]
    return torch.stack(products, int(taps_inside)).to(dtype)


class PyTorch:
    path = "torch"

    def obstacle(self, where: torch.device, dtype: torch.dtype | None) -> None:
        return None

    def index(self, coordinates: Tensor) -> SortedIndex:
        return SortedIndex(coordinates)

    def convolution(
        self, x: Tensor, weight: Tensor, table: Table, weight_transposed: bool, taps_flipped: bool
    ) -> Callable[[Tensor, Tensor, Tensor | None, Table], Tensor]:
        return functools.partial(convolve, weight_transposed=weight_transposed, taps_flipped=taps_flipped)

    def weight_gradient(
        self, x: Tensor, out_grad: Tensor, pairs: Pairs, dtype: torch.dtype, taps_inside: bool
    ) -> Callable[[Tensor, Tensor, Pairs], Tensor]:
        return functools.partial(weight_gradient, dtype=dtype, taps_inside=taps_inside)


PYTORCH = PyTorch()
