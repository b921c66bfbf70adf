"""FlexAttention at its best: tokens in the order that needs the fewest blocks, and kernels that Inductor has tuned."""

from __future__ import annotations

import functools
import importlib
import itertools
import math
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ninjaless.attention.patterns.neighborhood import Axis, Neighborhood
from ninjaless.attention.patterns.sliding_tile import SlidingTiles
from ninjaless.bench.attention_peers import Attention, coordinates, sees

_BLOCK, _SMALL_BLOCK = 128, 64
_WORTH_A_TRIAL = 0.85  # small blocks are slower for each score, so they must save some


class Tiling(NamedTuple):
    """Tokens tile by tile, so that a tile is one block. Each dilation group is padded to whole tiles of its own."""

    axes: tuple[Axis, ...]
    tile: tuple[int, ...]

    @property
    def block(self) -> int:
        return math.prod(self.tile)

    @property
    def grid(self) -> list[int]:
        return [axis.blocks(side) for axis, side in zip(*self, strict=True)]

    def places(self, token: Tensor) -> list[tuple[Tensor, Tensor]]:
        """On each axis, a token's group and its position there."""
        tiles, within = coordinates(token // self.block, self.grid), coordinates(token % self.block, list(self.tile))
        per_group = [count // axis.dilation for count, axis in zip(self.grid, self.axes, strict=True)]
        return [
            (tile // count, tile % count * side + at)
            for tile, count, side, at in zip(tiles, per_group, self.tile, within, strict=True)
        ]

    def visible(self, query: Tensor, key: Tensor) -> Any:
        """Within a listed block, whose tokens are all of one group."""
        seen: Any = True
        for axis, (group, ours), (_, theirs) in zip(self.axes, self.places(query), self.places(key), strict=True):
            low, high = axis.keys_seen(
                ours, axis.group_size(group) if axis.length % axis.dilation else axis.group_size()
            )
            seen = (low <= theirs) & (theirs < high) & seen
        return seen

    def blocks(self) -> tuple[Tensor, Tensor]:
        """Which blocks of queries see some of each block of keys, and which see all."""
        some, every = zip(*map(_tiles_seen, self.axes, self.tile), strict=True)
        return functools.reduce(torch.kron, some), functools.reduce(torch.kron, every)

    @property
    def scores(self) -> int:
        return self.block**2 * math.prod(int(some.sum()) for some, _ in map(_tiles_seen, self.axes, self.tile))

    def natural_places(self) -> Tensor:
        """Where each token of the natural order goes."""
        tokens, natural, is_real = torch.arange(math.prod(self.grid) * self.block), 0, True
        for axis, (group, position) in zip(self.axes, self.places(tokens), strict=True):
            at = position * axis.dilation + group
            natural, is_real = natural * axis.length + at, (at < axis.length) & is_real  # type: ignore[assignment]
        return tokens[is_real][natural[is_real].argsort()]  # type: ignore[index]

    def arranged(self, x: Tensor) -> Tensor:
        """From `[batch, *lengths, heads, dim]` to `[batch, heads, padded tokens, dim]`."""
        padded = x.new_zeros(len(x), x.shape[-2], math.prod(self.grid) * self.block, x.shape[-1])
        return padded.index_copy_(2, self.natural_places().to(x.device), x.flatten(1, -3).transpose(1, 2))

    def restored(self, x: Tensor) -> Tensor:
        natural = x.index_select(2, self.natural_places().to(x.device)).transpose(1, 2)
        return natural.unflatten(1, [axis.length for axis in self.axes])

    def mask(self, device: torch.device) -> Any:
        some, every = (each.to(device) for each in self.blocks())
        return _block_mask(some & ~every, every, self.block, lambda b, h, q, k: self.visible(q, k))

    def __str__(self) -> str:
        return f"tiles of {'x'.join(map(str, self.tile))}"


@functools.cache
def _tiles_seen(axis: Axis, side: int) -> tuple[Tensor, Tensor]:
    first, groups = torch.arange(0, axis.group_size(), side), []
    for size in map(axis.group_size, range(axis.dilation)):
        (least_low, least_high), (most_low, most_high) = (
            axis.keys_seen(query[:, None].clamp(max=size - 1), size) for query in (first, first + side - 1)
        )
        groups.append(
            ((first < most_high) & (first + side > least_low), (first >= most_low) & (first + side <= least_high))
        )
    some, every = (torch.block_diag(*each) for each in zip(*groups, strict=True))
    return some, every


def tilings(pattern: Neighborhood) -> list[Tiling]:
    """Those that are worth timing."""

    def best(block: int) -> Tiling:
        sides = [[2**n for n in range(8) if 2**n <= block] for _ in pattern.axes]
        tiles = [tile for tile in itertools.product(*sides) if math.prod(tile) == block]
        return min((Tiling(pattern.axes, tile) for tile in tiles), key=lambda tiling: tiling.scores)

    large, small = best(_BLOCK), best(_SMALL_BLOCK)
    return [large, small] if small.scores < _WORTH_A_TRIAL * large.scores else [large]


def sliding_tiles(pattern: SlidingTiles, device: torch.device) -> Attention:
    """Tiles and text are whole blocks, so it evaluates no mask."""
    axes = tuple(map(Axis, pattern.grid, pattern.tiles_seen(pattern.windows[0])))
    tiles = torch.arange(pattern.video_length // _BLOCK) // (math.prod(pattern.tile) // _BLOCK)
    seen = sees(axes, coordinates(tiles[:, None], list(pattern.grid)), coordinates(tiles, list(pattern.grid)))
    seen = torch.nn.functional.pad(seen, (0, pattern.text_length // _BLOCK) * 2, value=True).to(device)
    return tuned(_block_mask(torch.zeros_like(seen), seen, _BLOCK))


def tuned(mask: Any) -> Attention:
    from torch.nn.attention.flex_attention import flex_attention

    torch.compiler.reset()  # or the ninth shape would run uncompiled
    _tune_on_lists_like(mask)
    compiled = torch.compile(flex_attention, dynamic=False, mode="max-autotune-no-cudagraphs")
    return lambda q, k, v: compiled(q, k, v, block_mask=mask)  # type: ignore[return-value]


def _tune_on_lists_like(mask: Any) -> None:
    """Inductor would time its candidates as if every query saw every key: unlike this job, and for minutes."""
    blocks = math.ceil((mask.kv_num_blocks + mask.full_kv_num_blocks).float().mean() / 2)  # masked, and as many whole

    def lengths(like: Any) -> Tensor:
        return torch.full(list(map(int, like.get_size())), blocks, dtype=like.get_dtype(), device=like.get_device())

    with suppress(ImportError):  # before torch 2.9
        lowering: Any = importlib.import_module("torch._inductor.kernel.flex.flex_attention")
        lowering.create_num_blocks_fake_generator = lambda _: lengths


def _block_mask(masked: Tensor, whole: Tensor, block: int, visible: Any = None) -> Any:
    from torch.nn.attention.flex_attention import BlockMask

    return BlockMask.from_kv_blocks(*_listed(masked), *_listed(whole), block, visible)


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """How many each row has, and which."""
    blocks = blocks[None, None].int()
    return blocks.sum(-1, dtype=torch.int32), blocks.argsort(descending=True, stable=True).int()
