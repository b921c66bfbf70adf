"""The backward pass of FlashAttention-3: five products, where the two kernels of `backward.py` make seven.

A block owns keys. Its two warpgroups pool their dS in shared memory, each multiplies out half of the step's share of
dQ, and a warp adds that share to global memory by TMA. `portable/query_sums.py` starts and finishes those sums.
"""

from __future__ import annotations

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ninjaless.attention.kernels.arguments import Keys, Mapped, Queries, Rows, Scale, Walk
from ninjaless.attention.kernels.division import divide
from ninjaless.attention.kernels.dropout import dropout_rows, dropped_out
from ninjaless.attention.kernels.hopper.pipeline import (
    Ring,
    Shared,
    accumulator_layout,
    acquire,
    arrived,
    as_matrix,
    as_operand,
    barriers,
    coordinates,
    fill,
    make_ring,
    publish,
    release,
    reserve,
    row_numbers,
    store_through,
    times_transposed,
)
from ninjaless.attention.kernels.portable.query_sums import UNITS
from ninjaless.attention.kernels.softmax import load_delta, load_normalizer, recompute_weights, scaled, through_cap
from ninjaless.runtime import internals
from ninjaless.runtime.arguments import Divisor

_tma_add = internals.gluon_tma_add()


class Rings(NamedTuple):
    query: Ring
    out_grad: Ring
    scalars: Ring  # each query's normalizer, delta, and units in a 1
    key: Ring  # these two have a stage for each warpgroup, used once
    value: Ring
    score_grads: Ring  # [keys, queries]
    share: Ring


@gluon.jit
def _produce_boxes(
    walk: Walk, rings: Rings, queries: Queries, bounds: Rows, keys: Keys, heads_per_key: Divisor
) -> None:
    block = walk.locate(walk, gl.program_id(0))
    key_head = divide(block.head, heads_per_key)[0]
    for warpgroup in gl.static_range(2):
        ours = walk.own(walk, block, warpgroup, 0)
        fill(rings.key, warpgroup, keys.key, block.batch, key_head, ours)
        fill(rings.value, warpgroup, keys.value, block.batch, key_head, ours)

    columns = gl.arange(0, walk.block_n, gl.BlockedLayout([1], [32], [1], [0]))
    cursor = walk.start(walk, block)
    for step in range(block.steps):
        box = walk.visited(walk, block, cursor, columns)
        normalizer = load_normalizer(queries.lse, block.batch, block.head, box)
        delta = load_delta(queries.delta, block.batch, block.head, box)
        if bounds.data is not None:
            bound = load_delta(bounds, block.batch, block.head, box)
        fill(rings.query, step, queries.query, block.batch, block.head, box)
        fill(rings.out_grad, step, queries.out_grad, block.batch, block.head, box)
        scalars = rings.scalars.tiles.index(reserve(rings.scalars, step))
        scalars.slice(0, walk.block_n).store(normalizer)
        scalars.slice(walk.block_n, walk.block_n).store(-delta)
        if bounds.data is not None:
            scalars.slice(2 * walk.block_n, walk.block_n).store(gl.where(bound > 0, UNITS / bound, 0.0))
        publish(rings.scalars, step)
        cursor = walk.advance(walk, block, cursor)


@gluon.jit
def _add_shares(walk: Walk, rings: Rings, sums: Mapped) -> None:
    block = walk.locate(walk, gl.program_id(0))
    cursor = walk.start(walk, block)
    for step in range(block.steps):
        corner = coordinates(sums, block.batch, block.head, walk.visited(walk, block, cursor, 0))
        _tma_add(sums.descriptor, corner, arrived(rings.share, step))
        tma.store_wait(0)
        release(rings.share, step)
        cursor = walk.advance(walk, block, cursor)


@gluon.jit
def _half(matrix: Shared, axis: gl.constexpr, warpgroup: gl.constexpr) -> Shared:
    """A share is 64 by 128 or 128 by 64, so a warpgroup's half of it is square."""
    if matrix.shape[axis] == 64:
        return matrix
    else:
        return matrix.slice(64 * warpgroup, 64, axis)


