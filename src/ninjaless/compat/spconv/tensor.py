"""spconv's tensor, and how it becomes the engine's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ninjaless.compat.warning import warn_once
from ninjaless.sparse import coordinates as grid
from ninjaless.sparse import reductions
from ninjaless.sparse.containers import Container, Move
from ninjaless.sparse.maps import known
from ninjaless.sparse.maps.sites import check_coordinates
from ninjaless.sparse.tensor import Level, SparseTensor
from ninjaless.sparse.tracing import untraced


class SparseConvTensor(Container):
    """Programs assign its attributes one by one, so only a layer checks that they agree."""

    _FEATURES = "_features"
    thrust_allocator = _timer = int8_scale = None  # TRELLIS copies them
    is_quantized = False

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Any,
        batch_size: int,
        grid: Any = None,
        voxel_num: Any = None,
        indice_dict: dict[Any, Any] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: Any = None,
    ) -> None:
        self._features, self.indices, self.batch_size = _checked(features), indices, batch_size
        self.spatial_shape = [int(size) for size in spatial_shape]
        self.indice_dict = {} if indice_dict is None else indice_dict
        self.grid, self.voxel_num, self.benchmark, self.force_algo = grid, voxel_num, benchmark, force_algo
        self.benchmark_record: dict[Any, Any] = {}
        _check_indices(self)
        if batch_size < 1:
            raise ValueError(f"batch_size is {batch_size}; give at least 1")

    @classmethod
    def from_dense(cls, x: Tensor) -> SparseConvTensor:
        """The cells of `[batch, *shape, channels]` that have a channel other than zero."""
        cells = x.ne(0).any(-1).nonzero()
        return cls(x[tuple(cells.T)], cells.int().contiguous(), x.shape[1:-1], x.shape[0])

    @property
    def features(self) -> Tensor:
        return self._features

    @features.setter
    def features(self, _: Tensor) -> None:
        raise ValueError("features cannot be assigned; write x = x.replace_feature(features)")

    @property
    def spatial_size(self) -> int:
        return math.prod(self.spatial_shape)

    def find_indice_pair(self, key: Any) -> Any:
        return None if key is None else self.indice_dict.get(key)

    def shadow_copy(self) -> SparseConvTensor:
        copy = object.__new__(SparseConvTensor)
        vars(copy).update(vars(self), spatial_shape=list(self.spatial_shape))
        return copy

    def replace_feature(self, feature: Tensor) -> SparseConvTensor:
        copy = self.shadow_copy()
        copy._features = _checked(feature)
        return copy

    def select_by_index(self, valid_indices: Tensor) -> SparseConvTensor:
        selected = self.replace_feature(self.features[valid_indices])
        selected.indices, selected.indice_dict = self.indices[valid_indices], {}
        return selected

    def minus(self) -> SparseConvTensor:
        return self.replace_feature(-self.features)

    @untraced
    def dense(self, channels_first: bool = True) -> Tensor:
        dense = SparseTensor.on(level_of(self), self.features).dense(self.batch_size)
        dense = dense.reshape(*dense.shape[:2], *self.spatial_shape)
        return (dense if channels_first else dense.movedim(1, -1)).contiguous()

    def _move_coordinates(self, move: Move) -> None:
        self.indices = move(self.indices)

    def __add__(self, other: SparseConvTensor | Tensor) -> SparseConvTensor:
        return self.replace_feature(self.features + (other.features if isinstance(other, SparseConvTensor) else other))

    __radd__ = __add__

    def __repr__(self) -> str:
        return f"SparseConvTensor[shape={self.features.shape}]"


def _checked(features: Tensor) -> Tensor:
    if not isinstance(features, Tensor) or features.ndim != 2:
        given = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise ValueError(f"features are {given}; give a tensor [rows, channels]")
    return features


def _check_indices(x: SparseConvTensor) -> None:
    indices, columns = x.indices, 1 + len(x.spatial_shape)
    if not isinstance(indices, Tensor) or indices.shape[1:] != (columns,) or indices.dtype != torch.int32:
        given = f"{indices.dtype} {tuple(indices.shape)}" if isinstance(indices, Tensor) else type(indices).__name__
        raise ValueError(
            f"indices are {given} and spatial_shape is {x.spatial_shape}; "
            f"give an int32 tensor [rows, {columns}], with the batch first"
        )


def check_sparse(x: object) -> None:
    if not isinstance(x, SparseConvTensor):
        raise TypeError(
            f"the input is a {type(x).__name__}; wrap it in SparseConvTensor(features, indices, spatial_shape, "
            "batch_size), or use torch.nn's layer"
        )


def three(sizes: Sequence[int], fill: int = 1) -> Any:
    """The engine always has three axes."""
    if len(sizes) > 3:
        raise NotImplementedError(f"{list(sizes)} has {len(sizes)} axes, and ninjaless serves up to 3; use real spconv")
    return *map(int, sizes), *[fill] * (3 - len(sizes))


def level_of(x: SparseConvTensor) -> Level:
    """Of the indices as they are now."""
    _check_indices(x)
    if torch.compiler.is_dynamo_compiling():
        raise RuntimeError("spconv's layers cannot be a part of a graph; drop fullgraph=True")
    shape, sites = three(x.spatial_shape), known.sites_from(x.indices)
    check_coordinates(sites.coordinates)
    sizes = x.batch_size, *shape
    if _exceeds(sites.index.box, sizes) and _exceeds(sites.index.bounds, sizes):  # the box is known without a sync
        warn_once(
            "Some indices lie outside batch_size or spatial_shape. spconv loses some of their neighbours, and "
            "ninjaless only what a stride takes out of range, so results differ. Give a larger shape, or crop them."
        )
    return Level(sites, shape)


def _exceeds(bounds: grid.Bounds, sizes: Sequence[int]) -> bool:
    low, high = bounds
    return min(low) < 0 or any(top >= size for top, size in zip(high, sizes, strict=True))


def check_alike(tensors: Sequence[SparseConvTensor]) -> None:
    grids = [(int(x.batch_size), *map(int, x.spatial_shape)) for x in tensors]
    if len(set(grids)) != 1:
        raise ValueError(f"the tensors' batch sizes and shapes are {grids}; give one or more that agree")


@untraced
def sparse_add(*tens: SparseConvTensor) -> SparseConvTensor:
    """The union, sorted. It has the keys of a tensor that has the very same rows, if one does."""
    check_alike(tens)
    cells, places = grid.distinct(torch.cat([x.indices for x in tens]))
    features = reductions.by_group(torch.cat([x.features for x in tens]), places, len(cells))
    keys = next((x.indice_dict for x in tens if torch.equal(x.indices, cells)), None)
    return SparseConvTensor(features, cells, tens[0].spatial_shape, tens[0].batch_size, indice_dict=keys)
