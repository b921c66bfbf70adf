"""The forward kernel for Hopper: one warp copies boxes by TMA, and two or three warpgroups take 64 queries each.

No warpgroup overlaps its own softmax with its products. They drift apart and keep the tensor cores busy for each other,
which measures faster than two warpgroups that do overlap and so need twice the registers for scores.
"""

from __future__ import annotations

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from ninjaless.attention.kernels.forward import AdditionalKeys, Keys
from ninjaless.attention.kernels.hopper import (
    Mapped,
    Ring,
    Shared,
    accumulator_layout,
    acquire,
    as_operand,
    fill,
    make_ring,
    pass_over,
    release,
    row_numbers,
    specialize,
    store_through,
    times_transposed,
)
from ninjaless.attention.kernels.rows import Rows, addresses, line
from ninjaless.attention.kernels.softmax import LOWEST, Scale, Softmax, absorb, log_sum_exp, normalize
from ninjaless.attention.kernels.walk import (
    Block,
    Walk,
    advance,
    hide,
    hide_past_edge,
    is_seen,
    locate,
    look,
    own,
    start,
    visited,
)
from ninjaless.attention.kernels.window import Divisor, divide


class Rings(NamedTuple):
    query: Ring  # a stage for each warpgroup, used once
    key: Ring
    value: Ring


@gluon.jit
def stream_keys(
    walk: Walk, block: Block, key_ring: Ring, value_ring: Ring, keys: Keys, additional: AdditionalKeys, head: gl.tensor
) -> None:
    cursor = start(walk, block)
    for step in range(block.steps):
        box = visited(walk, block, cursor, 0)
        fill(key_ring, step, keys.key, block.batch, head, box)
        fill(value_ring, step, keys.value, block.batch, head, box)
        cursor = advance(walk, block, cursor)
    if additional.present:
        for step in range(gl.cdiv(additional.length, walk.columns)):
            box = line(step * walk.columns, additional.length, 0)
            fill(key_ring, block.steps + step, additional.key, block.batch, head, box)
            fill(value_ring, block.steps + step, additional.value, block.batch, head, box)


@gluon.jit
def _produce(
    walk: Walk, rings: Rings, query: Mapped, keys: Keys, additional: AdditionalKeys, heads_per_key: Divisor
) -> None:
    block = locate(walk, gl.program_id(0))
    for part in gl.static_range(walk.parts):
        fill(rings.query, part, query, block.batch, block.head, own(walk, block, part, 0))
    stream_keys(walk, block, rings.key, rings.value, keys, additional, divide(block.head, heads_per_key)[0])


@gluon.jit
def _score(rings: Rings, step: gl.tensor, q: Shared) -> gl.tensor:
    scores = times_transposed(q, acquire(rings.key, step), False)
    release(rings.key, step)
    return scores


@gluon.jit
def _weigh(
    rings: Rings, step: gl.tensor, softmax: Softmax, weighted: gl.tensor, scores: gl.tensor, scale: Scale
) -> tuple[Softmax, gl.tensor]:
    softmax, weights, decay = absorb(softmax, scores, scale)
    weighted *= gl.convert_layout(decay, gl.SliceLayout(1, weighted.type.layout))[:, None]
    weights = as_operand(weights, rings.value.tiles.dtype, weighted.shape[1])
    weighted = warpgroup_mma(weights, acquire(rings.value, step), weighted)
    release(rings.value, step)
    return softmax, weighted


@gluon.jit
def _consume(
    walk: Walk, rings: Rings, additional: AdditionalKeys, scale: Scale, out: Rows, lse: Rows, part: gl.constexpr
) -> None:
    by_row: gl.constexpr = gl.SliceLayout(1, accumulator_layout(walk.columns))
    rows = gl.arange(0, 64, by_row)
    columns = gl.arange(0, walk.columns, gl.SliceLayout(0, accumulator_layout(walk.columns)))
    block = locate(walk, gl.program_id(0))
    sight = look(walk, block, part, rows)
    q = acquire(rings.query, part)

    softmax = Softmax(gl.full([64], LOWEST, gl.float32, by_row), gl.zeros([64], gl.float32, by_row))
    weighted = gl.zeros([64, out.width], gl.float32, accumulator_layout(out.width))
    cursor = start(walk, block)
    for step in range(block.steps):
        if is_seen(walk, sight, cursor):
            scores = hide(walk, sight, cursor, columns, _score(rings, step, q))
            softmax, weighted = _weigh(rings, step, softmax, weighted, scores, scale)
        else:
            pass_over(rings.key, step)
            pass_over(rings.value, step)
        cursor = advance(walk, block, cursor)
    if additional.present:
        for step in range(gl.cdiv(additional.length, walk.columns)):
            box = line(step * walk.columns, additional.length, columns)
            scores = hide_past_edge(box, _score(rings, block.steps + step, q))
            softmax, weighted = _weigh(rings, block.steps + step, softmax, weighted, scores, scale)

    queries = own(walk, block, part, rows)
    gl.store(addresses(lse, block.batch, block.head, queries), log_sum_exp(softmax, scale), queries.real)
    total = gl.convert_layout(softmax.total, gl.SliceLayout(1, weighted.type.layout))
    queries = own(walk, block, part, row_numbers(out.width))
    store_through(q, out, block.batch, block.head, queries, normalize(total, weighted))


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
) -> None:
    gl.static_assert(bias.data is None)
    rings = Rings(
        make_ring(query, walk.parts, 1),
        make_ring(keys.key, walk.stages, walk.parts),
        make_ring(keys.value, walk.stages, walk.parts),
    )
    specialize(
        _produce,
        (walk, rings, query, keys, additional, heads_per_key),
        _consume,
        (walk, rings, additional, scale, out, lse),
        walk.parts,
    )
