"""Building maps with kernels. `sorted_index` gives the same results in plain PyTorch."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from ninjaless.runtime.plans import INT32_LIMIT, Unplanned, ceil_div, constants, power_of_two_above
from ninjaless.sparse.coordinates import Bounds
from ninjaless.sparse.geometry import Stencil
from ninjaless.sparse.kernels import hashing, pairing, striding, tabulating
from ninjaless.sparse.maps.sorted_index import SortedIndex
from ninjaless.sparse.maps.tables import BAND, Pairs, Table, significance

_ROWS, _PROBES, _PLACES = 128, 512, 1024  # of one block, at a time
_CHUNKS = 512  # in all; the host adds up their counts of pairs
_SURVEY = 9  # entries after the slots
_MOST_CANDIDATES = 27  # cells that may read one voxel; beyond these, dropping repeats axis by axis saves memory


class HashIndex(SortedIndex):
    """At most a quarter full, since most probes are for voxels that are not there."""

    def __init__(self, coordinates: Tensor) -> None:
        rows = coordinates.shape[0]
        self.coordinates, self._last_slot = coordinates, min(power_of_two_above(4 * rows + 1), 2**30) - 1
        self._slots = coordinates.new_full((self._last_slot + 1 + _SURVEY,), -1)
        _insert(ceil_div(rows, _ROWS), (coordinates, self._slots), (rows, self._last_slot))

    def survey(self) -> tuple[Bounds, bool]:
        if not self.coordinates.shape[0]:
            return super().survey()
        *minima, twin = self._slots[-_SURVEY:].tolist()
        return ([n % 2**32 - 2**31 for n in minima[:4]], [2**31 - 1 - n % 2**32 for n in minima[4:]]), twin >= 0

    def look_up(self, targets: Tensor, stencil: Stencil, reverse: bool) -> tuple[Tensor, Tensor]:
        rows, taps = targets.shape[0], len(stencil.taps)
        bits, dtype = (8, torch.uint8) if taps <= 8 else (32, torch.int32)  # a sort takes a pass for each byte
        found, keys = targets.new_empty((rows, taps)), targets.new_empty(rows, dtype=dtype)
        tensors = targets, _described(stencil, targets.device), self.coordinates, self._slots, found, keys
        _look_up(
            ceil_div(rows, _PROBES // bits), tensors, (rows, self._last_slot, taps, *stencil.stride), reverse, bits
        )
        return found, keys

    def arranged(self, found: Tensor, order: Tensor) -> Table:
        rows, taps = found.shape
        table = Table(order, found.new_empty((taps, rows)), found.new_empty(ceil_div(rows, BAND)))
        _arrange(ceil_div(rows, BAND), (found, order, table.neighbors, table.masks), (rows, taps))
        return table

    def pairs(self, table: Table) -> Pairs:
        taps, rows = table.neighbors.shape
        chunks = max(min(ceil_div(rows, _PLACES), _CHUNKS // taps), 1)
        counts = table.neighbors.new_empty(taps * chunks)
        _count_pairs(taps * chunks, (table.neighbors, counts), (rows, chunks))
        starts, total = table.order.new_empty(taps + 1), sum(counts.tolist())
        pairs = Pairs(counts.new_empty(total), counts.new_empty(total), starts)
        _list_pairs(taps * chunks, (table.neighbors, table.order, counts, *pairs), (rows, chunks))
        return pairs

    def readers(self, stencil: Stencil, box: Bounds) -> Tensor:
        (_, *low), (last_sample, *high) = box
        extents = [top - bottom + 1 for bottom, top in zip(low, high, strict=True)]
        spans = [max(axis) - min(axis) + 1 for axis in stencil.offsets]
        starts = [
            cell * step + min(axis) for cell, step, axis in zip(low, stencil.stride, stencil.offsets, strict=True)
        ]
        rows, candidates = self.coordinates.shape[0], math.prod(map(ceil_div, spans, stencil.stride))
        cells = (last_sample + 1) * math.prod(extents)
        has_gaps = spans != list(map(len, stencil.offsets))
        fits = 0 < rows * candidates < 2**29 and cells < 2**63 and min(extents) > 0 and max(extents) < INT32_LIMIT
        if has_gaps or candidates > _MOST_CANDIDATES or not fits:
            return super().readers(stencil, box)

        words, dtype = (1, torch.int32) if cells <= INT32_LIMIT else (2, torch.int64)
        numbers = self.coordinates.new_empty(words * (rows * candidates + 1))
        sizes = rows, candidates, words, *starts, *spans, *stencil.stride, *extents
        _number_readers(ceil_div(rows * candidates + 1, _ROWS), (self.coordinates, numbers), sizes)
        numbers = numbers.view(dtype).unique().view(torch.int32)
        rows = numbers.shape[0] // words - 1
        coordinates = numbers.new_empty((rows, 4))
        _numbered_cells(ceil_div(rows, _ROWS), (numbers, coordinates), (rows, words, *low, *extents))
        return coordinates


@functools.cache
def _described(stencil: Stencil, device: torch.device) -> Tensor:
    numbers = [*(offset for tap in stencil.taps for offset in tap), *significance(stencil)]
    return torch.tensor(numbers, dtype=torch.int32, device=device)


_insert, _number_readers, _numbered_cells = (
    Unplanned(kernel, lambda: (constants(_ROWS), {"num_warps": _ROWS // 32}))
    for kernel in (hashing.insert, striding.number_readers, striding.numbered_cells)
)
_look_up = Unplanned(
    tabulating.look_up, lambda reverse, bits: (constants(reverse, bits, _PROBES // bits), {"num_warps": 4})
)
_count_pairs, _list_pairs = (
    Unplanned(kernel, lambda: (constants(_PLACES), {"num_warps": 8}))
    for kernel in (pairing.count_pairs, pairing.list_pairs)
)
_arrange = Unplanned(tabulating.arrange, lambda: ((), {"num_warps": 4}))
