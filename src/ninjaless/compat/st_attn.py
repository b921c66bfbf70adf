"""The stand-in for st_attn, FastVideo's first sliding tile attention package."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Sequence

from torch import Tensor

from ninjaless import attention


def populate(name: str, version: str) -> None:
    vars(sys.modules[name]).update(
        __version__=version, __ninjaless__=version, sliding_tile_attention=sliding_tile_attention
    )


def sliding_tile_attention(
    q_all: Tensor,
    k_all: Tensor,
    v_all: Tensor,
    window_size: Sequence[Sequence[int]],
    text_length: int,
    has_text: bool = True,
    dit_seq_shape: str = "30x48x80",
    *,
    img_latent_shape: str | None = None,  # the last argument's earlier name
) -> Tensor:
    return attend(q_all, k_all, v_all, window_size, text_length, has_text, img_latent_shape or dit_seq_shape)


def attend(
    q: Tensor, k: Tensor, v: Tensor, windows: Sequence[Sequence[int]], text_length: int, has_text: bool, shape: str
) -> Tensor:
    if not (match := re.fullmatch(r"(\d+)[x*](\d+)[x*](\d+)", shape)):
        raise ValueError(f"the sequence's shape is {shape!r}; give the canvas in tokens, such as '30x48x80'")
    canvas = [int(extent) for extent in match.groups()]
    if not has_text and q.shape[-2] != math.prod(canvas):
        raise ValueError(
            f"has_text is False and q has {q.shape[-2]} tokens, but the canvas {shape} holds {math.prod(canvas)}; "
            "pass the video's own shape"
        )
    return attention.sliding_tile_attention(
        q, k, v, windows, canvas=canvas, text_length=int(text_length) if has_text else 0
    )
