"""The forward kernel for Hopper: one warp copies boxes by TMA, and up to three warpgroups take 64 queries each.

No warpgroup overlaps its own softmax with its products. They drift apart and keep the tensor cores busy for each other,
which measures faster than two warpgroups that do overlap and so need twice the registers for scores.
"""

from __future__ import annotations

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from ninjaless.attention.kernels.arguments import AdditionalKeys, Keys, Mapped, Queue, Rows, Scale, Walk
from ninjaless.attention.kernels.division import divide
from ninjaless.attention.kernels.dropout import dropout_rows, dropped_out
from ninjaless.attention.kernels.hopper.pipeline import (
    Ring,
    Shared,
    accumulator_layout,
    acquire,
    as_operand,
    collect,
    fill,
    make_mailbox,
    make_ring,
    post,
    release,
    row_numbers,
    skip,
    specialize,
    store_through,
    times_transposed,
)
from ninjaless.attention.kernels.rows import addresses, line, mask_past_edge
from ninjaless.attention.kernels.softmax import LOWEST, Softmax, log_sum_exp, normalize, online_softmax_step, scaled
from ninjaless.attention.kernels.tables import additional_count
from ninjaless.runtime.arguments import Divisor


class Rings(NamedTuple):
    query: Ring  # a stage for each warpgroup, twice over if the next block's may arrive early
    key: Ring
    value: Ring
    programs: Ring  # from the producer, which takes them from the `Queue`


@gluon.jit
def stream_keys(
    walk: Walk,
    block: gl.tuple,
    key_ring: Ring,
    value_ring: Ring,
    turn: gl.tensor,
    keys: Keys,
    additional: AdditionalKeys,
    head: gl.tensor,
) -> gl.tensor:
    """Returns the rings' next turn."""
    cursor = walk.start(walk, block)
    for step in range(turn, turn + block.steps):
        box = walk.visited(walk, block, cursor, 0)
        fill(key_ring, step, keys.key, block.batch, head, box)
        fill(value_ring, step, keys.value, block.batch, head, box)
        cursor = walk.advance(walk, block, cursor)
    turn += block.steps
    if additional.present:
        count = additional_count(additional, block.batch)
        for first in range(0, count, walk.block_n):
            fill(key_ring, turn, additional.key, block.batch, head, line(first, count, 0))
            fill(value_ring, turn, additional.value, block.batch, head, line(first, count, 0))
            turn += 1
    return turn


@gluon.jit
def _produce_block(
    walk: Walk,
    rings: Rings,
    query: Mapped,
    keys: Keys,
    additional: AdditionalKeys,
    heads_per_key: Divisor,
    program: gl.tensor,
    done: gl.tensor,
    turn: gl.tensor,
) -> gl.tensor:
    """`done` counts this thread block's earlier programs, and `turn` their steps."""
    block = walk.locate(walk, program)
    for warpgroup in gl.static_range(walk.warpgroups):
        ours = walk.own(walk, block, warpgroup, 0)
        fill(rings.query, done * walk.warpgroups + warpgroup, query, block.batch, block.head, ours)
    return stream_keys(
        walk, block, rings.key, rings.value, turn, keys, additional, divide(block.head, heads_per_key)[0]
    )


@gluon.jit
def _produce(
    walk: Walk,
    rings: Rings,
    queue: Queue,
    query: Mapped,
    keys: Keys,
    additional: AdditionalKeys,
    heads_per_key: Divisor,
) -> None:
    program, done, turn = gl.program_id(0), 0, 0
    if queue.taken is None:
        _produce_block(walk, rings, query, keys, additional, heads_per_key, program, done, turn)
    else:
        while program < queue.programs:
            turn = _produce_block(walk, rings, query, keys, additional, heads_per_key, program, done, turn)
            program = gl.num_programs(0) + gl.atomic_add(queue.taken, 1, sem="relaxed")
            post(rings.programs, done, program)
            done += 1


@gluon.jit
def _score(rings: Rings, step: gl.tensor, q: Shared) -> gl.tensor:
    scores = times_transposed(q, acquire(rings.key, step), False)
    release(rings.key, step)
    return scores


@gluon.jit
def _weigh(rings: Rings, step: gl.tensor, weighted: gl.tensor, weights: gl.tensor, decay: gl.tensor) -> gl.tensor:
    weighted *= gl.convert_layout(decay, gl.SliceLayout(1, weighted.type.layout))[:, None]
    weights = as_operand(weights, rings.value.tiles.dtype, weighted)
    weighted = warpgroup_mma(weights, acquire(rings.value, step), weighted)
    release(rings.value, step)
    return weighted


