"""The backward pass of FlashAttention-2, as two kernels.

With P the softmax's weights and dO the output's gradient:

    delta = rowsum(O * dO) - dlse        dS = P * (dO V' - delta)
    dQ = scale * dS K        dK = scale * dS' Q        dV = P' dO

Each kernel recomputes P from the saved lse and sums only into rows that it owns, so there are no atomics and every run
gives the same bits. `query_gradient` runs first: it leaves delta for the others.
"""

from __future__ import annotations

import triton
import triton.language as tl

from ninjaless.attention.kernels.arguments import AdditionalKeys, Keys, Queries, Rows, Scale, Splits, Triple, Walk
from ninjaless.attention.kernels.division import divide
from ninjaless.attention.kernels.dropout import dropout_rows, dropped_out
from ninjaless.attention.kernels.portable.bias import mask_and_bias
from ninjaless.attention.kernels.portable.products import product, raw_scores, row_products
from ninjaless.attention.kernels.rows import Box, line, load, mask_past_edge, store
from ninjaless.attention.kernels.softmax import load_delta, load_normalizer, recompute_weights, store_delta, through_cap
from ninjaless.attention.kernels.tables import additional_count
from ninjaless.runtime.arguments import Divisor


@triton.jit
def score_gradients(
    scores: tl.tensor, normalizer: tl.tensor, delta: tl.tensor, out_grad: tl.tensor, v: tl.tensor, scale: Scale
) -> tl.tensor:
    """dS, with a row for each query."""
    weights = recompute_weights(scores, normalizer[:, None], scale)
    return weights * (row_products(out_grad, v) - delta[:, None])


@triton.jit
def walk_query_gradient(
    walk: Walk,
    block: tl.tuple,
    keys: Keys,
    bias: Rows,
    key_head: tl.tensor,
    scale: Scale,
    per_query: tl.tuple,
) -> tl.tensor:
    """dS K over a block's walk. `per_query` holds its q, dO, normalizer and delta."""
    q, out_grad, normalizer, delta = per_query
    rows, columns = tl.arange(0, walk.block_m), tl.arange(0, walk.block_n)
    bounds, row_terms = walk.row_bounds(walk, block, 0, rows), dropout_rows(walk, block, walk.own(walk, block, 0, rows))
    total = tl.zeros(q.shape, tl.float32)
    cursor = walk.start(walk, block)
    for _ in range(block.steps):
        box = walk.visited(walk, block, cursor, columns)
        k, v = load(keys.key, block.batch, key_head, box), load(keys.value, block.batch, key_head, box)
        raw = raw_scores(q, k, scale)
        scores = mask_and_bias(walk, block, bounds, cursor, columns, bias, raw)
        weights = through_cap(recompute_weights(scores, normalizer[:, None], scale), raw, scale)
        weight_grads = dropped_out(walk, row_terms, box, row_products(out_grad, v))
        total = product(weights * (weight_grads - delta[:, None]), k, total)
        cursor = walk.advance(walk, block, cursor)
    return total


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
    block = walk.locate(walk, tl.program_id(0))
    batch, head, key_head = block.batch, block.head, divide(block.head, heads_per_key)[0]
    ours = walk.own(walk, block, 0, tl.arange(0, walk.block_m))
    q, out_grad = load(queries.query, batch, head, ours), load(queries.out_grad, batch, head, ours)
    normalizer = load_normalizer(queries.lse, batch, head, ours)
    delta = store_delta(queries.delta, lse_grad, batch, head, ours, load(out, batch, head, ours), out_grad)
    total = walk_query_gradient(walk, block, keys, bias, key_head, scale, (q, out_grad, normalizer, delta))

    if additional.present:
        count = additional_count(additional, batch)
        for step in range(tl.cdiv(count, walk.block_n)):
            box = line(step * walk.block_n, count, tl.arange(0, walk.block_n))
            k, v = load(additional.key, batch, key_head, box), load(additional.value, batch, key_head, box)
            scores = mask_past_edge(box, raw_scores(q, k, scale))
            total = product(score_gradients(scores, normalizer, delta, out_grad, v, scale), k, total)

    store(query_grad, batch, head, ours, total * scale.whole)


@triton.jit
def _as_row(per_query: tl.tensor) -> tl.tensor:
    """The gather hands these round through shared memory. Without it, each thread would load all that it needs."""
    return tl.gather(per_query, tl.arange(0, per_query.shape[0]), 0)[None, :]


