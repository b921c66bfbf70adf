"""Dropout, as `attention.dropout` defines it. The hash is of a sum: a term for the row, and one for the column."""

from __future__ import annotations

import triton
import triton.language as tl

from ninjaless.attention import dropout
from ninjaless.attention.kernels.arguments import Walk
from ninjaless.attention.kernels.rows import Box

QUERY_STEP, KEY_STEP = tl.constexpr(dropout.QUERY_STEP), tl.constexpr(dropout.KEY_STEP)
FIRST_MULTIPLIER, SECOND_MULTIPLIER = tl.constexpr(dropout.FIRST_MULTIPLIER), tl.constexpr(dropout.SECOND_MULTIPLIER)


@triton.jit
def _mixed(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ bits >> 16) * FIRST_MULTIPLIER
    return (bits ^ bits >> 13) * SECOND_MULTIPLIER


@triton.jit
def _terms(box: Box, of_keys: tl.constexpr) -> tl.tensor:
    return (box.corner.x + box.offsets.x).to(tl.uint32) * (KEY_STEP if of_keys else QUERY_STEP)


@triton.jit
def dropout_rows(walk: Walk, block: tl.tuple, ours: Box) -> tl.tensor:
    """Each own token's term, with the seed's."""
    if walk.dropout.seed is None:
        return ours.real
    else:
        salt = _mixed((tl.load(walk.dropout.seed) + block.batch).to(tl.uint32))
        salt = _mixed(salt ^ tl.load(walk.dropout.seed + walk.dropout.stride).to(tl.uint32))
        return _mixed(salt + block.head.to(tl.uint32)) + _terms(ours, walk.inverse)


@triton.jit
def dropped_out(walk: Walk, row_terms: tl.tensor, theirs: Box, tile: tl.tensor) -> tl.tensor:
    if walk.dropout.seed is not None:
        bits = _mixed(row_terms[:, None] + _terms(theirs, not walk.inverse)[None, :])
        tile *= tl.where(bits >= walk.dropout.threshold.to(tl.uint32) << 1, walk.dropout.gain, 0.0)
    return tile