@gluon.jit
def _consume_block(
    walk: Walk,
    rings: Rings,
    additional: AdditionalKeys,
    scale: Scale,
    out: Rows,
    lse: Rows,
    program: gl.tensor,
    done: gl.tensor,
    turn: gl.tensor,
    warpgroup: gl.constexpr,
) -> gl.tensor:
    by_row: gl.constexpr = gl.SliceLayout(1, accumulator_layout(walk.block_n))
    rows = gl.arange(0, 64, by_row)
    columns = gl.arange(0, walk.block_n, gl.SliceLayout(0, accumulator_layout(walk.block_n)))
    block = walk.locate(walk, program)
    bounds = walk.row_bounds(walk, block, warpgroup, rows)
    row_terms = dropout_rows(walk, block, walk.own(walk, block, warpgroup, rows))
    q = acquire(rings.query, done * walk.warpgroups + warpgroup)

    softmax = Softmax(gl.full([64], LOWEST, gl.float32, by_row), gl.zeros([64], gl.float32, by_row))
    weighted = gl.zeros([64, out.width], gl.float32, accumulator_layout(out.width, walk.registers))
    cursor = walk.start(walk, block)
    for step in range(turn, turn + block.steps):
        if walk.is_seen(walk, bounds, cursor):
            scores = walk.mask(walk, bounds, cursor, columns, scaled(_score(rings, step, q), scale))
            softmax, weights, decay = online_softmax_step(softmax, scores, scale)
            weights = dropped_out(walk, row_terms, walk.visited(walk, block, cursor, columns), weights)
            weighted = _weigh(rings, step, weighted, weights, decay)
        else:
            skip(rings.key, step)
            skip(rings.value, step)
        cursor = walk.advance(walk, block, cursor)
    turn += block.steps
    if additional.present:
        count = additional_count(additional, block.batch)
        for first in range(0, count, walk.block_n):
            scores = mask_past_edge(line(first, count, columns), _score(rings, turn, q))
            softmax, weights, decay = online_softmax_step(softmax, scores, scale)
            weighted = _weigh(rings, turn, weighted, weights, decay)
            turn += 1

    queries = walk.own(walk, block, warpgroup, rows)
    gl.store(addresses(lse, block.batch, block.head, queries), log_sum_exp(softmax, scale), queries.real)
    total = gl.convert_layout(softmax.total, gl.SliceLayout(1, weighted.type.layout))
    queries = walk.own(walk, block, warpgroup, row_numbers(out.width))
    store_through(q, out, block.batch, block.head, queries, normalize(total, weighted))
    return turn


@gluon.jit
def _consume(
    walk: Walk,
    rings: Rings,
    queue: Queue,
    additional: AdditionalKeys,
    scale: Scale,
    out: Rows,
    lse: Rows,
    warpgroup: gl.constexpr,
) -> None:
    program, done, turn = gl.program_id(0), 0, 0
    if queue.taken is None:
        _consume_block(walk, rings, additional, scale, out, lse, program, done, turn, warpgroup)
    else:
        while program < queue.programs:
            turn = _consume_block(walk, rings, additional, scale, out, lse, program, done, turn, warpgroup)
            fence_async_shared()  # the output went through the tile that TMA will now refill
            release(rings.query, done * walk.warpgroups + warpgroup)
            program = collect(rings.programs, done)
            done += 1


@gluon.jit
def attend(
    walk: Walk,
    query: Mapped,
    keys: Keys,
    additional: AdditionalKeys,
    bias: Rows,
    heads_per_key: Divisor,
    scale: Scale,
    out: Rows,
    lse: Rows,
    queue: Queue,
) -> None:
    gl.static_assert(bias.data is None)
    rings = Rings(
        make_ring(query, walk.warpgroups * (1 if queue.taken is None else 2), 1),
        make_ring(keys.key, walk.stages, walk.warpgroups),
        make_ring(keys.value, walk.stages, walk.warpgroups),
        make_mailbox(walk.warpgroups),
    )
    specialize(
        walk,
        _produce,
        (walk, rings, queue, query, keys, additional, heads_per_key),
        _consume,
        (walk, rings, queue, additional, scale, out, lse),
    )
