"""The 8-bit forward kernel for Hopper. It has the exact kernel's roles, and a step is 128 keys: one box, or two.

In 8 bits the products take less time than the softmax would, so three parts of that are done otherwise:

- The maximum is of integers, which Hopper compares three at a time.
- There is no exponential. A float8's code grows by 8 as its value doubles, and nearly evenly in between, so a weight's
  code is its score times 8, rounded. That errs by 3.1%, where rounding the true weight errs by 2.6%.
- The tensor cores add up the weights, as a product with ones.
"""

from __future__ import annotations

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ninjaless.attention.kernels.arguments import AdditionalKeys, Copies, Rows, Scale, Slots, Walk
from ninjaless.attention.kernels.eight_bit import (
    TOP,
    VALUE_UNITS,
    additional_slot,
    finish_softmax,
    in_operand_order,
    owner_of,
    per_channel,
    round_queries,
    slot_of,
)
from ninjaless.attention.kernels.hopper.pipeline import (
    Ring,
    Shared,
    arrived,
    barriers,
    channel_numbers,
    release,
    reserve,
    row_numbers,
    skip,
    specialize,
    synchronize,
    tma_load,
)
from ninjaless.attention.kernels.rows import HIDDEN, line, mask_past_edge, store_channels
from ninjaless.attention.kernels.softmax import LOWEST, Softmax, local_maximum, normalize
from ninjaless.attention.kernels.tables import additional_count
from ninjaless.runtime.arguments import Divisor

_STEP = gl.constexpr(128)
# TOP's code is 120. Between powers of two the codes' values lie 4% over the exponential, which is 0.46 of a code.
_TOP_CODE = gl.constexpr(120 - 0.46)
# ptxas makes two instructions of this.
_TO_BYTES = gl.constexpr("""{
    .reg .s32 a, b, c, d;
    cvt.rni.s32.f32 a, $1; cvt.rni.s32.f32 b, $2; cvt.rni.s32.f32 c, $3; cvt.rni.s32.f32 d, $4;
    cvt.pack.sat.u8.s32.b32 c, d, c, 0; cvt.pack.sat.u8.s32.b32 $0, b, a, c;
}""")


class Tiles(NamedTuple):
    ring: Ring  # of the keys' scales. A stage also has a box of keys and one of values, under the same barriers.
    key_codes: Shared
    value_codes: Shared
    queries: Shared  # for each warpgroup
    ones: Shared


@gluon.constexpr_function
def _sums_layout(width: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, width, 32])


@gluon.jit
def _fetch(tiles: Tiles, turn: gl.tensor, copies: Copies, slot: gl.tensor) -> None:
    stage = reserve(tiles.ring, turn)
    filled = tiles.ring.filled.index(stage)
    codes: gl.constexpr = copies.key_codes.block_type.nbytes + copies.value_codes.block_type.nbytes
    mbarrier.expect(filled, codes + copies.key_scales.block_type.nbytes)
    tma_load(copies.key_scales, [slot, 0], filled, tiles.ring.tiles.index(stage))
    tma_load(copies.key_codes, [slot, 0, 0], filled, tiles.key_codes.index(stage))
    tma_load(copies.value_codes, [slot, 0, 0], filled, tiles.value_codes.index(stage))


@gluon.jit
def _boxes_walked(walk: Walk, block: gl.tuple) -> gl.tensor:
    """Rounded up to whole steps."""
    together: gl.constexpr = _STEP // walk.block_n
    return (block.steps + (together - 1)) & -together


@gluon.jit
def _fetch_all(
    walk: Walk, tiles: Tiles, slots: Slots, copies: Copies, additional: AdditionalKeys, heads_per_key: Divisor
) -> None:
    block = walk.locate(walk, gl.program_id(0))
    owner = owner_of(slots, block, heads_per_key)
    cursor, walked = walk.start(walk, block), _boxes_walked(walk, block)
    for turn in range(walked):
        _fetch(tiles, turn, copies, slot_of(slots, owner, walk.visited(walk, block, cursor, 0)))
        cursor = walk.advance(walk, block, cursor)
    if additional.present:
        for step in range(gl.cdiv(additional_count(additional, block.batch), walk.block_n)):
            _fetch(tiles, walked + step, copies, additional_slot(slots, owner, step))


@gluon.jit
def _operand(tiles: Shared, turn: gl.tensor) -> Shared:
    return tiles.index(turn % tiles.shape[0]).reshape([tiles.shape[2], tiles.shape[3]]).permute((1, 0))


@gluon.jit
def _start_scores(tiles: Tiles, turn: gl.tensor, q: Shared) -> gl.tuple:
    """The integer products, under way, and the keys' scale."""
    size: gl.constexpr = tiles.key_codes.shape[2]
    scales = arrived(tiles.ring, turn)
    in_line = scales._reinterpret(
        gl.float32, [scales.shape[0] * scales.shape[1]], gl.SwizzledSharedLayout(1, 1, 1, [0])
    )
    unused = gl.zeros([64, size], gl.int32, _sums_layout(size))
    products = warpgroup_mma(q, _operand(tiles.key_codes, turn), unused, use_acc=False, is_async=True)
    return products, in_line.slice(0, 1).load(gl.SliceLayout(1, _sums_layout(size)))


