"""The forward pass of FlashAttention-2: an online softmax over the boxes of a walk."""

from __future__ import annotations

import triton
import triton.language as tl

from ninjaless.attention.kernels.arguments import AdditionalKeys, Keys, Rows, Scale, Walk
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
from ninjaless.attention.kernels.rows import addresses, line, mask_past_edge
from ninjaless.attention.kernels.softmax import LOWEST, Softmax, log_sum_exp, online_softmax_step, scaled, shares
from ninjaless.attention.kernels.tables import additional_count
from ninjaless.runtime.arguments import Divisor


@triton.jit
def attend(
    walk: Walk,
    query: Rows,
    keys: Keys,
    additional: AdditionalKeys,
    bias: Rows,
    heads_per_key: Divisor,
    scale: Scale,
    out: Rows,
    lse: Rows,
) -> None:
    rows, columns = tl.arange(0, walk.block_m), tl.arange(0, walk.block_n)
    block = walk.locate(walk, tl.program_id(0))
    key_head = divide(block.head, heads_per_key)[0]
    queries = walk.own(walk, block, 0, rows)
    bounds = walk.row_bounds(walk, block, 0, rows)
    row_terms = dropout_rows(walk, block, queries)
    q = load_panels(walk, query, block.batch, block.head, queries)

    softmax = Softmax(tl.full([walk.block_m], LOWEST, tl.float32), tl.zeros([walk.block_m], tl.float32))
    weighted = zero_panels(walk, out)
    cursor = walk.start(walk, block)
    for _ in range(block.steps):
        box = walk.visited(walk, block, cursor, columns)
        raw = scaled(over_channels(q, load_panels(walk, keys.key, block.batch, key_head, box)), scale)
        scores = traceable(walk, mask_and_bias(walk, block, bounds, cursor, columns, bias, raw), raw)
        softmax, weights, decay = online_softmax_step(softmax, scores, scale)
        weights = dropped_out(walk, row_terms, box, weights)
        v = load_panels(walk, keys.value, block.batch, key_head, box)
        weighted = add_products(weights, v, times(weighted, decay[:, None]))
        cursor = walk.advance(walk, block, cursor)

    if additional.present:
        count = additional_count(additional, block.batch)
        for step in range(tl.cdiv(count, walk.block_n)):
            box = line(step * walk.block_n, count, columns)
            scores = scaled(over_channels(q, load_panels(walk, additional.key, block.batch, key_head, box)), scale)
            softmax, weights, decay = online_softmax_step(softmax, mask_past_edge(box, scores), scale)
            v = load_panels(walk, additional.value, block.batch, key_head, box)
            weighted = add_products(weights, v, times(weighted, decay[:, None]))

    store_panels(walk, out, block.batch, block.head, queries, times(weighted, shares(softmax.total)))
    tl.store(addresses(lse, block.batch, block.head, queries), log_sum_exp(softmax, scale), queries.real)
