"""Sorting, searching and striding integer coordinates `[rows, 4]`, in plain PyTorch on any device."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ninjaless.sparse.geometry import Stencil

Bounds = tuple[Sequence[int], Sequence[int]]  # the least and the greatest of each column


def bounds_of(coordinates: Tensor) -> Bounds:
    if not len(coordinates):
        return (0, 0, 0, 0), (-1, -1, -1, -1)
    low, high = torch.stack(coordinates.aminmax(dim=0)).tolist()
    return low, high


def _sort_keys(coordinates: Tensor, bounds: Bounds) -> Tensor:
    """One integer for each row, in the rows' lexicographic order."""
    extents = [high - low + 1 for low, high in zip(*bounds, strict=True)]
    if math.prod(extents) >= 2**63:
        return coordinates.unique(dim=0, return_inverse=True)[1]
    weights = [math.prod(extents[column + 1 :]) for column in range(len(extents))]
    origin, factors = torch.tensor([bounds[0], weights]).to(coordinates.device, non_blocking=True)
    keys = ((coordinates - origin) * factors).sum(1)
    return keys.int() if math.prod(extents) <= 2**31 else keys  # half the passes of a radix sort


def distinct(coordinates: Tensor) -> tuple[Tensor, Tensor]:
    """The different rows, sorted, and each row's place among them."""
    keys, places = _sort_keys(coordinates, bounds_of(coordinates)).unique(return_inverse=True)
    # Rows that share a place are equal, so it does not matter which is written last.
    return coordinates.new_empty(len(keys), coordinates.shape[1]).index_copy_(0, places, coordinates), places


def find(queries: Tensor, coordinates: Tensor) -> Tensor:
    """For each of `queries` `[..., 4]`, the first row of `coordinates` that equals it, or -1."""
    if not len(coordinates) or not queries.numel():
        return torch.full(queries.shape[:-1], -1, device=queries.device)
    together = torch.cat([coordinates, queries.flatten(0, -2)])
    keys, wanted = _sort_keys(together, bounds_of(together)).tensor_split([len(coordinates)])
    return find_keys(wanted, keys).view(queries.shape[:-1])


def find_keys(wanted: Tensor, keys: Tensor) -> Tensor:
    if not len(keys):
        return torch.full(wanted.shape, -1, device=wanted.device)
    keys, rows = keys.sort(stable=True)
    places = torch.searchsorted(keys, wanted.contiguous()).clamp(max=len(keys) - 1)
    return rows[places].where(keys[places] == wanted, -1)


def readers(coordinates: Tensor, stencil: Stencil) -> Tensor:
    """The target cells that read any of these, with repeats."""
    steps = coordinates.new_tensor([1, *stencil.stride])
    if all(axis == tuple(range(step)) for axis, step in zip(stencil.offsets, stencil.stride, strict=True)):
        return coordinates // steps
    for column, (axis, step) in enumerate(zip(stencil.offsets, stencil.stride, strict=True), 1):
        origins = coordinates[:, column, None] - coordinates.new_tensor(axis)
        row, tap = (origins % step == 0).nonzero(as_tuple=True)
        coordinates = coordinates[row]
        coordinates[:, column] = origins[row, tap] // step
        if step == 1 and column < 3:  # or the repeats would multiply
            coordinates = distinct(coordinates)[0]
    return coordinates


def read_by(coordinates: Tensor, stencil: Stencil, taps: slice = slice(None)) -> Tensor:
    """The source cells that these targets read, as int64 `[taps, rows, 4]`."""
    steps, *offsets = [[1, *stencil.stride], *([0, *tap] for tap in stencil.taps[taps])]
    return (
        coordinates * torch.tensor(steps, device=coordinates.device)
        + torch.tensor(offsets, device=coordinates.device)[:, None]
    )


def within(coordinates: Tensor, low: Sequence[int], high: Sequence[int]) -> Tensor:
    """Whether x, y and z lie from `low` to `high`, inclusive."""
    least, greatest = torch.tensor([low, high], device=coordinates.device)
    return ((coordinates[..., 1:] >= least) & (coordinates[..., 1:] <= greatest)).all(-1)
