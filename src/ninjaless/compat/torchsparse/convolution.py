"""What the generations' convolutions have in common."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ninjaless.compat.torchsparse import columns
from ninjaless.compat.torchsparse.tensor import BaseTensor, check_sparse
from ninjaless.compat.torchsparse.utils import make_ntuple
from ninjaless.compat.warning import warn_once, warned
from ninjaless.sparse import functional, ops
from ninjaless.sparse.containers import is_left_behind
from ninjaless.sparse.geometry import Stencil, integer, triple
from ninjaless.sparse.maps.sites import Sites

ONES = (1, 1, 1)


def input_for(weight: Tensor, input: BaseTensor) -> Any:
    check_sparse(input)
    if not isinstance(input.feats, Tensor):
        raise TypeError(f"feats are a {type(input.feats).__name__}; give a tensor, as sparse_collate does")
    if is_left_behind(input.feats, weight):
        input = input.like(input.feats).to(weight.device)
    input.stride = make_ntuple(input.stride, 3)  # programs assign it
    return input


def sites_of(input: BaseTensor) -> Sites:
    return input.known(_check_columns).sites


def _check_columns(input: BaseTensor, sites: Sites) -> None:
    """Warn of columns in the other generation's order. That takes a sync, so only one doubtful input is examined."""
    rival = 3 if input.IS_BATCH_FIRST else 1  # where the other generation's batch column would be in `sites`
    if input.stride != ONES or "columns" in warned or not columns.look_doubtful(sites.index.bounds, rival):
        return
    warned.add("columns")
    if columns.are_swapped(sites.index.coordinates, rival):
        order, releases = ("x, y, z, batch", "1.4.0 or 2.0.0") if input.IS_BATCH_FIRST else ("batch, x, y, z", "2.1.0")
        warn_once(
            f"The coordinates' columns seem to be {order}, but this release of TorchSparse reads {input.COLUMNS}, "
            f"and so sees {sites.index.bounds[1][0] + 1} samples. Reorder them, or ask for torchsparse=={releases}."
        )


def applied_dilation(dilation: Any) -> tuple[int, ...]:
    """Ones, unless the program asks for more: TorchSparse ignores dilation, so checkpoints were trained without."""
    steps = make_ntuple(dilation, 3)
    if steps == ONES or sys.modules["torchsparse.backends"].apply_dilation:
        return steps
    warn_once(
        "TorchSparse ignores a convolution's dilation, and so does this stand-in, to match its checkpoints. "
        "For a new model, set torchsparse.backends.apply_dilation = True."
    )
    return ONES


def times(a: Sequence[Any], b: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(x * y for x, y in zip(a, b, strict=True))


def over(a: Sequence[Any], b: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(x // y for x, y in zip(a, b, strict=True))


def mirrored(stencil: Stencil) -> Stencil:
    return stencil._replace(offsets=tuple(tuple(-offset for offset in axis) for axis in stencil.offsets))


def by_tap(weight: Tensor) -> Tensor:
    return weight[None] if weight.ndim == 2 else weight


def pointwise(input: BaseTensor, weight: Tensor, bias: Tensor | None) -> Any:
    input.check_coords()
    return input.like(functional.pointwise(input.feats, by_tap(weight), bias, input.coords))


def convolve(
    input: BaseTensor,
    weight: Tensor,
    bias: Tensor | None,
    fine: Sites,
    coarse: Sites,
    stencil: Stencil,
    transposed: bool = False,
) -> Any:
    """The result still has the input's coordinates."""
    feats = input.feats.half() if weight.dtype == torch.float16 else input.feats
    return input.like(ops.convolve(feats, by_tap(weight), bias, fine.map_to(coarse, stencil), bool(transposed)))


def remember(
    kmaps: dict[Any, Any], key: tuple[Any, ...], input: BaseTensor, output: BaseTensor, stencil: Stencil
) -> None:
    """Keep what a transposed convolution needs to invert this one.

    It goes with the output's coordinates. `kmaps` has the latest too, for inputs whose coordinates a program has made.
    """
    place = {name: value for name, value in vars(input).items() if name in ("coords", "stride", "spatial_range")}
    coarse = output.known()
    coarse.origins[key] = origin = place, input.sites(), stencil
    kmaps[key] = {coarse.sites: origin}


def invert(input: BaseTensor, weight: Tensor, bias: Tensor | None, kmaps: dict[Any, Any], key: tuple[Any, ...]) -> Any:
    if key not in kmaps:
        raise ValueError(
            f"a transposed convolution of kernel_size {key[1]} and stride {key[2]} has nothing to invert: none "
            f"with the same took a tensor of stride {key[0]} on these caches. Run one first, and hand the caches on."
        )
    coarse = input.known()
    place, fine, stencil = coarse.origins.get(key) or next(reversed(kmaps[key].values()))
    output = convolve(input, weight, bias, fine, coarse.sites, stencil, transposed=True)
    vars(output).update(place)
    return output


class BaseConv3d(torch.nn.Module):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any,
        dilation: Any,
        bias: bool,
        transposed: bool,
        keeps_lone_tap: bool,
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels = integer(in_channels, "in_channels"), integer(out_channels, "out_channels")
        self.kernel_size, self.stride = triple(kernel_size, "kernel_size"), triple(stride, "stride")
        self.dilation, self.transposed = dilation, bool(transposed)
        self.kernel_volume = math.prod(self.kernel_size)
        taps = [self.kernel_volume] if self.kernel_volume > 1 or keeps_lone_tap else []
        self.kernel = Parameter(torch.empty(*taps, self.in_channels, self.out_channels))
        self.register_parameter("bias", Parameter(torch.empty(self.out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = (self.kernel_volume * (self.out_channels if self.transposed else self.in_channels)) ** -0.5
        for parameter in self.parameters():
            torch.nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        shown = f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, stride={self.stride}"
        return shown + ", transposed=True" * self.transposed

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        """A 1x1x1 kernel is `[in, out]` in some releases, and `[1, in, out]` in others."""
        stored = state_dict.get(f"{prefix}kernel")
        if stored is not None and by_tap(stored).shape == by_tap(self.kernel).shape:
            state_dict[f"{prefix}kernel"] = stored.reshape(self.kernel.shape)
        super()._load_from_state_dict(state_dict, prefix, *rest)


def tune(*args: Any, **kwargs: Any) -> None:
    """There is nothing to tune: rules choose the tiles."""