class Scores(NamedTuple):
    """A box's, as `products * scales`."""

    products: gl.tensor
    scales: gl.tensor
    peaks: gl.tensor  # each row's highest product
    highest: gl.tensor  # and score


@gluon.jit
def _with_peaks(products: gl.tensor, scales: gl.tensor, exists: gl.tensor) -> Scores:
    peaks = gl.max(products, 1)
    highest = gl.where((peaks > HIDDEN) & exists, peaks.to(gl.float32) * scales, float("-inf"))
    return Scores(products, scales, peaks.to(gl.float32), highest)


@gluon.jit
def _weight_codes(scores: Scores, maximum: gl.tensor) -> gl.tensor:
    # Below 2**-24 a hidden pair would get a weight, and above 8 the sum that follows would lose its units digit.
    # Neither shows: all scores are then within 0.02 of each other, or the highest has all the weight.
    slopes = gl.minimum(gl.maximum(8 * scores.scales, 2**-24), 8.0)
    offsets = _TOP_CODE + 8 * (scores.highest - maximum) - scores.peaks * slopes
    codes = in_operand_order(scores.products.to(gl.float32) * slopes[:, None] + offsets[:, None])
    codes = gl.convert_layout(codes, gl.DotOperandLayout(0, _sums_layout(8), 4), assert_trivial=True)
    codes = gl.inline_asm_elementwise(_TO_BYTES, "=r,r,r,r,r", [codes], gl.uint8, True, 4)
    return codes.to(gl.float8e4nv, bitcast=True)


@gluon.jit
def _start_sums(weights: gl.tuple, values: gl.tuple) -> gl.tensor:
    width: gl.constexpr = values[0].shape[1]
    layout: gl.constexpr = _sums_layout(width)
    sums = gl.zeros([64, width], gl.float32, layout)
    for box in gl.static_range(len(weights)):
        operand = gl.convert_layout(weights[box], gl.DotOperandLayout(0, layout, 4), assert_trivial=True)
        sums = warpgroup_mma(operand, values[box], sums, use_acc=box > 0, is_async=True)
    return sums


@gluon.jit
def _either(one: gl.tensor, other: gl.tensor) -> gl.tensor:
    """Every column of a product with ones is the same."""
    return one


@gluon.jit
def _take_in_boxes(
    tiles: Tiles, turn: gl.tensor, softmax: Softmax, weighted: gl.tensor, boxes: gl.tuple
) -> tuple[Softmax, gl.tensor]:
    maximum = local_maximum(softmax, gl.maximum(boxes[0].highest, boxes[len(boxes) - 1].highest))
    decay = gl.exp2(softmax.maximum - maximum)
    weights = [_weight_codes(box, maximum) for box in boxes]
    values = (
        _operand(tiles.value_codes, turn),
        _operand(tiles.value_codes, turn + 1),
    )  # the second if there are two
    ones = tiles.ones.permute((1, 0)), tiles.ones.permute((1, 0))
    part, totals = warpgroup_mma_wait(0, deps=[_start_sums(weights, values), _start_sums(weights, ones)])
    for box in gl.static_range(len(boxes)):
        release(tiles.ring, turn + box)
    total = gl.convert_layout(gl.reduce(totals, 1, _either), decay.type.layout, assert_trivial=True)
    # The tensor cores' own sum is short of bits, so each step's is added here.
    weighted = weighted * gl.convert_layout(decay, gl.SliceLayout(1, part.type.layout))[:, None] + part
    return Softmax(maximum, softmax.total * decay + total * (1 / TOP)), weighted


