"""Point clouds to convolve."""

from __future__ import annotations

import math
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ninjaless import sparse


class Scan(NamedTuple):
    cells: Tensor  # from 0
    copies: int
    shape: list[int]  # four halvings leave it whole


def voxelized(points: Tensor, copies: int, device: torch.device) -> Scan:
    cells = sparse.voxelize(points, points, 0.05)[0].coordinates
    cells = torch.cat([cells - cells.amin(0) + cells.new_tensor([copy, 0, 0, 0]) for copy in range(copies)])
    return Scan(cells.to(device), copies, (cells[:, 1:].amax(0) // 16 * 16 + 16).tolist())


def simulated_sweep(seed: int = 0, beams: int = 64, steps: int = 1024) -> Tensor:
    """What a spinning LiDAR sees of level ground and of walls at random distances: `[points, 3]` in metres."""
    generator = torch.Generator().manual_seed(seed)
    pitch, yaw = torch.linspace(-0.4, 0.15, beams)[:, None], torch.arange(steps) * (2 * math.pi / steps)
    sectors = 16
    sector, facing = (yaw * sectors / (2 * math.pi)).long(), yaw % (2 * math.pi / sectors) - math.pi / sectors
    to_wall = (4 + 14 * torch.rand(sectors, generator=generator))[sector] / facing.cos()
    distance = torch.minimum(to_wall, torch.where(pitch < 0, -1.7 / pitch.tan(), math.inf))
    points = torch.stack([distance * yaw.cos(), distance * yaw.sin(), distance * pitch.tan()], -1).flatten(0, 1)
    return points + 0.01 * torch.randn(points.shape, generator=generator)


def read_scan(path: Path) -> Tensor:
    """The finite points of a `.npy` array whose first three columns are x, y and z."""
    import numpy

    try:
        array = numpy.load(path, allow_pickle=False)
        points = torch.tensor(array[:, [0, 1, 2]].astype(numpy.float32))
    except (OSError, ValueError, EOFError, IndexError, TypeError) as error:
        raise ValueError(f"{path} is no scan ({error}); give a .npy array with columns x, y and z in metres") from None
    return points[points.isfinite().all(1)]
