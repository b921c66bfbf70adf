"""The token layout of video sparse attention: tile after tile, each with its real tokens first."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ninjaless.compat.fastvideo_kernel.calls import VOLUMES
from ninjaless.runtime.plans import ceil_div

TILE = 4, 4, 4
Device = torch.device | str


def get_tile_partition_indices(dit_seq_shape: Sequence[int], tile_size: Sequence[int], device: Device) -> Tensor:
    tiles = torch.zeros((), dtype=torch.int64, device=device)
    for length, extent, count in zip(dit_seq_shape, tile_size, _grid(dit_seq_shape, tile_size), strict=True):
        tiles = tiles[..., None] * count + torch.arange(length, device=device) // extent
    return tiles.flatten().argsort(stable=True)


def get_reverse_tile_partition_indices(
    dit_seq_shape: Sequence[int], tile_size: Sequence[int], device: Device
) -> Tensor:
    return get_tile_partition_indices(dit_seq_shape, tile_size, device).argsort()


def construct_variable_block_sizes(
    dit_seq_shape: Sequence[int], num_tiles: Sequence[int], device: Device, tile_size: Sequence[int] = TILE
) -> Tensor:
    if tuple(num_tiles) != (grid := _grid(dit_seq_shape, tile_size)):
        raise ValueError(
            f"num_tiles is {tuple(num_tiles)}; pass {grid}, the tiles of {tuple(tile_size)} in {tuple(dit_seq_shape)}"
        )
    sizes = torch.ones((), dtype=torch.int32, device=device)
    for length, extent in zip(dit_seq_shape, tile_size, strict=True):
        sizes = sizes[..., None] * torch.arange(length, 0, -extent, dtype=torch.int32, device=device).clamp(max=extent)
    return sizes.flatten()


def get_non_pad_index(variable_block_sizes: Tensor, max_block_size: int) -> Tensor:
    is_real = torch.arange(max_block_size, device=variable_block_sizes.device) < variable_block_sizes[:, None]
    return is_real.flatten().nonzero()[:, 0]


def build_vsa_metadata(
    dit_seq_shape: Sequence[int], tile_size: Sequence[int] = TILE, device: Device = "cuda"
) -> dict[str, Any]:
    grid, volume = _grid(dit_seq_shape, tile_size), math.prod(tile_size)
    if volume not in VOLUMES:
        raise ValueError(f"tile_size {tuple(tile_size)} holds {volume} tokens; make its volume one of {VOLUMES}")
    order = get_tile_partition_indices(dit_seq_shape, tile_size, device)
    sizes = construct_variable_block_sizes(dit_seq_shape, grid, device, tile_size)
    return {
        "tile_partition_indices": order,
        "reverse_tile_partition_indices": order.argsort(),
        "variable_block_sizes": sizes,
        "non_pad_index": get_non_pad_index(sizes, volume),
        "num_tiles": grid,
        "max_block_size": volume,
    }


def _grid(shape: Sequence[int], tile: Sequence[int]) -> tuple[int, ...]:
    for name, extents in (("dit_seq_shape", shape), ("tile_size", tile)):
        if len(extents) != 3 or min(extents) < 1:
            raise ValueError(f"{name} is {tuple(extents)}; give three positive extents: frames, height and width")
    return tuple(ceil_div(length, extent) for length, extent in zip(shape, tile, strict=True))
