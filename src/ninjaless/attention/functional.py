"""Neighborhood attention and sliding tile attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any, Literal, overload

import torch
from torch import Tensor

from ninjaless.attention import checks
from ninjaless.attention.ops import NEIGHBORHOOD, SLIDING_TILE, FusedAttention
from ninjaless.attention.routing import WIDEST_HEAD
from ninjaless.attention.tile_order import DEFAULT_TILE, check_canvas_fits
from ninjaless.runtime.ops import autocast, is_distributed

PerAxis = int | Sequence[int]


@overload
def neighborhood_attention(
    q: Tensor, k: Tensor, v: Tensor, kernel_size: PerAxis, *, return_lse: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
@overload
def neighborhood_attention(
    q: Tensor, k: Tensor, v: Tensor, kernel_size: PerAxis, *, return_lse: Literal[False] = False, **options: Any
) -> Tensor: ...
def neighborhood_attention(  # type: ignore[misc]
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kernel_size: PerAxis,
    *,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    is_causal: bool | Sequence[bool] = False,
    scale: float | None = None,
    bias: Tensor | None = None,
    additional_keys: Tensor | None = None,
    additional_values: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attend from each token to a window around it. At a border the window moves inward; nothing is padded.

    Args:
        q, k, v: [batch, *1 to 3 token axes, heads, dim], with any strides. k and v may have fewer heads than q, and v
            another dim.
        kernel_size: the window's extent. This and the next three take one value, or one per token axis.
        stride: how many consecutive queries share a window. The output keeps its size.
        dilation: the distance between a window's keys.
        is_causal: hide the keys after the query.
        scale: multiplies q.k; dim ** -0.5 by default.
        bias: [heads, *(2 * kernel_size - 1)], added to the scaled score at key minus query (NATTEN's `rpb`).
        additional_keys, additional_values: [batch, any number, key heads, dim], seen by every query.
        return_lse: also return the log of each softmax's denominator, [batch, *token axes, heads].

    Returns:
        A contiguous [batch, *token axes, heads, v's dim].
    """
    q, k, v, additional_keys, additional_values = autocast(q, k, v, additional_keys, additional_values)
    checks.alike(q=q, k=k, v=v)
    rank = q.dim() - 3
    if not 1 <= rank <= 3:
        raise ValueError(f"q has shape {list(q.shape)}; it must be [batch, *1 to 3 token axes, heads, dim]")
    checks.query_key_value(q, k, v, heads_axis=-2)
    kernel = checks.counts("kernel_size", kernel_size, rank)
    window = kernel, checks.counts("stride", stride, rank), checks.counts("dilation", dilation, rank)
    checks.window_fits(q.shape[1:-2], *window)
    if bias is not None:
        checks.bias_table("bias", bias, q, q.shape[-2], kernel)
    if additional_keys is not None or additional_values is not None:
        _check_additional(k, v, additional_keys, additional_values)
        if additional_keys.shape[1] == 0:
            additional_keys = additional_values = None
    settings = checks.scale_or_default(scale, q.shape[-1]), *window, checks.flags("is_causal", is_causal, rank)
    out, lse = _attend(NEIGHBORHOOD, q, k, v, bias, additional_keys, additional_values, settings)
    return (out, lse) if return_lse else out


