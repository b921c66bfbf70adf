"""What the generations' tensors have in common, and how their coordinates become the engine's sites."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ninjaless.compat.torchsparse.known import Known, KnownCoords
from ninjaless.compat.torchsparse.utils import make_ntuple
from ninjaless.sparse import coordinates as grid
from ninjaless.sparse import reductions
from ninjaless.sparse.containers import Container, Move
from ninjaless.sparse.maps.sites import Sites, check_coordinates
from ninjaless.sparse.tracing import for_keeps, untraced


def alias(name: str) -> Any:
    return property(lambda self: getattr(self, name), lambda self, value: setattr(self, name, value))


class OnlyIn:
    """An attribute of the other generation. Serving it would let a program run on with its columns misread."""

    def __init__(self, releases: str) -> None:
        self._releases = releases

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, tensor: Any, owner: Any) -> Any:
        raise AttributeError(
            f"SparseTensor has no {self._name} in this release, whose columns are {owner.COLUMNS}. "
            f"Ask for {self._releases}."
        )


class BaseTensor(Container):
    """Its constructor checks nothing, since data loaders fill it with arrays, labels and three-column coordinates."""

    IS_BATCH_FIRST: ClassVar[bool]
    COLUMNS: ClassVar[str]
    _FEATURES = "feats"
    F, C = alias("feats"), alias("coords")
    s = property(lambda self: self.stride, lambda self, value: setattr(self, "stride", make_ntuple(value, 3)))

    def __init__(self, feats: Any, coords: Any, stride: Any = 1) -> None:
        self.feats, self.coords, self.stride = feats, coords, make_ntuple(stride, 3)

    def like(self, feats: Tensor) -> Any:
        """A tensor that shares all but the features."""
        raise NotImplementedError

    @property
    def _shared(self) -> dict[Any, Any]:
        """A dict that derived tensors share, also when a program hands the caches on itself."""
        raise NotImplementedError

    @classmethod
    def batch_first(cls, coords: Tensor) -> Tensor:
        return coords if cls.IS_BATCH_FIRST else coords.roll(1, 1)

    @classmethod
    def own_columns(cls, coordinates: Tensor) -> Tensor:
        return coordinates if cls.IS_BATCH_FIRST else coordinates.roll(-1, 1)

    @property
    def batch_column(self) -> Tensor:
        return self.coords[:, 0 if self.IS_BATCH_FIRST else 3]

    def check_coords(self) -> None:
        check_coordinates(self.coords, self.COLUMNS)

    def _known_coords(self) -> KnownCoords:
        return self._shared.get("coords") or self._shared.setdefault("coords", KnownCoords())

    def known(self, on_first_sight: Callable[[Any, Sites], None] | None = None) -> Known:
        """The sites of `coords`. They are made again if it was replaced or edited, so no stale map is used."""
        if torch.compiler.is_dynamo_compiling():
            raise RuntimeError("a TorchSparse convolution cannot be a part of a graph; drop fullgraph=True")
        table = self._known_coords()
        if known := table.get(self.coords):
            return known
        self.check_coords()
        if self.coords.is_inference():  # such a tensor does not count its edits
            self.coords = for_keeps(self.coords.clone)
        sites = Sites(for_keeps(lambda: self.batch_first(self.coords).clone()))
        if on_first_sight:
            on_first_sight(self, sites)
        return table.add(self.coords, sites)

    def sites(self) -> Sites:
        return self.known().sites

    def move_to(self, sites: Sites, stride: Any) -> None:
        """Take the engine's sites as this tensor's coordinates. A copy, since a program may edit them."""
        table = self._known_coords()
        if (coords := table.showing(sites)) is None:
            coords = for_keeps(lambda: self.own_columns(sites.coordinates).to(torch.int32, copy=True))
            table.add(coords, sites)
        self.coords, self.stride = coords, stride

    def _move_coordinates(self, move: Move) -> None:
        self.coords = move(self.coords) if isinstance(self.coords, Tensor) else self.coords

    def cpu(self) -> Any:
        return self.to("cpu", non_blocking=False)

    def cuda(self) -> Any:
        return self.to("cuda", non_blocking=False)

    def to(self, device: Any, non_blocking: bool = True) -> Any:
        # A copy to the CPU that did not block could be read before it is done.
        self.feats = self.feats.to(device, non_blocking=non_blocking and self.feats.is_cpu)
        self.coords = self.coords.to(self.feats.device, non_blocking=non_blocking and self.coords.is_cpu)
        return self

    def half(self) -> Any:
        self.feats = self.feats.half()
        return self

    def detach(self) -> Any:
        self.feats = self.feats.detach()
        self.coords = self.coords.detach() if self.coords.requires_grad else self.coords
        return self

    @untraced
    def __add__(self, other: BaseTensor) -> Any:
        return self.like(self.feats + other.feats)


def check_sparse(input: object) -> None:
    if not isinstance(input, BaseTensor):
        raise TypeError(
            f"the input is a {type(input).__name__}; wrap it in torchsparse.SparseTensor(feats, coords), "
            "or use torch.nn's layer on the features"
        )


class PointTensor(Container):
    _FEATURES = "F"

    def __init__(self, feats: Tensor, coords: Tensor, idx_query: Any = None, weights: Any = None) -> None:
        self.F, self.C = feats, coords
        self.idx_query = {} if idx_query is None else idx_query
        self.weights = {} if weights is None else weights
        self.additional_features: dict[str, Any] = {"idx_query": {}, "counts": {}}

    def _move_coordinates(self, move: Move) -> None:
        self.C = move(self.C) if isinstance(self.C, Tensor) else self.C

    def cuda(self) -> PointTensor:
        return self.to("cuda")

    def to(self, device: Any, non_blocking: bool = True) -> PointTensor:
        self.F, self.C = (t.to(device, non_blocking=non_blocking and t.is_cpu) for t in (self.F, self.C))
        return self

    def detach(self) -> PointTensor:
        self.F, self.C = self.F.detach(), self.C.detach()
        return self

    def __add__(self, other: PointTensor) -> PointTensor:
        total = PointTensor(self.F + other.F, self.C, self.idx_query, self.weights)
        total.additional_features = self.additional_features
        return total


def fapply(input: BaseTensor, fn: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
    check_sparse(input)
    return input.like(fn(input.feats, *args, **kwargs))


@untraced
def cat(inputs: Sequence[BaseTensor]) -> Any:
    for each in inputs:
        check_sparse(each)
    return inputs[0].like(torch.cat([each.feats for each in inputs], 1))


def merged(like: BaseTensor, feats: Tensor, coords: Tensor, mode: str = "sum") -> Any:
    """Rows that share their coordinates become one, sorted by the columns as they stand."""
    voxels, places = grid.distinct(coords)
    result = like.like(reductions.by_group(feats, places, len(voxels), mode))
    result.coords = voxels
    return result


@untraced
def generative_add(a: BaseTensor, b: BaseTensor) -> Any:
    check_sparse(a)
    check_sparse(b)
    larger = a if len(a.feats) >= len(b.feats) else b
    return merged(larger, torch.cat([a.feats, b.feats]), torch.cat([a.coords, b.coords]))
