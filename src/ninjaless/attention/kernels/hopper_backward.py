"""The backward kernels for Hopper; `backward.py` has the mathematics.

A warpgroup starts S and dP together, and takes the exponentials of S while the tensor cores finish dP.
"""

from __future__ import annotations

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from ninjaless.attention.kernels.backward import Queries, leave_delta, load_delta, load_normalizer, recompute_weights
from ninjaless.attention.kernels.forward import AdditionalKeys, Keys
from ninjaless.attention.kernels.hopper import (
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
    release,
    reserve,
    row_layout,
    row_numbers,
    specialize,
    store_through,
    times_transposed,
)
from ninjaless.attention.kernels.hopper_forward import stream_keys
from ninjaless.attention.kernels.rows import Rows, line, load_channels
from ninjaless.attention.kernels.softmax import Scale
from ninjaless.attention.kernels.walk import Walk, advance, hide, hide_past_edge, locate, look, own, start, visited
from ninjaless.attention.kernels.window import Divisor, divide


class Rings(NamedTuple):
    """The own side's two rings have a stage for each warpgroup, used once."""

    query: Ring
    upstream: Ring
    key: Ring
    value: Ring


@gluon.jit
def _produce_for_queries(
    walk: Walk, rings: Rings, queries: Queries, keys: Keys, additional: AdditionalKeys, heads_per_key: Divisor
) -> None:
    block = locate(walk, gl.program_id(0))
    for part in gl.static_range(walk.parts):
        box = own(walk, block, part, 0)
        fill(rings.query, part, queries.query, block.batch, block.head, box)
        fill(rings.upstream, part, queries.upstream, block.batch, block.head, box)
    stream_keys(walk, block, rings.key, rings.value, keys, additional, divide(block.head, heads_per_key)[0])


@gluon.jit
def _add_to_query_gradient(
    rings: Rings, step: gl.tensor, k: Shared, weights: gl.tensor, pending: gl.tensor, delta: gl.tensor, total: gl.tensor
) -> gl.tensor:
    weight_grads = warpgroup_mma_wait(0, deps=[pending])
    release(rings.value, step)
    total = warpgroup_mma(as_operand(weights * (weight_grads - delta[:, None]), k.dtype, k.shape[1]), k, total)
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
    part: gl.constexpr,
) -> None:
    by_row: gl.constexpr = gl.SliceLayout(1, accumulator_layout(walk.columns))
    rows = gl.arange(0, 64, by_row)
    columns = gl.arange(0, walk.columns, gl.SliceLayout(0, accumulator_layout(walk.columns)))
    block = locate(walk, gl.program_id(0))
    sight = look(walk, block, part, rows)
    normalizer = load_normalizer(queries.lse, block.batch, block.head, own(walk, block, part, rows))[:, None]
    ours = own(walk, block, part, row_numbers(out.width))
    outputs = load_channels(out, block.batch, block.head, ours, channel_numbers(out.width))
    q, upstream = acquire(rings.query, part), acquire(rings.upstream, part)
    upstream_rows = upstream.load(row_layout(out.width))
    delta = leave_delta(queries.delta, lse_grad, block.batch, block.head, ours, outputs, upstream_rows)
    delta = gl.convert_layout(delta, by_row)

    total = gl.zeros([64, out.width], gl.float32, accumulator_layout(out.width))
    cursor = start(walk, block)
    for step in range(block.steps):
        k = acquire(rings.key, step)
        scoring = times_transposed(q, k, True)
        pending = times_transposed(upstream, acquire(rings.value, step), True)
        scores = hide(walk, sight, cursor, columns, warpgroup_mma_wait(1, deps=[scoring]))
        total = _add_to_query_gradient(
            rings, step, k, recompute_weights(scores, normalizer, scale), pending, delta, total
        )
        cursor = advance(walk, block, cursor)
    if additional.present:
        for step in range(block.steps, block.steps + gl.cdiv(additional.length, walk.columns)):
            k = acquire(rings.key, step)
            scoring = times_transposed(q, k, True)
            pending = times_transposed(upstream, acquire(rings.value, step), True)
            box = line((step - block.steps) * walk.columns, additional.length, columns)
            weights = recompute_weights(hide_past_edge(box, warpgroup_mma_wait(1, deps=[scoring])), normalizer, scale)
            total = _add_to_query_gradient(rings, step, k, weights, pending, delta, total)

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
        make_ring(queries.query, walk.parts, 1),
        make_ring(queries.upstream, walk.parts, 1),
        make_ring(keys.key, walk.stages, walk.parts),
        make_ring(keys.value, walk.stages, walk.parts),
    )
    specialize(
        _produce_for_queries,
        (walk, rings, queries, keys, additional, heads_per_key),
        _consume_as_queries,
        (walk, rings, queries, additional, scale, out, lse_grad, query_grad),
        walk.parts,
    )


