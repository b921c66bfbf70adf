"""What the kernels that multiply share: a layer's sizes, and gathering rows of features."""

from typing import NamedTuple

import triton
import triton.language as tl


class Layer(NamedTuple):
    inputs: tl.tensor  # channels
    outputs: tl.tensor
    taps: tl.tensor
    block_m: tl.constexpr  # as in `Config`
    block_n: tl.constexpr
    block_k: tl.constexpr


@triton.jit
def load_rows(x: tl.tensor, row: tl.tensor, wanted: tl.tensor, channel: tl.tensor, channels: tl.tensor) -> tl.tensor:
    places = x + row.to(tl.int64)[:, None] * channels + channel[None, :]
    return tl.load(places, wanted[:, None] & (channel < channels)[None, :], other=0.0)
