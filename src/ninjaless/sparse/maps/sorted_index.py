"""Building maps in plain PyTorch, by sorting and searching."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from ninjaless.sparse import coordinates as grid
from ninjaless.sparse.geometry import Stencil
from ninjaless.sparse.maps.tables import BAND, Pairs, Table, significance, taps_per_bit

_QUERIES_AT_ONCE = 2**22


class SortedIndex:
    """Finds rows among contiguous int32 coordinates."""

    def __init__(self, coordinates: Tensor) -> None:
        self.coordinates = coordinates

    def survey(self) -> tuple[grid.Bounds, bool]:
        """The bounds, and whether a voxel may be there twice."""
        return grid.bounds_of(self.coordinates), True

    def look_up(self, targets: Tensor, stencil: Stencil, reverse: bool) -> tuple[Tensor, Tensor]:
        """The row or -1 that each tap leads to, `[targets, taps]`, and a key to sort each target by.

        With `reverse`, the stencil is followed from the cells that it reads.
        """
        taps = len(stencil.taps)
        neighbors = targets.new_full((taps, len(targets)), -1)
        readers, read = (self.coordinates, targets) if reverse else (targets, self.coordinates)
        step = max(_QUERIES_AT_ONCE // max(len(readers), 1), 1)
        for first in range(0, taps, step):
            found = grid.find(grid.read_by(readers, stencil, slice(first, first + step)), read)
            if reverse:
                tap, reader = (found >= 0).nonzero(as_tuple=True)
                neighbors[first + tap, found[tap, reader]] = reader.int()
            else:
                neighbors[first : first + step] = found
        keys = _masks(neighbors >= 0, significance(stencil))
        for shift in (1, 2, 4, 8, 16):
            keys ^= keys >> shift
        return neighbors.T, keys

    def arranged(self, found: Tensor, order: Tensor) -> Table:
        neighbors = found.T.index_select(1, order)
        is_used = functional.pad(neighbors >= 0, (0, -len(order) % BAND)).unflatten(1, (-1, BAND)).any(2)
        return Table(order, neighbors, _masks(is_used, list(range(32))))

    def pairs(self, table: Table) -> Pairs:
        taps, rows = table.neighbors.shape
        flat, rows = table.neighbors.view(-1), max(rows, 1)
        entries = (flat >= 0).nonzero().view(-1)
        starts = torch.searchsorted(entries, torch.arange(0, (taps + 1) * rows, rows, device=flat.device))
        return Pairs(flat.take(entries), table.order.int().expand(taps, -1).take(entries), starts)

    def readers(self, stencil: Stencil, box: grid.Bounds) -> Tensor:
        """The cells in the box that read any of these, sorted."""
        cells = grid.readers(self.coordinates, stencil)
        return grid.distinct(cells[grid.within(cells, box[0][1:], box[1][1:])])[0]


def _masks(is_used: Tensor, bits: list[int]) -> Tensor:
    masks = is_used.new_zeros(is_used.shape[1], dtype=torch.int32)
    for run, bit in zip(is_used.split(taps_per_bit(len(is_used))), bits, strict=False):
        masks |= run.any(0).int() << bit
    return masks