@triton.jit
def _no_gradients(count: tl.constexpr, grads: Keys) -> Keys:
    key = tl.zeros([count, grads.key.padded_width], tl.float32)
    return Keys(key, tl.zeros([count, grads.value.padded_width], tl.float32))


@triton.jit
def key_gradients(
    walk: Walk, queries: Queries, keys: Keys, bias: Rows, heads_per_key: Divisor, scale: Scale, grads: Keys
) -> None:
    """One dK and dV for each query head; heads that share keys (GQA) are summed afterwards.

    Here a row is a key, so P and dS come out already transposed.
    """
    rows, columns = tl.arange(0, walk.block_m), tl.arange(0, walk.block_n)
    block = walk.locate(walk, tl.program_id(0))
    batch, head, key_head = block.batch, block.head, divide(block.head, heads_per_key)[0]
    ours = walk.own(walk, block, 0, rows)
    bounds, row_terms = walk.row_bounds(walk, block, 0, rows), dropout_rows(walk, block, ours)
    k, v = load(keys.key, batch, key_head, ours), load(keys.value, batch, key_head, ours)

    totals = _no_gradients(walk.block_m, grads)
    cursor = walk.start(walk, block)
    for _ in range(block.steps):
        box = walk.visited(walk, block, cursor, columns)
        q = load(queries.query, batch, head, box)
        raw = raw_scores(k, q, scale)
        scores = mask_and_bias(walk, block, bounds, cursor, columns, bias, raw)
        out_grad = load(queries.out_grad, batch, head, box)
        weights = recompute_weights(scores, _as_row(load_normalizer(queries.lse, batch, head, box)), scale)
        value_total = product(dropped_out(walk, row_terms, box, weights), out_grad, totals.value)
        weight_grads = dropped_out(walk, row_terms, box, row_products(v, out_grad))
        weight_grads -= _as_row(load_delta(queries.delta, batch, head, box))
        totals = Keys(product(through_cap(weights, raw, scale) * weight_grads, q, totals.key), value_total)
        cursor = walk.advance(walk, block, cursor)

    if grads.key.data is not None:  # the compiler drops all the work for one that is not stored
        store(grads.key, batch, head, ours, totals.key * scale.whole)
    if grads.value.data is not None:
        store(grads.value, batch, head, ours, totals.value)


@triton.jit
def additional_gradients(
    splits: Splits, queries: Queries, additional: AdditionalKeys, heads_per_key: Divisor, scale: Scale, grads: Keys
) -> None:
    """Every query sees these few keys, so blocks share the queries out, and their splits are summed afterwards."""
    program, key_block = divide(tl.program_id(0), splits.key_blocks)
    program, split = divide(program, splits.splits)
    batch, head = divide(program, splits.heads)
    key_head = divide(head, heads_per_key)[0]
    rows = tl.arange(0, splits.block_m)
    ours = line(key_block * splits.block_m, additional_count(additional, batch), rows)
    k, v = load(additional.key, batch, key_head, ours), load(additional.value, batch, key_head, ours)

    totals = _no_gradients(splits.block_m, grads)
    first = split * splits.split_length
    end = tl.minimum(first + splits.split_length, splits.length)
    for position in range(first, end, splits.block_n):
        index = position + tl.arange(0, splits.block_n)
        rest, x = divide(index, splits.width)
        t, y = divide(rest, splits.height)
        box = Box(Triple(0, 0, 0), Triple(t, y, x), index < end, Triple(1, 1, 1))
        normalizer = load_normalizer(queries.lse, batch, head, box)
        if splits.is_ragged:  # the padding saw no key
            box = Box(box.corner, box.offsets, normalizer != float("inf"), box.end)
        q, out_grad = load(queries.query, batch, head, box), load(queries.out_grad, batch, head, box)
        weights = recompute_weights(raw_scores(k, q, scale), _as_row(normalizer), scale)
        weight_grads = row_products(v, out_grad) - _as_row(load_delta(queries.delta, batch, head, box))
        totals = Keys(product(weights * weight_grads, q, totals.key), product(weights, out_grad, totals.value))

    in_split = Box(Triple(0, split, ours.corner.x), ours.offsets, ours.corner.x + rows < additional.length, ours.end)
    store(grads.key, batch, head, in_split, tl.where(ours.real[:, None], totals.key * scale.whole, 0.0))
    store(grads.value, batch, head, in_split, tl.where(ours.real[:, None], totals.value, 0.0))
