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
    """Low tiles skip the most taps. Wide layers need high ones, or reading the weights would bound them."""
    step = 16 if depth <= 16 else 64 if depth % 64 == 0 and itemsize == 2 else 32
    width = _side(channels, 32, 256 // itemsize)
    if itemsize == 2 and channels % 256 == 0 and gpu.is_roomy:
        return Tiles(128, 256, step, 8, 5)
    if width == 128 and depth >= 128:
        return Tiles(128, 128, step, 8, 5 if gpu.is_roomy else 4)
    return Tiles(64, width, step, 4, 5)


@functools.cache
def gradient_tiles(depth: int, channels: int, itemsize: int) -> Tiles:
    height, width = (_side(size, 32, 256 // itemsize) for size in (depth, channels))
    return Tiles(height, width, 128 // itemsize, 8 if height * width > 64 * 128 else 4, 5)


def run_length(gpu: Gpu, pairs: int, blocks_per_run: int) -> int:
    """Pairs for one block of the weight gradient: about two blocks for each processor."""
    return max(ceil_div(pairs * blocks_per_run, 2 * gpu.processors * 64), 4) * 64
