"""One softmax over all keys, from the results of splits that each saw some of them."""

from __future__ import annotations

import triton
import triton.language as tl

from ninjaless.attention.kernels.softmax import LOWEST


@triton.jit
def merge_splits(
    outs: tl.tensor,  # [splits, rows, width]
    lses: tl.tensor,  # [splits, rows]
    out: tl.tensor,
    lse: tl.tensor,
    splits: tl.tensor,
    rows: tl.tensor,
    most_splits: tl.constexpr,
    width: tl.constexpr,
    padded_width: tl.constexpr,
) -> None:
    row, split, channels = tl.program_id(0), tl.arange(0, most_splits), tl.arange(0, padded_width)
    places, is_split = split * rows + row, split < splits
    parts = tl.load(outs + places[:, None] * width + channels[None, :], is_split[:, None] & (channels < width), 0.0)
    logs = tl.load(lses + places, is_split, float("-inf"))
    maximum = tl.maximum(tl.max(logs), LOWEST)
    weights = tl.exp(logs - maximum)
    total = tl.sum(weights)
    merged = tl.sum(parts * weights[:, None], 0) * tl.where(total == 0, 0.0, 1.0 / total)
    tl.store(out + row * width + channels, merged.to(out.dtype.element_ty), channels < width)
    tl.store(lse + row, maximum + tl.log(total))
