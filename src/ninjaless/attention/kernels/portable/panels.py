"""Tiles as tuples of one or two panels of channels, in the forms that lead Triton to the right layout for `mma.sync`.

The softmax stays within a warp only if each warp has whole rows of every product. Triton grants that on two conditions:

- No product is wider than tall. So a head that is wider than `walk.panel_width` is taken in halves.
- It can trace each product to the next, which it cannot through a mask's branch. `traceable` leaves it a route.

Panels also save padding. A tile's side is a power of two, but with `walk.trims_panels` a head of 96 is 64 and 32.
"""

from __future__ import annotations

import triton
import triton.language as tl

from ninjaless.attention.kernels.arguments import Rows, Walk
from ninjaless.attention.kernels.portable.products import product
from ninjaless.attention.kernels.rows import Box, load_channels, store_channels


@triton.jit
def _channels(walk: Walk, rows: Rows) -> tl.tuple:
    half: tl.constexpr = rows.padded_width // 2
    is_trimmed: tl.constexpr = walk.trims_panels and half >= 64
    if is_trimmed and rows.width <= half + half // 4:
        return tl.arange(0, half), tl.arange(half, half + half // 4)
    elif is_trimmed and rows.width <= half + half // 2:
        return tl.arange(0, half), tl.arange(half, half + half // 2)
    elif walk.panel_width > 0 and rows.padded_width > walk.panel_width:
        return tl.arange(0, half), tl.arange(half, rows.padded_width)
    else:
        return (tl.arange(0, rows.padded_width),)


@triton.jit
def zero_panels(walk: Walk, rows: Rows) -> tl.tuple:
    channels = _channels(walk, rows)
    first = tl.zeros([walk.block_m, channels[0].shape[0]], tl.float32)
    return (first, tl.zeros([walk.block_m, channels[1].shape[0]], tl.float32)) if len(channels) == 2 else (first,)


@triton.jit
def load_panels(walk: Walk, rows: Rows, batch: tl.tensor, head: tl.tensor, box: Box) -> tl.tuple:
    """Each is [tokens, channels]."""
    channels = _channels(walk, rows)
    first = load_channels(rows, batch, head, box, channels[0])
    return (first, load_channels(rows, batch, head, box, channels[1])) if len(channels) == 2 else (first,)


@triton.jit
def store_panels(walk: Walk, rows: Rows, batch: tl.tensor, head: tl.tensor, box: Box, panels: tl.tuple) -> None:
    channels = _channels(walk, rows)
    for index in tl.static_range(len(panels)):
        store_channels(rows, batch, head, box, channels[index], panels[index])


@triton.jit
def times(panels: tl.tuple, factor: tl.tensor) -> tl.tuple:
    return (panels[0] * factor, panels[1] * factor) if len(panels) == 2 else (panels[0] * factor,)


@triton.jit
def over_channels(ours: tl.tuple, theirs: tl.tuple) -> tl.tensor:
    """Each of our rows times each of theirs."""
    total = tl.zeros([ours[0].shape[0], theirs[0].shape[0]], tl.float32)
    for index in tl.static_range(len(ours)):
        total = product(ours[index], tl.trans(theirs[index]), total)
    return total


@triton.jit
def add_products(weights: tl.tensor, theirs: tl.tuple, totals: tl.tuple) -> tl.tuple:
    first = product(weights, theirs[0], totals[0])
    return (first, product(weights, theirs[1], totals[1])) if len(totals) == 2 else (first,)


@triton.jit
def traceable(walk: Walk, masked: tl.tensor, unmasked: tl.tensor) -> tl.tensor:
    """The masked scores. LLVM folds this choice away, but only after Triton has laid the products out."""
    if walk.panel_width > 0:
        masked = tl.where(tl.program_id(0) >= 0, masked, unmasked)
    return masked