def sliding_tile_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: Sequence[int] | Sequence[Sequence[int]],
    *,
    canvas: Sequence[int],
    tile: Sequence[int] = DEFAULT_TILE,
    text_length: int = 0,
    scale: float | None = None,
) -> Tensor:
    """Attend from each tile of a video to a window of tiles around it, and between the video and its text.

    Args:
        q, k, v: [batch, heads, video tokens in tile order + text tokens, dim]; see `to_tile_order`.
        window: (t, h, w) in tiles, or one such triple per head. An even extent acts as the next odd one, and an extent
            beyond the canvas as the whole axis.
        canvas: the video's (t, h, w) in tokens. The tile need not divide it.
        tile: a tile's (t, h, w) in tokens.
        text_length: how many of the tokens after the video are text. The rest are padding, which no query sees.
        scale: multiplies q.k; dim ** -0.5 by default.

    Returns:
        A contiguous [batch, heads, tokens, v's dim]. Rows after the video attend to all of the video and the text.
    """
    q, k, v = autocast(q, k, v)
    checks.alike(q=q, k=k, v=v)
    checks.shaped("q", q, ["batch", "heads", "tokens", "dim"], "with heads first")
    checks.query_key_value(q, k, v, heads_axis=1)
    canvas, tile = checks.counts("canvas", canvas, 3), checks.counts("tile", tile, 3)
    check_canvas_fits("q", q.shape[2], canvas)
    room = q.shape[2] - math.prod(canvas)
    if not isinstance(text_length, (Integral, torch.SymInt)) or not 0 <= text_length <= room:
        raise ValueError(
            f"text_length is {text_length!r} but q has {room} tokens after the {math.prod(canvas)} of canvas "
            f"{tuple(canvas)}; give an int from 0 to {room}"
        )
    tile = [min(side, length) for side, length in zip(tile, canvas, strict=True)]
    windows = [min(extent, max(canvas)) for triple in windows_per_head(window, q.shape[1]) for extent in triple]
    settings = checks.scale_or_default(scale, q.shape[-1]), windows, canvas, tile, text_length
    return _attend(SLIDING_TILE, q, k, v, None, None, None, settings)[0]


def windows_per_head(window: Any, heads: int) -> list[list[int]]:
    """One triple per head, or a single one if all heads share it."""
    if not isinstance(window, Sequence) or not window or not isinstance(window[0], Sequence):
        return [checks.counts("window", window, 3)]
    if len(window) != heads:
        raise ValueError(f"window has {len(window)} triples but q has {heads} heads; give {heads}, or a bare (t, h, w)")
    windows = [checks.counts(f"window[{head}]", triple, 3) for head, triple in enumerate(window)]
    return windows[:1] if all(triple == windows[0] for triple in windows) else windows


def _check_additional(k: Tensor, v: Tensor, keys: Any, values: Any) -> None:
    if keys is None or values is None:
        missing = "additional_keys" if keys is None else "additional_values"
        raise ValueError(f"{missing} is None; give both additional_keys and additional_values, or neither")
    checks.alike(k=k, additional_keys=keys, additional_values=values)
    checks.shaped("additional_keys", keys, [k.shape[0], "tokens", *k.shape[-2:]], "to match k")
    checks.shaped("additional_values", values, [*keys.shape[:3], v.shape[-1]], "to match additional_keys and v")


def _attend(
    op: FusedAttention, q: Tensor, k: Tensor, v: Tensor, bias: Any, more_keys: Any, more_values: Any, settings: Any
) -> tuple[Tensor, Tensor]:
    if is_distributed(q):
        from ninjaless.attention.sharding import on_shards

        def on_shard(heads: slice, *shards: Any) -> tuple[Tensor, Tensor]:
            scale, windows, *rest = settings
            if op is SLIDING_TILE and len(windows) > 3:
                windows = windows[3 * heads.start : 3 * heads.stop]
            return _attend(op, *shards, settings=(scale, windows, *rest))  # type: ignore[misc]

        axis = 1 if op.heads_first else q.dim() - 2
        out, lse = on_shards(on_shard, (q, k, v, bias, more_keys, more_values), (axis, axis, axis, 0, 2, 2))
        return out, lse
    if v.shape[-1] <= WIDEST_HEAD:
        return op(q, k, v, bias, more_keys, more_values, *settings)
    # Values wider than a kernel's registers are independent slices under the same weights.
    slices = [slice(first, first + WIDEST_HEAD) for first in range(0, v.shape[-1], WIDEST_HEAD)]
    parts = [
        op(q, k, v[..., part], bias, more_keys, None if more_values is None else more_values[..., part], *settings)
        for part in slices
    ]
    return torch.cat([out for out, _ in parts], -1), parts[0][1]
