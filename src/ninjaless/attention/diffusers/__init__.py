"""Sparse self-attention in diffusers' Wan, HunyuanVideo, CogVideoX, LTX and FLUX transformers, with one call."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from ninjaless.attention import checks
from ninjaless.attention.checks import Precision
from ninjaless.attention.diffusers.models import Model, recognize
from ninjaless.attention.diffusers.plans import Neighborhoods, Tiles, Window
from ninjaless.attention.diffusers.switch import Switch, turn_off
from ninjaless.attention.mask_strategy import read_mask_strategy
from ninjaless.attention.patterns import Extents

__all__ = ["disable_sparse_attention", "enable_neighborhood_attention", "enable_sliding_tile_attention"]


def enable_sliding_tile_attention(
    transformer: nn.Module,
    window: int | Sequence[int] | Sequence[Sequence[int]] | None = None,
    *,
    tile: int | Sequence[int] | None = None,
    mask_strategy: str | os.PathLike[str] | None = None,
    dense_layers: Iterable[int] = (),
    dense_steps: int = 0,
    precision: Precision = "exact",
) -> None:
    """Make each tile of the video attend to a window of tiles and to the text. It replaces any earlier choice.

    Args:
        transformer: a pipeline's `transformer`, which is changed in place.
        window: (t, h, w) in tiles, or one such triple per head. For FLUX, this and `tile` may be (h, w).
        tile: a tile's extents in tokens: (6, 8, 8) by default, and (16, 16) for FLUX.
        mask_strategy: in place of `window`, FastVideo's file of a window for each step, layer and head.
        dense_layers: the blocks to leave alone, numbered in the order in which they run. -1 is the last.
        dense_steps: how many denoising steps at the start of each run are left alone.
        precision: "8bit" trades accuracy for speed in the sparse layers. It has no gradients.
    """
    transformer, model = recognize(transformer)
    if (window is None) == (mask_strategy is None):
        raise ValueError(f"window is {window!r} and mask_strategy is {mask_strategy!r}; give exactly one of them")
    layers = model.layers(transformer)
    heads: Any = layers[0].heads
    pattern = Tiles(
        model.tile if tile is None else _extents("tile", tile, model),
        None if window is None else _window(window, heads, model),
        None if mask_strategy is None else _strategy(mask_strategy, len(layers), heads),
        precision,
    )
    _turn_on(transformer, model, pattern, dense_layers, dense_steps)


def enable_neighborhood_attention(
    transformer: nn.Module,
    kernel_size: int | Sequence[int],
    *,
    stride: int | Sequence[int] = 1,
    dense_layers: Iterable[int] = (),
    dense_steps: int = 0,
    precision: Precision = "exact",
) -> None:
    """Make each token of the video attend to a window around it and to the text. It replaces any earlier choice.

    Args:
        transformer: a pipeline's `transformer`, which is changed in place.
        kernel_size: the window's (t, h, w) in tokens, cut to fit the grid. For FLUX, this and `stride` may be (h, w).
        stride: how many consecutive queries share a window.
        dense_layers: the blocks to leave alone, numbered in the order in which they run. -1 is the last.
        dense_steps: how many denoising steps at the start of each run are left alone.
        precision: "8bit" trades accuracy for speed in the sparse layers. It has no gradients.
    """
    transformer, model = recognize(transformer)
    pattern = Neighborhoods(_extents("kernel_size", kernel_size, model), _extents("stride", stride, model), precision)
    if any(shared > extent for shared, extent in zip(pattern.stride, pattern.kernel_size, strict=True)):
        raise ValueError(f"stride is {stride!r} and kernel_size {kernel_size!r}; give a stride of at most kernel_size")
    _turn_on(transformer, model, pattern, dense_layers, dense_steps)


def disable_sparse_attention(transformer: nn.Module) -> None:
    """Give the transformer its own attention back. If it already has it, nothing happens."""
    turn_off(recognize(transformer)[0])


def _turn_on(
    transformer: nn.Module, model: Model, pattern: Tiles | Neighborhoods, dense_layers: object, dense_steps: object
) -> None:
    checks.precision(pattern.precision)
    count, steps = len(model.layers(transformer)), checks.plain("dense_steps", dense_steps)
    if type(steps) is not int or steps < 0:
        raise ValueError(f"dense_steps is {dense_steps!r}; give a number of steps: an int from 0")
    listed = checks.plain("dense_layers", dense_layers)
    dense = checks.plain("dense_layers", list(listed)) if isinstance(listed, Iterable) else None
    if dense is None or not all(type(layer) is int and -count <= layer < count for layer in dense):
        raise ValueError(
            f"dense_layers is {dense_layers!r} and the transformer has {count} layers; give a list of ints from "
            f"{-count} to {count - 1}"
        )
    turn_off(transformer)
    Switch(transformer, model, pattern, sorted(set(range(count)) - {layer % count for layer in dense}), steps)


def _extents(name: str, value: object, model: Model) -> Extents:
    value = checks.plain(name, value)
    if model.is_image and not (isinstance(value, Sequence) and len(value) == 3):
        y, x = checks.counts(name, value, 2)
        return 1, y, x
    t, y, x = checks.counts(name, value, 3)
    return t, y, x


def _window(window: object, heads: int, model: Model) -> Window:
    window = checks.plain("window", window)
    if not (isinstance(window, Sequence) and window and isinstance(window[0], (list, tuple))):
        return _extents("window", window, model)
    if len(window) != heads:
        raise ValueError(f"window has {len(window)} entries but the transformer has {heads} heads; give one for each")
    return tuple([_extents(f"window[{head}]", each, model) for head, each in enumerate(window)])


def _strategy(path: object, layers: int, heads: int) -> list[list[list[Extents]]]:
    if not isinstance(path, (str, os.PathLike)):
        raise ValueError(f"mask_strategy is a {type(path).__name__}; give the path of a .json or .json.gz file")
    strategy = read_mask_strategy(path)
    if (len(strategy[0]), len(strategy[0][0])) != (layers, heads):
        raise ValueError(
            f"mask_strategy {str(path)!r} has {len(strategy[0])} layers of {len(strategy[0][0])} heads, but the "
            f"transformer has {layers} of {heads}; give the file that was made for this model"
        )
    return strategy
