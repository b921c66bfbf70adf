"""Attention on DTensors. Batch items and heads never meet, so a shard of either is a whole problem.

The rule is applied around the op, not registered on it, because a rank's share of per-head windows is not a tensor.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

_BATCH, _HEADS, _NEITHER = range(3)


def on_shards(
    function: Callable[..., tuple[Tensor, ...]], tensors: Sequence[Any], head_axes: Sequence[int]
) -> tuple[Tensor, ...]:
    """Call `function(heads, *local tensors)`, where `heads` is this rank's slice of the first tensor's.

    Each tensor has its batch on axis 0, unless its heads are there: then it is a bias, which the batch shares.
    Results are laid out like the first tensor, and come back placed as it was.
    """
    first, first_axis = tensors[0], head_axes[0]
    if not all(t is None or (isinstance(t, DTensor) and t.device_mesh == first.device_mesh) for t in tensors):
        raise ValueError("some inputs are DTensors and others are not, or are on another mesh; distribute all on one")
    mesh = first.device_mesh
    place: Any = mesh.get_coordinate()
    head_counts = [t.shape[axis] for t, axis in zip(tensors, head_axes, strict=True) if t is not None]
    splits, parts, part = [], 1, 0
    for dim, placement in enumerate(first.placements):
        if placement == Shard(0):
            splits.append(_BATCH)
        elif placement.is_shard() and math.gcd(*head_counts) % (parts * mesh.size(dim)) == 0:
            splits.append(_HEADS)  # from a shard of tokens, this is the all-to-all of sequence parallelism
            parts, part = parts * mesh.size(dim), part * mesh.size(dim) + place[dim]
        else:
            splits.append(_NEITHER)

    def placements(head_axis: int, shared: Any) -> list[Any]:
        return [(Shard(0) if head_axis else shared, Shard(head_axis), Replicate())[split] for split in splits]

    def local(tensor: DTensor, head_axis: int) -> Tensor:
        placed = tensor.redistribute(mesh, placements(head_axis, Replicate()))
        return placed.to_local(grad_placements=placements(head_axis, Partial()))

    def whole(result: Tensor) -> Tensor:
        shape = (first.shape[0], *result.shape[1:first_axis], head_counts[0], *result.shape[first_axis + 1 :])
        stride = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        placed = DTensor.from_local(result, mesh, placements(first_axis, None), shape=shape, stride=stride)  # type: ignore[arg-type]
        pairs = zip(first.placements, placed.placements, strict=True)
        return placed.redistribute(
            mesh, [was if was.is_shard() and was.dim < len(shape) else now for was, now in pairs]
        )

    count = head_counts[0] // parts
    shards = [None if t is None else local(t, axis) for t, axis in zip(tensors, head_axes, strict=True)]
    return tuple(whole(result) for result in function(slice(part * count, (part + 1) * count), *shards))
