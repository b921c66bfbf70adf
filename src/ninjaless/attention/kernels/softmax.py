"""The online softmax, over scores that arrive a box at a time, and its recomputation in the backward pass."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ninjaless.attention.kernels.arguments import Rows, Scale
from ninjaless.attention.kernels.rows import Box, addresses

LN_2 = tl.constexpr(0.6931471805599453)
# The first maximum. Were it minus infinity, a row that sees nothing of its first box would turn into NaN.
LOWEST = tl.constexpr(-3.0e38)


class Softmax(NamedTuple):
    maximum: tl.tensor
    total: tl.tensor


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """A cap of 50 would magnify the error of the hardware's tanh too much. Near zero the quotient cancels."""
    square = x * x
    series = x * (1 + square * (square * (2 / 15) - 1 / 3))
    return tl.where(square < 1 / 64, series, 1 - 2 / (1 + tl.exp2(x * (2 / LN_2))))


@triton.jit
def scaled(products: tl.tensor, scale: Scale) -> tl.tensor:
    """The scores, before any mask or bias."""
    if scale.early is not None:
        products *= scale.early
    if scale.is_capped:
        products = _tanh(products)
    return products


@triton.jit
def through_cap(weights: tl.tensor, raw: tl.tensor, scale: Scale) -> tl.tensor:
    """The weights, times the cap's derivative at the scores that `scaled` gave."""
    if scale.is_capped:
        weights *= 1 - raw * raw
    return weights


@triton.jit
def online_softmax_step(softmax: Softmax, scores: tl.tensor, scale: Scale) -> tuple[Softmax, tl.tensor, tl.tensor]:
    """Take in more scores. Returns their weights, and the factor by which all earlier weights shrink."""
    return softmax_step(softmax, scores, tl.maximum(softmax.maximum, tl.max(scores, 1)), scale.exponent)


@triton.jit
def softmax_step(
    softmax: Softmax, scores: tl.tensor, maximum: tl.tensor, exponent: tl.tensor
) -> tuple[Softmax, tl.tensor, tl.tensor]:
    """The same, given the score that will have a weight of 1."""
    # Subtract, then scale. One fused multiply-add would leave a rounding error that overflows on huge scores.
    weights = tl.exp2((scores - maximum[:, None]) * exponent)
    decay = tl.exp2((softmax.maximum - maximum) * exponent)
    return Softmax(maximum, softmax.total * decay + tl.sum(weights, 1)), weights, decay


@triton.jit
def local_maximum(softmax: Softmax, highest: tl.tensor) -> tl.tensor:
    """For weights in few bits: a box's own highest score in base 2, unless that would lift the total over 2 ** 32.

    Under the running maximum, small weights would round to zero, though together they may outweigh the largest.
    """
    doublings = (softmax.total.to(tl.int32, bitcast=True) >> 23) - 127
    return tl.maximum(highest, softmax.maximum + (doublings - 32).to(tl.float32))


@triton.jit
def shares(total: tl.tensor) -> tl.tensor:
    """The epilogue's division, as a column of factors. A row that saw no key stays zero."""
    return tl.where(total == 0, 0.0, 1.0 / total)[:, None]


@triton.jit
def normalize(total: tl.tensor, weighted: tl.tensor) -> tl.tensor:
    return weighted * shares(total)


@triton.jit
def log_sum_exp(softmax: Softmax, scale: Scale) -> tl.tensor:
    return (softmax.maximum * scale.exponent + tl.log2(softmax.total)) * LN_2


@triton.jit
def load_normalizer(lse: Rows, batch: tl.tensor, head: tl.tensor, box: Box) -> tl.tensor:
    """The lse in base 2. Past the edge, and for a row that saw no key, it is infinite: that makes every weight zero."""
    stored = tl.load(addresses(lse, batch, head, box), box.real, other=float("inf"))
    return tl.where(stored == float("-inf"), float("inf"), stored) * (1 / LN_2)


@triton.jit
def load_delta(delta: Rows, batch: tl.tensor, head: tl.tensor, box: Box) -> tl.tensor:
    return tl.load(addresses(delta, batch, head, box), box.real, other=0.0)


@triton.jit
def store_delta(
    delta: Rows, lse_grad: Rows, batch: tl.tensor, head: tl.tensor, box: Box, out: tl.tensor, out_grad: tl.tensor
) -> tl.tensor:
    values = tl.sum(out.to(tl.float32) * out_grad.to(tl.float32), 1)
    if lse_grad.data is not None:
        values -= load_delta(lse_grad, batch, head, box)
    tl.store(addresses(delta, batch, head, box), values, box.real)
    return values


@triton.jit
def recompute_weights(scores: tl.tensor, normalizer: tl.tensor, scale: Scale) -> tl.tensor:
    return tl.exp2(scores * scale.exponent - normalizer)
