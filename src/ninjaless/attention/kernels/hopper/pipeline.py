"""What the Hopper kernels share: TMA copies of boxes, and the ring of shared memory that they land in."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma

from ninjaless.attention.kernels.arguments import RAGGED_LENGTH, Mapped, Rows, Walk
from ninjaless.attention.kernels.rows import Box, distance, store_channels

tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # renamed in Triton 3.9
synchronize = getattr(gl, "barrier", None) or gl.thread_barrier  # of the warps in one role; renamed after 3.6
_RAGGED_LENGTH = gl.constexpr(RAGGED_LENGTH)

Shared: TypeAlias = gl.shared_memory_descriptor


class Ring(NamedTuple):
    """Tiles that a producer fills and consumers drain, in turn."""

    tiles: Shared
    filled: Shared
    drained: Shared


@gluon.constexpr_function
def accumulator_layout(width: int, registers: int = 128) -> gl.NVMMADistributedLayout:
    """ptxas wants each instruction to fit the block's average of `registers`, however many its warpgroup has."""
    at_once = width if registers >= 96 else 64
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, at_once, 16])


@gluon.jit
def barriers(count: gl.constexpr, arrivals: gl.constexpr) -> Shared:
    """Keep each in use to the end: Triton would reuse an idle one's memory while the hardware may still write to it."""
    made = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(count):
        mbarrier.init(made.index(index), arrivals)
    return made


@gluon.jit
def tiles_for(source: Mapped, stages: gl.constexpr) -> Shared:
    box: gl.constexpr = source.descriptor.block_shape
    shape: gl.constexpr = [stages, 1, box[1], box[2], box[3], box[4]]
    return gl.allocate_shared_memory(source.descriptor.dtype, shape, source.descriptor.layout)


@gluon.jit
def make_ring(source: Mapped, stages: gl.constexpr, consumers: gl.constexpr) -> Ring:
    tiles = tiles_for(source, stages)
    if source.quarter is not None:  # `fill` may leave rows as they were, and a weight of zero would not silence a NaN
        for stage in gl.static_range(stages):
            tile = as_matrix(tiles.index(stage))
            tile.store(gl.full(tile.shape, 0, tile.dtype, row_layout(tile.shape[1])))
    return Ring(tiles, barriers(stages, 1), barriers(stages, consumers))


