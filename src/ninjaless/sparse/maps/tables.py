"""What a convolution needs to know of its voxels. Both paths build the same tensors."""

from __future__ import annotations

import functools
from typing import NamedTuple

from torch import Tensor

from ninjaless.runtime.plans import ceil_div
from ninjaless.sparse.geometry import Stencil

MASK_BITS = 31
BAND = 32  # places that share a mask


class Table(NamedTuple):
    """The neighbours of each output row, with rows that lack the same taps in adjacent places.

    If no input row is a neighbour twice, the table serves the way back too: each row is scattered to its neighbours.
    """

    order: Tensor  # [rows] int64: the output row at each place
    neighbors: Tensor  # [taps, rows] int32: an input row or -1, by place
    masks: Tensor  # [bands] int32: a bit for each tap, or run of taps, that any of the band's rows uses
    onto: Tensor | None = None  # [neighbours' rows, 0], on the way back: a count that torch.compile can follow

    @property
    def outputs(self) -> int:
        return (self.order if self.onto is None else self.onto).shape[0]


class Pairs(NamedTuple):
    """The same connections without the gaps, tap after tap."""

    sources: Tensor  # [pairs] int32
    targets: Tensor
    starts: Tensor  # [taps + 1] int64


def taps_per_bit(taps: int) -> int:
    return ceil_div(taps, MASK_BITS)


@functools.lru_cache(maxsize=256)
def significance(stencil: Stencil) -> list[int]:
    """Where each bit of a row's mask goes in its sort key.

    Far taps find a neighbour least often, and opposite ones tend to together. With those on top, a tenth fewer
    products are wasted, and a descending sort starts the longest blocks first.
    """
    middle, length = [(axis[0] + axis[-1]) / 2 for axis in stencil.offsets], taps_per_bit(len(stencil.taps))
    distances = [sum(abs(offset - half) for offset, half in zip(tap, middle, strict=True)) for tap in stencil.taps]
    bits = range(ceil_div(len(distances), length))
    ranking = sorted(bits, key=lambda bit: (min(distances[bit * length :][:length]), min(bit, bits[-1] - bit)))
    return [ranking.index(bit) for bit in bits]
