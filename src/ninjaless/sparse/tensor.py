"""Features at the occupied cells of a 3-D grid."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ninjaless.sparse import reductions
from ninjaless.sparse.geometry import Triple, triple
from ninjaless.sparse.maps import Sites, check_coordinates


class Level(NamedTuple):
    """One grid of a network, and the grid that it was strided from."""

    sites: Sites
    shape: Triple | None = None
    stride: Triple = (1, 1, 1)
    centre: tuple[float, ...] = (0.5, 0.5, 0.5)  # of cell 0's window, on the grid that the network started from
    finer: Level | None = None


class SparseTensor:
    """`features` is `[rows, channels]`, and `coordinates` integers `[rows, 4]`: batch, x, y, z.

    With a `shape`, the grid runs from 0 to it on each axis, as a dense tensor's does. With none it has no border.
    Tensors that derive from this one share its neighbour tables, so do not change the coordinates in place.
    """

    __slots__ = ("features", "level")

    def __init__(self, features: Tensor, coordinates: Tensor, shape: Sequence[int] | None = None) -> None:
        check_coordinates(coordinates)
        self.level = Level(Sites(coordinates), None if shape is None else triple(tuple(shape), "shape"))
        self.features = self._checked(features)
        if self.shape is not None:
            low, high = self.level.sites.bounds
            if min(low) < 0 or any(top >= size for top, size in zip(high[1:], self.shape, strict=True)):
                raise ValueError(f"coordinates run from {low[1:]} to {high[1:]}, outside shape {self.shape}; crop them")

    @classmethod
    def on(cls, level: Level, features: Tensor) -> SparseTensor:
        tensor = object.__new__(cls)
        tensor.level, tensor.features = level, features
        return tensor

    def _checked(self, features: Tensor) -> Tensor:
        rows = self.coordinates.shape[0]
        if not isinstance(features, Tensor) or features.ndim != 2 or features.shape[0] != rows:
            given = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
            raise ValueError(f"features are {given}; give a tensor [{rows}, channels], with a row for each coordinate")
        return features

    @property
    def coordinates(self) -> Tensor:
        """In cells of this tensor's own grid."""
        return self.level.sites.coordinates

    @property
    def shape(self) -> Triple | None:
        return self.level.shape

    @property
    def stride(self) -> Triple:
        """The side of a cell, in cells of the grid that the network started from."""
        return self.level.stride

    def with_features(self, features: Tensor) -> SparseTensor:
        return self.on(self.level, self._checked(features))

    def to(self, *args: Any, **kwargs: Any) -> SparseTensor:
        """Like `Tensor.to`. The coordinates follow the device."""
        features = self.features.to(*args, **kwargs)
        return self.on(_moved(self.level, features.device), features)

    def dense(self, batch_size: int | None = None) -> Tensor:
        """`[batch, channels, x, y, z]`, up to `shape` or else to the greatest coordinate."""
        batch, *extents = (top + 1 for top in self.level.sites.bounds[1])
        shape = batch if batch_size is None else batch_size, *(self.shape or extents)
        index, features = self.level.sites.index, self.features
        features = features if index.first_rows is None else features[index.first_rows]
        return reductions.to_dense(features, index.coordinates, shape, "the batch size and shape").movedim(-1, 1)

    def birds_eye(self, batch_size: int | None = None) -> Tensor:
        """`[batch, channels * z, x, y]`: the dense tensor with its height folded into the channels."""
        return self.dense(batch_size).movedim(-1, 2).flatten(1, 2)

    def __add__(self, other: SparseTensor) -> SparseTensor:
        check_same_voxels([self, other])
        return self.on(self.level, self.features + other.features)

    def __repr__(self) -> str:
        rows, channels = self.features.shape
        return f"SparseTensor({rows} voxels, {channels} channels, {self.features.dtype}, stride={self.stride})"


def _moved(level: Level, device: torch.device) -> Level:
    if level.sites.coordinates.device == device:
        return level
    return level._replace(
        sites=Sites(level.sites.coordinates.to(device)), finer=level.finer and _moved(level.finer, device)
    )


def check_same_voxels(tensors: Sequence[SparseTensor]) -> None:
    if not tensors or not all(isinstance(each, SparseTensor) for each in tensors):
        raise TypeError(f"got {[type(each).__name__ for each in tensors]}; give one or more SparseTensors")
    first = tensors[0]
    for other in tensors[1:]:
        if other.level.sites is not first.level.sites and not torch.equal(other.coordinates, first.coordinates):
            raise ValueError(f"{first} and {other} differ in their coordinates; they must have the same, in one order")
