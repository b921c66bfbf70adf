"""The patch for fastvideo-kernel: its sliding tile attention becomes ours, and its other names stay."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ninjaless.compat.st_attn import attend


def patch(package: Any) -> None:
    package.sliding_tile_attention = package.ops.sliding_tile_attention = sliding_tile_attention


def sliding_tile_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window_size: Sequence[Sequence[int]],
    text_length: int,
    has_text: bool = True,
    seq_shape: str = "30x48x80",
) -> Tensor:
    return attend(q, k, v, window_size, text_length, has_text, seq_shape)
