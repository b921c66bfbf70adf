"""Dense attention: within its sequence, each query sees a band of keys around the diagonal, which may be all of them.

`kernels/walks/bands.py` walks it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ninjaless.attention import dropout
from ninjaless.attention.buffers import Buffer, Buffers
from ninjaless.attention.kernels.arguments import Dropout, table
from ninjaless.attention.patterns import EIGHT_BIT_PATHS, SMALL_WINDOW, Config, Extents, Part, WalkPlan
from ninjaless.attention.patterns.chunks import Budget, Chunk
from ninjaless.runtime.arguments import Constant
from ninjaless.runtime.plans import ONE, ceil_div, divisor

UNBOUNDED = 2**29  # a side of the window; also the most tokens, so that no sum of positions overflows
_CACHED_BYTES = 2**24  # of keys and values that L2 is trusted to keep
_HOPPER_BOX = 128
_SHORTEST_FOR_HOPPER = 256
_CHUNK_ROWS = 128


class BandTensors(NamedTuple):
    """Its `pattern_tensors`. Whatever they hold is clamped to the tensors' sizes."""

    query_offsets: Buffer
    key_offsets: Buffer
    key_starts: Buffer
    key_lengths: Buffer
    page_table: Buffer  # with it, keys are [1, pages, page size, heads, dim]
    alibi_slopes: Buffer
    seed: Buffer


