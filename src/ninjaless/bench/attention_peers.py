"""Other implementations of local attention. Each function takes q, k and v, as ninjaless does, and returns a result."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ninjaless.attention.patterns.neighborhood import Axis, Neighborhood
from ninjaless.attention.patterns.sliding_tile import SlidingTiles

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def heads_first(tensor: Tensor) -> Tensor:
    return tensor.flatten(1, -3).transpose(1, 2)


def coordinates(index: Tensor, lengths: list[int]) -> list[Tensor]:
    return [index // math.prod(lengths[axis + 1 :]) % length for axis, length in enumerate(lengths)]


def sees(axes: tuple[Axis, ...], query: list[Tensor], key: list[Tensor]) -> Any:
    """Whether queries see keys, both given by coordinates."""
    seen: Any = True
    for axis, ours, theirs in zip(axes, query, key, strict=True):
        size = axis.length
        if axis.dilation > 1:
            seen, size = (ours % axis.dilation == theirs % axis.dilation) & seen, axis.group_size(ours % axis.dilation)
            ours, theirs = ours // axis.dilation, theirs // axis.dilation
        low, high = axis.keys_seen(ours, size)
        seen = (low <= theirs) & (theirs < high) & seen
    return seen


def dense(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Every query against every key, heads first."""
    return torch.nn.functional.scaled_dot_product_attention(q, k, v)


def natten(pattern: Neighborhood) -> Attention:
    module = importlib.import_module("natten")
    importlib.import_module("natten.libnatten")  # neither our stand-in nor an unbuilt natten has it
    return functools.partial(getattr(module, f"na{len(pattern.axes)}d"), **window_of(pattern))


def window_of(pattern: Neighborhood) -> dict[str, Any]:
    _, *settings = zip(*pattern.axes, strict=True)
    return dict(zip(("kernel_size", "stride", "dilation", "is_causal"), settings, strict=True))


def fastvideo_ops() -> Any:
    """At its best. On Hopper, it would silently take its slower Triton kernels if its extension failed to load."""
    ops = importlib.import_module("fastvideo_kernel.ops")
    if any(each.__module__.startswith("ninjaless") for each in (ops.sliding_tile_attention, ops.video_sparse_attn)):
        raise RuntimeError("it is patched to call ninjaless")
    if torch.cuda.get_device_capability() == (9, 0):
        importlib.import_module("fastvideo_kernel._C.fastvideo_kernel_ops")
    return ops


def fastvideo(pattern: SlidingTiles, heads: int) -> Attention:
    function = fastvideo_ops().sliding_tile_attention
    windows = list(pattern.windows) * (heads // len(pattern.windows))
    return lambda q, k, v: function(q, k, v, windows, pattern.text_length, True, "x".join(map(str, pattern.canvas)))
