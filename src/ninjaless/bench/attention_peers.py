"""Other implementations of local attention. Each function takes q, k and v, as ninjaless does, and returns a result."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ninjaless.attention import to_tile_order
from ninjaless.attention.patterns.neighborhood import Axis, Neighborhood
from ninjaless.attention.patterns.sliding_tile import SlidingTiles

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
_FLEX_BLOCK = 128


def heads_first(tensor: Tensor) -> Tensor:
    return tensor.flatten(1, -3).transpose(1, 2)


def coordinates(index: Tensor, lengths: list[int]) -> list[Tensor]:
    return [index // math.prod(lengths[axis + 1 :]) % length for axis, length in enumerate(lengths)]


def sees(axes: tuple[Axis, ...], query: list[Tensor], key: list[Tensor]) -> Any:
    """Whether queries see keys, both given by coordinates."""
    seen: Any = True
    for axis, ours, theirs in zip(axes, query, key, strict=True):
        size = axis.length
        if axis.dilation > 1:
            seen, size = (ours % axis.dilation == theirs % axis.dilation) & seen, axis.group_size(ours % axis.dilation)
            ours, theirs = ours // axis.dilation, theirs // axis.dilation
        low, high = axis.keys_seen(ours, size)
        seen = (low <= theirs) & (theirs < high) & seen
    return seen


def dense(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Every query against every key, heads first."""
    return torch.nn.functional.scaled_dot_product_attention(q, k, v)


def natten(pattern: Neighborhood) -> Attention:
    module = importlib.import_module("natten")
    importlib.import_module("natten.libnatten")  # neither our stand-in nor an unbuilt natten has it
    return functools.partial(getattr(module, f"na{len(pattern.axes)}d"), **window_of(pattern))


def window_of(pattern: Neighborhood) -> dict[str, Any]:
    _, *settings = zip(*pattern.axes, strict=True)
    return dict(zip(("kernel_size", "stride", "dilation", "is_causal"), settings, strict=True))


def fastvideo(pattern: SlidingTiles, heads: int) -> Attention:
    function = importlib.import_module("fastvideo_kernel.ops").sliding_tile_attention
    if function.__module__.startswith("ninjaless"):
        raise RuntimeError("it is patched to call ninjaless")
    windows = list(pattern.windows) * (heads // len(pattern.windows))
    return lambda q, k, v: function(q, k, v, windows, pattern.text_length, True, "x".join(map(str, pattern.canvas)))


def _flex(mask: Any) -> Attention:
    from torch.nn.attention.flex_attention import flex_attention

    torch.compiler.reset()  # or the ninth shape would run uncompiled
    compiled = torch.compile(flex_attention, dynamic=False)
    return lambda q, k, v: compiled(q, k, v, block_mask=mask)  # type: ignore[return-value]


def flex_sliding_tiles(pattern: SlidingTiles, device: torch.device) -> Attention:
    """FlexAttention at its best: tiles and text are whole blocks, so it evaluates no mask."""
    from torch.nn.attention.flex_attention import BlockMask

    axes = tuple(map(Axis, pattern.grid, pattern.tiles_seen(pattern.windows[0])))
    tiles = torch.arange(pattern.video_length // _FLEX_BLOCK) // (math.prod(pattern.tile) // _FLEX_BLOCK)
    seen = sees(axes, coordinates(tiles[:, None], list(pattern.grid)), coordinates(tiles, list(pattern.grid)))
    seen = torch.nn.functional.pad(seen, (0, pattern.text_length // _FLEX_BLOCK) * 2, value=True)
    counts, blocks = _listed(seen.to(device))
    return _flex(BlockMask.from_kv_blocks(torch.zeros_like(counts), torch.zeros_like(blocks), counts, blocks))


def flex_in_natural_order(pattern: Neighborhood, device: torch.device) -> Attention:
    """With heads first. The block mask is made some queries at a time, since the whole mask would not fit."""
    from torch.nn.attention.flex_attention import BlockMask

    lengths = [axis.length for axis in pattern.axes]
    tokens = torch.arange(math.prod(lengths), device=device)

    def visible(batch: Any, head: Any, query: Tensor, key: Tensor) -> Any:
        return sees(pattern.axes, coordinates(query, lengths), coordinates(key, lengths))

    def counts(queries: Tensor) -> Tensor:
        padding = (0, -len(tokens) % _FLEX_BLOCK, 0, -len(queries) % _FLEX_BLOCK)
        seen = torch.nn.functional.pad(visible(0, 0, queries[:, None], tokens), padding)
        return seen.view(len(seen) // _FLEX_BLOCK, _FLEX_BLOCK, -1, _FLEX_BLOCK).sum((1, 3))

    pairs = torch.cat([counts(queries) for queries in tokens.split(8 * _FLEX_BLOCK)])
    partial, whole = _listed((pairs > 0) & (pairs < _FLEX_BLOCK**2)), _listed(pairs == _FLEX_BLOCK**2)
    return _flex(BlockMask.from_kv_blocks(*partial, *whole, mask_mod=visible, seq_lengths=(len(tokens),) * 2))


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """How many each row has, and which."""
    blocks = blocks[None, None].int()
    return blocks.sum(-1, dtype=torch.int32), blocks.argsort(descending=True, stable=True).int()


class FlexNeighborhood:
    """FlexAttention on an image in 8x8 tile order. Reordering is not timed."""

    def __init__(self, pattern: Neighborhood, device: torch.device) -> None:
        from torch.nn.attention.flex_attention import create_block_mask

        self._lengths = height, width = [axis.length for axis in pattern.axes]
        self._order = (1, height, width), (1, 8, 8)

        def position(index: Tensor) -> list[Tensor]:
            return [index // 64 // (width // 8) * 8 + index % 64 // 8, index // 64 % (width // 8) * 8 + index % 8]

        def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Any:
            return sees(pattern.axes, position(query), position(key))

        self.attention = _flex(create_block_mask(visible, None, None, height * width, height * width, device))

    def reorder(self, tensor: Tensor) -> Tensor:
        return to_tile_order(heads_first(tensor), *self._order).contiguous()
