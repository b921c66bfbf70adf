"""The backward pass of FlashAttention-3: five products, where the two kernels of `backward.py` make seven.

A block owns 128 keys. Its two warpgroups pool their dS in shared memory, each multiplies out 64 channels of the step's
share of dQ, and a warp adds that share to global memory by TMA. `portable/query_sums.py` starts and finishes the sums.

A share is computed one step late. So neither warpgroup waits for the other, and one has the tensor cores while the
other takes exponentials.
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
    tiles_for,
    times_transposed,
)
from ninjaless.attention.kernels.portable.query_sums import UNITS, shuffled
from ninjaless.attention.kernels.softmax import load_delta, load_normalizer, recompute_weights
from ninjaless.runtime import internals
from ninjaless.runtime.arguments import Divisor

_tma_add = internals.gluon_tma_add()


class Rings(NamedTuple):
    query: Ring
    out_grad: Ring
    scalars: Ring  # each query's normalizer, minus delta, and how many units make a 1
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
        arrived(rings.score_grads, step + 1)
        _tma_add(sums.descriptor, corner, rings.share.tiles.index(0))
        tma.store_wait(0)
        release(rings.share, step)
        cursor = walk.advance(walk, block, cursor)


@gluon.jit
def _own_tile(ring: Ring, warpgroup: gl.constexpr, step: gl.tensor) -> Shared:
    """Its address seems to vary with the step, or the compiler would keep each slice's descriptor in registers."""
    return as_matrix(ring.tiles.index(warpgroup + (step >> 30)))


@gluon.jit
def _start_share(rings: Rings, pooled: Shared, step: gl.tensor, warpgroup: gl.constexpr) -> gl.tensor:
    share = gl.zeros([64, 64], gl.float32, accumulator_layout(64))
    for owner in gl.static_range(2):
        k = _own_tile(rings.key, owner, step).slice(64 * warpgroup, 64, 1)
        share = warpgroup_mma(pooled.slice(64 * owner, 64).permute((1, 0)), k, share, use_acc=owner > 0, is_async=True)
    return share


@gluon.jit
def _pooled_before(rings: Rings, step: gl.tensor) -> Shared:
    """Once both warpgroups have ended the last step, its dS is there, and the tile of the one before it is free."""
    mbarrier.wait(rings.score_grads.filled.index(step - 1 & 1), step - 1 >> 1 & 1)
    return rings.score_grads.tiles.index(step - 1 & 1)


@gluon.jit
def _end_step(rings: Rings, step: gl.tensor, share: gl.tensor, units: gl.tensor, warpgroup: gl.constexpr) -> None:
    """Hand over the last step's share and this step's dS. At step 0 there is no share, and nothing reads it."""
    if rings.share.tiles.dtype.is_int():
        share *= units[:, None]
        share = gl.inline_asm_elementwise("cvt.rni.s32.f32 $0, $1;", "=r,r", [share], gl.int32, True, 1)
    reserve(rings.share, gl.maximum(step - 1, 0))
    as_matrix(rings.share.tiles.index(0)).slice(64 * warpgroup, 64, 1).store(shuffled(share))
    fence_async_shared()
    publish(rings.score_grads, step)


