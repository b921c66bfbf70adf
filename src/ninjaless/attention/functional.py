"""The public attention functions: each checks its arguments, and makes of them its op's settings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

from ninjaless.attention import checks
from ninjaless.attention.backends import Scoring
from ninjaless.attention.buffers import Buffers
from ninjaless.attention.checks import Precision
from ninjaless.attention.ops import Attention, Inputs, from_heads_first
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
    lengths: Tensor | None = None,
    additional_lengths: Tensor | None = None,
    precision: Precision = "exact",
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
        lengths: integers [batch, token axes], or [batch] for one axis: each sample's own size in a padded batch. It
            is attended as if it were alone, with the window cut to fit if need be. The padding's output is zero.
        additional_lengths: integers [batch], how many of each sample's additional keys are not padding.
        precision: "8bit" trades accuracy for speed where that is faster. It has no gradients.

    Returns:
        A contiguous [batch, *token axes, heads, v's dim].
    """
    checks.precision(
        precision, q=q, k=k, v=v, bias=bias, additional_keys=additional_keys, additional_values=additional_values
    )
    q, k, v, additional_keys, additional_values = autocast(q, k, v, additional_keys, additional_values)
    inputs = Inputs(q, k, v, bias, additional_keys, additional_values)
    options = scale, kernel_size, stride, dilation, is_causal, precision
    if isinstance(additional_keys, Tensor) and additional_keys.shape[1:2] == (0,):  # TMA takes no empty tensor
        _checked_padded_window(_WindowInputs(*inputs, None, additional_lengths), *options)
        inputs, additional_lengths = Inputs(q, k, v, bias, None, None), None
    if lengths is None and additional_lengths is None:
        out, lse = NEIGHBORHOOD(inputs, options, _checked_window)
    else:
        if isinstance(lengths, Tensor) and lengths.dim() == 1 and isinstance(q, Tensor) and q.dim() == 4:
            lengths = lengths[:, None]
        padded = _WindowInputs(*inputs, lengths, additional_lengths)
        out, lse = PADDED_NEIGHBORHOOD(padded, options, _checked_padded_window)
    return (out, lse) if return_lse else out


def sliding_tile_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: Sequence[int] | Sequence[Sequence[int]],
    *,
    canvas: Sequence[int],
    tile: Sequence[int] = DEFAULT_TILE,
    text_length: int | Tensor = 0,
    scale: float | None = None,
    precision: Precision = "exact",
) -> Tensor:
    """Attend from each tile of a video to a window of tiles around it, and between the video and its text.

    Args:
        q, k, v: [batch, heads, video tokens in tile order + text tokens, dim]; see `to_tile_order`.
        window: (t, h, w) in tiles, or one such triple per head. An even extent acts as the next odd one, and an extent
            beyond the canvas as the whole axis.
        canvas: the video's (t, h, w) in tokens. The tile need not divide it.
        tile: a tile's (t, h, w) in tokens.
        text_length: how many of the tokens after the video are text. The rest are padding, which no query sees.
            A tensor of integers [batch] gives each sample its own.
        scale: multiplies q.k; dim ** -0.5 by default.
        precision: "8bit" trades accuracy for speed where that is faster. It has no gradients.

    Returns:
        A contiguous [batch, heads, tokens, v's dim]. Rows after the video attend to all of the video and the text.
    """
    checks.precision(precision, q=q, k=k, v=v)
    q, k, v = autocast(q, k, v)
    if isinstance(text_length, Tensor) and text_length.dim():
        padded = _TileInputs(q, k, v, None, None, None, text_length)
        return PADDED_SLIDING_TILE(padded, (scale, window, canvas, tile, precision), _checked_padded_tiles)[0]
    inputs = Inputs(q, k, v, None, None, None)
    return SLIDING_TILE(inputs, (scale, window, canvas, tile, text_length, precision), _checked_tiles)[0]


