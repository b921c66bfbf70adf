"""The window along one axis, as in `patterns.neighborhood.Axis`."""

from __future__ import annotations

import triton
import triton.language as tl

from ninjaless.attention.kernels.division import divide
from ninjaless.runtime.arguments import Divisor


@triton.jit
def _round_down(position: tl.tensor, stride: Divisor) -> tl.tensor:
    return divide(position, stride)[0] * stride.value


@triton.jit
def keys_seen(
    position: tl.tensor, size: tl.tensor, kernel: tl.tensor, stride: Divisor, causal: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The half-open range of positions that a query sees, in a group of `size` tokens."""
    first = _round_down(position, stride)
    if causal:
        low = tl.maximum(tl.minimum(first + stride.value, size) - kernel, 0)
        high = position + 1
    else:
        low = tl.minimum(tl.maximum(first + stride.value // 2 - kernel // 2, 0), size - kernel)
        high = low + kernel
    return low, high


@triton.jit
def queries_seeing(
    position: tl.tensor, size: tl.tensor, kernel: tl.tensor, stride: Divisor, causal: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The inverse of `keys_seen`: the half-open range of queries that see a key."""
    ahead = kernel if causal else kernel // 2 - stride.value // 2 + stride.value
    high = tl.where(position >= size - kernel, size, tl.minimum(_round_down(position + ahead, stride), size))
    if causal:
        low = position
    else:
        low = tl.where(position < kernel, 0, _round_down(tl.maximum(position - kernel + ahead, 0), stride))
    return low, high


@triton.jit
def partners(
    position: tl.tensor,
    size: tl.tensor,
    kernel: tl.tensor,
    stride: Divisor,
    causal: tl.constexpr,
    inverse: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    if inverse:
        return queries_seeing(position, size, kernel, stride, causal)
    else:
        return keys_seen(position, size, kernel, stride, causal)