@gluon.jit
def _consume_boxes(walk: Walk, rings: Rings, scale: Scale, grads: Keys, warpgroup: gl.constexpr) -> None:
    by_column: gl.constexpr = gl.SliceLayout(0, accumulator_layout(64))
    by_row: gl.constexpr = gl.SliceLayout(1, accumulator_layout(64))
    rows, columns = gl.arange(0, 64, by_row), gl.arange(0, 64, by_column)
    block = walk.locate(walk, gl.program_id(0))
    bounds, is_real = walk.row_bounds(walk, block, warpgroup, rows), walk.own(walk, block, warpgroup, rows).real
    sticks_out = gl.min(is_real.to(gl.int32), 0) == 0
    for owner in gl.static_range(2):
        arrived(rings.key, owner)
    spent = acquire(rings.value, warpgroup)
    head_start = rings.key.drained.index(0)  # nothing refills the keys, so their barrier is free to stagger the two
    if warpgroup == 1:
        mbarrier.wait(head_start, 0, block.steps > 0)

    key_total = gl.zeros([64, 128], gl.float32, accumulator_layout(128))
    value_total = gl.zeros([64, 128], gl.float32, accumulator_layout(128))
    units = gl.zeros([64], gl.float32, by_row)
    cursor = walk.start(walk, block)
    for step in range(block.steps):
        scalars = arrived(rings.scalars, step)
        normalizer = scalars.slice(0, 64).load(by_column)
        q = acquire(rings.query, step)
        scoring = times_transposed(_own_tile(rings.key, warpgroup, step), q, True)
        out_grad = acquire(rings.out_grad, step)
        pending = times_transposed(_own_tile(rings.value, warpgroup, step), out_grad, True)
        minus_delta = scalars.slice(64, 64).load(by_column)
        scores = walk.mask(walk, bounds, cursor, columns, warpgroup_mma_wait(1, deps=[scoring]))
        weights = recompute_weights(scores, normalizer[None, :], scale)
        kept = as_operand(weights, q.dtype, value_total)
        score_grads = (weights * (warpgroup_mma_wait(0, deps=[pending]) + minus_delta[None, :])).to(q.dtype)
        operand = as_operand(score_grads, q.dtype, key_total)
        if warpgroup == 0:
            mbarrier.arrive(head_start, pred=step == 0)

        share = _start_share(rings, _pooled_before(rings, step), step, warpgroup)
        value_total = warpgroup_mma(kept, out_grad, value_total, is_async=True)
        key_total = warpgroup_mma(operand, q, key_total, is_async=True)
        ours = rings.score_grads.tiles.index(step & 1).slice(64 * warpgroup, 64)
        ours.store(score_grads)
        if sticks_out:  # rows past the edge must not add to dQ
            ours.store(gl.where(is_real[:, None], ours.load(score_grads.type.layout), 0.0))
        next_units = scalars.slice(128, 64).load(by_row)
        cursor = walk.advance(walk, block, cursor)
        _end_step(rings, step, warpgroup_mma_wait(2, deps=[share]), units, warpgroup)
        units = next_units
        value_total, key_total, _, _ = warpgroup_mma_wait(0, deps=[value_total, key_total, kept, operand])
        release(rings.query, step)  # and with it dO
    share = _start_share(rings, _pooled_before(rings, block.steps), 0, warpgroup)
    _end_step(rings, block.steps, warpgroup_mma_wait(0, deps=[share]), units, warpgroup)

    # The other warpgroup may still be reading these keys, so both gradients go out through the values' tile.
    in_rows = walk.own(walk, block, warpgroup, row_numbers(128))
    store_through(spent, grads.key, block.batch, block.head, in_rows, key_total * scale.whole)
    store_through(spent, grads.value, block.batch, block.head, in_rows, value_total)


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
) -> None:
    gl.static_assert(walk.block_n == 64 and grads.key.width == 128)
    floats = gl.allocate_shared_memory(gl.float32, [2, 256], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    halves = gl.allocate_shared_memory(keys.key.descriptor.dtype, [2, 128, 64], gl.NVMMASharedLayout(128, 16))
    query = make_ring(queries.query, walk.stages, 2)
    # Each arrival costs a warpgroup a fence, so this one stands for all that a step's end means.
    stepped = barriers(2, 2)
    rings = Rings(
        query,
        Ring(tiles_for(queries.out_grad, walk.stages), barriers(walk.stages, 1), query.drained),
        Ring(floats, barriers(2, 1), stepped),
        make_ring(keys.key, 2, 1),
        make_ring(keys.value, 2, 1),
        Ring(halves, stepped, stepped),
        Ring(tiles_for(sums, 1), stepped, barriers(1, 1)),
    )
    fence_async_shared()  # TMA must see the barriers' first state
    gl.warp_specialize(
        [
            (_consume_boxes, (walk, rings, scale, grads, 0)),
            (_consume_boxes, (walk, rings, scale, grads, 1)),
            (_produce_boxes, (walk, rings, queries, bounds, keys, heads_per_key)),
            (_add_shares, (walk, rings, sums)),
        ],
        [4, 1, 1],
        [240, 24, 24],
    )
