"""The window along one axis, as in `geometry.Axis`."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl


class Divisor(NamedTuple):
    """A divisor known at launch, with the reciprocal that turns a 20-instruction division into three."""

    value: tl.tensor
    reciprocal: tl.tensor  # None when the divisor is the constant 1
    shift: tl.tensor


@triton.jit
def divide(dividend: tl.tensor, divisor: Divisor) -> tuple[tl.tensor, tl.tensor]:
    """Quotient and remainder of a dividend that is not negative."""
    if divisor.reciprocal is None:
        quotient = dividend
    else:
        high = tl.umulhi(dividend.to(tl.uint32) << 1, divisor.reciprocal.to(tl.uint32))
        quotient = (high >> divisor.shift.to(tl.uint32)).to(tl.int32)
    return quotient, dividend - quotient * divisor.value


@triton.jit
def keys_seen(
    position: tl.tensor, size: tl.tensor, kernel: tl.tensor, stride: Divisor, causal: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The half-open range of positions that a query sees, in a group of `size` tokens."""
    first = position - divide(position, stride)[1]
    if causal:
        low = tl.maximum(tl.minimum(first + stride.value, size) - kernel, 0)
        high = position + 1
    else:
        low = tl.minimum(tl.maximum(first + stride.value // 2 - kernel // 2, 0), size - kernel)
        high = low + kernel
    return low, high