@gluon.jit
def _attend_rows(
    walk: Walk,
    tiles: Tiles,
    query: Rows,
    slots: Slots,
    copies: Copies,
    additional: AdditionalKeys,
    heads_per_key: Divisor,
    scale: Scale,
    out: Rows,
    lse: Rows,
    warpgroup: gl.constexpr,
) -> None:
    by_row: gl.constexpr = gl.SliceLayout(1, _sums_layout(walk.block_n))
    rows, columns = gl.arange(0, 64, by_row), gl.arange(0, walk.block_n, gl.SliceLayout(0, _sums_layout(walk.block_n)))
    block = walk.locate(walk, gl.program_id(0))
    owner = owner_of(slots, block, heads_per_key)
    queries = walk.own(walk, block, warpgroup, row_numbers(query.padded_width))
    rounded = round_queries(query, block, queries, channel_numbers(query.padded_width), copies, owner, scale)
    q = tiles.queries.index(warpgroup)
    q.store(rounded.codes)
    fence_async_shared()
    synchronize()
    scales, shifts = gl.convert_layout(rounded.scales, by_row), gl.convert_layout(rounded.shifts, by_row)

    softmax = Softmax(gl.full([64], LOWEST, gl.float32, by_row), gl.zeros([64], gl.float32, by_row))
    weighted = gl.zeros([64, out.padded_width], gl.float32, _sums_layout(out.padded_width))
    bounds, cursor = walk.row_bounds(walk, block, warpgroup, rows), walk.start(walk, block)
    for turn in range(0, block.steps, _STEP // walk.block_n):
        if walk.block_n < _STEP:
            first, first_scale = _start_scores(tiles, turn, q)
            second, second_scale = _start_scores(tiles, turn + 1, q)
            between = walk.advance(walk, block, cursor)  # here, its lookups overlap the products
            following = walk.advance(walk, block, between)
            first, second = warpgroup_mma_wait(0, deps=[first, second])
            first = _with_peaks(walk.mask(walk, bounds, cursor, columns, first), scales * first_scale, True)
            second = walk.mask(walk, bounds, between, columns, second)
            second = _with_peaks(second, scales * second_scale, turn + 1 < block.steps)
            softmax, weighted = _take_in_boxes(tiles, turn, softmax, weighted, (first, second))
            cursor = following
        else:
            if walk.is_seen(walk, bounds, cursor):
                products, key_scale = _start_scores(tiles, turn, q)
                products = walk.mask(walk, bounds, cursor, columns, warpgroup_mma_wait(0, deps=[products]))
                box = _with_peaks(products, scales * key_scale, True)
                softmax, weighted = _take_in_boxes(tiles, turn, softmax, weighted, (box,))
            else:
                skip(tiles.ring, turn)
            cursor = walk.advance(walk, block, cursor)
    if additional.present:
        count = additional_count(additional, block.batch)
        for step in range(gl.cdiv(count, walk.block_n)):
            turn = _boxes_walked(walk, block) + step
            products, key_scale = _start_scores(tiles, turn, q)
            products = mask_past_edge(line(step * walk.block_n, count, columns), warpgroup_mma_wait(0, deps=[products]))
            softmax, weighted = _take_in_boxes(
                tiles, turn, softmax, weighted, (_with_peaks(products, scales * key_scale, True),)
            )

    total = finish_softmax(lse, block, walk.own(walk, block, warpgroup, rows), softmax, shifts)
    out_rows: gl.constexpr = gl.SliceLayout(1, weighted.type.layout)
    channels = gl.arange(0, out.padded_width, gl.SliceLayout(0, weighted.type.layout))
    units = gl.load(per_channel(copies.channels, owner, VALUE_UNITS, channels)) * (1 / TOP)
    result = normalize(gl.convert_layout(total, out_rows), weighted) * units[None, :]
    in_vectors: gl.constexpr = gl.DotOperandLayout(0, weighted.type.layout, 8)  # the same rows, 8 channels at a time
    result = gl.convert_layout(result.to(out.data.dtype.element_ty), in_vectors)
    queries = walk.own(walk, block, warpgroup, gl.arange(0, 64, gl.SliceLayout(1, in_vectors)))
    channels = gl.arange(0, out.padded_width, gl.SliceLayout(0, in_vectors))
    store_channels(out, block.batch, block.head, queries, channels, result)


@gluon.jit
def _stages_for(source: gl.tensor, stages: gl.constexpr) -> Shared:
    box: gl.constexpr = source.block_shape
    return gl.allocate_shared_memory(source.dtype, [stages, 1, box[1], box[2]], source.layout)


@gluon.jit
def attend_8bit(
    walk: Walk,
    query: Rows,
    slots: Slots,
    copies: Copies,
    additional: AdditionalKeys,
    heads_per_key: Divisor,
    scale: Scale,
    out: Rows,
    lse: Rows,
) -> None:
    dim: gl.constexpr = query.padded_width
    box: gl.constexpr = copies.key_scales.block_shape
    scales = gl.allocate_shared_memory(gl.float32, [walk.stages, box[0], box[1]], copies.key_scales.layout)
    # By their bits, since the ptxas of Triton 3.6 leaves half of a converted constant unset.
    ones = gl.full([8, walk.block_n], 0x38, gl.uint8, gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0]))
    tiles = Tiles(
        Ring(scales, barriers(walk.stages, 1), barriers(walk.stages, walk.warpgroups)),
        _stages_for(copies.key_codes, walk.stages),
        _stages_for(copies.value_codes, walk.stages),
        gl.allocate_shared_memory(gl.int8, [walk.warpgroups, 64, dim], gl.NVMMASharedLayout(dim, 8)),
        gl.allocate_shared_memory(
            gl.float8e4nv, ones.shape, gl.NVMMASharedLayout(walk.block_n, 8), ones.to(gl.float8e4nv, bitcast=True)
        ),
    )
    specialize(
        walk,
        _fetch_all,
        (walk, tiles, slots, copies, additional, heads_per_key),
        _attend_rows,
        (walk, tiles, query, slots, copies, additional, heads_per_key, scale, out, lse),
    )
