"""The public functions on sparse tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ninjaless.runtime import internals
from ninjaless.sparse import coordinates as grid
from ninjaless.sparse import ops, pooling, reductions
from ninjaless.sparse.containers import is_left_behind
from ninjaless.sparse.geometry import LARGEST_COORDINATE, Stencil, integer, plain
from ninjaless.sparse.maps.sites import Sites
from ninjaless.sparse.tensor import Level, SparseTensor, check_same_voxels, check_sparse, layer
from ninjaless.sparse.tracing import untraced

Batch = Tensor | Iterable[int] | None  # each point's sample
_CORNERS = Stencil(((0, 1),) * 3)


def input_for(weight: Tensor, x: SparseTensor, name: str = "the input") -> SparseTensor:
    check_sparse(x, name)
    return x.to(weight.device) if is_left_behind(x.features, weight) else x


def convolve(x: SparseTensor, weight: Tensor, bias: Tensor | None, stencil: Stencil, keeps_sites: bool) -> SparseTensor:
    x = input_for(weight, x)
    level = x.level if keeps_sites else coarser(x.level, stencil)
    if keeps_sites and stencil.offsets == ((0,),) * 3:
        return x.on(level, pointwise(x.features, weight, bias, x.coordinates))
    return x.on(level, ops.convolve(x.features, weight, bias, x.level.sites.map_to(level.sites, stencil)))


def pointwise(features: Tensor, weight: Tensor, bias: Tensor | None, coordinates: Tensor) -> Tensor:
    """A convolution with one tap needs no map."""
    ops.check(features, weight, bias, 1, coordinates)
    dtype = features.dtype
    return torch.nn.functional.linear(
        features, weight.flatten(0, -2).T.to(dtype), None if bias is None else bias.to(dtype)
    )


def pool(x: SparseTensor, stencil: Stencil, mode: pooling.Mode) -> SparseTensor:
    check_sparse(x)
    level = coarser(x.level, stencil)
    return x.on(level, pooling.pool(x.features, x.level.sites, level.sites, stencil, mode))


def coarser(level: Level, stencil: Stencil) -> Level:
    """Every cell whose window holds a voxel."""
    key = stencil, level.shape, level.stride, level.centre
    made = level.sites.derive(key, functools.partial(_coarser, level, stencil))
    return Level(made.sites, made.shape, made.stride, made.centre, finer=level)


def _coarser(level: Level, stencil: Stencil) -> Level:
    shape: Any = level.shape
    box: Any = ()
    if shape is not None:  # the padding is minus the first offset
        sides = zip(shape, stencil.offsets, stencil.stride, strict=True)
        shape = tuple((size - 1 - axis[0] - axis[-1]) // step + 1 for size, axis, step in sides)
        if min(shape) < 1:
            raise ValueError(
                f"the kernel is larger than the padded shape {level.shape}; use a smaller one, or more padding"
            )
        box = (0, 0, 0), [size - 1 for size in shape]
    stride: Any = tuple(a * b for a, b in zip(level.stride, stencil.stride, strict=True))
    return Level(level.sites.index.readers(stencil, *box), shape, stride, _shifted(level.centre, stencil, level.stride))


def convolve_transposed(
    x: SparseTensor, weight: Tensor, bias: Tensor | None, stencil: Stencil, generative: bool, onto: SparseTensor | None
) -> SparseTensor:
    x = input_for(weight, x)
    if onto is not None:
        level = input_for(weight, onto, "onto").level
    elif generative:
        level = x.level.sites.derive(
            ("generative", stencil, x.shape, x.stride, x.level.centre), lambda: _finer(x.level, stencil)
        )
    elif x.level.finer and x.stride == tuple(a * b for a, b in zip(x.level.finer.stride, stencil.stride, strict=True)):
        level = x.level.finer
    else:
        raise ValueError(
            f"a transposed convolution of stride {stencil.stride} has nothing to invert: {x} does not come from a "
            "convolution of that stride. Pass the tensor whose voxels you want as `onto`, or use generative=True."
        )
    if level.sites.coordinates.device != x.coordinates.device:
        raise ValueError(
            f"onto is on {level.sites.coordinates.device} and the input on {x.coordinates.device}; move one"
        )
    return x.on(level, ops.convolve(x.features, weight, bias, level.sites.map_to(x.level.sites, stencil), reverse=True))


def _finer(level: Level, stencil: Stencil) -> Level:
    shape: Any = level.shape
    if shape is not None:
        sides = zip(shape, stencil.offsets, stencil.stride, strict=True)
        shape = tuple((size - 1) * step + axis[0] + axis[-1] + 1 for size, axis, step in sides)
    stride: Any = tuple(a // b if a % b == 0 else a / b for a, b in zip(level.stride, stencil.stride, strict=True))
    centre = _shifted(level.centre, stencil, [-step for step in stride])
    return Level(covered(level.sites, stencil, shape), shape, stride, centre)


def covered(sites: Sites, stencil: Stencil, shape: Sequence[int] | None) -> Sites:
    """Every cell that a voxel's window covers."""
    cells = grid.read_by(sites.index.coordinates, stencil).flatten(0, 1)
    if shape is not None:
        cells = cells[grid.within(cells, (0, 0, 0), [size - 1 for size in shape])]
    wide = Sites.among(cells)
    _ = wide.bounds  # before the narrowing could hide an overflow
    return Sites(wide.coordinates.int(), may_repeat=False)


