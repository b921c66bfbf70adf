"""Reading and writing a box of tokens in the user's own layout."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ninjaless.attention.kernels.arguments import Rows, Triple

HIDDEN = tl.constexpr(1 - 2**31)  # stands for minus infinity among integer scores


class Box(NamedTuple):
    """Tokens, as one corner plus offsets. The offsets are the same at every step, so they are multiplied out once."""

    corner: Triple
    offsets: Triple
    real: tl.tensor  # false past the edge
    end: Triple  # where that edge is, for TMA


@triton.jit
def line(start: tl.tensor, end: tl.tensor, index: tl.tensor) -> Box:
    """Consecutive tokens of a sequence."""
    return Box(Triple(0, 0, start), Triple(0, 0, index), index < end - start, Triple(1, 1, end))


@triton.jit
def distance(steps: Triple, strides: Triple) -> tl.tensor:
    return steps.x * strides.x + steps.y * strides.y + steps.t * strides.t


@triton.jit
def addresses(rows: Rows, batch: tl.tensor, head: tl.tensor, box: Box) -> tl.tensor:
    corner = rows.data + (batch * rows.batch + head * rows.head + distance(box.corner, rows.tokens))
    return corner + distance(box.offsets, rows.tokens)


@triton.jit
def _elements(rows: Rows, batch: tl.tensor, head: tl.tensor, box: Box, channels: tl.tensor) -> tl.tuple:
    corner = rows.data + (batch * rows.batch + head * rows.head + distance(box.corner, rows.tokens))
    offsets = distance(box.offsets, rows.tokens)[:, None] + channels[None, :] * rows.channel
    real = box.real[:, None]
    if rows.width < rows.padded_width:
        real &= channels[None, :] < rows.width
    return corner + offsets, real


@triton.jit
def load_channels(rows: Rows, batch: tl.tensor, head: tl.tensor, box: Box, channels: tl.tensor) -> tl.tensor:
    """[tokens, channels], with zeros for what is not there."""
    elements, real = _elements(rows, batch, head, box, channels)
    return tl.load(elements, real, other=0.0)


@triton.jit
def load(rows: Rows, batch: tl.tensor, head: tl.tensor, box: Box) -> tl.tensor:
    return load_channels(rows, batch, head, box, tl.arange(0, rows.padded_width))


@triton.jit
def store_channels(
    rows: Rows, batch: tl.tensor, head: tl.tensor, box: Box, channels: tl.tensor, tile: tl.tensor
) -> None:
    elements, real = _elements(rows, batch, head, box, channels)
    tl.store(elements, tile.to(rows.data.dtype.element_ty), real)


@triton.jit
def store(rows: Rows, batch: tl.tensor, head: tl.tensor, box: Box, tile: tl.tensor) -> None:
    store_channels(rows, batch, head, box, tl.arange(0, rows.padded_width), tile)


@triton.jit
def masked(is_visible: tl.tensor, scores: tl.tensor) -> tl.tensor:
    if scores.dtype.is_int():
        return tl.where(is_visible, scores, HIDDEN)
    else:
        return tl.where(is_visible, scores, float("-inf"))


@triton.jit
def mask_past_edge(box: Box, scores: tl.tensor) -> tl.tensor:
    return masked(box.real[None, :], scores)
