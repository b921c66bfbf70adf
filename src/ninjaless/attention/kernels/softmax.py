"""Softmax over scores that arrive a box at a time."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

LN_2 = tl.constexpr(0.6931471805599453)
# The first maximum. Were it minus infinity, a row that sees nothing of its first box would turn into NaN.
LOWEST = tl.constexpr(-3.0e38)


class Scale(NamedTuple):
    """The softmax is of 2 ** (exponent * (early * q.k + bias))."""

    early: tl.tensor | None  # None unless there is a bias or the scale is not positive: it costs a multiplication
    exponent: tl.tensor
    whole: tl.tensor  # as the user gave it


class Softmax(NamedTuple):
    maximum: tl.tensor
    total: tl.tensor


@triton.jit
def absorb(softmax: Softmax, scores: tl.tensor, scale: Scale) -> tuple[Softmax, tl.tensor, tl.tensor]:
    """Take in more scores. Returns their weights, and the factor by which all earlier weights shrink."""
    maximum = tl.maximum(softmax.maximum, tl.max(scores, 1))
    # Subtract, then scale. One fused multiply-add would leave a rounding error that overflows on huge scores.
    weights = tl.exp2((scores - maximum[:, None]) * scale.exponent)
    decay = tl.exp2((softmax.maximum - maximum) * scale.exponent)
    return Softmax(maximum, softmax.total * decay + tl.sum(weights, 1)), weights, decay


@triton.jit
def normalize(total: tl.tensor, weighted: tl.tensor) -> tl.tensor:
    return weighted * (1.0 / total)[:, None]


@triton.jit
def log_sum_exp(softmax: Softmax, scale: Scale) -> tl.tensor:
    return (softmax.maximum * scale.exponent + tl.log2(softmax.total)) * LN_2