@gluon.jit
def reserve(ring: Ring, turn: gl.tensor) -> gl.tensor:
    """Wait until this turn's stage is free."""
    stage = turn % ring.tiles.shape[0]
    mbarrier.wait(ring.drained.index(stage), (turn // ring.tiles.shape[0] & 1) ^ 1)
    return stage


@gluon.jit
def coordinates(source: Mapped, batch: gl.tensor, head: gl.tensor, box: Box) -> gl.tuple:
    t, y, x = box.corner.t, box.corner.y, box.corner.x
    if source.is_ragged:
        batch = batch * source.batch + distance(box.end, source.tokens)
        t, y, x = _RAGGED_LENGTH, y - box.end.y + _RAGGED_LENGTH, x - box.end.x + _RAGGED_LENGTH
    return batch, t, y, x, head * source.head


@gluon.jit
def _copy_whole(tile: Shared, filled: Shared, source: Mapped, corner: gl.tuple) -> None:
    mbarrier.expect(filled, source.descriptor.block_type.nbytes)
    tma_load(source.descriptor, corner, filled, tile)


@gluon.jit
def _copy_quarters(tile: Shared, filled: Shared, source: Mapped, corner: gl.tuple, count: gl.constexpr) -> None:
    """A tile lies as panels of 64 channels, one after the other."""
    rows: gl.constexpr = tile.shape[3] // 4
    panels: gl.constexpr = tile.shape[4] // 64
    pieces = tile._reinterpret(tile.dtype, [4 * panels, 1, 1, 1, rows, 64], source.quarter.layout)
    batch, t, y, x, channel = corner
    mbarrier.expect(filled, count * panels * source.quarter.block_type.nbytes)
    for panel in gl.static_range(panels):
        for quarter in gl.static_range(count):
            place = batch, t, y, x + rows * quarter, channel + 64 * panel
            tma_load(source.quarter, place, filled, pieces.index(4 * panel + quarter))


@gluon.jit
def fill(ring: Ring, turn: gl.tensor, source: Mapped, batch: gl.tensor, head: gl.tensor, box: Box) -> None:
    stage = reserve(ring, turn)
    tile, filled, corner = ring.tiles.index(stage), ring.filled.index(stage), coordinates(source, batch, head, box)
    if source.quarter is None:
        _copy_whole(tile, filled, source, corner)
    elif box.end.x - box.corner.x <= tile.shape[3] // 4:
        _copy_quarters(tile, filled, source, corner, 1)
    elif box.end.x - box.corner.x <= tile.shape[3] // 2:
        _copy_quarters(tile, filled, source, corner, 2)
    else:
        _copy_whole(tile, filled, source, corner)


@gluon.jit
def arrived(ring: Ring, turn: gl.tensor) -> Shared:
    stage = turn % ring.tiles.shape[0]
    mbarrier.wait(ring.filled.index(stage), turn // ring.tiles.shape[0] & 1)
    return ring.tiles.index(stage)


@gluon.jit
def publish(ring: Ring, turn: gl.tensor) -> None:
    """For a tile that threads fill, not TMA."""
    mbarrier.arrive(ring.filled.index(turn % ring.tiles.shape[0]))


@gluon.jit
def as_matrix(tile: Shared) -> Shared:
    """A box as [tokens, width]."""
    return tile.reshape([tile.shape[1] * tile.shape[2] * tile.shape[3], tile.shape[4]])


@gluon.jit
def acquire(ring: Ring, turn: gl.tensor) -> Shared:
    return as_matrix(arrived(ring, turn))


@gluon.jit
def release(ring: Ring, turn: gl.tensor) -> None:
    mbarrier.arrive(ring.drained.index(turn % ring.tiles.shape[0]))


@gluon.jit
def skip(ring: Ring, turn: gl.tensor) -> None:
    arrived(ring, turn)  # or this release could count toward the stage's previous turn
    release(ring, turn)


@gluon.jit
def make_mailbox(consumers: gl.constexpr) -> Ring:
    """A ring of single numbers."""
    numbers = gl.allocate_shared_memory(gl.int32, [2, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Ring(numbers, barriers(2, 1), barriers(2, consumers))


@gluon.jit
def post(mailbox: Ring, turn: gl.tensor, number: gl.tensor) -> None:
    mailbox.tiles.index(reserve(mailbox, turn)).store(
        gl.full([1], number, gl.int32, gl.BlockedLayout([1], [32], [1], [0]))
    )
    publish(mailbox, turn)


@gluon.jit
def collect(mailbox: Ring, turn: gl.tensor) -> gl.tensor:
    number = gl.sum(arrived(mailbox, turn).load(gl.BlockedLayout([1], [32], [4], [0])), 0)
    release(mailbox, turn)
    return number


@gluon.jit
def times_transposed(ours: Shared, theirs: Shared, is_async: gl.constexpr) -> gl.tensor:
    columns: gl.constexpr = theirs.shape[0]
    unused = gl.zeros([64, columns], gl.float32, accumulator_layout(columns))
    return warpgroup_mma(ours, theirs.permute((1, 0)), unused, use_acc=False, is_async=is_async)


@gluon.jit
def as_operand(tile: gl.tensor, dtype: gl.constexpr, total: gl.tensor) -> gl.tensor:
    """An accumulator as the left operand of a product that adds to `total`. It stays in the registers that it is in."""
    return gl.convert_layout(tile.to(dtype), gl.DotOperandLayout(0, total.type.layout, k_width=2))


@gluon.constexpr_function
def row_layout(width: int) -> gl.BlockedLayout:
    """Each thread holds 16 bytes of a row."""
    return gl.BlockedLayout([1, 8], [256 // width, width // 8], [4, 1], [1, 0])


@gluon.jit
def row_numbers(width: gl.constexpr) -> gl.tensor:
    return gl.arange(0, 64, gl.SliceLayout(1, row_layout(width)))


@gluon.jit
def channel_numbers(width: gl.constexpr) -> gl.tensor:
    return gl.arange(0, width, gl.SliceLayout(0, row_layout(width)))


@gluon.jit
def store_through(spent: Shared, rows: Rows, batch: gl.tensor, head: gl.tensor, box: Box, tile: gl.tensor) -> None:
    """The epilogue: write an accumulator in whole rows, regrouping it in shared memory that is no longer needed."""
    spent.store(tile.to(spent.dtype))
    store_channels(rows, batch, head, box, channel_numbers(rows.width), spent.load(row_layout(rows.width)))


@gluon.jit
def _produce_with(produce: gl.constexpr, sources: gl.tuple) -> None:
    produce(*sources)


@gluon.jit
def _consume_as(consume: gl.constexpr, arguments: gl.tuple, warpgroup: gl.constexpr) -> None:
    consume(*arguments, warpgroup)


@gluon.constexpr_function
def _registers(warpgroups: int, average: int) -> list[int]:
    """Of each later warpgroup's threads, and then of the producer's, which gives up all that it can spare."""
    most = min((average * (warpgroups + 1) - 24) // warpgroups // 8 * 8, 232)
    return [most] * (warpgroups - 1) + [average * (warpgroups + 1) - most * warpgroups]


@gluon.jit
def specialize(
    walk: Walk, produce: gl.constexpr, sources: gl.tuple, consume: gl.constexpr, arguments: gl.tuple
) -> None:
    """Run `produce(*sources)` on one warp, and `consume(*arguments, warpgroup)` on each warpgroup."""
    fence_async_shared()  # TMA must see the barriers' first state
    registers: gl.constexpr = _registers(walk.warpgroups, walk.registers)
    if walk.warpgroups == 1:
        gl.warp_specialize(
            [(_consume_as, (consume, arguments, 0)), (_produce_with, (produce, sources))], [1], registers
        )
    elif walk.warpgroups == 2:
        gl.warp_specialize(
            [
                (_consume_as, (consume, arguments, 0)),
                (_consume_as, (consume, arguments, 1)),
                (_produce_with, (produce, sources)),
            ],
            [4, 1],
            registers,
        )
    else:
        gl.warp_specialize(
            [
                (_consume_as, (consume, arguments, 0)),
                (_consume_as, (consume, arguments, 1)),
                (_consume_as, (consume, arguments, 2)),
                (_produce_with, (produce, sources)),
            ],
            [4, 4, 1],
            registers,
        )
