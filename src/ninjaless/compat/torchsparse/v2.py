"""TorchSparse 2.1: the batch is the first column, and striding divides the coordinates."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ninjaless.compat.torchsparse import convolution, points, settings, tensor, utils
from ninjaless.compat.torchsparse.convolution import ONES, times
from ninjaless.compat.torchsparse.tensor import BaseTensor, OnlyIn
from ninjaless.compat.torchsparse.utils import make_ntuple
from ninjaless.compat.warning import warn_once
from ninjaless.sparse import coordinates as grid
from ninjaless.sparse import reductions
from ninjaless.sparse.geometry import Stencil
from ninjaless.sparse.maps.sites import Sites
from ninjaless.sparse.tracing import untraced

Numbers = tuple[int, ...]
_OLDER = (
    "torchsparse==1.4.0 or torchsparse==2.0.0, whichever the program pins. They give different results: 2.0.0 drops "
    "some negative voxels when it strides, and 1.4.0's sparse_quantize shifts each axis to start at 0"
)


class SparseTensor(BaseTensor):
    IS_BATCH_FIRST, COLUMNS = True, "batch, x, y, z"
    cmaps, kmaps = OnlyIn(_OLDER), OnlyIn(_OLDER)

    def __init__(self, feats: Any, coords: Any, stride: Any = 1, spatial_range: Any = None) -> None:
        super().__init__(feats, coords, stride)
        self.spatial_range = None if spatial_range is None else make_ntuple(spatial_range, 4)
        self._caches = settings.new_cache()

    def like(self, feats: Tensor) -> SparseTensor:
        other = object.__new__(SparseTensor)
        other.feats, other.coords, other.stride = feats, self.coords, self.stride
        other.spatial_range, other._caches = self.spatial_range, self._caches
        return other

    @property
    def _shared(self) -> dict[Any, Any]:
        return self._caches.hashmaps

    def dense(self) -> Tensor:
        if self.spatial_range is None:
            raise ValueError("spatial_range is None; give the SparseTensor one, as (batch, x, y, z)")
        return to_dense(self.feats, self.coords, self.spatial_range)


@untraced
def to_dense(feats: Tensor, coords: Tensor, spatial_range: Any) -> Tensor:
    return reductions.to_dense(feats, coords, make_ntuple(spatial_range, 4), "spatial_range")


def cat(inputs: Sequence[SparseTensor]) -> SparseTensor:
    joined = tensor.cat(inputs)
    joined.spatial_range = None  # as upstream, where it decides which voxels a later stride keeps
    return joined


class Window(NamedTuple):
    """A convolution's geometry, with a number for each of x, y and z."""

    size: Numbers
    stride: Numbers
    padding: Numbers
    dilation: Numbers = ONES  # ones, unless `apply_dilation` is on. It multiplies the padding too.

    def stencil(self, padding: Numbers) -> Stencil:
        return utils.stencil_for(self.size, self.stride, times(padding, self.dilation), self.dilation)

    @property
    def spans(self) -> tuple[Numbers, Numbers, Numbers]:
        """The size, stride and padding, in cells."""
        size = tuple((k - 1) * d + 1 for k, d in zip(self.size, self.dilation, strict=True))
        return size, self.stride, times(self.padding, self.dilation)

    def coarser(self, extents: Sequence[int]) -> Numbers:
        """The size of a dense convolution's output. `finer` is that of a transposed one's."""
        return tuple((n + 2 * p - k) // s + 1 for n, k, s, p in zip(extents, *self.spans, strict=True))

    def finer(self, extents: Sequence[int]) -> Numbers:
        return tuple((n - 1) * s - 2 * p + k for n, k, s, p in zip(extents, *self.spans, strict=True))

    @property
    def only_divides(self) -> bool:
        """Whether TorchSparse may find the output's cells by dividing the input's by the stride."""
        return all(step in (1, side) for step, side in zip(self.stride, self.spans[0], strict=True))


def _windowed(sites: Sites, window: Window, out_extents: Numbers | None, taps: Stencil) -> Sites:
    """The output cells within `out_extents` whose window holds a voxel. With None, the highest voxel sets the extents.

    `taps` is what the convolution will read. It serves only to warn of voxels that no output reads.
    """
    low, high = (bound[1:] for bound in sites.index.bounds)
    first = [0, 0, 0]
    if settings.state.allow_negative_coordinates:
        first = [math.trunc((n + k - 1 - 2 * p) / s) for n, k, s, p in zip(low, *window.spans, strict=True)]
    last = [extent - 1 for extent in out_extents or window.coarser([top + 1 for top in high])]
    for axis, (offsets, step) in enumerate(zip(taps.offsets, window.stride, strict=True)):
        is_cut = low[axis] < first[axis] * step + offsets[0] or high[axis] > last[axis] * step + offsets[-1]
        if is_cut and len(offsets) >= step and low[axis] <= high[axis]:
            warn_once(
                "This strided convolution drops voxels at the border, as TorchSparse 2.1's does and its checkpoints "
                "expect. For a new model, call torchsparse.nn.functional.set_kmap_mode('hashmap') and use a "
                "kernel_size equal to the stride, or give the input an ample spatial_range."
            )
    return sites.index.readers(window.stencil(window.padding), first, last)


def _generated(sites: Sites, window: Window, out_extents: Numbers | None) -> Sites:
    """The output cells of a generative layer: every tap of every input, moved into `out_extents` if outside."""
    cells = grid.read_by(sites.index.coordinates, window.stencil(utils.centred(window.size))).flatten(0, 1)
    if out_extents is not None:
        cells[:, 1:] = cells[:, 1:].clamp(min=0).minimum(cells.new_tensor(out_extents) - 1)
    return Sites.among(cells)


@untraced
def spdownsample(
    _coords: Tensor,
    stride: Any = 2,
    kernel_size: Any = 2,
    padding: Any = 0,
    spatial_range: Any = None,
    downsample_mode: str = "spconv",
) -> Tensor:
    sites, window = SparseTensor(None, _coords).sites(), _window(kernel_size, stride, padding)
    if window.only_divides or downsample_mode == "minkowski":
        return sites.index.divided_by(window.stride).coordinates
    return _windowed(sites, window, _extents(spatial_range), window.stencil(window.padding)).coordinates


@untraced
def spupsample_generative(
    _coords: Tensor, stride: Any = 2, kernel_size: Any = 2, padding: Any = 0, spatial_range: Any = None
) -> Tensor:
    sites = SparseTensor(None, _coords).sites()
    return _generated(sites, _window(kernel_size, stride, padding), _extents(spatial_range)).coordinates.int()


def _window(kernel_size: Any, stride: Any, padding: Any) -> Window:
    return Window(make_ntuple(kernel_size, 3), make_ntuple(stride, 3), make_ntuple(padding, 3))


def _extents(spatial_range: Any) -> Numbers | None:
    return None if spatial_range is None else make_ntuple(spatial_range, 4)[1:]


@untraced
def conv3d(
    input: SparseTensor,
    weight: Tensor,
    kernel_size: Any,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    config: Any = None,
    transposed: bool = False,
    generative: bool = False,
    training: bool = False,
) -> SparseTensor:
    input = convolution.input_for(weight, input)
    window, dilation, caches = _window(kernel_size, stride, padding), make_ntuple(dilation, 3), input._caches
    caches.cmaps.setdefault(input.stride, (input.coords, input.spatial_range))
    if window.size == window.stride == ONES:
        return convolution.pointwise(input, weight, bias)
    if transposed and not generative and window.stride != ONES:
        key = convolution.over(input.stride, window.stride), window.size, window.stride, dilation
        return convolution.invert(input, weight, bias, caches.kmaps, key)

    window = window._replace(dilation=convolution.applied_dilation(dilation))
    sites, extents = convolution.sites_of(input), _extents(input.spatial_range)
    centred = window.stencil(utils.centred(window.size))
    # In this mode, the default, the taps of a strided or even kernel start at the padding. Otherwise they are centred.
    is_on_the_fly = settings.geometry_mode("kmap_mode", config) == "hashmap_on_the_fly"
    if transposed and generative:
        extents = window.finer(extents) if extents else None
        fine = sites.derive(("generated", window, extents), lambda: _generated(sites, window, extents))
        # TorchSparse reads through the mirror image of the taps that made the cells, and checkpoints rely on it.
        output = convolution.convolve(input, weight, bias, fine, sites, convolution.mirrored(centred), transposed=True)
        output.move_to(fine, convolution.over(input.stride, window.stride))
    elif window.stride == ONES:
        extents = window.coarser(extents) if extents and not transposed else extents
        stencil = window.stencil((0, 0, 0)) if is_on_the_fly and math.prod(window.size) % 2 == 0 else centred
        output = convolution.convolve(input, weight, bias, sites, sites, stencil, transposed)
    else:
        extents = window.coarser(extents) if extents else None
        stencil = window.stencil(window.padding) if is_on_the_fly else centred
        if not is_on_the_fly and (
            window.only_divides or settings.geometry_mode("downsample_mode", config) == "minkowski"
        ):
            coarse = sites.derive(("divided", window.stride), lambda: sites.index.divided_by(window.stride))
        else:
            rule = "windowed", window, extents, settings.state.allow_negative_coordinates
            coarse = sites.derive(rule, lambda: _windowed(sites, window, extents, stencil))
        output = convolution.convolve(input, weight, bias, sites, coarse, stencil)
        output.move_to(coarse, times(input.stride, window.stride))
        convolution.remember(caches.kmaps, (input.stride, window.size, window.stride, dilation), input, output, stencil)
    output.spatial_range = (input.spatial_range[0], *extents) if extents else None  # type: ignore[index]
    if generative or output.stride not in caches.cmaps:
        caches.cmaps[output.stride] = output.coords, output.spatial_range
    return output


class Conv3d(convolution.BaseConv3d):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = 3,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        bias: bool = False,
        transposed: bool = False,
        generative: bool = False,
        config: Any = None,
    ) -> None:
        if generative and not transposed:
            raise ValueError("generative is True and transposed False; set transposed=True too")
        window = _window(kernel_size, stride, padding)
        keeps_lone_tap = window.stride != ONES
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, bias, transposed, keeps_lone_tap)
        # TorchSparse ignores the given padding on an axis with an odd kernel and no stride.
        self.padding = tuple((k - 1) // 2 if k % 2 and s == 1 else p for k, s, p in zip(*window.spans, strict=True))
        self.generative, self._config = generative, config

    @untraced
    def forward(self, input: SparseTensor) -> SparseTensor:
        bias: Any = self.bias
        geometry = self.stride, self.padding, self.dilation, self._config, self.transposed, self.generative
        return conv3d(input, self.kernel, self.kernel_size, bias, *geometry)


def sphash(coords: Tensor, offsets: Tensor | None = None) -> Tensor:
    return points.fnv_hash(coords, offsets, is_batch_first=True)


def calc_ti_weights(coords: Tensor, idx_query: Tensor, scale: float = 1) -> Tensor:
    """`idx_query` and the result are `[points, 8]`."""
    return reductions.trilinear_weights(coords[:, :3] / scale, idx_query)


def sparse_collate(inputs: Sequence[SparseTensor]) -> SparseTensor:
    return utils.collate_tensors(SparseTensor, inputs)


def sparse_collate_fn(inputs: Sequence[Any]) -> Any:
    return utils.collate_dicts(sparse_collate, inputs)
