"""The backward kernels for Hopper; `portable/backward.py` has the mathematics.

A warpgroup starts S and dP together, and takes the exponentials of S while the tensor cores finish dP.
"""

from __future__ import annotations

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ninjaless.attention.kernels.arguments import AdditionalKeys, Keys, Queries, Rows, Scale, Walk
from ninjaless.attention.kernels.division import divide
from ninjaless.attention.kernels.dropout import dropout_rows, dropped_out
from ninjaless.attention.kernels.hopper.forward import stream_keys
from ninjaless.attention.kernels.hopper.pipeline import (
    Ring,
    Shared,
    accumulator_layout,
    acquire,
    arrived,
    as_operand,
    barriers,
    channel_numbers,
    fill,
    make_ring,
    publish,
    release,
    reserve,
    row_layout,
    row_numbers,
    specialize,
    store_through,
    times_transposed,
)
from ninjaless.attention.kernels.rows import line, load_channels, mask_past_edge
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


class Rings(NamedTuple):
    """The own side's two rings have a stage for each warpgroup, used once."""

    query: Ring
    out_grad: Ring
    key: Ring
    value: Ring


@gluon.jit
def _produce_for_queries(
    walk: Walk, rings: Rings, queries: Queries, keys: Keys, additional: AdditionalKeys, heads_per_key: Divisor
) -> None:
    block = walk.locate(walk, gl.program_id(0))
    for warpgroup in gl.static_range(walk.warpgroups):
        box = walk.own(walk, block, warpgroup, 0)
        fill(rings.query, warpgroup, queries.query, block.batch, block.head, box)
        fill(rings.out_grad, warpgroup, queries.out_grad, block.batch, block.head, box)
    stream_keys(walk, block, rings.key, rings.value, 0, keys, additional, divide(block.head, heads_per_key)[0])


@gluon.jit
def _add_to_query_gradient(
    rings: Rings,
    step: gl.tensor,
    k: Shared,
    weights: gl.tensor,
    weight_grads: gl.tensor,
    delta: gl.tensor,
    total: gl.tensor,
) -> gl.tensor:
    release(rings.value, step)
    total = warpgroup_mma(as_operand(weights * (weight_grads - delta[:, None]), k.dtype, total), k, total)
    release(rings.key, step)
    return total


@gluon.jit
def _consume_as_queries(
    walk: Walk,
    rings: Rings,
    queries: Queries,
    additional: AdditionalKeys,
    scale: Scale,
    out: Rows,
    lse_grad: Rows,
    query_grad: Rows,
    warpgroup: gl.constexpr,
) -> None:
    by_row: gl.constexpr = gl.SliceLayout(1, accumulator_layout(walk.block_n))
    rows = gl.arange(0, 64, by_row)
    columns = gl.arange(0, walk.block_n, gl.SliceLayout(0, accumulator_layout(walk.block_n)))
    block = walk.locate(walk, gl.program_id(0))
    bounds = walk.row_bounds(walk, block, warpgroup, rows)
    row_terms = dropout_rows(walk, block, walk.own(walk, block, warpgroup, rows))
    normalizer = load_normalizer(queries.lse, block.batch, block.head, walk.own(walk, block, warpgroup, rows))[:, None]
    ours = walk.own(walk, block, warpgroup, row_numbers(out.width))
    outputs = load_channels(out, block.batch, block.head, ours, channel_numbers(out.width))
    q, out_grad = acquire(rings.query, warpgroup), acquire(rings.out_grad, warpgroup)
    out_grad_rows = out_grad.load(row_layout(out.width))
    delta = store_delta(queries.delta, lse_grad, block.batch, block.head, ours, outputs, out_grad_rows)
    delta = gl.convert_layout(delta, by_row)

    total = gl.zeros([64, out.width], gl.float32, accumulator_layout(out.width))
    cursor = walk.start(walk, block)
    for step in range(block.steps):
        k = acquire(rings.key, step)
        scoring = times_transposed(q, k, True)
        pending = times_transposed(out_grad, acquire(rings.value, step), True)
        raw = scaled(warpgroup_mma_wait(1, deps=[scoring]), scale)
        weights = through_cap(
            recompute_weights(walk.mask(walk, bounds, cursor, columns, raw), normalizer, scale), raw, scale
        )
        box = walk.visited(walk, block, cursor, columns)
        weight_grads = dropped_out(walk, row_terms, box, warpgroup_mma_wait(0, deps=[pending]))
        total = _add_to_query_gradient(rings, step, k, weights, weight_grads, delta, total)
        cursor = walk.advance(walk, block, cursor)
    if additional.present:
        count = additional_count(additional, block.batch)
        for step in range(block.steps, block.steps + gl.cdiv(count, walk.block_n)):
            k = acquire(rings.key, step)
            scoring = times_transposed(q, k, True)
            pending = times_transposed(out_grad, acquire(rings.value, step), True)
            box = line((step - block.steps) * walk.block_n, count, columns)
            weights = recompute_weights(mask_past_edge(box, warpgroup_mma_wait(1, deps=[scoring])), normalizer, scale)
            total = _add_to_query_gradient(rings, step, k, weights, warpgroup_mma_wait(0, deps=[pending]), delta, total)

    store_through(q, query_grad, block.batch, block.head, ours, total * scale.whole)