class Band(NamedTuple):
    left: int
    right: int
    aligns_last: bool  # the diagonal runs through the last query and key, and otherwise through the first
    appended: int  # added to each of `key_lengths`
    dropout: float
    score_unit: float  # what one of a kernel's scores is worth in the softmax
    queries: int  # of an average sequence
    keys: int
    is_ragged: bool
    has_whole_pages: bool  # no box of keys crosses a page's end
    has_pages_or_slopes: bool
    # For few queries, `flash/decoding.py` gives a block several query heads and a share of the keys.
    packed_heads: int | None = None
    splits: int = 1

    @property
    def volume(self) -> int:
        return min(self.keys, self.left + self.right + 1)

    @property
    def key_count(self) -> None:
        return None

    @property
    def paths(self) -> tuple[str, ...]:
        is_long = self.volume >= _SHORTEST_FOR_HOPPER and self.queries > _HOPPER_BOX // 2
        return ("hopper", "triton") if is_long else ("triton",)

    def obstacle(self, path: str) -> str | None:
        if path == "hopper" and not self.has_whole_pages:
            return f"the Hopper kernel takes pages of a multiple of {_HOPPER_BOX} keys"
        if path in EIGHT_BIT_PATHS and self.has_pages_or_slopes:
            return "the 8-bit kernels take no pages or ALiBi"
        return None

    def pairs(self, buffers: Buffers) -> int:
        return math.prod(buffers.query.shape[:-1]) * self.volume

    def clear(self, buffers: Buffers) -> None:
        tensors = BandTensors(*buffers.pattern_tensors)
        if buffers.key_grad is not None and (tensors.key_starts is not None or tensors.key_lengths is not None):
            buffers.key_grad.zero_()
            buffers.value_grad.zero_()

    def visited_box(self, config: Config) -> Extents:
        return 1, 1, config.block_n

    def real_keys(self, buffers: Buffers) -> tuple[Tensor | None, None]:
        if not self.is_ragged:
            return None, None
        _, offsets, starts, lengths, *_ = BandTensors(*buffers.pattern_tensors)
        count, places = sequence_count(buffers), torch.arange(_room(buffers), device=buffers.key.device)[None]
        if offsets is None:
            sequence = torch.arange(count, device=places.device)[:, None]
            is_real = torch.ones_like(places, dtype=torch.bool)
        else:
            sequence = torch.searchsorted(offsets[1:-1].contiguous(), places, right=True)
            is_real, places = (places >= offsets[0]) & (places < offsets[-1]), places - offsets[sequence].clamp(min=0)
        if starts is not None:
            is_real = is_real & (places >= starts[sequence])
        if lengths is not None:
            is_real = is_real & (places - self.appended < lengths[sequence].clamp(min=0))
        return is_real, None

    def parts(self, buffers: Buffers) -> Iterator[Part]:
        tensors, (batch, queries), room = BandTensors(*buffers.pattern_tensors), buffers.query.shape[:2], _room(buffers)
        if not self.is_ragged:
            yield Part(CutBand(self, slice(0, batch), slice(0, batch), 0, 0))
            return
        count = sequence_count(buffers)
        starts, ends = (None if t is None else t.tolist() for t in (tensors.key_starts, tensors.key_lengths))
        slots = zip(
            _slots(tensors.query_offsets, count, queries), _slots(tensors.key_offsets, count, room), strict=True
        )
        for index, (rows, slot) in enumerate(slots):
            start = max(starts[index], 0) if starts else 0
            end = min(max(ends[index], 0), len(slot)) + self.appended if ends else len(slot)
            used, own = slot[start:end], slice(index, index + 1)
            sample = own if tensors.query_offsets is None else slice(0, 1)
            keys: tuple[object, ...] = sample, slice(used.start, used.stop)
            if tensors.page_table is not None and used:
                (_, pages, size), positions = buffers.key.shape[:3], torch.tensor(used, device=buffers.key.device)
                keys = slice(None), tensors.page_table[index, positions // size].clamp(0, pages - 1), positions % size
            if rows and used:
                sequence = CutBand(self, sample, own, rows.start, used.start, max(end - len(slot), 0))
                yield Part(sequence, (sample, slice(rows.start, rows.stop)), keys)

    def scores_per_token(self, config: Config, inverse: bool) -> float:
        """All long sequences count alike, so that a new length keeps its compiled kernel."""
        own, seen = (
            (self.keys, min(self.queries, self.left + self.right + 1)) if inverse else (self.queries, self.volume)
        )
        if self.volume >= SMALL_WINDOW:
            return SMALL_WINDOW
        rows = config.block_m * config.warpgroups
        own, seen = (next((size for size in (64, 128) if each <= size), SMALL_WINDOW) for each in (own, seen))
        return max(rows / own, 1) * max(seen, config.block_n)

    def walk(self, config: Config, buffers: Buffers, inverse: bool) -> WalkPlan:
        from ninjaless.attention.kernels.walks import bands

        tensors, query, key = BandTensors(*buffers.pattern_tensors), buffers.query, buffers.key
        batch, heads, count, room = query.shape[0], query.shape[-2], sequence_count(buffers), _room(buffers)
        rows = config.warpgroups * config.block_m
        own_rows = room if inverse else query.shape[-3] * (self.packed_heads or 1)
        blocks = ceil_div(own_rows, rows) if tensors.query_offsets is None else own_rows // rows + count + 2
        # Blocks start longest first among as many heads as L2 holds the keys of, so that the last to start are short.
        head_bytes = self.keys * (key.shape[-1] + buffers.value.shape[-1]) * key.dtype.itemsize * key.shape[-2] // heads
        together = next(
            n for n in range(heads, 0, -1) if n == 1 or (heads % n == 0 and n * head_bytes <= _CACHED_BYTES)
        )
        arguments = bands.Bands(
            aligns_last=Constant(self.aligns_last),
            left=self.left,
            right=self.right,
            queries=query.shape[-3],
            keys=room,
            appended=self.appended,
            sequences=count,
            search_depth=(count + 1).bit_length(),
            query_offsets=table(tensors.query_offsets),
            key_offsets=table(tensors.key_offsets),
            key_starts=table(tensors.key_starts),
            key_lengths=table(tensors.key_lengths),
            page_table=table(tensors.page_table),
            page_size=divisor(key.shape[-3]),
            pages=key.shape[1],
            has_whole_pages=Constant(self.has_whole_pages),
            slopes=table(tensors.alibi_slopes, by_column=True),
            slope_unit=1 / self.score_unit,
            inner_heads=divisor(together),
            blocks=divisor(blocks),
            outer_heads=divisor(heads // together),
            packed_heads=divisor(self.packed_heads) if self.packed_heads else ONE,
            splits=divisor(self.splits) if self.packed_heads else ONE,
        )
        plan = WalkPlan(
            bands.FUNCTIONS,
            arguments,
            batch * heads * blocks * self.splits,
            (1, 1, config.block_m),
            (1, 1, config.block_n),
            has_lookups=tensors.page_table is not None,
        )
        if tensors.seed is None:
            return plan
        seed = tensors.seed.pointer(), tensors.seed.strides[0]
        return plan._replace(dropout=Dropout(*seed, dropout.threshold(self.dropout), dropout.gain(self.dropout)))


def band(buffers: Buffers, **settings: Any) -> Band:
    """`settings` are the fields before `queries`."""
    tensors, count = BandTensors(*buffers.pattern_tensors), max(sequence_count(buffers), 1)
    queries, keys, pages = buffers.query.shape[1], _room(buffers), tensors.page_table
    return Band(
        **settings,
        queries=queries if tensors.query_offsets is None else ceil_div(queries, count),
        keys=keys if tensors.key_offsets is None else ceil_div(keys, count),
        is_ragged=any(each is not None for each in tensors[:5]),
        has_whole_pages=pages is None
        or pages.shape[1] == 1
        or (buffers.key.shape[-3] % _HOPPER_BOX == 0 and tensors.key_starts is None),
        has_pages_or_slopes=pages is not None or tensors.alibi_slopes is not None,
    )


def sequence_count(buffers: Buffers) -> int:
    offsets = BandTensors(*buffers.pattern_tensors).query_offsets
    return buffers.query.shape[0] if offsets is None else offsets.shape[0] - 1


def _room(buffers: Buffers) -> int:
    """How many positions the keys have."""
    pages = BandTensors(*buffers.pattern_tensors).page_table
    return buffers.key.shape[-3] * (1 if pages is None else pages.shape[1])


def _slots(offsets: Tensor | None, count: int, length: int) -> list[range]:
    if offsets is None:
        return [range(length)] * count
    return [range(max(start, 0), min(end, length)) for start, end in itertools.pairwise(offsets.tolist())]


class CutBand(NamedTuple):
    """Samples with the same lengths, cut out for the PyTorch path, and where they lay."""

    band: Band
    samples: slice
    sequences: slice
    first_query: int
    first_key: int
    dropped_keys: int = 0  # were appended and found no room; the last queries are still level with them

    def chunks(self, buffers: Buffers, budget: Budget) -> Iterator[Chunk]:
        (_, queries, heads, _), keys, band = buffers.query.shape, buffers.key.shape[1], self.band
        *_, slopes, seed = BandTensors(*buffers.pattern_tensors)
        shift = keys + self.dropped_keys - queries if band.aligns_last else 0

        def numbers(start: int, end: int, axes_after: int = 0) -> Tensor:
            return torch.arange(start, end, device=budget.device).view(-1, *[1] * axes_after)

        for first in range(0, queries, _CHUNK_ROWS):
            end = min(first + _CHUNK_ROWS, queries)
            low = max(first + shift - band.left, 0)
            low, high = min(low, keys - 1), min(end + shift + band.right, keys)
            rows, columns = numbers(first, end, 1), numbers(low, max(high, low + 1))
            ahead, penalty, gains = columns - rows - shift, None, None
            if slopes is not None:
                penalty = (slopes[self.sequences] if slopes.dim() == 2 else slopes)[..., None, None, None]
                penalty = penalty.to(torch.promote_types(buffers.query.dtype, penalty.dtype)) * ahead.abs()
            if seed is not None:
                place = numbers(self.samples.start, self.samples.stop, 4), numbers(0, heads, 3)
                kept = dropout.kept(seed, band.dropout, *place, rows + self.first_query, columns + self.first_key)
                gains = kept, dropout.gain(band.dropout)
            visible = (ahead >= -band.left) & (ahead <= band.right)
            yield Chunk(rows.T, rows.T >= 0, columns[None], visible[None], penalty=penalty, dropout=gains)