@gluon.jit
def _pool(
    rings: Rings,
    step: gl.tensor,
    score_grads: gl.tensor,
    real: gl.tensor,
    sticks_out: gl.tensor,
    warpgroup: gl.constexpr,
) -> None:
    ours = rings.score_grads.tiles.index(reserve(rings.score_grads, step)).slice(64 * warpgroup, 64, 0)
    ours.store(score_grads)
    if sticks_out:  # rows past the edge must not add to dQ
        ours.store(gl.where(real[:, None], ours.load(score_grads.type.layout), 0.0))
    fence_async_shared()
    publish(rings.score_grads, step)


@gluon.jit
def _start_share(rings: Rings, step: gl.tensor, warpgroup: gl.constexpr) -> gl.tensor:
    pooled = rings.score_grads.tiles.index(step & 1)
    mbarrier.wait(rings.score_grads.filled.index(step & 1), step >> 1 & 1, step >= 0)
    share = gl.zeros([64, 64], gl.float32, accumulator_layout(64))
    for owner in gl.static_range(2):
        score_grads = _half(pooled.slice(64 * owner, 64, 0), 1, warpgroup).permute((1, 0))
        k = _half(as_matrix(rings.key.tiles.index(owner)), 1, warpgroup)
        share = warpgroup_mma(score_grads, k, share, use_acc=owner > 0, is_async=True)
    return share


@gluon.jit
def _hand_over(
    rings: Rings, step: gl.tensor, share: gl.tensor, units: gl.tensor, warpgroup: gl.constexpr, permuted: gl.constexpr
) -> None:
    mbarrier.arrive(rings.score_grads.drained.index(step & 1), pred=step >= 0)
    if rings.share.tiles.dtype.is_int():
        share = gl.inline_asm_elementwise(
            "cvt.rni.s32.f32 $0, $1;", "=r,r", [share * units[:, None]], gl.int32, True, 1
        )
    if permuted:
        share = share.reshape(64, 2, 4, 4, 2).permute(0, 1, 3, 2, 4).reshape(64, 64)
    mbarrier.wait(rings.share.drained.index(0), (step & 1) ^ 1, step >= 0)
    _half(_half(as_matrix(rings.share.tiles.index(0)), 0, warpgroup), 1, warpgroup).store(share)
    fence_async_shared()
    mbarrier.arrive(rings.share.filled.index(0), pred=step >= 0)


