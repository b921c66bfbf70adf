"""A pattern from outside the package: each sample's queries see its first few keys, by a tensor of lengths."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ninjaless.attention.backends import Scoring
from ninjaless.attention.kernels.rows import line, mask_past_edge
from ninjaless.attention.patterns import Part, WalkPlan
from ninjaless.attention.patterns.chunks import Chunk
from ninjaless.runtime.arguments import Constant
from ninjaless.runtime.plans import ceil_div


class Inputs(NamedTuple):
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    bias: torch.Tensor | None
    additional_keys: torch.Tensor | None
    additional_values: torch.Tensor | None
    lengths: torch.Tensor


class Ragged(NamedTuple):
    """Both the op's settings and its pattern."""

    scale: float
    volume, key_count, is_ragged, paths = 1024, None, True, ("hopper", "triton")

    @property
    def scoring(self):
        return Scoring(self.scale)

    def pattern(self, buffers):
        return self

    def obstacle(self, path):
        return None

    def clear(self, buffers):
        pass

    def parts(self, buffers):
        return [Part(self)]

    def chunks(self, buffers, budget):
        queries, keys = (torch.arange(each.shape[1], device=budget.device)[None] for each in buffers[:2])
        yield Chunk(queries, queries >= 0, keys, keys < buffers.pattern_tensors[0].view(-1, 1, 1, 1, 1))

    def scores_per_token(self, config, inverse):
        return 1

    def walk(self, config, buffers, inverse):
        (batch, queries, heads, _), keys = buffers.query.shape, buffers.key.shape[1]
        blocks = ceil_div(keys if inverse else queries, config.warpgroups * config.block_m)
        arguments = Sizes(buffers.pattern_tensors[0].pointer(), queries, keys, blocks, Constant(heads))
        boxes = (1, 1, config.block_m), (1, 1, config.block_n)
        return WalkPlan(FUNCTIONS, arguments, batch * heads * blocks, *boxes)


class Sizes(NamedTuple):
    lengths: object
    queries: object
    keys: object
    blocks: object
    heads: object


class Block(NamedTuple):
    batch: object
    head: object
    steps: object
    first: object
    length: object


class Bounds(NamedTuple):
    row: object
    length: object


@triton.jit
def locate_sample(walk, program):
    sequence = program // walk.pattern.blocks
    batch = sequence // walk.pattern.heads
    first, length = (
        program % walk.pattern.blocks * walk.warpgroups * walk.block_m,
        tl.load(walk.pattern.lengths + batch),
    )
    visits = tl.where(first < length, walk.pattern.queries, 0) if walk.inverse else length
    return Block(batch, sequence % walk.pattern.heads, (visits + walk.block_n - 1) // walk.block_n, first, length)


@triton.jit
def own_tokens(walk, block, warpgroup: tl.constexpr, rows):
    return line(
        block.first + warpgroup * walk.block_m, walk.pattern.keys if walk.inverse else walk.pattern.queries, rows
    )


@triton.jit
def sample_bounds(walk, block, warpgroup: tl.constexpr, rows):
    return Bounds(block.first + warpgroup * walk.block_m + rows, block.length)


@triton.jit
def first_token(walk, block):
    return block.length * 0


@triton.jit
def next_token(walk, block, cursor):
    return cursor + walk.block_n


@triton.jit
def visited_tokens(walk, block, cursor, columns):
    return line(cursor, walk.pattern.queries if walk.inverse else block.length, columns)


@triton.jit
def always_seen(walk, bounds, cursor):
    return True


@triton.jit
def mask_padding(walk, bounds, cursor, columns, scores):
    if walk.inverse:
        scores = tl.where((bounds.row < bounds.length)[:, None], scores, float("-inf"))
    else:
        scores = mask_past_edge(line(cursor, bounds.length, columns), scores)
    return scores


FUNCTIONS = locate_sample, own_tokens, sample_bounds, first_token, next_token, visited_tokens, always_seen, mask_padding
