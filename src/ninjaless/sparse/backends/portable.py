"""The Triton backend: a hash table for the maps, and implicit GEMMs along them."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ninjaless.runtime import device
from ninjaless.runtime.plans import INT32_LIMIT, ceil_div
from ninjaless.sparse.backends import configs
from ninjaless.sparse.maps.sorted_index import SortedIndex
from ninjaless.sparse.maps.tables import Pairs, Table


class Portable:
    path = "triton"

    def obstacle(self, where: torch.device, dtype: torch.dtype | None) -> str | None:
        return device.triton_obstacle(where, dtype, tensor_cores=False)  # the PyTorch path uses none either

    def index(self, coordinates: Tensor) -> SortedIndex:
        from ninjaless.sparse.maps.hash_index import HashIndex  # imports Triton

        return HashIndex(coordinates)

    def convolution(
        self, x: Tensor, weight: Tensor, table: Table, weight_transposed: bool, taps_flipped: bool
    ) -> Callable[[Tensor, Tensor, Tensor | None, Table], Tensor]:
        from ninjaless.sparse.backends import launches  # imports Triton

        dtype, taps, scatters = x.dtype, table.neighbors.shape[0], table.onto is not None
        channels = _, out_channels = x.shape[1], weight.shape[-2 if weight_transposed else -1]
        config = configs.convolution_config(device.gpu_of(x.device), *channels, x.itemsize, scatters)
        block_m, channel_blocks = config.block_m, ceil_div(out_channels, config.block_n)
        height, width = weight.shape[-2:]
        if is_outputs_first := _is_outputs_first(weight):
            strides, memory_format = (height, taps * height, not weight_transposed), torch.preserve_format
        else:
            strides, memory_format = (height * width, width, weight_transposed), torch.contiguous_format
        gather = launches.gather_matmul.prepare((*channels, taps, config), strides, taps_flipped)
        scatter = launches.scatter_matmul.prepare((*channels, taps, config), strides)

        def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, table: Table) -> Tensor:
            order, neighbors, masks, onto = table
            rows = order.shape[0]
            out = x.new_empty(rows if onto is None else onto.shape[0], out_channels)
            if bias is not None:
                bias = (bias if bias.itemsize < 8 else bias.float()).contiguous()
            if weight.dtype is not dtype:  # `to` takes a microsecond to do nothing
                weight = weight.to(dtype, memory_format=memory_format)
            tensors = x.contiguous(), weight if is_outputs_first else weight.contiguous(), bias, out, order, neighbors
            programs = ceil_div(rows, block_m) * channel_blocks
            if scatters:
                out.zero_() if bias is None else out.copy_(bias)  # for rows that are nobody's neighbour
                scatter(programs * taps, tensors, (rows,))
            else:
                gather(programs, (*tensors, masks), (rows,))
            return out

        return convolve

    def weight_gradient(
        self, x: Tensor, out_grad: Tensor, pairs: Pairs, dtype: torch.dtype, taps_inside: bool
    ) -> Callable[[Tensor, Tensor, Pairs], Tensor]:
        from ninjaless.sparse.backends import launches

        channels = in_channels, out_channels = x.shape[1], out_grad.shape[1]
        taps, size = pairs.starts.shape[0] - 1, in_channels * out_channels
        config = configs.gradient_config(gpu := device.gpu_of(x.device), *channels, x.itemsize)
        blocks = ceil_div(in_channels, config.block_m) * ceil_div(out_channels, config.block_n)
        multiply = launches.multiply_splits.prepare((*channels, taps, config))
        add_up = launches.sum_splits.prepare(size, out_channels if taps_inside else size, taps)
        adders = taps * ceil_div(size, launches.SUMMED)
        shape = (in_channels, taps, out_channels) if taps_inside else (taps, *channels)

        def gradient(x: Tensor, out_grad: Tensor, pairs: Pairs) -> Tensor:
            count = pairs.sources.shape[0]
            split_length = configs.split_length(gpu, count, blocks)
            most_splits = count // split_length + taps
            partials = x.new_empty(most_splits * size, dtype=torch.float32)
            result = x.new_empty(shape, dtype=dtype)
            multiply(most_splits * blocks, (x.contiguous(), out_grad.contiguous(), *pairs, partials), (split_length,))
            add_up(adders, (partials, pairs.starts, result), (split_length,))
            return result

        return gradient


def _is_outputs_first(weight: Tensor) -> bool:
    """Whether it is a view of `[out_channels, *taps, in_channels]`, as spconv stores it. That needs no copy."""
    return not weight.is_contiguous() and weight.movedim(-1, 0).is_contiguous() and weight.numel() < INT32_LIMIT


PORTABLE = Portable()