@gluon.jit
def _consume_boxes(
    walk: Walk, rings: Rings, scale: Scale, grads: Keys, knobs: gl.constexpr, warpgroup: gl.constexpr
) -> None:
    lag: gl.constexpr = knobs & 1
    early: gl.constexpr = knobs & 2
    permuted: gl.constexpr = knobs & 4
    folds_delta: gl.constexpr = knobs & 16
    width: gl.constexpr = grads.key.width
    by_column: gl.constexpr = gl.SliceLayout(0, accumulator_layout(walk.block_n))
    by_query: gl.constexpr = gl.SliceLayout(1, accumulator_layout(64))
    columns = gl.arange(0, walk.block_n, by_column)
    rows = gl.arange(0, 64, gl.SliceLayout(1, accumulator_layout(walk.block_n)))
    block = walk.locate(walk, gl.program_id(0))
    bounds, ours = walk.row_bounds(walk, block, warpgroup, rows), walk.own(walk, block, warpgroup, rows)
    row_terms = dropout_rows(walk, block, ours)
    sticks_out = gl.min(ours.real.to(gl.int32), 0) == 0
    k, v = acquire(rings.key, warpgroup), acquire(rings.value, warpgroup)
    arrived(rings.key, 1 - warpgroup)

    key_total = gl.zeros([64, width], gl.float32, accumulator_layout(width))
    value_total = gl.zeros([64, width], gl.float32, accumulator_layout(width))
    units = gl.zeros([64], gl.float32, by_query)
    cursor = walk.start(walk, block)
    for step in range(block.steps):
        if folds_delta:
            scalars = arrived(rings.scalars, step)
            start = scalars.slice(walk.block_n, walk.block_n).load(by_column)[None, :]
            start = gl.broadcast(start, rows[:, None])[0]
            start = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [start], gl.float32, False, 1)
        q = acquire(rings.query, step)
        scoring = times_transposed(k, q, True)
        out_grad = acquire(rings.out_grad, step)
        if folds_delta:
            pending = warpgroup_mma(v, out_grad.permute((1, 0)), start, is_async=True)
        else:
            pending = times_transposed(v, out_grad, True)
            scalars = arrived(rings.scalars, step)
        normalizer = scalars.slice(0, walk.block_n).load(by_column)
        raw = scaled(warpgroup_mma_wait(1, deps=[scoring]), scale)
        scores = walk.mask(walk, bounds, cursor, columns, raw)
        weights = recompute_weights(scores, normalizer[None, :], scale)
        box = walk.visited(walk, block, cursor, columns)
        kept = as_operand(dropped_out(walk, row_terms, box, weights), k.dtype, width)
        if early:
            value_total = warpgroup_mma(kept, out_grad, value_total, is_async=True)
        weight_grads = dropped_out(walk, row_terms, box, warpgroup_mma_wait(1 if early else 0, deps=[pending]))
        if not folds_delta:
            weight_grads += scalars.slice(walk.block_n, walk.block_n).load(by_column)[None, :]
        score_grads = (through_cap(weights, raw, scale) * weight_grads).to(k.dtype)
        if not early and not lag:
            value_total = warpgroup_mma(kept, out_grad, value_total, is_async=True)
        operand = as_operand(score_grads, k.dtype, width)

        if not lag:
            _pool(rings, step, score_grads, ours.real, sticks_out, warpgroup)
            units = _half(scalars.slice(2 * walk.block_n, walk.block_n), 0, warpgroup).load(by_query)
        share = _start_share(rings, step - lag, warpgroup)
        if lag and not early:
            value_total = warpgroup_mma(kept, out_grad, value_total, is_async=True)
        key_total = warpgroup_mma(operand, q, key_total, is_async=True)
        if lag:
            _pool(rings, step, score_grads, ours.real, sticks_out, warpgroup)
        share = warpgroup_mma_wait(2 if lag and not early else 1, deps=[share])
        _hand_over(rings, step - lag, share, units, warpgroup, permuted)
        if lag:
            units = _half(scalars.slice(2 * walk.block_n, walk.block_n), 0, warpgroup).load(by_query)
        value_total, key_total, _, _ = warpgroup_mma_wait(0, deps=[value_total, key_total, kept, operand])
        release(rings.query, step)  # and with it dO and the scalars
        cursor = walk.advance(walk, block, cursor)
    if lag:
        share = warpgroup_mma_wait(0, deps=[_start_share(rings, block.steps - 1, warpgroup)])
        _hand_over(rings, block.steps - 1, share, units, warpgroup, permuted)

    # The other warpgroup may still be reading these keys, so both gradients go out through the values' tile.
    in_rows = walk.own(walk, block, warpgroup, row_numbers(width))
    store_through(v, grads.key, block.batch, block.head, in_rows, key_total * scale.whole)
    store_through(v, grads.value, block.batch, block.head, in_rows, value_total)


@gluon.jit
def all_gradients(
    walk: Walk,
    queries: Queries,
    bounds: Rows,
    keys: Keys,
    heads_per_key: Divisor,
    scale: Scale,
    sums: Mapped,
    grads: Keys,
    knobs: gl.constexpr,
) -> None:
    floats = gl.allocate_shared_memory(
        gl.float32, [walk.stages, 4 * walk.block_n], gl.SwizzledSharedLayout(1, 1, 1, [0])
    )
    halves = gl.allocate_shared_memory(keys.key.descriptor.dtype, [2, 128, walk.block_n], gl.NVMMASharedLayout(128, 16))
    query, out_grad = make_ring(queries.query, walk.stages, 2), make_ring(queries.out_grad, walk.stages, 2)
    rings = Rings(
        query,
        Ring(out_grad.tiles, out_grad.filled, query.drained),
        Ring(floats, barriers(walk.stages, 1), query.drained),
        make_ring(keys.key, 2, 1),
        make_ring(keys.value, 2, 1),
        Ring(halves, barriers(2, 2), barriers(2, 2)),
        make_ring(sums, 1, 1, producers=2),
    )
    fence_async_shared()  # TMA must see the barriers' first state
    gl.warp_specialize(
        [
            (_consume_boxes, (walk, rings, scale, grads, knobs, 0)),
            (_consume_boxes, (walk, rings, scale, grads, knobs, 1)),
            (_produce_boxes, (walk, rings, queries, bounds, keys, heads_per_key)),
            (_add_shares, (walk, rings, sums)),
        ],
        [4, 1, 1],
        [240, 24, 24] if knobs & 8 else [232, 40, 40],
    )
