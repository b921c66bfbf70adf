"""Appending to a KV cache, with rotary embeddings. Tensors are [batch or page, y: token, x: head, 1, dim]."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from ninjaless.attention.kernels.arguments import Keys, Rows, Table, Triple
from ninjaless.attention.kernels.division import divide
from ninjaless.attention.kernels.rows import Box, load, load_channels, store
from ninjaless.attention.kernels.tables import bounded_entry, entry
from ninjaless.runtime.arguments import Divisor


class Counts(NamedTuple):
    heads_at_once: tl.constexpr
    head_groups: Divisor
    tokens: Divisor
    page_size: Divisor
    queries: tl.tensor
    query_heads: tl.tensor
    new_keys: tl.tensor
    key_heads: tl.tensor
    pages: tl.tensor
    room: tl.tensor


class Angles(NamedTuple):
    interleaved: tl.constexpr
    queries_advance: tl.constexpr
    cos: Table
    sin: Table
    positions: tl.tensor
    pairs: tl.tensor


@triton.jit
def _heads_of(token: tl.tensor, heads: tl.tensor, real: tl.tensor) -> Box:
    return Box(Triple(0, token, 0), Triple(0, 0, heads), real, Triple(1, 1, 1))


@triton.jit
def _load_turned(rows: Rows, batch: tl.tensor, box: Box, angles: Angles, position: tl.tensor) -> tl.tensor:
    """Each pair (a, b) becomes (a cos - b sin, a sin + b cos). Channels after the pairs pass through."""
    x = load(rows, batch, 0, box)
    if angles.cos.data is not None:
        channels = tl.arange(0, rows.padded_width)
        turns = channels < 2 * angles.pairs
        if angles.interleaved:
            is_first, pair, apart = channels % 2 == 0, channels // 2, 1
        else:
            is_first, pair, apart = channels < angles.pairs, channels % angles.pairs, angles.pairs
        partner = load_channels(rows, batch, 0, box, tl.where(turns, channels + tl.where(is_first, apart, -apart), 0))
        position, pair = tl.minimum(position, angles.positions - 1), tl.where(turns, pair, 0)
        cos, sin = entry(angles.cos, position, pair).to(tl.float32), entry(angles.sin, position, pair).to(tl.float32)
        turned = x.to(tl.float32) * cos[None, :] + partner.to(tl.float32) * tl.where(is_first, -sin, sin)[None, :]
        x = tl.where(turns[None, :], turned.to(x.dtype), x)
    return x


@triton.jit
def append_to_cache(
    counts: Counts,
    lengths: Table,
    page_table: Table,
    angles: Angles,
    query: Rows,
    turned: Rows,
    new: Keys,
    cache: Keys,
) -> None:
    program, group = divide(tl.program_id(0), counts.head_groups)
    batch, token = divide(program, counts.tokens)
    heads = group * counts.heads_at_once + tl.arange(0, counts.heads_at_once)
    length = bounded_entry(lengths, batch, 0, counts.room)
    if angles.cos.data is not None:
        box = _heads_of(token, heads, (heads < counts.query_heads) & (token < counts.queries))
        position = length + token if angles.queries_advance else length
        store(turned, batch, 0, box, _load_turned(query, batch, box, angles, position))

    if (token < counts.new_keys) & (length + token < counts.room):
        page, place = batch, length + token
        if page_table.data is not None:
            index, place = divide(place, counts.page_size)
            page = entry(page_table, batch, index)
        real = (heads < counts.key_heads) & (page >= 0) & (page < counts.pages)
        source, target = _heads_of(token, heads, real), _heads_of(place, heads, real)
        store(cache.key, page, 0, target, _load_turned(new.key, batch, source, angles, length + token))
        store(cache.value, page, 0, target, load(new.value, batch, 0, source))
