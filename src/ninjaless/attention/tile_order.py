"""Tile order: a canvas stored tile after tile, each tile row-major. Tiles cut short by an edge take no padding."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ninjaless.attention import checks
from ninjaless.runtime.plans import ceil_div

DEFAULT_TILE = (6, 8, 8)


def to_tile_order(x: Tensor, canvas: Sequence[int], tile: Sequence[int] = DEFAULT_TILE, *, dim: int = -2) -> Tensor:
    """Reorder the video tokens along `dim` from row-major (t, h, w) to tile order. Tokens after them stay in place."""
    stored_at = _stored_at(x, canvas, tile, dim)
    return x.index_select(dim, torch.empty_like(stored_at).scatter(0, stored_at, _count(len(stored_at), x.device)))


def from_tile_order(x: Tensor, canvas: Sequence[int], tile: Sequence[int] = DEFAULT_TILE, *, dim: int = -2) -> Tensor:
    """The inverse of `to_tile_order`."""
    return x.index_select(dim, _stored_at(x, canvas, tile, dim))


def tile_order_index(canvas: Sequence[int], tile: Sequence[int], device: torch.device) -> Tensor:
    """Where each token of the canvas, padded to whole tiles, is stored; -1 for the padding."""
    index = within = torch.zeros((), dtype=torch.int64, device=device)
    tile_volume, real = index + 1, index == 0
    for axis, (length, side) in enumerate(zip(canvas, tile, strict=True)):
        position = _count(ceil_div(length, side) * side, device)
        before = position // side * side
        extent = (length - before).clamp(max=side)
        index = index[..., None] + tile_volume[..., None] * before * math.prod(canvas[axis + 1 :])
        within = within[..., None] * extent + position - before
        tile_volume, real = tile_volume[..., None] * extent, real[..., None] & (position < length)
    return torch.where(real, index + within, -1)


def _count(length: int, device: torch.device) -> Tensor:
    return torch.arange(length, device=device)


def _stored_at(x: Tensor, canvas: Sequence[int], tile: Sequence[int], dim: int) -> Tensor:
    canvas, tile = checks.counts("canvas", canvas, 3), checks.counts("tile", tile, 3)
    checks.canvas_fits(f"dim {dim} of x", x.shape[dim], canvas)
    tile = [min(side, length) for side, length in zip(tile, canvas, strict=True)]
    video = tile_order_index(canvas, tile, x.device)[: canvas[0], : canvas[1], : canvas[2]].flatten()
    return torch.cat([video, _count(x.shape[dim], x.device)[len(video) :]])
