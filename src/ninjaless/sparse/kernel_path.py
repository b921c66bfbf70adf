"""Launching the kernels that multiply. Each function has a twin in `torch_path`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ninjaless.runtime.arguments import ceil_div, constants, fixed_size, power_of_two_above
from ninjaless.runtime.device import Gpu
from ninjaless.runtime.plans import Resizable, gpu_for
from ninjaless.sparse import tiling
from ninjaless.sparse.kernels import convolution
from ninjaless.sparse.kernels import weight_gradient as gradient
from ninjaless.sparse.tables import Pairs, Table, taps_per_bit

Plan = tuple[tuple[Any, ...], dict[str, Any]]
_SUMMED = 128  # by one block


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, table: Table, transposed: bool, mirrored: bool) -> Tensor:
    taps, rows = table.neighbors.shape
    depth, channels = x.shape[1], weight.shape[1 if transposed else 2]
    tiles = tiling.convolution_tiles(gpu_for(x.device), depth, channels, x.itemsize)
    out = x.new_empty((table.outputs, channels))
    tensors = x.contiguous(), weight.to(x.dtype).contiguous(), bias if bias is None else bias.contiguous(), out
    programs = ceil_div(rows, tiles.height) * ceil_div(channels, tiles.width)
    if table.onto is None:
        _gather_matmul(programs, (*tensors, *table[:3]), (rows,), depth, channels, taps, mirrored, transposed, tiles)
    else:
        out.zero_() if bias is None else out.copy_(bias)  # for rows that are nobody's neighbour
        _scatter_matmul(programs * taps, (*tensors, *table[:2]), (rows,), depth, channels, taps, transposed, tiles)
    return out


def weight_gradient(x: Tensor, out_grad: Tensor, pairs: Pairs, dtype: torch.dtype) -> Tensor:
    depth, channels, taps, count = x.shape[1], out_grad.shape[1], pairs.starts.shape[0] - 1, pairs.sources.shape[0]
    tiles = tiling.gradient_tiles(gpu := gpu_for(x.device), depth, channels, x.itemsize)
    blocks = ceil_div(depth, tiles.height) * ceil_div(channels, tiles.width)
    run_length = tiling.run_length(gpu, count, blocks)
    most_runs = count // run_length + taps
    partials, result = (
        x.new_empty((most_runs, depth, channels), dtype=torch.float32),
        x.new_empty((taps, depth, channels), dtype=dtype),
    )
    _multiply_runs(
        most_runs * blocks,
        (x.contiguous(), out_grad.contiguous(), *pairs, partials),
        (run_length,),
        depth,
        channels,
        taps,
        tiles,
    )
    _add_runs(
        taps * ceil_div(depth * channels, _SUMMED),
        (partials, pairs.starts, result),
        (run_length,),
        depth * channels,
        taps,
    )
    return result


def _options(tiles: tiling.Tiles) -> dict[str, Any]:
    return {"num_warps": tiles.warps, "num_stages": tiles.stages}


def _tap_vector(taps: int) -> int:
    return max(power_of_two_above(taps + 1), 32)


def _plan_convolution(
    gpu: Gpu, depth: int, channels: int, taps: int, mirrored: bool, transposed: bool, tiles: tiling.Tiles
) -> Plan:
    sizes = fixed_size(depth), fixed_size(channels), taps, taps_per_bit(taps), int(mirrored)
    return (*sizes, *constants(transposed, *tiles[:3])), _options(tiles)


def _plan_scatter(gpu: Gpu, depth: int, channels: int, taps: int, transposed: bool, tiles: tiling.Tiles) -> Plan:
    return (fixed_size(depth), fixed_size(channels), taps, *constants(transposed, *tiles[:3])), _options(tiles)


def _plan_runs(gpu: Gpu, depth: int, channels: int, taps: int, tiles: tiling.Tiles) -> Plan:
    return (fixed_size(depth), fixed_size(channels), taps, *constants(_tap_vector(taps), *tiles[:3])), _options(tiles)


def _plan_sums(gpu: Gpu, size: int, taps: int) -> Plan:
    return (fixed_size(size), taps, *constants(_tap_vector(taps), 8, _SUMMED)), {"num_warps": 4}


_gather_matmul = Resizable(convolution.gather_matmul, _plan_convolution)
_scatter_matmul = Resizable(convolution.scatter_matmul, _plan_scatter)
_multiply_runs = Resizable(gradient.multiply_runs, _plan_runs)
_add_runs = Resizable(gradient.add_runs, _plan_sums)
