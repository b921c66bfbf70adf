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
from ninjaless.runtime.prepared import needs_no_dispatcher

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
    tensors = q, k, v, bias, additional_keys, additional_values
    out, lse = _attend(NEIGHBORHOOD, _check_neighborhood, tensors, (scale, kernel_size, stride, dilation, is_causal))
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
    tensors = *autocast(q, k, v), None, None, None
    return _attend(SLIDING_TILE, _check_sliding_tiles, tensors, (scale, window, canvas, tile, text_length))[0]


def _check_neighborhood(
    q: Tensor, k: Tensor, v: Tensor, bias: Any, more_keys: Any, more_values: Any, scale: Any, *window: Any
) -> tuple[Any, ...]:
    checks.alike(q=q, k=k, v=v)
    rank = q.dim() - 3
    if not 1 <= rank <= 3:
        raise ValueError(f"q has shape {list(q.shape)}; it must be [batch, *1 to 3 token axes, heads, dim]")
    checks.query_key_value(q, k, v, heads_axis=-2)
    kernel = checks.counts("kernel_size", window[0], rank)
    stride, dilation = checks.counts("stride", window[1], rank), checks.counts("dilation", window[2], rank)
    checks.window_fits(q.shape[1:-2], kernel, stride, dilation)
    if bias is not None:
        checks.bias_table("bias", bias, q, q.shape[-2], kernel)
    if more_keys is not None or more_values is not None:
        _check_additional(k, v, more_keys, more_values)
        if more_keys.shape[1] == 0:
            more_keys = more_values = None
    scale, causal = checks.scale_or_default(scale, q.shape[-1]), checks.flags("is_causal", window[3], rank)
    return q, k, v, bias, more_keys, more_values, scale, kernel, stride, dilation, causal


def _check_sliding_tiles(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Any, ...]:
    scale, window, canvas, tile, text_length = others[3:]
    checks.alike(q=q, k=k, v=v)
    checks.shaped("q", q, ["batch", "heads", "tokens", "dim"], "with heads first")
    checks.query_key_value(q, k, v, heads_axis=1)
    canvas, tile = checks.counts("canvas", canvas, 3), checks.counts("tile", tile, 3)
    check_canvas_fits("q", q.shape[2], canvas)
    text_length = checks.plain(text_length)
    is_count = isinstance(text_length, (Integral, torch.SymInt))
    room = q.shape[2] - math.prod(canvas)
    if not (is_count and 0 <= text_length <= room):
        raise ValueError(
            f"text_length is {text_length!r} but q has {room} tokens after the {math.prod(canvas)} of canvas "
            f"{tuple(canvas)}; give an int from 0 to {room}"
        )
    tile = [min(side, length) for side, length in zip(tile, canvas, strict=True)]
    windows = [min(extent, max(canvas)) for triple in windows_per_head(window, q.shape[1]) for extent in triple]
    return q, k, v, None, None, None, checks.scale_or_default(scale, q.shape[-1]), windows, canvas, tile, text_length


def windows_per_head(window: Any, heads: int) -> list[list[int]]:
    """One triple per head, or a single one if all heads share it."""
    window = checks.plain(window)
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


def _attend(op: FusedAttention, check: Any, tensors: tuple[Any, ...], options: tuple[Any, ...]) -> tuple[Tensor, ...]:
    if needs_no_dispatcher(tensors) and _go_as_they_are(tensors[2], tensors[4]):
        return op.prepared.after(check, tensors, options)
    arguments = check(*tensors, *options)
    if not is_distributed(tensors[0]):
        return _in_slices(op, *arguments)
    from ninjaless.attention.sharding import on_shards

    def on_shard(heads: slice, *shards: Any) -> tuple[Tensor, Tensor]:
        scale, windows, *rest = arguments[6:]
        if op is SLIDING_TILE and len(windows) > 3:
            windows = windows[3 * heads.start : 3 * heads.stop]
        return _in_slices(op, *shards, scale, windows, *rest)

    axis = 1 if op.heads_first else tensors[0].dim() - 2
    return on_shards(on_shard, arguments[:6], (axis, axis, axis, 0, 2, 2))


def _go_as_they_are(v: Any, more_keys: Any) -> bool:
    """Wide values are sliced, and an empty tensor of additional keys is dropped."""
    return bool(v is not None and v.dim() and v.size(-1) <= WIDEST_HEAD and (more_keys is None or more_keys.numel()))


def _in_slices(op: FusedAttention, *arguments: Any) -> tuple[Tensor, Tensor]:
    """Values wider than a kernel's registers are independent slices under the same weights."""
    q, k, v, bias, more_keys, more_values, *settings = arguments
    if v.shape[-1] <= WIDEST_HEAD:
        return op(*arguments)
    slices = [slice(first, first + WIDEST_HEAD) for first in range(0, v.shape[-1], WIDEST_HEAD)]
    parts = [
        op(q, k, v[..., part], bias, more_keys, None if more_values is None else more_values[..., part], *settings)
        for part in slices
    ]
    return torch.cat([out for out, _ in parts], -1), parts[0][1]