@gluon.jit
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
    gl.static_assert(bias.data is None)
    rings = Rings(
        make_ring(queries.query, walk.warpgroups, 1),
        make_ring(queries.out_grad, walk.warpgroups, 1),
        make_ring(keys.key, walk.stages, walk.warpgroups),
        make_ring(keys.value, walk.stages, walk.warpgroups),
    )
    specialize(
        walk,
        _produce_for_queries,
        (walk, rings, queries, keys, additional, heads_per_key),
        _consume_as_queries,
        (walk, rings, queries, additional, scale, out, lse_grad, query_grad),
    )


@gluon.jit
def _produce_for_keys(
    walk: Walk, rings: Rings, scalars: Ring, queries: Queries, keys: Keys, heads_per_key: Divisor
) -> None:
    block = walk.locate(walk, gl.program_id(0))
    key_head = divide(block.head, heads_per_key)[0]
    for warpgroup in gl.static_range(walk.warpgroups):
        ours = walk.own(walk, block, warpgroup, 0)
        fill(rings.key, warpgroup, keys.key, block.batch, key_head, ours)
        fill(rings.value, warpgroup, keys.value, block.batch, key_head, ours)

    columns = gl.arange(0, walk.block_n, gl.BlockedLayout([1], [32], [1], [0]))
    cursor = walk.start(walk, block)
    for step in range(block.steps):
        box = walk.visited(walk, block, cursor, columns)
        # One float per token is too narrow for TMA, so this warp carries these itself.
        normalizer = load_normalizer(queries.lse, block.batch, block.head, box)
        delta = load_delta(queries.delta, block.batch, block.head, box)
        fill(rings.query, step, queries.query, block.batch, block.head, box)
        fill(rings.out_grad, step, queries.out_grad, block.batch, block.head, box)
        stage = reserve(scalars, step)
        scalars.tiles.index(stage).slice(0, walk.block_n).store(normalizer)
        scalars.tiles.index(stage).slice(walk.block_n, walk.block_n).store(delta)
        publish(scalars, step)
        cursor = walk.advance(walk, block, cursor)


@gluon.jit
def _consume_as_keys(
    walk: Walk, rings: Rings, scalars: Ring, scale: Scale, grads: Keys, warpgroup: gl.constexpr
) -> None:
    width: gl.constexpr = grads.key.width
    by_column: gl.constexpr = gl.SliceLayout(0, accumulator_layout(walk.block_n))
    columns = gl.arange(0, walk.block_n, by_column)
    block = walk.locate(walk, gl.program_id(0))
    rows = gl.arange(0, 64, gl.SliceLayout(1, accumulator_layout(walk.block_n)))
    bounds = walk.row_bounds(walk, block, warpgroup, rows)
    row_terms = dropout_rows(walk, block, walk.own(walk, block, warpgroup, rows))
    k, v = acquire(rings.key, warpgroup), acquire(rings.value, warpgroup)

    key_total = gl.zeros([64, width], gl.float32, accumulator_layout(width))
    value_total = gl.zeros([64, width], gl.float32, accumulator_layout(width))
    cursor = walk.start(walk, block)
    for step in range(block.steps):
        q = acquire(rings.query, step)
        scoring = times_transposed(k, q, True)
        out_grad = acquire(rings.out_grad, step)
        pending = times_transposed(v, out_grad, True)
        per_query = arrived(scalars, step)
        normalizer = per_query.slice(0, walk.block_n).load(by_column)
        raw = scaled(warpgroup_mma_wait(1, deps=[scoring]), scale)
        weights = recompute_weights(walk.mask(walk, bounds, cursor, columns, raw), normalizer[None, :], scale)
        delta = per_query.slice(walk.block_n, walk.block_n).load(by_column)
        box = walk.visited(walk, block, cursor, columns)
        weight_grads = dropped_out(walk, row_terms, box, warpgroup_mma_wait(0, deps=[pending]))
        score_grads = through_cap(weights, raw, scale) * (weight_grads - delta[None, :])
        weights = dropped_out(walk, row_terms, box, weights)

        weights, score_grads = as_operand(weights, k.dtype, value_total), as_operand(score_grads, k.dtype, key_total)
        value_total = warpgroup_mma(weights, out_grad, value_total, is_async=True)
        key_total = warpgroup_mma(score_grads, q, key_total, is_async=True)
        value_total, key_total, _, _ = warpgroup_mma_wait(0, deps=[value_total, key_total, weights, score_grads])
        release(rings.query, step)
        release(rings.out_grad, step)
        release(scalars, step)
        cursor = walk.advance(walk, block, cursor)

    ours = walk.own(walk, block, warpgroup, row_numbers(width))
    store_through(k, grads.key, block.batch, block.head, ours, key_total * scale.whole)
    store_through(v, grads.value, block.batch, block.head, ours, value_total)


@gluon.jit
def key_gradients(
    walk: Walk, queries: Queries, keys: Keys, bias: Rows, heads_per_key: Divisor, scale: Scale, grads: Keys
) -> None:
    gl.static_assert(bias.data is None)
    rings = Rings(
        make_ring(queries.query, walk.stages, walk.warpgroups),
        make_ring(queries.out_grad, walk.stages, walk.warpgroups),
        make_ring(keys.key, walk.warpgroups, 1),
        make_ring(keys.value, walk.warpgroups, 1),
    )
    floats = gl.allocate_shared_memory(
        gl.float32, [walk.stages, 2 * walk.block_n], gl.SwizzledSharedLayout(1, 1, 1, [0])
    )
    scalars = Ring(floats, barriers(walk.stages, 1), barriers(walk.stages, walk.warpgroups))
    specialize(
        walk,
        _produce_for_keys,
        (walk, rings, scalars, queries, keys, heads_per_key),
        _consume_as_keys,
        (walk, rings, scalars, scale, grads),
    )
