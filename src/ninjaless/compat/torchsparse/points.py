"""The hashes and gathers with which point-voxel networks move between their two branches."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ninjaless.compat.torchsparse import utils
from ninjaless.sparse import coordinates as grid
from ninjaless.sparse import reductions
from ninjaless.sparse.maps.sites import Sites, check_coordinates
from ninjaless.sparse.tracing import untraced

_FNV_BASIS, _FNV_PRIME = 14695981039346656037 - 2**64, 1099511628211


def fnv_hash(coords: Tensor, offsets: Tensor | None, is_batch_first: bool) -> Tensor:
    """Programs sort by these values, so they fix the order of the voxels."""
    check_coordinates(coords)
    cells = coords.long()
    if offsets is not None:
        cells = cells + torch.nn.functional.pad(offsets, (1, 0) if is_batch_first else (0, 1))[:, None]
    hashes: Any = _FNV_BASIS
    for column in (cells & 0xFFFFFFFF).unbind(-1):
        hashes = (column ^ hashes) * _FNV_PRIME
    return hashes


@untraced
def sphashquery(queries: Tensor, references: Tensor) -> Tensor:
    return grid.find_keys(queries, references)


@untraced
def spcount(coords: Tensor, num: Any) -> Tensor:
    bins = coords.long().view(-1)
    bins = bins.where(bins >= 0, int(num)).clamp(max=int(num))
    return bins.new_zeros(int(num) + 1).index_add_(0, bins, torch.ones_like(bins))[:-1].int()


@untraced
def spvoxelize(feats: Tensor, coords: Tensor, counts: Tensor) -> Tensor:
    sums = reductions.by_group(reductions.precise(feats), coords, len(counts))
    return (sums / counts.clamp(min=1)[:, None] * (counts > 0)[:, None]).to(feats.dtype)


@untraced
def spdevoxelize(feats: Tensor, coords: Tensor, weights: Tensor) -> Tensor:
    if coords.shape != weights.shape or coords.ndim != 2:
        raise ValueError(
            f"coords are {tuple(coords.shape)} and weights {tuple(weights.shape)}; both must be [points, 8]"
        )
    return reductions.interpolate(feats, coords, weights)


class GPUHashTable:
    """It grows as needed, so its capacity is ignored. Look-ups give 1 + the row, or 0, padded to 128 rows."""

    def __init__(self, *capacity: Any) -> None:
        self._inserted: list[Any] = []

    @untraced
    def insert_coords(self, coords: Tensor) -> None:
        check_coordinates(coords, "x, y, z, batch")
        self._inserted.append(Sites(coords.roll(1, 1)))

    @untraced
    def lookup_coords(self, coords: Tensor, kernel_size: Any, stride: Any, kernel_volume: Any) -> Tensor:
        check_coordinates(coords, "x, y, z, batch")
        size = utils.make_ntuple(kernel_size, 3)
        stencil = utils.stencil_for(size, utils.make_ntuple(stride, 3), utils.centred(size), (1, 1, 1))
        return self._latest(lambda sites: sites.index.rows_read_by(coords.roll(1, 1), stencil))

    @untraced
    def insert_vals(self, keys: Tensor) -> None:
        self._inserted.append(keys.clone())

    @untraced
    def lookup_vals(self, keys: Tensor) -> Tensor:
        return self._latest(functools.partial(grid.find_keys, keys))

    def _latest(self, find: Callable[[Any], Tensor]) -> Tensor:
        """Each insertion counts its rows from 0."""
        if not self._inserted:
            raise ValueError("the hash table is empty; call insert_coords or insert_vals first")
        rows = functools.reduce(lambda older, newer: newer.where(newer >= 0, older), map(find, self._inserted))
        return torch.cat([rows + 1, rows.new_zeros(-len(rows) % 128, *rows.shape[1:])]).int()
