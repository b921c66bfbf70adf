"""Implicit GEMMs: each block gathers rows straight into the tensor cores, and each output is written once."""

from typing import NamedTuple

import triton
import triton.language as tl

from ninjaless.sparse.kernels.rows import Layer, load_rows
from ninjaless.sparse.kernels.tabulating import BAND


class Strides(NamedTuple):
    """Of a weight. A row holds all the outputs of one input, or if transposed all the inputs of one output."""

    tap: tl.tensor
    row: tl.tensor
    is_transposed: tl.constexpr


@triton.jit
def lowest_bit(mask: tl.tensor) -> tl.tensor:
    """The place of the lowest set bit, read from a float's exponent."""
    return ((mask & -mask).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127


@triton.jit
def _weights(weight: tl.tensor, strides: Strides, tap: tl.tensor, inner: tl.tensor, channel: tl.tensor) -> tl.tensor:
    """The addresses of a block of one tap's matrix."""
    if strides.is_transposed:
        return weight + tap * strides.tap + (inner[:, None] + channel[None, :] * strides.row)
    else:
        return weight + tap * strides.tap + (inner[:, None] * strides.row + channel[None, :])


@triton.jit
def _epilogue(
    out: tl.tensor, row: tl.tensor, channel: tl.tensor, layer: Layer, sums: tl.tensor, bias: tl.tensor
) -> None:
    """A row of -1 is not stored."""
    if bias is not None:
        sums += tl.load(bias + channel, channel < layer.outputs).to(tl.float32)[None, :]
    places = out + row.to(tl.int64)[:, None] * layer.outputs + channel[None, :]
    tl.store(places, sums, (row >= 0)[:, None] & (channel < layer.outputs)[None, :])


@triton.jit
def gather_matmul(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    neighbors: tl.tensor,
    masks: tl.tensor,
    rows: tl.tensor,
    layer: Layer,
    taps_per_bit: tl.tensor,
    taps_flipped: tl.tensor,
    strides: Strides,
) -> None:
    """out[order[p]] = bias + the sum over taps t of x[neighbors[t, p]] @ weight[t].

    `weight` is `[taps, inputs, outputs]`, once its taps are flipped, if so asked.
    """
    channel_blocks = tl.cdiv(layer.outputs, layer.block_n)
    first = tl.program_id(0) // channel_blocks * layer.block_m
    place = first + tl.arange(0, layer.block_m)
    channel = tl.program_id(0) % channel_blocks * layer.block_n + tl.arange(0, layer.block_n)
    exists, ahead = place < rows, tl.arange(0, layer.block_k)

    # Rows are sorted by which neighbours they have, so a block's rows together lack most taps.
    live = 0
    for band in tl.static_range(layer.block_m // BAND):
        live |= tl.load(masks + first // BAND + band, first + band * BAND < rows, other=0)

    # One flat loop with no branch, over the live taps and the input channels, so that Triton prefetches across taps.
    sums = tl.zeros((layer.block_m, layer.block_n), tl.float32)
    member, k = 0, 0
    for _ in range(tl.sum((live >> tl.arange(0, 32)) & 1) * taps_per_bit * tl.cdiv(layer.inputs, layer.block_k)):
        tap = lowest_bit(live) * taps_per_bit + member
        neighbor = tl.load(neighbors + tap.to(tl.int64) * rows + place, exists & (tap < layer.taps), other=-1)
        inner = tl.multiple_of(k, layer.block_k) + ahead
        features = load_rows(x, neighbor, neighbor >= 0, inner, layer.inputs)
        stored_tap = tl.where(taps_flipped != 0, layer.taps - 1 - tap, tap).to(tl.int64)
        matrix = _weights(weight, strides, stored_tap, inner, channel)
        in_matrix = ((inner < layer.inputs) & (tap < layer.taps))[:, None] & (channel < layer.outputs)[None, :]
        sums = tl.dot(features, tl.load(matrix, in_matrix, other=0.0), sums, input_precision="tf32x3")

        ends_tap = k + layer.block_k >= layer.inputs
        ends_bit = ends_tap & (member + 1 == taps_per_bit)
        k = tl.where(ends_tap, 0, k + layer.block_k)
        member = tl.where(ends_bit, 0, member + ends_tap.to(tl.int32))
        live = tl.where(ends_bit, live & (live - 1), live)

    _epilogue(out, tl.load(order + place, exists, other=-1), channel, layer, sums, bias)


@triton.jit
def scatter_matmul(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    neighbors: tl.tensor,
    rows: tl.tensor,
    layer: Layer,
    strides: Strides,
) -> None:
    """out[neighbors[t, p]] = bias + x[order[p]] @ weight[t], where no row is a neighbour twice. A block takes a tap."""
    channel_blocks = tl.cdiv(layer.outputs, layer.block_n)
    channel = tl.program_id(0) % channel_blocks * layer.block_n + tl.arange(0, layer.block_n)
    tap = (tl.program_id(0) // channel_blocks % layer.taps).to(tl.int64)
    place = tl.program_id(0) // channel_blocks // layer.taps * layer.block_m + tl.arange(0, layer.block_m)
    neighbor = tl.load(neighbors + tap * rows + place, place < rows, other=-1)
    if tl.max(neighbor) >= 0:
        row = tl.load(order + place, neighbor >= 0, other=0)
        sums = tl.zeros((layer.block_m, layer.block_n), tl.float32)
        for k in range(0, layer.inputs, layer.block_k):
            inner = k + tl.arange(0, layer.block_k)
            matrix = _weights(weight, strides, tap, inner, channel)
            weights = tl.load(matrix, (inner < layer.inputs)[:, None] & (channel < layer.outputs)[None, :], other=0.0)
            features = load_rows(x, row, neighbor >= 0, inner, layer.inputs)
            sums = tl.dot(features, weights, sums, input_precision="tf32x3")
        _epilogue(out, neighbor, channel, layer, sums, bias)
