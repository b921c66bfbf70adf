"""What a layer does in place of dense attention. Tensors are [batch, tokens, heads, dim], in the model's order."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ninjaless.attention.checks import Precision
from ninjaless.attention.dense import dense_attention
from ninjaless.attention.diffusers.models import Layout
from ninjaless.attention.functional import neighborhood_attention, sliding_tile_attention
from ninjaless.attention.patterns import Extents
from ninjaless.attention.tile_order import to_tile_order

Window = tuple[int, ...] | tuple[tuple[int, ...], ...]  # for all heads, or for each


class TilePlan(NamedTuple):
    layout: Layout
    window: Window
    tile: Extents
    order: Tensor  # the model's rows, in tile order with the text last
    inverse: Tensor
    is_traced: bool  # a compiled graph holds its windows, so it cannot serve a mask strategy's thousands
    precision: Precision = "exact"

    def attend(self, q: Tensor, k: Tensor, v: Tensor, key_lengths: Tensor | None, scale: float | None) -> Tensor:
        grid, order = self.layout.grid, self.order.to(q.device)
        text = self.layout.text if key_lengths is None else key_lengths - math.prod(grid)
        q, k, v = [each.index_select(1, order).transpose(1, 2) for each in (q, k, v)]
        out = sliding_tile_attention(
            q, k, v, self.window, canvas=grid, tile=self.tile, text_length=text, scale=scale, precision=self.precision
        )
        # The same copy puts the heads back inside the tokens, as the output projection wants them.
        return out.transpose(1, 2).index_select(1, self.inverse.to(q.device))


class NeighborhoodPlan(NamedTuple):
    layout: Layout
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    is_traced: bool = True
    precision: Precision = "exact"

    def attend(self, q: Tensor, k: Tensor, v: Tensor, key_lengths: Tensor | None, scale: float | None) -> Tensor:
        layout, text = self.layout, self.layout.text_rows
        on_grid = [each[:, layout.video_rows].unflatten(1, layout.grid) for each in (q, k, v)]
        video = neighborhood_attention(
            on_grid[0],
            on_grid[1],
            on_grid[2],
            self.kernel_size,
            stride=self.stride,
            scale=scale,
            precision=self.precision,
            additional_keys=k[:, text] if layout.text else None,
            additional_values=v[:, text] if layout.text else None,
            additional_lengths=None if key_lengths is None else key_lengths - math.prod(layout.grid),
        ).flatten(1, 3)
        if not layout.text:
            return video
        words = dense_attention(q[:, text], k, v, scale=scale, key_lengths=key_lengths)
        return torch.cat([words, video] if layout.text_is_first else [video, words], 1)


Plan = TilePlan | NeighborhoodPlan


class Tiles(NamedTuple):
    """The user's choice of sliding tiles."""

    tile: Extents
    window: Window | None
    strategy: list[list[list[Extents]]] | None  # by step, layer and head
    precision: Precision = "exact"

    def plans(self, layout: Layout, step: int, layers: list[int], device: torch.device) -> list[Plan]:
        if self.strategy is not None and step >= len(self.strategy):
            raise ValueError(
                f"mask_strategy has {len(self.strategy)} steps and this is step {step + 1} of the run; set "
                f"num_inference_steps to at most {len(self.strategy)}, or give a longer strategy"
            )
        rows = torch.arange(layout.length, device=device)
        order = torch.cat([rows[layout.video_rows], rows[layout.text_rows]])
        order = to_tile_order(order, layout.grid, self.tile, dim=0)
        inverse = rows.scatter(0, order, rows)
        if self.strategy is None:
            assert self.window is not None
            return [TilePlan(layout, self.window, self.tile, order, inverse, True, self.precision)] * len(layers)
        windows = self.strategy[step]
        return [
            TilePlan(layout, tuple(windows[layer]), self.tile, order, inverse, False, self.precision)
            for layer in layers
        ]


class Neighborhoods(NamedTuple):
    """The user's choice of neighborhoods."""

    kernel_size: Extents
    stride: Extents
    precision: Precision = "exact"

    def plans(self, layout: Layout, step: int, layers: list[int], device: torch.device) -> list[Plan]:
        kernel = tuple([min(extent, side) for extent, side in zip(self.kernel_size, layout.grid, strict=True)])
        stride = tuple([min(shared, extent) for shared, extent in zip(self.stride, kernel, strict=True)])
        return [NeighborhoodPlan(layout, kernel, stride, precision=self.precision)] * len(layers)
