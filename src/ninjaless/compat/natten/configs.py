"""natten's lists of tile configurations. Ours choose no kernel, so each list has one entry, in natten's form."""

from __future__ import annotations

import enum
from typing import Any

from torch import Tensor

_TILE_SHAPES = {1: (64,), 2: (8, 8), 3: (4, 4, 4)}


class KernelSchedule(enum.Enum):
    NonPersistent = 0
    WarpSpecializedCooperative = 1
    WarpSpecializedPingpong = 2


def configs(
    windowed: bool, scheduled: bool, query: Tensor | None = None, input_tensor: Tensor | None = None, **_: Any
) -> list[Any]:
    """Tiles for queries and for keys, which every attention function accepts."""
    tensor = input_tensor if query is None else query
    if tensor is None or tensor.dim() - 3 not in _TILE_SHAPES:
        given = None if tensor is None else list(tensor.shape)
        raise ValueError(f"query's shape is {given}; it must be [batch, *1 to 3 token axes, heads, dim]")
    tile = _TILE_SHAPES[tensor.dim() - 3] if windowed else 64
    return [((tile, tile), KernelSchedule.NonPersistent) if scheduled else (tile, tile)]
