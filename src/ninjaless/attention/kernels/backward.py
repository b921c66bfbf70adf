"""The portable backward kernels.

With P the softmax's weights and dO the output's gradient:

    delta = rowsum(O * dO) - dlse        dS = P * (dO V' - delta)
    dQ = scale * dS K        dK = scale * dS' Q        dV = P' dO

Each kernel recomputes P from the saved lse and sums only into rows that it owns, so there are no atomics and every run
gives the same bits. `query_gradient` runs first: it leaves delta for the others.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ninjaless.attention.kernels.forward import AdditionalKeys, Keys, product, raw_scores, restrict, row_products
from ninjaless.attention.kernels.rows import Box, Rows, Triple, addresses, line, load, store
from ninjaless.attention.kernels.softmax import LN_2, Scale
from ninjaless.attention.kernels.walk import Walk, advance, hide_past_edge, locate, look, own, start, visited
from ninjaless.attention.kernels.window import Divisor, divide


class Queries(NamedTuple):
    """What the backward pass knows of each query."""

    query: Any
    upstream: Any  # dO
    lse: Rows
    delta: Rows


class Slabs(NamedTuple):
    """All queries in storage order, cut into equal parts."""

    rows: tl.constexpr
    columns: tl.constexpr
    heads: Divisor
    key_blocks: Divisor
    slabs: Divisor
    slab_length: tl.tensor
    length: tl.tensor
    height: Divisor
    width: Divisor


@triton.jit
def load_normalizer(lse: Rows, batch: tl.tensor, head: tl.tensor, box: Box) -> tl.tensor:
    """The lse in base 2. Past the edge it is infinite, which makes every weight zero."""
    return tl.load(addresses(lse, batch, head, box), box.real, other=float("inf")) * (1 / LN_2)


@triton.jit
def load_delta(delta: Rows, batch: tl.tensor, head: tl.tensor, box: Box) -> tl.tensor:
    return tl.load(addresses(delta, batch, head, box), box.real, other=0.0)


@triton.jit
def leave_delta(
    delta: Rows, lse_grad: Rows, batch: tl.tensor, head: tl.tensor, box: Box, out: tl.tensor, upstream: tl.tensor
) -> tl.tensor:
    values = tl.sum(out.to(tl.float32) * upstream.to(tl.float32), 1)
    if lse_grad.data is not None:
        values -= load_delta(lse_grad, batch, head, box)
    tl.store(addresses(delta, batch, head, box), values, box.real)
    return values


@triton.jit
def recompute_weights(scores: tl.tensor, normalizer: tl.tensor, scale: Scale) -> tl.tensor:
    return tl.exp2(scores * scale.exponent - normalizer)


@triton.jit
def score_gradients(
    scores: tl.tensor, normalizer: tl.tensor, delta: tl.tensor, upstream: tl.tensor, v: tl.tensor, scale: Scale
) -> tl.tensor:
    """dS, with a row for each query."""
    weights = recompute_weights(scores, normalizer[:, None], scale)
    return weights * (row_products(upstream, v) - delta[:, None])


@triton.jit
def query_gradient(
    walk: Walk,
    queries: Queries,
    keys: Keys,
    additional: AdditionalKeys,
    bias: Rows,
    heads_per_key: Divisor,
    scale: Scale,
    out: Rows,
    lse_grad: Rows,
    query_grad: Rows,
) -> None:
    rows, columns = tl.arange(0, walk.rows), tl.arange(0, walk.columns)
    block = locate(walk, tl.program_id(0))
    batch, head, key_head = block.batch, block.head, divide(block.head, heads_per_key)[0]
    ours = own(walk, block, 0, rows)
    sight = look(walk, block, 0, rows)
    q, upstream = load(queries.query, batch, head, ours), load(queries.upstream, batch, head, ours)
    normalizer = load_normalizer(queries.lse, batch, head, ours)
    delta = leave_delta(queries.delta, lse_grad, batch, head, ours, load(out, batch, head, ours), upstream)

    total = tl.zeros([walk.rows, query_grad.padded_width], tl.float32)
    cursor = start(walk, block)
    for _ in range(block.steps):
        box = visited(walk, block, cursor, columns)
        k, v = load(keys.key, batch, key_head, box), load(keys.value, batch, key_head, box)
        scores = restrict(walk, block, sight, cursor, columns, bias, raw_scores(q, k, scale))
        total = product(score_gradients(scores, normalizer, delta, upstream, v, scale), k, total)
        cursor = advance(walk, block, cursor)

    if additional.present:
        for step in range(tl.cdiv(additional.length, walk.columns)):
            box = line(step * walk.columns, additional.length, columns)
            k, v = load(additional.key, batch, key_head, box), load(additional.value, batch, key_head, box)
            scores = hide_past_edge(box, raw_scores(q, k, scale))
            total = product(score_gradients(scores, normalizer, delta, upstream, v, scale), k, total)

    store(query_grad, batch, head, ours, total * scale.whole)


@triton.jit
def _as_row(per_query: tl.tensor) -> tl.tensor:
    """The gather hands these round through shared memory. Without it, each thread would load all that it needs."""
    return tl.gather(per_query, tl.arange(0, per_query.shape[0]), 0)[None, :]


@triton.jit
def _gather_from_queries(
    totals: Keys,
    queries: Queries,
    batch: tl.tensor,
    head: tl.tensor,
    box: Box,
    q: tl.tensor,
    v: tl.tensor,
    scores: tl.tensor,
    scale: Scale,
) -> Keys:
    """Add a box of queries' share of dK and dV. Here a row is a key, so P and dS come out already transposed."""
    upstream = load(queries.upstream, batch, head, box)
    weights = recompute_weights(scores, _as_row(load_normalizer(queries.lse, batch, head, box)), scale)
    value_total = product(weights, upstream, totals.value)
    weight_grads = row_products(v, upstream) - _as_row(load_delta(queries.delta, batch, head, box))
    return Keys(product(weights * weight_grads, q, totals.key), value_total)