def _shifted(centre: Sequence[float], stencil: Stencil, steps: Sequence[float]) -> tuple[float, ...]:
    """By the middle of the stencil."""
    return tuple(
        at + step * (axis[0] + axis[-1]) / 2 for at, axis, step in zip(centre, stencil.offsets, steps, strict=True)
    )


@untraced
def voxelize(
    points: Tensor, features: Tensor, voxel_size: float | Sequence[float], batch: Batch = None
) -> tuple[SparseTensor, Tensor]:
    """The mean of the features in each occupied voxel, and each point's row there. Rows are sorted by coordinates.

    `points` is `[count, 3]`, and `batch` gives each its sample. A point's voxel is `floor(point / voxel_size)`.
    """
    cells = _cells(_positions(points, voxel_size), batch)
    if not isinstance(features, Tensor):
        raise TypeError(f"features are a {type(features).__name__}; give a tensor")
    if features.ndim != 2 or len(features) != len(points) or not features.is_floating_point():
        raise ValueError(
            f"features are {features.dtype} {tuple(features.shape)}; give floats [{len(points)}, channels]"
        )
    if features.device != points.device:
        raise ValueError(f"features are on {features.device} and points on {points.device}; move one with .to()")
    voxels, rows = grid.distinct(cells)
    return SparseTensor.on(
        Level(Sites(voxels, may_repeat=False)), reductions.by_group(features, rows, len(voxels), "mean")
    ), rows


@untraced
def devoxelize(x: SparseTensor, points: Tensor, voxel_size: float | Sequence[float], batch: Batch = None) -> Tensor:
    """Features at points, trilinear between the centres of the voxels that exist. Features get gradients; points none.

    `voxel_size` is what `voxelize` was given; x's stride is taken into account.
    """
    check_sparse(x)
    positions = _positions(points, voxel_size)
    if points.device != x.coordinates.device:
        raise ValueError(f"x is on {x.coordinates.device} and points on {points.device}; move one with .to()")
    positions = (positions - positions.new_tensor(x.level.centre)) / positions.new_tensor(x.stride)
    rows = x.level.sites.index.rows_read_by(_cells(positions, batch), _CORNERS)
    return reductions.interpolate(x.features, rows, reductions.trilinear_weights(positions, rows))


