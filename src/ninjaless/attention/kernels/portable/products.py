"""Matrix products, with float32 sums."""

from __future__ import annotations

import triton
import triton.language as tl

from ninjaless.attention.kernels.arguments import Scale
from ninjaless.attention.kernels.softmax import scaled


@triton.jit
def product(a: tl.tensor, b: tl.tensor, accumulator: tl.tensor) -> tl.tensor:
    # For float32, three TF32 products give nearly full precision and still use the tensor cores.
    return tl.dot(a.to(b.dtype), b, accumulator, input_precision="tf32x3" if b.dtype == tl.float32 else "tf32")


@triton.jit
def row_products(ours: tl.tensor, theirs: tl.tensor) -> tl.tensor:
    return product(ours, tl.trans(theirs), tl.zeros([ours.shape[0], theirs.shape[0]], tl.float32))


@triton.jit
def raw_scores(ours: tl.tensor, theirs: tl.tensor, scale: Scale) -> tl.tensor:
    return scaled(row_products(ours, theirs), scale)
