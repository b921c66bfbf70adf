"""Before and after the backward pass of five products, in which blocks of keys add their shares of dQ to global memory.

They add in no fixed order, so floats would give other bits on each run. Integers give the same. Each query's unit comes
from a bound on its sums, since its weights add up to at most 1:

    |dS K| <= (|dO| max |v| + |delta|) max |k|

The bound is loose, by 13 bits on random data. Where outliers leave a result too few, its block computes it afresh.
"""

from __future__ import annotations

import triton
import triton.language as tl

from ninjaless.attention.kernels.arguments import Keys, Queries, Rows, Scale, Walk
from ninjaless.attention.kernels.division import divide
from ninjaless.attention.kernels.portable.backward import walk_query_gradient
from ninjaless.attention.kernels.portable.panels import load_panels, store_panels, times
from ninjaless.attention.kernels.rows import addresses, load, store
from ninjaless.attention.kernels.softmax import load_delta, load_normalizer, store_delta
from ninjaless.runtime.arguments import Divisor

UNITS = tl.constexpr(2.0**30)  # in a bound; the last bit of an int32 is left for roundings
KEYS_PER_SHARE = tl.constexpr(128)
_UNDERFLOW = tl.constexpr(2.0**-58)  # the most that a row's norm loses to squares that are too small for a float
_SMALLEST_BOUND = tl.constexpr(2.0**-90)


@triton.jit
def shuffled(sums: tl.tensor) -> tl.tensor:
    """To or from the order of the sums' channels, in which a thread of an accumulator stores 16 bytes at once."""
    return sums.reshape(sums.shape[0], sums.shape[1] // 32, 4, 4, 2).permute(0, 1, 3, 2, 4).reshape(sums.shape)


@triton.jit
def _norms(rows: tl.tensor) -> tl.tensor:
    return tl.sqrt(tl.sum(rows.to(tl.float32) * rows.to(tl.float32), 1)) + _UNDERFLOW


@triton.jit
def _bits(values: tl.tensor) -> tl.tensor:
    """Magnitudes as integers, which keep their order and put NaN above all."""
    return values.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _extremes_of(extremes: Rows, block: tl.tuple, heads_per_key: Divisor) -> tl.tensor:
    return extremes.data + (block.batch * extremes.batch + divide(block.head, heads_per_key)[0] * extremes.head)


@triton.jit
def find_extremes(walk: Walk, keys: Keys, heads_per_key: Divisor, extremes: Rows) -> None:
    """For each sample and key head: the largest element of a key, and the largest norm of a value."""
    block = walk.locate(walk, tl.program_id(0))
    key_head = divide(block.head, heads_per_key)[0]
    if block.steps > 0:  # for every query head, since those that share keys may each see others
        ours, both = walk.own(walk, block, 0, tl.arange(0, walk.block_m)), _extremes_of(extremes, block, heads_per_key)
        k, v = load(keys.key, block.batch, key_head, ours), load(keys.value, block.batch, key_head, ours)
        tl.atomic_max(both, tl.max(tl.max(_bits(k), 1)), sem="relaxed")
        tl.atomic_max(both + 1, tl.max(_bits(_norms(v))), sem="relaxed")


@triton.jit
def start_query_sums(
    walk: Walk,
    queries: Queries,
    heads_per_key: Divisor,
    out: Rows,
    lse: Rows,
    lse_grad: Rows,
    extremes: Rows,
    bounds: Rows,
    sums: Rows,
) -> None:
    """`queries` gets delta and a copy of the lse, both with tokens adjoining."""
    block = walk.locate(walk, tl.program_id(0))
    batch, head, ours = block.batch, block.head, walk.own(walk, block, 0, tl.arange(0, walk.block_m))
    out_grad, logs = load(queries.out_grad, batch, head, ours), tl.load(addresses(lse, batch, head, ours), ours.real)
    delta = store_delta(queries.delta, lse_grad, batch, head, ours, load(out, batch, head, ours), out_grad)
    tl.store(addresses(queries.lse, batch, head, ours), logs, ours.real)
    store(sums, batch, head, ours, tl.zeros(out_grad.shape, tl.int32))
    if bounds.data is not None:
        both = _extremes_of(extremes, block, heads_per_key)
        key, value = tl.load(both).to(tl.float32, bitcast=True), tl.load(both + 1).to(tl.float32, bitcast=True)
        score_grads = _norms(out_grad) * value + tl.abs(delta)
        if out_grad.dtype == tl.float16:  # an integer would hide that dS overflowed
            score_grads = tl.where(score_grads < 65504, score_grads, float("inf"))
        is_zero = (tl.max(_bits(out_grad), 1) == 0) & (delta == 0)
        bound = tl.where(is_zero, score_grads * key * 0, score_grads * key + _SMALLEST_BOUND)
        tl.store(addresses(bounds, batch, head, ours), bound, ours.real)


@triton.jit
def finish_query_gradient(
    walk: Walk,
    queries: Queries,
    keys: Keys,
    bias: Rows,
    heads_per_key: Divisor,
    scale: Scale,
    bounds: Rows,
    sums: Rows,
    query_grad: Rows,
) -> None:
    block = walk.locate(walk, tl.program_id(0))
    batch, head, ours = block.batch, block.head, walk.own(walk, block, 0, tl.arange(0, walk.block_m))
    total = shuffled(load(sums, batch, head, ours).to(tl.float32))
    is_precise = True
    if bounds.data is not None:
        unit = load_delta(bounds, batch, head, ours) * (1 / UNITS)
        total *= unit[:, None]
        # Each share is off by up to half a unit. This is 14 standard deviations of their sum.
        error = 4 * tl.sqrt(block.steps * (walk.block_n / KEYS_PER_SHARE)) * unit
        # A row that nearly cancels is measured by the block's geometric mean, which one huge row cannot raise much.
        size, counts = tl.max(tl.abs(total), 1), unit > 0
        logs = tl.where(counts, tl.log2(tl.maximum(size, unit)), 0.0)
        size += tl.exp2(tl.sum(logs) / tl.maximum(tl.sum(counts.to(tl.float32)), 1))
        rounding: tl.constexpr = 0.5 ** (query_grad.data.dtype.element_ty.fp_mantissa_width + 1)
        is_precise = tl.min(((error <= size * rounding) & (unit < float("inf"))).to(tl.int32)) == 1
    if is_precise:
        store(query_grad, batch, head, ours, total * scale.whole)
    else:
        q = load_panels(walk, queries.query, batch, head, ours)
        out_grad = load_panels(walk, queries.out_grad, batch, head, ours)
        scalars = load_normalizer(queries.lse, batch, head, ours), load_delta(queries.delta, batch, head, ours)
        key_head = divide(head, heads_per_key)[0]
        afresh = walk_query_gradient(walk, block, keys, bias, key_head, scale, (q, out_grad, scalars[0], scalars[1]))
        store_panels(walk, query_grad, batch, head, ours, times(afresh, scale.whole))
