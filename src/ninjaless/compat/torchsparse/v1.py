"""TorchSparse 1.4 and 2.0: the batch is the last column, and coordinates stay in cells of the finest grid."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ninjaless.compat.torchsparse import convolution, points, utils
from ninjaless.compat.torchsparse.convolution import ONES, times
from ninjaless.compat.torchsparse.tensor import BaseTensor, OnlyIn
from ninjaless.compat.torchsparse.utils import make_ntuple
from ninjaless.compat.warning import warn_once
from ninjaless.runtime.plans import ceil_div
from ninjaless.sparse import reductions
from ninjaless.sparse.geometry import Stencil
from ninjaless.sparse.maps.sites import Sites
from ninjaless.sparse.tracing import untraced


class SparseTensor(BaseTensor):
    IS_BATCH_FIRST, COLUMNS = False, "x, y, z, batch"
    _caches, spatial_range, dense = (OnlyIn("torchsparse==2.1.0") for _ in range(3))

    def __init__(self, feats: Any, coords: Any, stride: Any = 1) -> None:
        super().__init__(feats, coords, stride)
        self.cmaps: dict[Any, Any] = {}
        self.kmaps: dict[Any, Any] = {}

    def like(self, feats: Tensor) -> SparseTensor:
        other = object.__new__(SparseTensor)
        other.feats, other.coords, other.stride = feats, self.coords, self.stride
        other.cmaps, other.kmaps = self.cmaps, self.kmaps
        return other

    @property
    def _shared(self) -> dict[Any, Any]:
        return self.kmaps


def _stencil(size: tuple[int, ...], spacing: tuple[int, ...]) -> Stencil:
    return utils.stencil_for(size, ONES, times(utils.centred(size), spacing), spacing)


def _downsampled(
    sites: Sites,
    size: tuple[int, ...],
    stride: tuple[int, ...],
    tensor_stride: tuple[int, ...],
    dilation: tuple[int, ...] = ONES,
) -> Sites:
    """A strided convolution's output cells, which are multiples of `stride * tensor_stride`.

    Where the stride is 1 or the kernel's size, each voxel is rounded to one. Otherwise TorchSparse adds every tap's
    offset to every voxel, and keeps the multiples from the lowest voxel up.
    """
    index, period = sites.index, times(stride, tensor_stride)
    steps, lowest = index.coordinates.new_tensor([1, *period]), index.bounds[0][1:]
    if dilation != ONES or not all(step in (1, side) for step, side in zip(stride, size, strict=True)):
        stencil = convolution.mirrored(_stencil(size, times(tensor_stride, dilation)))._replace(stride=period)
        coarse = index.readers(stencil, list(map(ceil_div, lowest, period)))
    elif min(lowest) < 0 and sys.modules["torchsparse"].__version__.startswith("2"):
        warn_once(
            "TorchSparse 2.0 rounds negative coordinates toward zero when it strides, which drops some voxels, and so "
            "does this stand-in. Shift the coordinates to start at 0, or ask for torchsparse==1.4.0."
        )
        coarse = Sites.among(torch.div(index.coordinates, steps, rounding_mode="trunc"))
    else:
        coarse = index.divided_by(period)
    return Sites(coarse.coordinates * steps, may_repeat=False)


@untraced
def spdownsample(coords: Tensor, stride: Any = 2, kernel_size: Any = 2, tensor_stride: Any = 1) -> Tensor:
    sizes = (make_ntuple(each, 3) for each in (kernel_size, stride, tensor_stride))
    return SparseTensor.own_columns(_downsampled(SparseTensor(None, coords).sites(), *sizes).coordinates)


@untraced
def conv3d(
    input: SparseTensor,
    weight: Tensor,
    kernel_size: Any,
    bias: Tensor | None = None,
    stride: Any = 1,
    dilation: Any = 1,
    transposed: bool = False,
    epsilon: float = 0.0,
    mm_thresh: int = 0,
    kmap_mode: str = "hashmap",
) -> SparseTensor:
    input = convolution.input_for(weight, input)
    size, stride, dilation = (make_ntuple(each, 3) for each in (kernel_size, stride, dilation))
    input.cmaps.setdefault(input.stride, input.coords)
    if size == stride == ONES:
        return convolution.pointwise(input, weight, bias)
    if transposed and stride != ONES:
        key = convolution.over(input.stride, stride), size, stride, dilation
        return convolution.invert(input, weight, bias, input.kmaps, key)
    applied = convolution.applied_dilation(dilation)
    fine, stencil = convolution.sites_of(input), _stencil(size, times(input.stride, applied))
    if stride == ONES:
        return convolution.convolve(input, weight, bias, fine, fine, stencil, transposed)
    rule = size, stride, input.stride, applied
    coarse = fine.derive(rule, lambda: _downsampled(fine, *rule))
    output = convolution.convolve(input, weight, bias, fine, coarse, stencil)
    output.move_to(coarse, times(input.stride, stride))
    convolution.remember(input.kmaps, (input.stride, size, stride, dilation), input, output, stencil)
    output.cmaps.setdefault(output.stride, output.coords)
    return output


class Conv3d(convolution.BaseConv3d):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = 3,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        transposed: bool = False,
        config: Any = None,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, dilation, bias, transposed, keeps_lone_tap=False
        )

    @untraced
    def forward(self, input: SparseTensor) -> SparseTensor:
        bias: Any = self.bias
        return conv3d(input, self.kernel, self.kernel_size, bias, self.stride, self.dilation, self.transposed)


def sphash(coords: Tensor, offsets: Tensor | None = None) -> Tensor:
    hashes = points.fnv_hash(coords, offsets, is_batch_first=False)
    return (hashes >> 60 & 15) ^ (hashes & 2**60 - 1)  # these releases fold the top 4 bits into the lowest


def calc_ti_weights(coords: Tensor, idx_query: Tensor, scale: float = 1) -> Tensor:
    """`idx_query` and the result are `[8, points]`."""
    return reductions.trilinear_weights(coords[:, :3] / scale, idx_query.T).T.contiguous()


def sparse_collate(inputs: Sequence[SparseTensor]) -> SparseTensor:
    return utils.collate_tensors(SparseTensor, inputs)


def sparse_collate_fn(inputs: Sequence[Any]) -> Any:
    return utils.collate_dicts(sparse_collate, inputs)