@gluon.jit
def _produce_for_keys(
    walk: Walk, rings: Rings, scalars: Ring, queries: Queries, keys: Keys, heads_per_key: Divisor
) -> None:
    block = locate(walk, gl.program_id(0))
    key_head = divide(block.head, heads_per_key)[0]
    for part in gl.static_range(walk.parts):
        ours = own(walk, block, part, 0)
        fill(rings.key, part, keys.key, block.batch, key_head, ours)
        fill(rings.value, part, keys.value, block.batch, key_head, ours)

    columns = gl.arange(0, walk.columns, gl.BlockedLayout([1], [32], [1], [0]))
    cursor = start(walk, block)
    for step in range(block.steps):
        box = visited(walk, block, cursor, columns)
        # One float per token is too narrow for TMA, so this warp carries these itself.
        normalizer = load_normalizer(queries.lse, block.batch, block.head, box)
        delta = load_delta(queries.delta, block.batch, block.head, box)
        fill(rings.query, step, queries.query, block.batch, block.head, box)
        fill(rings.upstream, step, queries.upstream, block.batch, block.head, box)
        stage = reserve(scalars, step)
        scalars.tiles.index(stage).slice(0, walk.columns).store(normalizer)
        scalars.tiles.index(stage).slice(walk.columns, walk.columns).store(delta)
        mbarrier.arrive(scalars.filled.index(stage))
        cursor = advance(walk, block, cursor)


@gluon.jit
def _consume_as_keys(walk: Walk, rings: Rings, scalars: Ring, scale: Scale, grads: Keys, part: gl.constexpr) -> None:
    width: gl.constexpr = grads.key.width
    by_column: gl.constexpr = gl.SliceLayout(0, accumulator_layout(walk.columns))
    columns = gl.arange(0, walk.columns, by_column)
    block = locate(walk, gl.program_id(0))
    sight = look(walk, block, part, gl.arange(0, 64, gl.SliceLayout(1, accumulator_layout(walk.columns))))
    k, v = acquire(rings.key, part), acquire(rings.value, part)

    key_total = gl.zeros([64, width], gl.float32, accumulator_layout(width))
    value_total = gl.zeros([64, width], gl.float32, accumulator_layout(width))
    cursor = start(walk, block)
    for step in range(block.steps):
        q = acquire(rings.query, step)
        scoring = times_transposed(k, q, True)
        upstream = acquire(rings.upstream, step)
        pending = times_transposed(v, upstream, True)
        per_query = arrived(scalars, step)
        normalizer = per_query.slice(0, walk.columns).load(by_column)
        scores = hide(walk, sight, cursor, columns, warpgroup_mma_wait(1, deps=[scoring]))
        weights = recompute_weights(scores, normalizer[None, :], scale)
        delta = per_query.slice(walk.columns, walk.columns).load(by_column)
        score_grads = weights * (warpgroup_mma_wait(0, deps=[pending]) - delta[None, :])

        weights, score_grads = as_operand(weights, k.dtype, width), as_operand(score_grads, k.dtype, width)
        value_total = warpgroup_mma(weights, upstream, value_total, is_async=True)
        key_total = warpgroup_mma(score_grads, q, key_total, is_async=True)
        value_total, key_total, _, _ = warpgroup_mma_wait(0, deps=[value_total, key_total, weights, score_grads])
        release(rings.query, step)
        release(rings.upstream, step)
        release(scalars, step)
        cursor = advance(walk, block, cursor)

    ours = own(walk, block, part, row_numbers(width))
    store_through(k, grads.key, block.batch, block.head, ours, key_total * scale.whole)
    store_through(v, grads.value, block.batch, block.head, ours, value_total)


@gluon.jit
def key_gradients(
    walk: Walk, queries: Queries, keys: Keys, bias: Rows, heads_per_key: Divisor, scale: Scale, grads: Keys
) -> None:
    gl.static_assert(bias.data is None)
    rings = Rings(
        make_ring(queries.query, walk.stages, walk.parts),
        make_ring(queries.upstream, walk.stages, walk.parts),
        make_ring(keys.key, walk.parts, 1),
        make_ring(keys.value, walk.parts, 1),
    )
    floats = gl.allocate_shared_memory(
        gl.float32, [walk.stages, 2 * walk.columns], gl.SwizzledSharedLayout(1, 1, 1, [0])
    )
    scalars = Ring(floats, barriers(walk.stages, 1), barriers(walk.stages, walk.parts))
    specialize(
        _produce_for_keys,
        (walk, rings, scalars, queries, keys, heads_per_key),
        _consume_as_keys,
        (walk, rings, scalars, scale, grads),
        walk.parts,
    )
