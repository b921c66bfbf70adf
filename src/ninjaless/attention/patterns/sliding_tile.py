"""Sliding tile attention: neighborhood attention between whole tiles. `kernels/walks/runs.py` walks it."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ninjaless.attention.buffers import Buffers
from ninjaless.attention.kernels.arguments import NO_TABLE, Triple, table
from ninjaless.attention.patterns import SMALL_WINDOW, Config, Extents, Part, WalkPlan
from ninjaless.attention.patterns.chunks import Budget, Chunk, window_chunks
from ninjaless.attention.patterns.neighborhood import Axis, Neighborhood
from ninjaless.attention.tile_order import tile_order_index
from ninjaless.runtime.arguments import Constant, Integer
from ninjaless.runtime.plans import ceil_div, divisor

MOST_WINDOWS = 256  # they are kernel parameters, of which there may be 4 KiB
MOST_TILES = 2**15 - 1  # on one axis: a window's extent is a 16-bit field
_SMALLEST_HOPPER_TILE = 64
_TEXT_ROWS = 64


class SlidingTiles(NamedTuple):
    """The video is in tile order. After it comes text, which sees and is seen by all, and then any padding."""

    canvas: Extents
    tile: Extents
    windows: tuple[Extents, ...]  # as the user wrote them: one, or one per head
    text_length: int
    is_ragged: bool = False  # its tensor then holds each sample's text length, of at most `text_length`

    @property
    def video_length(self) -> int:
        return math.prod(self.canvas)

    @property
    def grid(self) -> Extents:
        """Tiles along each axis; the last may be cut short."""
        t, y, x = map(ceil_div, self.canvas, self.tile)
        return t, y, x

    def tiles_seen(self, window: Extents) -> Extents:
        """A window's true extent: an even one grows to the next odd, and none outgrows the grid."""
        t, y, x = (min(extent | 1, tiles) for extent, tiles in zip(window, self.grid, strict=True))
        return t, y, x

    def as_neighborhood(self, window: Extents) -> Neighborhood:
        """The same window over the canvas in natural order, padded to whole tiles."""
        sides = zip(self.grid, self.tiles_seen(window), self.tile, strict=True)
        return Neighborhood(tuple(Axis(tiles * tile, seen * tile, stride=tile) for tiles, seen, tile in sides))

    @property
    def volume(self) -> int:
        return max(math.prod(self.tiles_seen(window)) for window in set(self.windows)) * math.prod(self.tile)

    @property
    def key_count(self) -> int:
        return self.video_length + self.text_length

    @property
    def paths(self) -> tuple[str, ...]:
        is_large = self.volume >= SMALL_WINDOW and math.prod(self.tile) >= _SMALLEST_HOPPER_TILE
        return ("hopper", "triton") if is_large else ("triton",)

    def obstacle(self, path: str) -> str | None:
        if len(self.windows) > MOST_WINDOWS or max(self.grid) > MOST_TILES:
            return f"kernels take at most {MOST_WINDOWS} windows and {MOST_TILES} tiles on one axis"
        return None

    def pairs(self, buffers: Buffers) -> int:
        (batch, length, heads, _), video = buffers.query.shape, self.video_length
        in_windows = sum(min(each.volume, video) for each in self._by_head()) * (heads // len(self.windows))
        return batch * (video * in_windows + heads * (video * self.text_length + (length - video) * self.key_count))

    def _by_head(self) -> Sequence[SlidingTiles]:
        return [self._replace(windows=(window,)) for window in self.windows]

    def clear(self, buffers: Buffers) -> None:
        padding = self.video_length if self.is_ragged else self.key_count
        if buffers.key_grad is not None and padding < buffers.key.shape[1]:
            buffers.key_grad[:, padding:] = buffers.value_grad[:, padding:] = 0

    def visited_box(self, config: Config) -> Extents:
        return 1, 1, config.block_n

    def real_keys(self, buffers: Buffers) -> tuple[Tensor | None, None]:
        if not self.is_ragged:
            return None, None
        places = torch.arange(-self.video_length, self.text_length, device=buffers.key.device)
        return places < buffers.pattern_tensors[0].clamp(min=0)[:, None], None

    def parts(self, buffers: Buffers) -> Iterator[Part]:
        texts, every = buffers.pattern_tensors[0].tolist() if self.is_ragged else [self.text_length], slice(None)
        if len(texts) == len(self.windows) == 1 and not self.is_ragged:
            yield Part(self)
            return
        group = buffers.query.shape[-2] // buffers.key.shape[-2]
        for (index, text), (head, pattern) in itertools.product(enumerate(texts), enumerate(self._by_head())):
            sample = slice(index, index + 1) if self.is_ragged else every
            heads, key_heads = (slice(h, h + 1) if len(self.windows) > 1 else every for h in (head, head // group))
            pattern = pattern._replace(text_length=min(max(text, 0), self.text_length))
            yield Part(pattern, (sample, every, heads), (sample, every, key_heads))

    def chunks(self, buffers: Buffers, budget: Budget) -> Iterator[Chunk]:
        (window,), video, length, device = self.windows, self.video_length, buffers.query.shape[1], budget.device
        stored_at = tile_order_index(self.canvas, self.tile, device).flatten()
        text = torch.arange(video, self.key_count, device=device)
        for chunk in window_chunks(self.as_neighborhood(window).axes, replace(budget, width=budget.width + len(text))):
            queries, keys = stored_at[chunk.queries], stored_at[chunk.keys]
            visible = chunk.visible & (keys >= 0)[:, None]
            yield Chunk(
                queries=queries.clamp(min=0),
                real=chunk.real & (queries >= 0),
                keys=torch.cat([keys.clamp(min=0), text.expand(len(keys), -1)], 1),
                visible=torch.cat([visible, visible.new_ones(*visible.shape[:2], len(text))], 2),
            )
        every_key = torch.arange(self.key_count, device=device)[None]
        for first in range(video, length, _TEXT_ROWS):
            queries = torch.arange(first, min(first + _TEXT_ROWS, length), device=device)[None]
            yield Chunk(queries, queries >= 0, every_key, every_key[None] >= 0)

    def scores_per_token(self, config: Config, inverse: bool) -> float:
        tokens, rows = math.prod(self.tile), config.warpgroups * config.block_m
        seen, tiles_in_run = self.volume, self.tiles_seen(max(self.windows, key=math.prod))[2]
        if config.is_aligned and (tokens % config.block_n or any(map(operator.mod, self.canvas, self.tile))):
            seen += seen // (tokens * tiles_in_run) * config.block_n  # a box more for each run
        return ceil_div(tokens, rows) * rows / tokens * seen

    def walk(self, config: Config, buffers: Buffers, inverse: bool) -> WalkPlan:
        from ninjaless.attention.kernels.walks import runs

        batch, length, heads, _ = buffers.query.shape
        block_rows = config.warpgroups * config.block_m
        blocks_per_tile = ceil_div(math.prod(map(min, self.tile, self.canvas)), block_rows)
        own_end, visited_end = (self.key_count, length) if inverse else (length, self.key_count)
        text_blocks = ceil_div(own_end - self.video_length, block_rows)
        sides = zip(self.canvas, self.tile, self.grid, strict=True)
        arguments = runs.Runs(
            axes=Triple(*(runs.Axis(extent, min(side, extent), divisor(tiles)) for extent, side, tiles in sides)),
            windows=self._packed_windows(),
            per_head=Constant(len(self.windows)),
            batches=divisor(batch),
            blocks_per_tile=divisor(blocks_per_tile),
            text_blocks=divisor(text_blocks),
            text_programs=batch * heads * text_blocks,
            own_end=own_end,
            visited_end=visited_end,
            text_lengths=table(buffers.pattern_tensors[0]) if self.is_ragged else NO_TABLE,
        )
        programs = batch * heads * (text_blocks + math.prod(self.grid) * blocks_per_tile)
        return WalkPlan(runs.FUNCTIONS, arguments, programs, (1, 1, config.block_m), (1, 1, config.block_n))

    def _packed_windows(self) -> tuple[Integer, ...]:
        """Windows travel as kernel parameters: a table on the GPU would cost a copy, which a CUDA graph cannot hold."""
        entries = [(head, *self.tiles_seen(window)) for head, window in enumerate(self.windows)]
        entries.sort(key=lambda entry: -math.prod(entry[1:]))
        return tuple(Integer(sum(field << 16 * i for i, field in enumerate(entry)), wide=True) for entry in entries)
