"""What the generations' tensors have in common, and how their coordinates become the engine's sites."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ninjaless.compat.torchsparse.utils import make_ntuple
from ninjaless.sparse import coordinates as grid
from ninjaless.sparse import reductions
from ninjaless.sparse.maps import Sites, check_coordinates


def alias(name: str) -> Any:
    return property(lambda self: getattr(self, name), lambda self, value: setattr(self, name, value))


class BaseTensor:
    """Its constructor checks nothing, since data loaders fill it with arrays, labels and three-column coordinates."""

    IS_BATCH_FIRST: ClassVar[bool]
    F, C = alias("feats"), alias("coords")
    s = property(lambda self: self.stride, lambda self, value: setattr(self, "stride", make_ntuple(value, 3)))

    def __init__(self, feats: Any, coords: Any, stride: Any = 1) -> None:
        self.feats, self.coords, self.stride = feats, coords, make_ntuple(stride, 3)

    def like(self, feats: Tensor) -> Any:
        """A tensor that shares all but the features."""
        raise NotImplementedError

    @property
    def known_sites(self) -> dict[int, Any]:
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
        check_coordinates(self.coords, "batch, x, y, z" if self.IS_BATCH_FIRST else "x, y, z, batch")

    def sites(self) -> Sites:
        """Those of this very coordinate tensor as it is now, so that a stale map is never used."""
        known = self.known_sites.get(id(self.coords))
        if (
            known is None
            or known[0] is not self.coords
            or known[1] != _version(self.coords)
            or self.coords.is_inference()
        ):
            self.check_coords()
            if self.coords.is_inference():  # such a tensor does not count its edits
                with torch.inference_mode(False):
                    self.coords = self.coords.clone()
            known = self._register(Sites(self.batch_first(self.coords).clone()))
        return known[2]

    def move_to(self, sites: Sites, stride: Any) -> None:
        """Take the engine's sites as this tensor's coordinates."""

        def copied() -> Tensor:
            return self.own_columns(sites.coordinates).to(torch.int32, copy=True)

        shared = sites.derive("coords", copied)
        self.coords, self.stride = copied() if _version(shared) else shared, stride  # a program may have edited them
        self._register(sites)

    def _register(self, sites: Sites) -> tuple[Any, ...]:
        known = self.known_sites[id(self.coords)] = self.coords, _version(self.coords), sites
        return known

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

    def __add__(self, other: BaseTensor) -> Any:
        return self.like(self.feats + other.feats)


def _version(coords: Any) -> int:
    return coords._version if isinstance(coords, Tensor) and not coords.is_inference() else 0


class PointTensor:
    def __init__(self, feats: Tensor, coords: Tensor, idx_query: Any = None, weights: Any = None) -> None:
        self.F, self.C = feats, coords
        self.idx_query = {} if idx_query is None else idx_query
        self.weights = {} if weights is None else weights
        self.additional_features: dict[str, Any] = {"idx_query": {}, "counts": {}}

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
    return input.like(fn(input.feats, *args, **kwargs))


def cat(inputs: Sequence[BaseTensor]) -> Any:
    return inputs[0].like(torch.cat([each.feats for each in inputs], 1))


def merged(like: BaseTensor, feats: Tensor, coords: Tensor, mode: str = "sum") -> Any:
    """Rows that share their coordinates become one, sorted by the columns as they stand."""
    voxels, places = grid.distinct(coords)
    result = like.like(reductions.by_group(feats, places, len(voxels), mode))
    result.coords = voxels
    return result


def generative_add(a: BaseTensor, b: BaseTensor) -> Any:
    larger = a if len(a.feats) >= len(b.feats) else b
    return merged(larger, torch.cat([a.feats, b.feats]), torch.cat([a.coords, b.coords]))