@triton.jit
def _no_gradients(count: tl.constexpr, grads: Keys) -> Keys:
    key = tl.zeros([count, grads.key.padded_width], tl.float32)
    return Keys(key, tl.zeros([count, grads.value.padded_width], tl.float32))


@triton.jit
def key_gradients(
    walk: Walk, queries: Queries, keys: Keys, bias: Rows, heads_per_key: Divisor, scale: Scale, grads: Keys
) -> None:
    """One dK and dV for each query head; heads that share keys are summed afterwards."""
    rows, columns = tl.arange(0, walk.rows), tl.arange(0, walk.columns)
    block = locate(walk, tl.program_id(0))
    batch, head, key_head = block.batch, block.head, divide(block.head, heads_per_key)[0]
    ours = own(walk, block, 0, rows)
    sight = look(walk, block, 0, rows)
    k, v = load(keys.key, batch, key_head, ours), load(keys.value, batch, key_head, ours)

    totals = _no_gradients(walk.rows, grads)
    cursor = start(walk, block)
    for _ in range(block.steps):
        box = visited(walk, block, cursor, columns)
        q = load(queries.query, batch, head, box)
        scores = restrict(walk, block, sight, cursor, columns, bias, raw_scores(k, q, scale))
        totals = _gather_from_queries(totals, queries, batch, head, box, q, v, scores, scale)
        cursor = advance(walk, block, cursor)

    if grads.key.data is not None:  # the compiler drops all the work for one that is not stored
        store(grads.key, batch, head, ours, totals.key * scale.whole)
    if grads.value.data is not None:
        store(grads.value, batch, head, ours, totals.value)


@triton.jit
def additional_gradients(
    slabs: Slabs, queries: Queries, additional: AdditionalKeys, heads_per_key: Divisor, scale: Scale, grads: Keys
) -> None:
    """Every query sees these few keys, so blocks share the queries out, and their slabs are summed afterwards."""
    program, key_block = divide(tl.program_id(0), slabs.key_blocks)
    program, slab = divide(program, slabs.slabs)
    batch, head = divide(program, slabs.heads)
    key_head = divide(head, heads_per_key)[0]
    ours = line(key_block * slabs.rows, additional.length, tl.arange(0, slabs.rows))
    k, v = load(additional.key, batch, key_head, ours), load(additional.value, batch, key_head, ours)

    totals = _no_gradients(slabs.rows, grads)
    first = slab * slabs.slab_length
    end = tl.minimum(first + slabs.slab_length, slabs.length)
    for position in range(first, end, slabs.columns):
        index = position + tl.arange(0, slabs.columns)
        rest, x = divide(index, slabs.width)
        t, y = divide(rest, slabs.height)
        box = Box(Triple(0, 0, 0), Triple(t, y, x), index < end)
        q = load(queries.query, batch, head, box)
        totals = _gather_from_queries(totals, queries, batch, head, box, q, v, raw_scores(k, q, scale), scale)

    in_slab = Box(Triple(0, slab, ours.corner.x), ours.offsets, ours.real)
    store(grads.key, batch, head, in_slab, totals.key * scale.whole)
    store(grads.value, batch, head, in_slab, totals.value)