class _WindowInputs(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    additional_keys: Tensor | None
    additional_values: Tensor | None
    lengths: Tensor | None
    additional_lengths: Tensor | None


class _TileInputs(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    additional_keys: Tensor | None
    additional_values: Tensor | None
    text_lengths: Tensor


class Window(NamedTuple):
    scale: float
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    is_causal: tuple[int, ...]  # torch.jit.trace takes no list of bools
    precision: str = "exact"

    @property
    def scoring(self) -> Scoring:
        return Scoring(self.scale, precision=self.precision)

    def pattern(self, buffers: Buffers) -> Neighborhood:
        per_axis = buffers.query.shape[1:-2], self.kernel_size, self.stride, self.dilation, map(bool, self.is_causal)
        return Neighborhood(tuple(map(Axis, *per_axis)), (buffers.pattern_tensors or [None])[0] is not None)

    def of_heads(self, heads: slice) -> Window:
        return self


class Tiles(NamedTuple):
    scale: float
    windows: tuple[int, ...]  # one triple, or each head's in turn
    canvas: tuple[int, ...]
    tile: tuple[int, ...]
    text_length: SymInt
    precision: str = "exact"

    @property
    def scoring(self) -> Scoring:
        return Scoring(self.scale, precision=self.precision)

    def pattern(self, buffers: Buffers) -> SlidingTiles:
        windows = tuple(zip(self.windows[0::3], self.windows[1::3], self.windows[2::3], strict=True))
        return SlidingTiles(self.canvas, self.tile, windows, self.text_length, bool(buffers.pattern_tensors))  # type: ignore[arg-type]

    def of_heads(self, heads: slice) -> Tiles:
        return self if len(self.windows) == 3 else self._replace(windows=self.windows[3 * heads.start : 3 * heads.stop])


NEIGHBORHOOD = Attention("neighborhood_attention", Inputs, Window)
SLIDING_TILE = Attention("sliding_tile_attention", Inputs, Tiles, from_heads_first)
# A schema cannot gain tensors, so calls with lengths have ops of their own.
PADDED_NEIGHBORHOOD = Attention("padded_neighborhood_attention", _WindowInputs, Window)
PADDED_SLIDING_TILE = Attention("padded_sliding_tile_attention", _TileInputs, Tiles, from_heads_first)


def _checked_window(
    inputs: Inputs,
    scale: object,
    kernel_size: object,
    stride: object,
    dilation: object,
    is_causal: object,
    precision: str,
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
    return Window(checks.scale_or_default(scale, q.shape[-1]), kernel, stride, dilation, causal, precision)


def _checked_padded_window(inputs: _WindowInputs, *options: Any) -> Window:
    window, q = _checked_window(Inputs(*inputs[:6]), *options), inputs.query
    if inputs.lengths is not None:
        checks.table("lengths", inputs.lengths, q, [q.shape[0], q.dim() - 3], "with each sample's on each token axis")
    if inputs.additional_lengths is not None:
        checks.table("additional_lengths", inputs.additional_lengths, q, [q.shape[0]], "with one for each sample")
        if inputs.additional_keys is None:
            raise ValueError("additional_lengths is given and additional_keys is None; give both, or neither")
    return window


def _checked_padded_tiles(
    inputs: _TileInputs, scale: object, window: object, canvas: object, tile: object, precision: str
) -> Tiles:
    tiles, q = _checked_tiles(Inputs(*inputs[:6]), scale, window, canvas, tile, 0, precision), inputs.query
    checks.table("text_length", inputs.text_lengths, q, [q.shape[0]], "with one for each sample; or give an int")
    return tiles._replace(text_length=q.shape[2] - math.prod(tiles.canvas))


def _checked_tiles(
    inputs: Inputs, scale: object, window: object, canvas: object, tile: object, text_length: object, precision: str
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
    return Tiles(checks.scale_or_default(scale, q.shape[-1]), windows, canvas, tile, text, precision)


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
