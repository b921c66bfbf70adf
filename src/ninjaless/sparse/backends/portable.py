"""The Triton backend: a hash table for the maps, and implicit GEMMs along them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ninjaless.runtime import device
from ninjaless.runtime.plans import Unplanned, ceil_div, constants, fixed_size, power_of_two_above
from ninjaless.sparse.backends import configs
from ninjaless.sparse.backends.configs import Config
from ninjaless.sparse.maps.sorted_index import SortedIndex
from ninjaless.sparse.maps.tables import Pairs, Table, taps_per_bit

Fixed = tuple[Sequence[object], dict[str, int]]  # a kernel's last arguments, and its compiler's options
_SUMMED = 128  # elements, by one block


class Portable:
    path = "triton"

    def obstacle(self, where: torch.device, dtype: torch.dtype | None) -> str | None:
        return device.dtype_obstacle(dtype) or device.triton_obstacle(where)

    def index(self, coordinates: Tensor) -> SortedIndex:
        from ninjaless.sparse.maps.hash_index import HashIndex  # imports Triton

        return HashIndex(coordinates)

    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, table: Table, weight_transposed: bool, taps_flipped: bool
    ) -> Tensor:
        taps, rows = table.neighbors.shape
        channels = _, out_channels = x.shape[1], weight.shape[1 if weight_transposed else 2]
        config = configs.convolution_config(device.gpu_of(x.device), *channels, x.itemsize, table.onto is not None)
        out = x.new_empty((table.outputs, out_channels))
        if bias is not None:
            bias = (bias if bias.itemsize < 8 else bias.float()).contiguous()
        tensors = x.contiguous(), weight.to(x.dtype).contiguous(), bias, out, table.order, table.neighbors
        programs = ceil_div(rows, config.block_m) * ceil_div(out_channels, config.block_n)
        settings = *channels, taps, weight_transposed, config
        if table.onto is None:
            _kernels().gather_matmul(programs, (*tensors, table.masks), (rows,), *settings, taps_flipped)
        else:
            out.zero_() if bias is None else out.copy_(bias)  # for rows that are nobody's neighbour
            _kernels().scatter_matmul(programs * taps, tensors, (rows,), *settings)
        return out

    def weight_gradient(self, x: Tensor, out_grad: Tensor, pairs: Pairs, dtype: torch.dtype) -> Tensor:
        channels = in_channels, out_channels = x.shape[1], out_grad.shape[1]
        taps, count, size = pairs.starts.shape[0] - 1, pairs.sources.shape[0], in_channels * out_channels
        config = configs.gradient_config(gpu := device.gpu_of(x.device), *channels, x.itemsize)
        blocks = ceil_div(in_channels, config.block_m) * ceil_div(out_channels, config.block_n)
        split_length = configs.split_length(gpu, count, blocks)
        most_splits = count // split_length + taps
        partials = x.new_empty((most_splits, *channels), dtype=torch.float32)
        result = x.new_empty((taps, *channels), dtype=dtype)
        tensors = x.contiguous(), out_grad.contiguous(), *pairs, partials
        _kernels().multiply_splits(most_splits * blocks, tensors, (split_length,), *channels, taps, config)
        _kernels().sum_splits(
            taps * ceil_div(size, _SUMMED), (partials, pairs.starts, result), (split_length,), size, taps
        )
        return result


PORTABLE = Portable()


class _Kernels(NamedTuple):
    gather_matmul: Unplanned
    scatter_matmul: Unplanned
    multiply_splits: Unplanned
    sum_splits: Unplanned


@functools.cache
def _kernels() -> _Kernels:
    from ninjaless.sparse.kernels import convolution, weight_gradient  # imports Triton

    return _Kernels(
        Unplanned(convolution.gather_matmul, _for_gather),
        Unplanned(convolution.scatter_matmul, _for_scatter),
        Unplanned(weight_gradient.multiply_splits, _for_splits),
        Unplanned(weight_gradient.sum_splits, _for_sums),
    )


def _for_product(in_channels: int, out_channels: int, config: Config, *others: object) -> Fixed:
    blocks = constants(config.block_m, config.block_n, config.block_k)
    options = {"num_warps": config.warps, "num_stages": config.stages}
    return (fixed_size(in_channels), fixed_size(out_channels), *others, *blocks), options


def _for_gather(
    in_channels: int, out_channels: int, taps: int, transposed: bool, config: Config, flipped: bool
) -> Fixed:
    return _for_product(
        in_channels, out_channels, config, taps, taps_per_bit(taps), int(flipped), *constants(transposed)
    )


def _for_scatter(in_channels: int, out_channels: int, taps: int, transposed: bool, config: Config) -> Fixed:
    return _for_product(in_channels, out_channels, config, taps, *constants(transposed))


def _for_splits(in_channels: int, out_channels: int, taps: int, config: Config) -> Fixed:
    return _for_product(in_channels, out_channels, config, taps, *constants(_tap_vector(taps)))


def _for_sums(size: int, taps: int) -> Fixed:
    return (fixed_size(size), taps, *constants(_tap_vector(taps), 8, _SUMMED)), {"num_warps": 4}


def _tap_vector(taps: int) -> int:
    return max(power_of_two_above(taps + 1), 32)
