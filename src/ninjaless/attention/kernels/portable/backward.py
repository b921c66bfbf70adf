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
from ninjaless.attention.kernels.portable.panels import (
    add_products,
    load_panels,
    over_channels,
    store_panels,
    times,
    traceable,
    zero_panels,
)
from ninjaless.attention.kernels.portable.products import product, raw_scores, row_products
from ninjaless.attention.kernels.rows import Box, line, load, mask_past_edge, store
from ninjaless.attention.kernels.softmax import (
    load_delta,
    load_normalizer,
    recompute_weights,
    scaled,
    store_delta,
    through_cap,
)
from ninjaless.attention.kernels.tables import additional_count
from ninjaless.runtime.arguments import Divisor


@triton.jit
def walk_query_gradient(
    walk: Walk,
    block: tl.tuple,
    keys: Keys,
    bias: Rows,
    key_head: tl.tensor,
    scale: Scale,
    per_query: tl.tuple,
) -> tl.tuple:
    """dS K over a block's walk, in panels. `per_query` holds its q and dO in panels, its normalizer and its delta."""
    q, out_grad, normalizer, delta = per_query
    rows, columns = tl.arange(0, walk.block_m), tl.arange(0, walk.block_n)
    bounds, row_terms = walk.row_bounds(walk, block, 0, rows), dropout_rows(walk, block, walk.own(walk, block, 0, rows))
    total = zero_panels(walk, keys.key)
    cursor = walk.start(walk, block)
    for _ in range(block.steps):
        box = walk.visited(walk, block, cursor, columns)
        k = load_panels(walk, keys.key, block.batch, key_head, box)
        v = load_panels(walk, keys.value, block.batch, key_head, box)
        raw = scaled(over_channels(q, k), scale)
        scores = traceable(walk, mask_and_bias(walk, block, bounds, cursor, columns, bias, raw), raw)
        weights = through_cap(recompute_weights(scores, normalizer[:, None], scale), raw, scale)
        weight_grads = dropped_out(walk, row_terms, box, over_channels(out_grad, v))
        total = add_products(weights * (weight_grads - delta[:, None]), k, total)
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
    q = load_panels(walk, queries.query, batch, head, ours)
    out_grad = load_panels(walk, queries.out_grad, batch, head, ours)
    normalizer = load_normalizer(queries.lse, batch, head, ours)
    whole_grad = out_grad[0] if len(out_grad) == 1 else load(queries.out_grad, batch, head, ours)
    delta = store_delta(queries.delta, lse_grad, batch, head, ours, load(out, batch, head, ours), whole_grad)
    total = walk_query_gradient(walk, block, keys, bias, key_head, scale, (q, out_grad, normalizer, delta))

    if additional.present:
        count = additional_count(additional, batch)
        for step in range(tl.cdiv(count, walk.block_n)):
            box = line(step * walk.block_n, count, tl.arange(0, walk.block_n))
            k = load_panels(walk, additional.key, batch, key_head, box)
            v = load_panels(walk, additional.value, batch, key_head, box)
            scores = mask_past_edge(box, scaled(over_channels(q, k), scale))
            weights = recompute_weights(scores, normalizer[:, None], scale)
            total = add_products(weights * (over_channels(out_grad, v) - delta[:, None]), k, total)

    store_panels(walk, query_grad, batch, head, ours, times(total, scale.whole))


@triton.jit
def _as_row(per_query: tl.tensor) -> tl.tensor:
    """The gather hands these round through shared memory. Without it, each thread would load all that it needs."""
    return tl.gather(per_query, tl.arange(0, per_query.shape[0]), 0)[None, :]


@triton.jit
def _zero_gradients(count: tl.constexpr, grads: Keys) -> Keys:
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
    k, v = load_panels(walk, keys.key, batch, key_head, ours), load_panels(walk, keys.value, batch, key_head, ours)

    key_total, value_total = zero_panels(walk, grads.key), zero_panels(walk, grads.value)
    cursor = walk.start(walk, block)
    for _ in range(block.steps):
        box = walk.visited(walk, block, cursor, columns)
        q = load_panels(walk, queries.query, batch, head, box)
        raw = scaled(over_channels(k, q), scale)
        scores = traceable(walk, mask_and_bias(walk, block, bounds, cursor, columns, bias, raw), raw)
        out_grad = load_panels(walk, queries.out_grad, batch, head, box)
        weights = recompute_weights(scores, _as_row(load_normalizer(queries.lse, batch, head, box)), scale)
        value_total = add_products(dropped_out(walk, row_terms, box, weights), out_grad, value_total)
        weight_grads = dropped_out(walk, row_terms, box, over_channels(v, out_grad))
        weight_grads -= _as_row(load_delta(queries.delta, batch, head, box))
        key_total = add_products(through_cap(weights, raw, scale) * weight_grads, q, key_total)
        cursor = walk.advance(walk, block, cursor)

    if grads.key.data is not None:  # the compiler drops all the work for one that is not stored
        store_panels(walk, grads.key, batch, head, ours, times(key_total, scale.whole))
    if grads.value.data is not None:
        store_panels(walk, grads.value, batch, head, ours, value_total)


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

    totals = _zero_gradients(splits.block_m, grads)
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
