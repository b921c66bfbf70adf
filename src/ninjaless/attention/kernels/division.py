"""Division by a multiplication and a shift."""

from __future__ import annotations

import triton
import triton.language as tl

from ninjaless.runtime.arguments import Divisor


@triton.jit
def divide(dividend: tl.tensor, divisor: Divisor) -> tuple[tl.tensor, tl.tensor]:
    """Quotient and remainder of a dividend that is not negative."""
    if divisor.reciprocal is None:
        quotient = dividend
    else:
        high = tl.umulhi(dividend.to(tl.uint32) << 1, divisor.reciprocal.to(tl.uint32))
        quotient = (high >> divisor.shift.to(tl.uint32)).to(tl.int32)
    return quotient, dividend - quotient * divisor.value
