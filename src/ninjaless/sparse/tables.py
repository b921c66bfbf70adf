"""What a convolution needs to know of its voxels. Both paths build the same tensors."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ninjaless.runtime.arguments import ceil_div

MASK_BITS = 31


class Table(NamedTuple):
    """The neighbours of each output row. A row's mask has a bit for each tap, or run of taps, that finds one.

    Rows are sorted by their mask's place in the Gray code, so that adjacent ones lack the same taps.
    """

    keys: Tensor  # [rows] int32, ascending; the mask is `key ^ key >> 1`
    order: Tensor  # [rows] int64: the output row at each place
    neighbors: Tensor  # [taps, rows] int32: an input row or -1, by place

    @classmethod
    def sorted_from(cls, keys: Tensor, neighbors: Tensor) -> Table:
        keys, order = keys.sort(stable=True)
        return cls(keys, order, neighbors.index_select(1, order))


class Pairs(NamedTuple):
    """The same connections without the gaps, tap after tap."""

    sources: Tensor  # [pairs] int32
    targets: Tensor
    starts: Tensor  # [taps + 1] int64

    @classmethod
    def of(cls, table: Table) -> Pairs:
        taps, rows = table.neighbors.shape
        flat = table.neighbors.view(-1)
        entries = (flat >= 0).nonzero().view(-1)
        starts = torch.searchsorted(entries, torch.arange(taps + 1, device=flat.device) * rows)
        return cls(flat[entries], table.order[entries % max(rows, 1)].int(), starts)


def taps_per_bit(taps: int) -> int:
    return ceil_div(taps, MASK_BITS)
