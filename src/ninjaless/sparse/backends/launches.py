"""The kernels that multiply, each with the arguments that a layer fixes."""

from __future__ import annotations

from ninjaless.runtime.arguments import Constant
from ninjaless.runtime.plans import Fixed, Unplanned, constants, fixed_size, power_of_two_above
from ninjaless.sparse.backends.configs import Config
from ninjaless.sparse.kernels import convolution, weight_gradient
from ninjaless.sparse.kernels.rows import Layer
from ninjaless.sparse.maps.tables import taps_per_bit

SUMMED = 128  # elements, by one block of `sum_splits`
Sizes = tuple[int, int, int, Config]  # in_channels, out_channels and taps, with their config


def _fixed(sizes: Sizes, *others: object) -> Fixed:
    in_channels, out_channels, taps, config = sizes
    blocks = constants(config.block_m, config.block_n, config.block_k)
    layer = Layer(fixed_size(in_channels), fixed_size(out_channels), taps, *blocks)
    return (layer, *others), {"num_warps": config.warps, "num_stages": config.stages}


def _tap_vector(taps: int) -> Constant:
    return Constant(max(power_of_two_above(taps + 1), 32))


def _strides(tap: int, row: int, is_transposed: bool) -> convolution.Strides:
    return convolution.Strides(fixed_size(tap), fixed_size(row), Constant(is_transposed))


def _for_gather(sizes: Sizes, strides: tuple[int, int, bool], flipped: bool) -> Fixed:
    _, _, taps, _ = sizes
    return _fixed(sizes, taps_per_bit(taps), int(flipped), _strides(*strides))


def _for_splits(sizes: Sizes) -> Fixed:
    _, _, taps, _ = sizes
    return _fixed(sizes, _tap_vector(taps))


def _for_sums(size: int, run: int, taps: int) -> Fixed:
    return (fixed_size(size), fixed_size(run), taps, _tap_vector(taps), *constants(8, SUMMED)), {"num_warps": 4}


gather_matmul = Unplanned(convolution.gather_matmul, _for_gather)
scatter_matmul = Unplanned(convolution.scatter_matmul, lambda sizes, strides: _fixed(sizes, _strides(*strides)))
multiply_splits = Unplanned(weight_gradient.multiply_splits, _for_splits)
sum_splits = Unplanned(weight_gradient.sum_splits, _for_sums)
