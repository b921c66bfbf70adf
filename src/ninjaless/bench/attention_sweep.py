"""Attention between the named cases: the head dims, windows and dilations of real models."""

from __future__ import annotations

import functools

import torch

from ninjaless.attention.patterns import Extents
from ninjaless.attention.patterns.neighborhood import Axis, Neighborhood
from ninjaless.attention.patterns.sliding_tile import SlidingTiles
from ninjaless.bench import attention
from ninjaless.bench import attention_peers as peers
from ninjaless.bench.attention import Workload
from ninjaless.bench.cases import Case, Peer, Trial, times


def _image(side: int, kernel: int, dilation: int = 1) -> tuple[Axis, ...]:
    return (Axis(side, kernel, dilation=dilation),) * 2


def _cosmos(kernel: tuple[int, int], stride: tuple[int, int], dilation: tuple[int, int] = (1, 1)) -> tuple[Axis, ...]:
    return Axis(16, 16), *map(Axis, (44, 80), kernel, stride, dilation)


# The batch, the axes, the heads and the head dim.
_NEIGHBORHOODS: dict[str, tuple[int, tuple[Axis, ...], int, int]] = {
    **{f"large-d{dim}": (2, (Axis(128, 48, 16),) * 2, 1536 // dim, dim) for dim in (32, 64, 96, 128, 192, 256)},
    **{f"small-d{dim}": (8, _image(128, 7), 256 // dim, dim) for dim in (32, 128, 256)},
    **{f"small-k{kernel}": (64, _image(56, kernel), 2, 32) for kernel in (3, 13)},
    **{f"dinat-{side}": (128, _image(side, 7, side // 7), 112 // side, 32) for side in (56, 28, 14)},
    "cosmos-strided": (1, _cosmos((12, 24), (4, 8)), 16, 128),
    "cosmos-dilated": (1, _cosmos((4, 16), (1, 1), (11, 5)), 16, 128),
    "cosmos-both": (1, _cosmos((12, 16), (4, 1), (1, 5)), 16, 128),
    "weathermesh": (1, (Axis(5, 5), Axis(90, 7), Axis(186, 7)), 32, 32),
    "sequence-127": (4, (Axis(16384, 127),), 16, 64),
    "sequence-1024": (1, (Axis(32768, 1024),), 16, 128),
    "sequence-causal": (1, (Axis(32768, 4096, causal=True),), 16, 128),
}
_RAGGED_CANVASES = ((21, 45, 80), (21, 30, 52))  # Wan's, at 720p and 480p


def _ragged(work: Workload, canvas: Extents, device: torch.device) -> Trial:
    pattern, heads = SlidingTiles(canvas, (6, 8, 8), ((3, 3, 3),), 0), 12
    inputs, pairs = attention.random_inputs((1, heads, pattern.video_length, 128), device), heads
    for length, axis in zip(canvas, pattern.as_neighborhood(pattern.windows[0]).axes, strict=True):
        low, high = axis.keys_seen(torch.arange(length), axis.length)
        pairs *= int((high.clamp(max=length) - low).sum())
    others = {"dense SDPA": Peer(lambda: work.call(peers.dense, inputs), same_result=False)}
    return work.trial(attention.sliding_tiles(pattern), inputs, pairs, others)


def cases() -> list[Case]:
    found = []
    for suffix, work in (("", Workload(False, with_own_paths=False)), ("-train", Workload(True, with_own_paths=False))):
        for name, (batch, axes, heads, dim) in _NEIGHBORHOODS.items():
            pattern, shape = Neighborhood(axes), (batch, *(axis.length for axis in axes), heads, dim)
            window = (f"{key} {times(value)}" for key, value in peers.window_of(pattern).items() if max(value) > 1)
            about = ", ".join([times(shape), *window]).replace("_size", "")
            found.append(
                Case(name + suffix, about, functools.partial(attention.neighborhood_trial, work, shape, pattern))
            )
        for canvas in _RAGGED_CANVASES:
            about = f"canvas {times(canvas)}, 12 heads of 128, window 3x3x3 tiles"
            found.append(Case(f"sta-{times(canvas)}{suffix}", about, functools.partial(_ragged, work, canvas)))
    return found
