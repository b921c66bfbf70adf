"""torchsparse.utils and torchsparse.nn.utils."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ninjaless.runtime.plans import ceil_div
from ninjaless.sparse.geometry import Stencil, plain, stencil_of, triple
from ninjaless.sparse.tracing import untraced

_ONLY_INTS = frozenset([int])


def make_ntuple(x: Any, ndim: int) -> tuple[Any, ...]:
    if type(x) is int:
        return (x,) * ndim
    if type(x) is tuple and len(x) == ndim and _ONLY_INTS.issuperset(map(type, x)):
        return x
    numbers = plain(x)
    values = tuple(numbers) if isinstance(numbers, list) else (numbers,) * ndim
    if len(values) != ndim:
        raise ValueError(f"{x!r} has {len(values)} values; give one, or {ndim}")
    return values


@functools.lru_cache(maxsize=256)
def make_tensor(x: tuple[int, ...], dtype: torch.dtype, device: Any) -> Tensor:
    return torch.tensor(x, dtype=dtype, device=device)


def make_divisible(x: int, divisor: int) -> int:
    return ceil_div(x, divisor) * divisor


def centred(size: Sequence[int]) -> tuple[int, ...]:
    """The padding that puts an even kernel's extra tap after the centre."""
    return tuple((side - 1) // 2 for side in size)


@functools.lru_cache(maxsize=1024)
def stencil_for(
    size: tuple[int, ...], stride: tuple[int, ...], padding: tuple[int, ...], dilation: tuple[int, ...]
) -> Stencil:
    """A weight's taps run along x first if their number is odd, and along z first if it is even."""
    checked = triple(size, "kernel_size"), triple(stride, "stride"), triple(padding, "padding", lowest=0)
    return stencil_of(*checked, triple(dilation, "dilation"))._replace(x_is_fastest=all(side % 2 for side in size))


@untraced
def get_kernel_offsets(size: Any, stride: Any = 1, dilation: Any = 1, device: Any = "cpu") -> Tensor:
    size, ones = make_ntuple(size, 3), (1, 1, 1)
    steps = torch.tensor(make_ntuple(stride, 3)) * torch.tensor(make_ntuple(dilation, 3))
    return (torch.tensor(stencil_for(size, ones, centred(size), ones).taps) * steps).to(device, torch.int32)


def ravel_hash(x: Any) -> Any:
    import numpy

    cells = (x - x.min(0)).astype(numpy.uint64)
    extents = cells.max(0) + numpy.uint64(1)
    return functools.reduce(
        lambda total, axis: total * extents[axis] + cells[:, axis], range(1, x.shape[1]), cells[:, 0]
    )


def sparse_quantize(
    coords: Any, voxel_size: Any = 1, *, return_index: bool = False, return_inverse: bool = False
) -> Any:
    return _quantize(coords, voxel_size, return_index, return_inverse, from_zero=False)


def sparse_quantize_from_zero(
    coords: Any, voxel_size: Any = 1, *, return_index: bool = False, return_inverse: bool = False
) -> Any:
    """1.4.0 shifts each axis to start at 0, and models were trained on that."""
    return _quantize(coords, voxel_size, return_index, return_inverse, from_zero=True)


def _quantize(coords: Any, voxel_size: Any, return_index: bool, return_inverse: bool, from_zero: bool) -> Any:
    import numpy

    cells = numpy.floor(numpy.asarray(coords) / numpy.array(make_ntuple(voxel_size, 3)))
    if not (abs(cells) < 2**30).all():
        raise ValueError("coords has a point that is not finite, or over 2**30 voxels away; drop such points")
    cells = cells.astype(numpy.int32)
    fits_a_key = len(cells) and numpy.prod(numpy.ptp(cells, axis=0) + 1.0) < 2**63
    _, index, inverse = numpy.unique(
        ravel_hash(cells) if fits_a_key else cells, return_index=True, return_inverse=True, axis=0
    )
    voxels = cells[index] - (cells.min(0) if from_zero and len(cells) else 0)
    results = [voxels, *[index] * bool(return_index), *[inverse.reshape(-1)] * bool(return_inverse)]
    return results if len(results) > 1 else voxels


def collate_tensors(kind: Any, inputs: Sequence[Any]) -> Any:
    if len({each.stride for each in inputs}) > 1:
        raise ValueError(f"inputs have the strides {[each.stride for each in inputs]}; they must agree")
    columns = []
    for place, each in enumerate(inputs):
        each.feats, each.coords = torch.as_tensor(each.feats), torch.as_tensor(each.coords)
        columns.append(torch.nn.functional.pad(each.coords, (1, 0) if kind.IS_BATCH_FIRST else (0, 1), value=place))
    return kind(torch.cat([each.feats for each in inputs]), torch.cat(columns), inputs[0].stride)


def collate_dicts(collate: Callable[[Sequence[Any]], Any], inputs: Sequence[Any]) -> Any:
    def joined(values: list[Any]) -> Any:
        if isinstance(values[0], dict):
            return collate_dicts(collate, values)
        if isinstance(values[0], Tensor) or type(values[0]).__name__ == "ndarray":
            return torch.stack([torch.as_tensor(value) for value in values])
        return collate(values) if hasattr(values[0], "IS_BATCH_FIRST") else values

    return {key: joined([each[key] for each in inputs]) for key in inputs[0]} if isinstance(inputs[0], dict) else inputs
