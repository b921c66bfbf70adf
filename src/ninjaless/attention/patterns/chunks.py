"""A pattern cut into small dense problems, for the PyTorch path.

A chunk is a batch of blocks of queries, each with the keys that it can see. Indices count tokens in storage order.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from ninjaless.attention.patterns.neighborhood import Axis

GRID_SIDE = 65535  # the most blocks of a chunk, and samples' heads, that torch's attention kernels take
_BLOCK_SIDES = {1: (32, 128), 2: (8, 16), 3: (4, 8)}  # shortest and longest, by number of axes


@dataclass(frozen=True)
class Side:
    """A batch of blocks on one axis, in positions within their dilation groups."""

    axis: Axis
    queries: Tensor  # [blocks, queries]
    low: Tensor  # [blocks, queries]
    keys: Tensor  # [blocks, keys]


@dataclass(frozen=True)
class Chunk:
    queries: Tensor  # [blocks, queries]
    real: Tensor  # [blocks, queries]: false for those that only fill a block
    keys: Tensor  # [blocks, keys]
    visible: Tensor  # broadcasts to [batch, heads, blocks, queries, keys]
    sides: tuple[Side, ...] = ()  # of a neighborhood, for its bias and its slots
    penalty: Tensor | None = None  # taken from the scores; it broadcasts as `visible` does
    dropout: tuple[Tensor, float] | None = None  # which weights are kept, and what they are multiplied by
    present: Tensor | None = None  # [blocks, keys]: false for those that only fill a block, and may hold anything

    def dropped_out(self, weights: Tensor) -> Tensor:
        return weights if self.dropout is None else weights * self.dropout[0] * self.dropout[1]

    def destinations(self, length: int) -> Tensor:
        """The token of each query in turn, or `length` for one that is not real."""
        return torch.where(self.real, self.queries, length).flatten()

    def bias_entries(self) -> Tensor:
        """[blocks, queries, keys]: each pair's place in the flattened bias table."""
        digits = [side.keys[:, None] - side.queries[..., None] + side.axis.kernel - 1 for side in self.sides]
        return _row_major(digits, [2 * side.axis.kernel - 1 for side in self.sides]) * self.visible

    def slots(self) -> Tensor:
        """[blocks, queries, keys]: each key's place in its query's window."""
        digits = [side.keys[:, None] - side.low[..., None] for side in self.sides]
        return _row_major(digits, [side.axis.kernel for side in self.sides]) * self.visible

    def slot_columns(self) -> Tensor:
        """[blocks, queries, slots]: the inverse of `slots`."""
        digits = [
            (side.low - side.keys[:, :1])[..., None] + torch.arange(side.axis.kernel, device=side.low.device)
            for side in self.sides
        ]
        return _row_major(digits, [side.keys.shape[1] for side in self.sides])


@dataclass(frozen=True)
class Budget:
    """What a block costs, and how many elements a chunk may hold."""

    device: torch.device
    sequences: int  # batch times heads
    width: int  # elements per gathered token

    def blocks(self, queries: int, keys: int) -> int:
        # The CPU is fastest while a chunk stays in its caches; a GPU wants few, large operations.
        elements = 2**21 if self.device.type == "cpu" else 2**26
        each = max(1, self.sequences * (queries * keys + (queries + keys) * self.width))
        return min(max(1, elements // each), GRID_SIDE)


def _block_side(axis: Axis, rank: int) -> int:
    shortest, longest = _BLOCK_SIDES[rank]
    side = min(max(axis.kernel, shortest), longest, axis.group_size())
    if axis.stride <= side:
        return int(axis.stride if axis.stride >= shortest else side // axis.stride * axis.stride)
    return next((divisor for divisor in range(side, shortest - 1, -1) if axis.stride % divisor == 0), side)


def window_chunks(axes: Sequence[Axis], budget: Budget) -> Iterator[Chunk]:
    """Cover each query of a neighborhood once."""
    sides = [_block_side(axis, len(axes)) for axis in axes]
    counts = [axis.blocks(side) for axis, side in zip(axes, sides, strict=True)]
    per_chunk = budget.blocks(
        math.prod(sides), math.prod(axis.reach(side) for axis, side in zip(axes, sides, strict=True))
    )
    one_window = all(axis.stride % side == 0 and not axis.causal for axis, side in zip(axes, sides, strict=True))
    for first in range(0, math.prod(counts), per_chunk):
        blocks = torch.arange(first, min(first + per_chunk, math.prod(counts)), device=budget.device)[:, None]
        parts = [
            _axis_chunk(axis, sides[index], blocks // math.prod(counts[index + 1 :]) % counts[index])
            for index, axis in enumerate(axes)
        ]
        lengths = [axis.length for axis in axes]
        yield Chunk(
            queries=_row_major([part.queries for part in parts], lengths),
            real=_all([part.real for part in parts]),
            keys=_row_major([part.keys for part in parts], lengths),
            visible=_all([part.visible[:, :1] if one_window else part.visible for part in parts]),
            sides=tuple(part.sides[0] for part in parts),
        )


def _axis_chunk(axis: Axis, side: int, blocks: Tensor) -> Chunk:
    group = blocks % axis.dilation
    size = axis.group_size(group)
    unclamped = blocks // axis.dilation * side + torch.arange(side, device=blocks.device)
    queries = torch.minimum(unclamped, size - 1)
    low, high = axis.keys_seen(queries, size)
    keys = low[:, :1] + torch.arange(axis.reach(side), device=blocks.device)
    return Chunk(
        queries=group + queries * axis.dilation,
        real=unclamped < size,
        keys=group + torch.minimum(keys, size - 1) * axis.dilation,
        visible=(low[..., None] <= keys[:, None]) & (keys[:, None] < high[..., None]),
        sides=(Side(axis, queries, low, keys),),
    )


def _crossed(outer: Tensor, inner: Tensor) -> tuple[Tensor, Tensor]:
    """Views that broadcast to every pairing of two axes' queries, and of their keys."""
    if outer.dim() == 2:
        return outer[:, :, None], inner[:, None]
    return outer[:, :, None, :, None], inner[:, None, :, None]


def _merged(crossed: Tensor) -> Tensor:
    return crossed.flatten(1, 2) if crossed.dim() == 3 else crossed.flatten(3, 4).flatten(1, 2)


def _row_major(digits: Sequence[Tensor], radices: Sequence[int]) -> Tensor:
    number = digits[0]
    for digit, radix in zip(digits[1:], radices[1:], strict=True):
        number = _merged(torch.add(*_crossed(number * radix, digit)))
    return number


def _all(conditions: Sequence[Tensor]) -> Tensor:
    return functools.reduce(lambda outer, inner: _merged(torch.logical_and(*_crossed(outer, inner))), conditions)
