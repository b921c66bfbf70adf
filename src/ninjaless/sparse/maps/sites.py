"""Sets of voxels, and the maps between them. Building either may wait for the GPU; using one does not."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from ninjaless.runtime.plans import ceil_div
from ninjaless.sparse import coordinates as grid
from ninjaless.sparse.backends import backend_for
from ninjaless.sparse.geometry import LARGEST_COORDINATE, Stencil
from ninjaless.sparse.maps.tables import Pairs, Table
from ninjaless.sparse.tracing import for_keeps

Made = TypeVar("Made")
MOST_VOXELS = 2**29  # a hash table's slots are counted in 32 bits
_FURTHEST = 3 * 2**29  # that a window may lie, in 32 bits
_LOWEST, _HIGHEST = (-(2**31),) * 3, (2**31 - 1,) * 3
_INTEGERS = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8)


def check_coordinates(coordinates: object, columns: str = "batch, x, y, z") -> None:
    if not isinstance(coordinates, Tensor):
        raise TypeError(f"coordinates are a {type(coordinates).__name__}; give an integer tensor")
    if coordinates.ndim != 2 or coordinates.shape[1] != 4:
        raise ValueError(f"coordinates have shape {tuple(coordinates.shape)}; give four columns: {columns}")
    if coordinates.dtype not in _INTEGERS:
        raise ValueError(f"coordinates are {coordinates.dtype}; give integers, such as (points / size).floor().int()")
    if len(coordinates) > MOST_VOXELS:
        raise ValueError(f"coordinates have {len(coordinates)} rows; split the batch, to at most {MOST_VOXELS}")


def remembered(cache: dict[Any, Any], key: Hashable, make: Callable[[], Made]) -> Made:
    """Of threads that make it at once, all get the first one's."""
    known = cache.get(key)
    return cache.setdefault(key, for_keeps(make)) if known is None else known


