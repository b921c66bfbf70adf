"""Tiles by rule. They depend on the channels and never on the voxels, so that a new scan compiles nothing."""

from __future__ import annotations

import functools
from typing import NamedTuple

from ninjaless.runtime.arguments import ceil_div, power_of_two_above
from ninjaless.runtime.device import Gpu


class Tiles(NamedTuple):
    """Of a product `[height, step] @ [step, width]`."""

    height: int
    width: int
    step: int
    warps: int
    stages: int


def _side(channels: int, least: int, most: int) -> int:
    return min(max(power_of_two_above(channels), least), most)


@functools.cache
def convolution_tiles(gpu: Gpu, depth: int, channels: int, itemsize: int) -> Tiles:
    """Low tiles skip the most taps, and many blocks on a processor hide the gathers' latency.

    Only the widest layers need high tiles, or reading the weights would bound them.
    """
    step = 16 if depth <= 16 else 64 if depth % 64 == 0 and itemsize == 2 else 32
    width = _side(channels, 16, 256 // itemsize)
    if itemsize == 2 and channels % 256 == 0 and channels * depth >= 512**2 and gpu.is_roomy:
        return Tiles(128, 256, step, 8, 5)
    return Tiles(64, width, step, 2 if width <= 32 and itemsize == 2 else 4, 3 if step == 64 else 5)


@functools.cache
def gradient_tiles(gpu: Gpu, depth: int, channels: int, itemsize: int) -> Tiles:
    height, width = (_side(size, 32, 256 // itemsize) for size in (depth, channels))
    if itemsize == 2 and gpu.is_roomy:
        return Tiles(height, width, 128, 4, 5)
    return Tiles(height, width, 128 // itemsize, 8 if height * width > 64 * 128 else 4, 5)


def run_length(gpu: Gpu, pairs: int, blocks_per_run: int) -> int:
    """Pairs for one block of the weight gradient: about two blocks for each processor."""
    return max(ceil_div(pairs * blocks_per_run, 2 * gpu.processors * 128), 2) * 128
