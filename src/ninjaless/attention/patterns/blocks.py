"""Block-sparse attention: each block of queries sees a list of blocks of keys. `kernels/walks/lists.py` walks it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ninjaless.attention.buffers import Buffer, Buffers
from ninjaless.attention.kernels.arguments import table
from ninjaless.attention.patterns import EIGHT_BIT_PATHS, Config, Extents, Part, WalkPlan
from ninjaless.attention.patterns.chunks import Budget, Chunk
from ninjaless.runtime.arguments import Constant, Integer
from ninjaless.runtime.plans import INT32_LIMIT, Operand, ceil_div, divisor

_HOPPER_BOX = _SMALLEST_SLOT = 64


class BlockTensors(NamedTuple):
    """Its `pattern_tensors`. A batch or head axis of length 1 serves all."""

    lists: Buffer  # [batch, heads, query blocks, width]
    counts: Buffer  # [batch, heads, query blocks]
    key_sizes: Buffer  # [key blocks]
    inverse_lists: Buffer = None  # of the query blocks that see each key block; only for the keys' gradients
    inverse_counts: Buffer = None
    inverse_starts: Buffer = None  # if those lists lie end to end


class BlockSparse(NamedTuple):
    query_block: int
    key_block: int
    width: int  # of the lists

    @property
    def volume(self) -> int:
        return self.width * self.key_block

    @property
    def key_count(self) -> None:
        return None

    @property
    def is_ragged(self) -> bool:
        return True

    @property
    def paths(self) -> tuple[str, ...]:
        return ("hopper", "triton") if min(self.query_block, self.key_block) >= _HOPPER_BOX else ("triton",)

    def obstacle(self, path: str) -> str | None:
        if path in EIGHT_BIT_PATHS and self.key_block % _SMALLEST_SLOT:
            return f"the 8-bit kernels take blocks of a multiple of {_SMALLEST_SLOT} keys"
        return None

    def pairs(self, buffers: Buffers) -> int:
        return math.prod(buffers.query.shape[:-1]) * self.volume

    def clear(self, buffers: Buffers) -> None:
        if buffers.key_grad is not None and BlockTensors(*buffers.pattern_tensors).key_sizes is not None:
            buffers.key_grad.zero_()
            buffers.value_grad.zero_()

    def visited_box(self, config: Config) -> Extents:
        return 1, 1, config.block_n

    def real_keys(self, buffers: Buffers) -> tuple[Tensor | None, None]:
        if (sizes := BlockTensors(*buffers.pattern_tensors).key_sizes) is None:
            return None, None
        is_real = torch.arange(self.key_block, device=sizes.device) < sizes[:, None]
        return is_real.reshape(1, -1)[:, : buffers.key.shape[1]], None

    def parts(self, buffers: Buffers) -> Iterator[Part]:
        lists, counts, key_sizes, *_ = BlockTensors(*buffers.pattern_tensors)
        (_, keys, key_heads, _), every = buffers.key.shape, slice(None)
        sizes = (keys - torch.arange(0, keys, self.key_block, device=lists.device)).clamp(max=self.key_block)
        if key_sizes is not None:
            sizes = sizes.minimum(key_sizes)
        if counts is not None and counts.numel():
            lists = lists[..., : max(int(counts.max()), 0)]
        is_listed = listed(lists, counts, len(sizes))
        lists = lists.where(is_listed, 0).long()
        sizes, (samples, heads, _, width) = sizes[lists] * is_listed, lists.shape
        for sample, head in itertools.product(range(samples if width else 0), range(heads)):
            ours = slice(sample, sample + 1) if samples > 1 else every
            own, shared = (slice(h, h + 1) if heads > 1 else every for h in (head, head * key_heads // heads))
            yield Part(_Head(self, lists[sample, head], sizes[sample, head]), (ours, every, own), (ours, every, shared))

    def scores_per_token(self, config: Config, inverse: bool) -> float:
        if config.is_aligned and self.key_block % config.block_n:
            return math.inf
        parts, boxes = self._pieces(config, inverse)
        computed = parts * config.warpgroups * config.block_m * boxes * config.block_n
        return computed / self.query_block * max(self.width, 1)

    def _pieces(self, config: Config, inverse: bool) -> tuple[int, int]:
        """How many thread blocks share an own block, and how many boxes cover a visited one."""
        ours, theirs = (self.key_block, self.query_block) if inverse else (self.query_block, self.key_block)
        return ceil_div(ours, config.warpgroups * config.block_m), ceil_div(theirs, config.block_n)

    def walk(self, config: Config, buffers: Buffers, inverse: bool) -> WalkPlan:
        from ninjaless.attention.kernels.walks import lists as walk

        def strides(operand: Operand) -> list[Integer]:
            return [Integer(stride, wide=operand.span >= INT32_LIMIT) for stride in operand.live_strides]

        def per_block(operand: Operand | None) -> walk.PerBlock:
            return walk.PerBlock(operand.pointer(), *strides(operand)[:3]) if operand else walk.PerBlock(*[None] * 4)

        def side(size: int, length: int, sizes: Operand | None) -> walk.Side:
            return walk.Side(Constant(size), length, divisor(ceil_div(length, size)), table(sizes))

        tensors, (batch, length, heads, _) = BlockTensors(*buffers.pattern_tensors), buffers.query.shape
        queries, keys = (
            side(self.query_block, length, None),
            side(self.key_block, buffers.key.shape[1], tensors.key_sizes),
        )
        (ours, theirs), (parts, boxes) = (keys, queries) if inverse else (queries, keys), self._pieces(config, inverse)
        lists, counts, starts = tensors[3:] if inverse else (*tensors[:2], None)
        arguments = walk.Lists(
            parts=Constant(parts),
            ours=ours,
            theirs=theirs,
            heads=divisor(heads),
            entries=per_block(lists),
            pitch=strides(lists)[3],
            width=min(lists.shape[3], INT32_LIMIT - 1),
            counts=per_block(counts),
            starts=per_block(starts),
            boxes=Constant(boxes),
        )
        shapes = (1, 1, config.block_m), (1, 1, config.block_n)
        programs, is_short = batch * heads * ours.blocks.value * parts, theirs.sizes.data is not None
        return WalkPlan(walk.FUNCTIONS, arguments, programs, *shapes, has_short_boxes=is_short, has_lookups=True)


def listed(lists: Tensor, counts: Tensor | None, key_blocks: int) -> Tensor:
    """Which entries count."""
    exists = (lists >= 0) & (lists < key_blocks)
    return (
        exists if counts is None else exists & (torch.arange(lists.shape[-1], device=lists.device) < counts[..., None])
    )


class _Head(NamedTuple):
    """The lists that some samples and heads share, for the PyTorch path. An entry that does not count has size 0."""

    pattern: BlockSparse
    lists: Tensor
    sizes: Tensor

    def chunks(self, buffers: Buffers, budget: Budget) -> Iterator[Chunk]:
        (query_block, key_block, _), length = self.pattern, buffers.query.shape[1]
        rows, columns = (torch.arange(size, device=budget.device) for size in (query_block, key_block))
        blocks = torch.arange(len(self.lists), device=budget.device)
        for some in blocks.split(budget.blocks(query_block, self.lists.shape[1] * key_block)):
            queries, present = some[:, None] * query_block + rows, (columns < self.sizes[some, :, None]).flatten(1)
            keys = (self.lists[some, :, None] * key_block + columns).flatten(1) * present
            yield Chunk(queries.clamp(max=length - 1), queries < length, keys, present[:, None], present=present)
