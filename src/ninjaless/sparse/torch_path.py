"""Sparse convolution in plain PyTorch: for each tap, gather, multiply and add. It is differentiable as it stands."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from ninjaless.sparse import coordinates as grid
from ninjaless.sparse.geometry import Stencil
from ninjaless.sparse.tables import Pairs, Table, taps_per_bit

_QUERIES_AT_ONCE = 2**22


def look_up(targets: Tensor, coordinates: Tensor, stencil: Stencil, divides: bool) -> tuple[Tensor, Tensor]:
    """The keys and neighbours of a `Table`, by row. With `divides`, the stencil is followed backwards."""
    taps = len(stencil.taps)
    neighbors = targets.new_full((taps, len(targets)), -1)
    readers, read = (coordinates, targets) if divides else (targets, coordinates)
    step = max(_QUERIES_AT_ONCE // max(len(readers), 1), 1)
    for first in range(0, taps, step):
        found = grid.find(grid.read_by(readers, stencil, slice(first, first + step)), read)
        if divides:
            tap, reader = (found >= 0).nonzero(as_tuple=True)
            neighbors[first + tap, found[tap, reader]] = reader.int()
        else:
            neighbors[first : first + step] = found
    keys = targets.new_zeros(len(targets))
    for index in range(taps):
        keys |= (neighbors[index] >= 0).int() << index // taps_per_bit(taps)
    for shift in (1, 2, 4, 8, 16):
        keys ^= keys >> shift
    return keys, neighbors


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, table: Table) -> Tensor:
    precise = torch.promote_types(x.dtype, torch.float32)
    with torch.autocast(x.device.type, enabled=False):
        out = x.new_zeros((len(table.order), weight.shape[2]), dtype=precise)
        for matrix, neighbors in zip(weight.to(x.dtype).to(precise), table.neighbors, strict=True):
            (places,) = (neighbors >= 0).nonzero(as_tuple=True)
            out.index_add_(0, table.order[places], x.index_select(0, neighbors[places]).to(precise) @ matrix)
        return (out if bias is None else out + bias).to(x.dtype)


def weight_gradient(x: Tensor, out_grad: Tensor, pairs: Pairs, dtype: torch.dtype) -> Tensor:
    precise = torch.promote_types(x.dtype, torch.float32)
    with torch.autocast(x.device.type, enabled=False):
        products = [
            x.index_select(0, pairs.sources[start:stop]).to(precise).T
            @ out_grad.index_select(0, pairs.targets[start:stop]).to(precise)
            for start, stop in itertools.pairwise(pairs.starts.tolist())
        ]
    return torch.stack(products).to(dtype)