def _positions(points: Tensor, voxel_size: float | Sequence[float]) -> Tensor:
    if not isinstance(points, Tensor) or points.ndim != 2 or points.shape[1] != 3:
        raise ValueError(f"points are {getattr(points, 'shape', type(points).__name__)}; give a tensor [count, 3]")
    given = torch.as_tensor(plain(voxel_size), dtype=torch.float64, device="cpu")
    sizes = (given if given.ndim else given.expand(3)).flatten().tolist()
    if len(sizes) != 3 or not all(0 < size < math.inf for size in sizes):
        raise ValueError(f"voxel_size is {voxel_size!r}; give a positive number, or three")
    precise = points.detach().to(torch.promote_types(points.dtype, torch.float32))
    return precise / torch.tensor(sizes, dtype=precise.dtype, device=precise.device)


def _cells(positions: Tensor, batch: Any) -> Tensor:
    samples = _samples(batch, positions)
    is_inside = (positions.abs() < LARGEST_COORDINATE).all(1)
    is_sample = None if batch is None else (samples >= 0) & (samples <= LARGEST_COORDINATE)
    if not (is_sound := is_inside if is_sample is None else is_inside & is_sample).all():
        point = int((~is_sound).nonzero()[0])
        if is_inside[point]:
            raise ValueError(f"batch is {int(samples[point])} at point {point}; number the samples from 0, under 2**30")
        raise ValueError(
            f"point {point} is at {positions[point].tolist()} voxels; "
            "drop points that are not finite or over 2**30 voxels away"
        )
    return torch.cat([samples[:, None].int(), positions.floor().int()], 1)


def _samples(batch: Any, positions: Tensor) -> Tensor:
    if batch is None:
        return positions.new_zeros(len(positions), dtype=torch.int32)
    remedy = f"give {len(positions)} integers, one per point"
    if not isinstance(batch, Tensor):
        import numpy

        array = numpy.asarray(batch)
        if array.size and array.dtype.kind not in "iub":
            raise ValueError(f"batch is a {type(batch).__name__} of {array.dtype}; {remedy}")
        batch = torch.from_numpy(array.astype(numpy.int64))
    if batch.shape != (len(positions),) or batch.is_floating_point() or batch.is_complex():
        raise ValueError(f"batch is {batch.dtype} {tuple(batch.shape)}; {remedy}")
    return batch.to(positions.device, torch.int64)


@untraced
def global_pool(x: SparseTensor, mode: str = "mean", batch_size: int = 0) -> Tensor:
    """`[batch, channels]`: the "mean", "max" or "sum" of each sample's rows, and zeros for a sample with none."""
    check_sparse(x)
    if mode not in ("mean", "max", "sum"):
        raise ValueError(f"mode is {mode!r}; use 'mean', 'max' or 'sum'")
    _ = x.level.sites.bounds
    return reductions.pool(x.features, x.coordinates[:, 0], mode, integer(batch_size, "batch_size", lowest=0))


@layer
def cat(tensors: Sequence[SparseTensor]) -> SparseTensor:
    """Join the channels of tensors that have the same voxels."""
    check_same_voxels(tensors)
    return tensors[0].on(tensors[0].level, torch.cat([each.features for each in tensors], 1))


def collate(samples: Sequence[Any]) -> Any:
    """A DataLoader's `collate_fn`. Sparse tensors become one, whose batch index is their place in the list.

    Tuples and dicts are collated member by member, and anything else as PyTorch does.
    """
    return internals.collate(samples, SparseTensor, _collated)


def _collated(samples: Sequence[SparseTensor], **_: Any) -> SparseTensor:
    grids = {(each.shape, each.stride, each.level.centre) for each in samples}
    if len(grids) > 1 or any(each.coordinates[:, 0].any() for each in samples):
        raise ValueError(f"samples have the grids {grids}; they must agree, and every batch index be 0")
    wide = (each.coordinates.to(torch.promote_types(each.coordinates.dtype, torch.int32)) for each in samples)
    cells = [torch.nn.functional.pad(each[:, 1:], (1, 0), value=place) for place, each in enumerate(wide)]
    level = Level(Sites(torch.cat(cells)), *grids.pop())
    return SparseTensor.on(level, torch.cat([each.features for each in samples]))