class Index:
    """Finds rows by their coordinates. Of rows that have the same, it sees only the first.

    `first_rows` and `places` are None if all differ. Otherwise they lead to the distinct voxels, in which maps
    count, and back. `box` holds every voxel. Given one, and no repeats, building this does not wait for the GPU.
    """

    def __init__(self, coordinates: Tensor, may_repeat: bool, box: grid.Bounds | None = None) -> None:
        self.coordinates, self._finder = coordinates, backend_for(coordinates.device).index(coordinates)
        self.first_rows: Tensor | None = None
        self.places: Tensor | None = None
        if box is not None and not may_repeat and len(coordinates) and _is_in_range(box):
            self.box = box
            return
        bounds, seems_to_repeat = self._finder.survey()
        self.box = self.bounds = _in_range(bounds)
        if may_repeat and seems_to_repeat:
            voxels, places = grid.distinct(coordinates)
            if len(voxels) < len(coordinates):
                self.coordinates, self._finder = voxels, backend_for(voxels.device).index(voxels)
                self.first_rows, self.places = grid.find(voxels, coordinates), places

    @cached_property
    def bounds(self) -> grid.Bounds:
        """The smallest box."""
        return self._finder.survey()[0]

    def pairs_in(self, table: Table) -> Pairs:
        return self._finder.pairs(table)

    def table_for(self, targets: Tensor, stencil: Stencil, reverse: bool) -> Table:
        found, keys = self._finder.look_up(targets, stencil, reverse)
        return self._finder.arranged(found, keys.sort(stable=True, descending=True).indices)

    def rows_read_by(self, targets: Tensor, stencil: Stencil) -> Tensor:
        """`[targets, taps]`, with -1 where there is no voxel."""
        found = for_keeps(lambda: self._finder.look_up(_packed(targets), stencil, False)[0])
        return found if self.first_rows is None else self.first_rows[found].where(found >= 0, -1).int()

    def readers(self, stencil: Stencil, first: Sequence[int] = _LOWEST, last: Sequence[int] = _HIGHEST) -> Sites:
        """The cells from `first` to `last` whose window holds a voxel, sorted."""
        low, high = map(list, self.box)
        for column, (axis, step) in enumerate(zip(stencil.offsets, stencil.stride, strict=True), 1):
            low[column] = max(ceil_div(low[column] - max(axis), step), first[column - 1])
            high[column] = min((high[column] - min(axis)) // step, last[column - 1])
        return Sites(self._finder.readers(stencil, (low, high)), may_repeat=False, box=(low, high))

    def divided_by(self, stride: tuple[int, ...]) -> Sites:
        return self.readers(Stencil(tuple(tuple(range(step)) for step in stride), stride))


def _is_in_range(bounds: grid.Bounds) -> bool:
    low, high = bounds
    return low[0] >= 0 and max(-min(low), max(high)) <= LARGEST_COORDINATE


def _in_range(bounds: grid.Bounds) -> grid.Bounds:
    if not _is_in_range(bounds):
        low, high = bounds
        raise ValueError(
            f"coordinates run from {low} to {high}; the batch index must not be negative, and all must be under "
            "2**30 in magnitude. Check the order of the columns, or use larger voxels."
        )
    return bounds


def _packed(coordinates: Tensor) -> Tensor:
    """Kernels read a row as two 64-bit words, so it must be aligned; and they know nothing of a lazy negation."""
    packed = coordinates.to(torch.int32).contiguous()
    address = packed.data_ptr()
    return packed if address and address % 16 == 0 and not packed.is_neg() else packed.clone()


class Sites:
    """Where a sparse tensor's rows lie, and all that has been worked out from that. The coordinates must not change."""

    contents: Tensor  # of the program's tensor, by which `known` tells that these are still its sites

    def __init__(self, coordinates: Tensor, may_repeat: bool = True, box: grid.Bounds | None = None) -> None:
        self.coordinates, self._may_repeat, self._box = coordinates, may_repeat, box
        self._cache: dict[Any, Any] = {}
        self.broke_a_graph = False

    def __reduce__(self) -> Any:
        return Sites, (self.coordinates, self._may_repeat)  # the rest is made again

    @classmethod
    def among(cls, coordinates: Tensor) -> Sites:
        """The different ones, sorted."""
        return cls(grid.distinct(coordinates)[0], may_repeat=False)

    @cached_property
    def bounds(self) -> grid.Bounds:
        index = self._cache.get("index")
        return index.bounds if index else _in_range(grid.bounds_of(self.coordinates))

    @property
    def index(self) -> Index:
        return self._cache.get("index") or self.derive("index", self._checked_index)

    def _checked_index(self) -> Index:
        if self.coordinates.dtype == torch.int64:
            _ = self.bounds  # before the narrowing could hide an overflow
        return Index(_packed(self.coordinates), self._may_repeat, self._box)

    def derive(self, key: Hashable, make: Callable[[], Made]) -> Made:
        """`make` runs once. Its result must not refer to these sites, or only the garbage collector could free them."""
        return remembered(self._cache, key, make)

    def map_to(self, target: Sites, stencil: Stencil) -> KernelMap:
        # The key names no target, or torch.compile would compile again for each scan.
        place = 0
        while True:
            key = stencil, place
            known = self._cache.get(key) or self.derive(key, functools.partial(self._new_map, target, stencil, key))
            if known.target is target.index:
                return known
            place += 1

    def _new_map(self, target: Sites, stencil: Stencil, key: Hashable) -> KernelMap:
        """It is kept while both ends live. Weak references, since a cycle would wait for the garbage collector."""
        map, source = KernelMap(self.index, target.index, stencil), weakref.ref(self)
        map.watcher = weakref.ref(target, lambda _: (sites := source()) and sites._cache.pop(key, None))
        return map


def _reach(bounds: grid.Bounds, stencil: Stencil) -> int:
    return max([max(-low, high) * step for low, high, step in zip(*bounds, (1, *stencil.stride), strict=True)])


class KernelMap:
    """Which source rows each target row reads through each tap. Its parts are built when first needed."""

    watcher: weakref.ref[Sites]  # drops the map from its source's cache when the target dies

    def __init__(self, source: Index, target: Index, stencil: Stencil) -> None:
        if _reach(target.box, stencil) > _FURTHEST and (reach := _reach(target.bounds, stencil)) > _FURTHEST:
            raise ValueError(f"coordinates times the stride {stencil.stride} reach {reach}; they must stay under 2**30")
        self.source, self.target, self.stencil = source, target, stencil
        self.is_symmetric = source is target and stencil.is_symmetric
        self.taps = len(stencil.taps)
        self._cache: dict[Any, Any] = {}

    def table(self, reverse: bool) -> tuple[Table, bool]:
        """To the targets, or to the sources if `reverse`; and whether its taps are flipped."""
        is_flipped = reverse and self.is_symmetric
        key = reverse and not is_flipped
        return self._cache.get(key) or remembered(self._cache, key, functools.partial(self._built, key)), is_flipped

    def pairs(self, reverse: bool) -> Pairs:
        pairs = self._cache.get("pairs") or remembered(self._cache, "pairs", self._listed)
        return Pairs(pairs.targets, pairs.sources, pairs.starts) if reverse else pairs

    def _listed(self) -> Pairs:
        return self.source.pairs_in(self.table(False)[0])

    def _built(self, reverse: bool) -> Table:
        if reverse and not self.stencil.overlaps:
            return self.table(False)[0]._replace(
                onto=self.source.coordinates.new_empty((len(self.source.coordinates), 0))
            )
        read, readers = (self.target, self.source) if reverse else (self.source, self.target)
        return read.table_for(readers.coordinates, self.stencil, reverse)
