"""Noticing coordinates whose columns are in the other generation's order."""

from __future__ import annotations

from torch import Tensor

from ninjaless.sparse import coordinates as grid

_FEWEST_SAMPLES = 16


def look_doubtful(bounds: grid.Bounds, rival: int) -> bool:
    """Whether column 0 has too many values for a batch index, and the `rival` column few enough."""
    low, high = bounds
    return low[rival] == 0 and high[0] + 1 >= max(_FEWEST_SAMPLES, 2 * (high[rival] + 1))


def are_swapped(coordinates: Tensor, rival: int) -> bool:
    """Whether `rival` is the real batch column, and this is no large batch of flat samples. It waits for the GPU."""
    batch, other = coordinates[:, 0], coordinates[:, rival]
    if other.any() and _ascends(other) and not _ascends(batch):  # collating puts the samples in order
        return True
    # Voxels have neighbours along an axis of space. Along the batch they have only as many as chance gives.
    samples = int(batch.max()) + 1
    across = coordinates.clone()
    across[:, 0] = (batch + samples // 2) % samples
    steps = coordinates.new_zeros(2, 1, 4)
    steps[0, 0, 0] = steps[1, 0, rival] = 1
    along_batch, along_rival = (grid.find(coordinates + steps, coordinates) >= 0).sum(1).tolist()
    by_chance = int((grid.find(across, coordinates) >= 0).sum())
    return along_batch > 2 * max(along_rival, by_chance) + max(len(coordinates) // 20, 20)


def _ascends(column: Tensor) -> bool:
    return bool((column.diff() >= 0).all())
