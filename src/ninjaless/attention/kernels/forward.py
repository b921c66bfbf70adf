"""The portable forward kernel: every pattern, dtype and layout, from sm_80 on."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ninjaless.attention.kernels.rows import Rows, addresses, line, load, store
from ninjaless.attention.kernels.softmax import LOWEST, Scale, Softmax, absorb, log_sum_exp, normalize
from ninjaless.attention.kernels.tables import add_bias
from ninjaless.attention.kernels.walk import (
    Block,
    Walk,
    advance,
    hide,
    hide_past_edge,
    locate,
    look,
    own,
    start,
    visited,
)
from ninjaless.attention.kernels.window import Divisor, divide


class Keys(NamedTuple):
    key: Any
    value: Any


class AdditionalKeys(NamedTuple):
    """Keys that every query sees."""

    key: Any
    value: Any
    length: tl.tensor
    present: tl.constexpr


@triton.jit
def product(a: tl.tensor, b: tl.tensor, accumulator: tl.tensor) -> tl.tensor:
    # For float32, three TF32 products give nearly full precision and still use the tensor cores.
    return tl.dot(a.to(b.dtype), b, accumulator, input_precision="tf32x3" if b.dtype == tl.float32 else "tf32")


@triton.jit
def row_products(ours: tl.tensor, theirs: tl.tensor) -> tl.tensor:
    return product(ours, tl.trans(theirs), tl.zeros([ours.shape[0], theirs.shape[0]], tl.float32))


@triton.jit
def raw_scores(ours: tl.tensor, theirs: tl.tensor, scale: Scale) -> tl.tensor:
    scores = row_products(ours, theirs)
    if scale.early is not None:
        scores *= scale.early
    return scores


@triton.jit
def restrict(
    walk: Walk, block: Block, sight: tl.tuple, cursor: tl.tuple, columns: tl.tensor, bias: Rows, scores: tl.tensor
) -> tl.tensor:
    """Apply the window, and the bias if there is one."""
    if bias.data is None:
        return hide(walk, sight, cursor, columns, scores)
    else:
        return add_bias(walk, block, sight, cursor, columns, bias, scores)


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
    rows, columns = tl.arange(0, walk.rows), tl.arange(0, walk.columns)
    block = locate(walk, tl.program_id(0))
    key_head = divide(block.head, heads_per_key)[0]
    queries = own(walk, block, 0, rows)
    sight = look(walk, block, 0, rows)
    q = load(query, block.batch, block.head, queries)

    softmax = Softmax(tl.full([walk.rows], LOWEST, tl.float32), tl.zeros([walk.rows], tl.float32))
    weighted = tl.zeros([walk.rows, out.padded_width], tl.float32)
    cursor = start(walk, block)
    for _ in range(block.steps):
        box = visited(walk, block, cursor, columns)
        scores = raw_scores(q, load(keys.key, block.batch, key_head, box), scale)
        softmax, weights, decay = absorb(softmax, restrict(walk, block, sight, cursor, columns, bias, scores), scale)
        weighted = product(weights, load(keys.value, block.batch, key_head, box), weighted * decay[:, None])
        cursor = advance(walk, block, cursor)

    if additional.present:
        for step in range(tl.cdiv(additional.length, walk.columns)):
            box = line(step * walk.columns, additional.length, columns)
            scores = raw_scores(q, load(additional.key, block.batch, key_head, box), scale)
            softmax, weights, decay = absorb(softmax, hide_past_edge(box, scores), scale)
            weighted = product(weights, load(additional.value, block.batch, key_head, box), weighted * decay[:, None])

    store(out, block.batch, block.head, queries, normalize(softmax.total, weighted))
    tl.store(addresses(lse, block.batch, block.head, queries), log_sum_exp(softmax, scale), queries.real)
