"""The public attention functions: each checks its arguments, and makes of them its op's settings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

from ninjaless.attention import checks
from ninjaless.attention.ops import Attention, Inputs
from ninjaless.attention.patterns.neighborhood import Axis, Neighborhood
from ninjaless.attention.patterns.sliding_tile import SlidingTiles
from ninjaless.attention.tile_order import DEFAULT_TILE
from ninjaless.runtime.ops import SymInt, autocast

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
    inputs = Inputs(q, k, v, bias, additional_keys, additional_values)
    if isinstance(additional_keys, Tensor) and additional_keys.shape[1:2] == (0,):  # TMA takes no empty tensor
        _checked_window(inputs, scale, kernel_size, stride, dilation, is_causal)
        inputs = Inputs(q, k, v, bias, None, None)
    out, lse = NEIGHBORHOOD(inputs, (scale, kernel_size, stride, dilation, is_causal), _checked_window)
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
    inputs = Inputs(q, k, v, None, None, None)
    return SLIDING_TILE(inputs, (scale, window, canvas, tile, text_length), _checked_tiles)[0]


class Window(NamedTuple):
    scale: float
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    is_causal: tuple[int, ...]  # torch.jit.trace takes no list of bools

    def pattern(self, query: Tensor, key: Tensor) -> Neighborhood:
        per_axis = query.shape[1:-2], self.kernel_size, self.stride, self.dilation, map(bool, self.is_causal)
        return Neighborhood(tuple(map(Axis, *per_axis)))

    def of_heads(self, heads: slice) -> Window:
        return self


class Tiles(NamedTuple):
    scale: float
    windows: tuple[int, ...]  # one triple, or each head's in turn
    canvas: tuple[int, ...]
    tile: tuple[int, ...]
    text_length: SymInt

    def pattern(self, query: Tensor, key: Tensor) -> SlidingTiles:
        windows = tuple(zip(self.windows[0::3], self.windows[1::3], self.windows[2::3], strict=True))
        return SlidingTiles(self.canvas, self.tile, windows, self.text_length)  # type: ignore[arg-type]

    def of_heads(self, heads: slice) -> Tiles:
        return self if len(self.windows) == 3 else self._replace(windows=self.windows[3 * heads.start : 3 * heads.stop])


NEIGHBORHOOD = Attention("neighborhood_attention", Inputs, Window)
SLIDING_TILE = Attention("sliding_tile_attention", Inputs, Tiles, heads_first=True)


def _checked_window(
    inputs: Inputs, scale: object, kernel_size: object, stride: object, dilation: object, is_causal: object
) -> Window:
    q, k, v, bias, additional_keys, additional_values = inputs
    checks.alike(q=q, k=k, v=v)
    rank = q.dim() - 3
    if not 1 <= rank <= 3:
        raise ValueError(f"q has shape {list(q.shape)}; it must be [batch, *1 to 3 token axes, heads, dim]")
    checks.query_key_value(q, k, v, heads_axis=-2)
    kernel = checks.counts("kernel_size", kernel_size, rank)
    stride, dilation = checks.counts("stride", stride, rank), checks.counts("dilation", dilation, rank)
    checks.window_fits(q.shape[1:-2], kernel, stride, dilation)
    if bias is not None:
        checks.bias_table("bias", bias, q, q.shape[-2], kernel)
    if additional_keys is not None or additional_values is not None:
        _check_additional(k, v, additional_keys, additional_values)
    causal = checks.flags("is_causal", is_causal, rank)
    return Window(checks.scale_or_default(scale, q.shape[-1]), kernel, stride, dilation, causal)


def _checked_tiles(
    inputs: Inputs, scale: object, window: object, canvas: object, tile: object, text_length: object
) -> Tiles:
    q, k, v = inputs.query, inputs.key, inputs.value
    checks.alike(q=q, k=k, v=v)
    checks.shaped("q", q, ["batch", "heads", "tokens", "dim"], "with heads first")
    checks.query_key_value(q, k, v, heads_axis=1)
    canvas, tile = checks.counts("canvas", canvas, 3), checks.counts("tile", tile, 3)
    checks.canvas_fits("q", q.shape[2], canvas)
    text, room = checks.plain("text_length", text_length), q.shape[2] - math.prod(canvas)
    if not (isinstance(text, (int, torch.SymInt)) and 0 <= text <= room):
        raise ValueError(
            f"text_length is {text_length!r} but q has {room} tokens after the {math.prod(canvas)} of canvas "
            f"{canvas}; give an int from 0 to {room}"
        )
    tile = tuple([min(side, length) for side, length in zip(tile, canvas, strict=True)])
    windows = tuple([min(extent, max(canvas)) for triple in windows_per_head(window, q.shape[1]) for extent in triple])
    return Tiles(checks.scale_or_default(scale, q.shape[-1]), windows, canvas, tile, text)


def windows_per_head(window: object, heads: int) -> list[tuple[int, ...]]:
    """One triple per head, or a single one if all heads share it."""
    window = checks.plain("window", window)
    if not isinstance(window, Sequence) or not window or not isinstance(window[0], Sequence):
        return [checks.counts("window", window, 3)]
    if len(window) != heads:
        raise ValueError(f"window has {len(window)} triples but q has {heads} heads; give {heads}, or a bare (t, h, w)")
    windows = [checks.counts(f"window[{head}]", triple, 3) for head, triple in enumerate(window)]
    return windows[:1] if all(triple == windows[0] for triple in windows) else windows


def _check_additional(k: Tensor, v: Tensor, keys: Tensor | None, values: Tensor | None) -> None:
    if keys is None or values is None:
        missing = "additional_keys" if keys is None else "additional_values"
        raise ValueError(f"{missing} is None; give both additional_keys and additional_values, or neither")
    checks.alike(k=k, additional_keys=keys, additional_values=values)
    checks.shaped("additional_keys", keys, [k.shape[0], "tokens", *k.shape[-2:]], "to match k")
    checks.shaped("additional_values", values, [*keys.shape[:3], v.shape[-1]], "to match additional_keys and v")
