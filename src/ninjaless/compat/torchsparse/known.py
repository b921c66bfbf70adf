"""Which of the engine's sites a program's coordinate tensors stand for."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

from torch import Tensor

from ninjaless.runtime.internals import revive, version_of
from ninjaless.sparse.maps.sites import Sites


class Known(NamedTuple):
    coords: weakref.ref[Tensor]
    version: object
    sites: Sites
    origins: dict[Any, Any]  # what a transposed convolution needs, by the key of the strided one that made these


class KnownCoords:
    """A program may keep its caches for good, so an entry lives only as long as its coordinate tensor."""

    def __init__(self) -> None:
        self._entries: dict[int, Known] = {}

    def __reduce__(self) -> Any:
        return KnownCoords, ()

    def get(self, coords: Tensor) -> Known | None:
        """None if the tensor is new, or has been edited since it was added."""
        known = self._entries.get(id(coords))
        return known if known and known.version == version_of(coords) else None

    def add(self, coords: Tensor, sites: Sites) -> Known:
        key, owner = id(coords), weakref.ref(self)
        watcher = weakref.ref(coords, lambda _: (table := owner()) and table._entries.pop(key, None))
        known = self._entries[key] = Known(watcher, version_of(coords), sites, {})
        return known

    def showing(self, sites: Sites) -> Tensor | None:
        """A tensor that still holds these sites' coordinates."""
        for known in list(self._entries.values()):
            if known.sites is sites and (coords := known.coords()) is not None and self.get(coords):
                revive(coords)  # autograd may be its only owner
                return coords
        return None
