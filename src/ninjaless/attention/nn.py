"""Neighborhood attention as layers, with NATTEN's state dict."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ninjaless.attention import checks
from ninjaless.attention.functional import PerAxis, neighborhood_attention
from ninjaless.attention.unfused import neighborhood_scores, neighborhood_sums

__all__ = ["NeighborhoodAttention1D", "NeighborhoodAttention2D", "NeighborhoodAttention3D"]


class NeighborhoodAttention(nn.Module):
    """Project [batch, *token axes, embed_dim] to q, k and v, attend, and project back.

    `rel_pos_bias` adds the parameter `rpb`. `attn_drop` drops attention weights, so while training with it the layer
    holds them in memory; it needs a stride of 1.
    """

    rank: int

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        is_causal: bool | Sequence[bool] = False,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        proj_drop: float = 0.0,
        *,
        rel_pos_bias: bool = False,
        attn_drop: float = 0.0,
    ) -> None:
        super().__init__()
        if not 0 < num_heads <= embed_dim or embed_dim % num_heads:
            raise ValueError(f"num_heads is {num_heads} and embed_dim is {embed_dim}; the first must divide the second")
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.scale = checks.scale_or_default(qk_scale or None, self.head_dim)
        self.kernel_size = checks.counts("kernel_size", kernel_size, self.rank)
        self.stride = checks.counts("stride", stride, self.rank)
        self.dilation = checks.counts("dilation", dilation, self.rank)
        self.is_causal = checks.flags("is_causal", is_causal, self.rank)
        if attn_drop and max(self.stride) > 1:
            raise ValueError(f"attn_drop is {attn_drop} and stride is {stride}; dropping weights needs a stride of 1")

        # In NATTEN's order, so that a seed gives the same first weights.
        self.qkv = nn.Linear(embed_dim, 3 * embed_dim, bias=qkv_bias)
        self.rpb: nn.Parameter | None = None
        if rel_pos_bias:
            self.rpb = nn.Parameter(torch.empty(num_heads, *(2 * size - 1 for size in self.kernel_size)))
            self.reset_parameters()
        self.attn_drop = nn.Dropout(attn_drop)
        self.proj = nn.Linear(embed_dim, embed_dim)
        self.proj_drop = nn.Dropout(proj_drop)

    def reset_parameters(self) -> None:
        if self.rpb is not None:
            nn.init.trunc_normal_(self.rpb, std=0.02)

    def forward(self, x: Tensor) -> Tensor:
        checks.shaped("x", x, ["batch", *["tokens" for _ in self.kernel_size], self.embed_dim], "with channels last")
        return self.proj_drop(self.proj(self._mix(x, self.kernel_size, self.dilation)))

    def _mix(self, x: Tensor, kernel: Sequence[int], dilation: Sequence[int]) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, self.head_dim)).unbind(-3)
        bias = None if self.rpb is None else self.rpb.to(torch.promote_types(q.dtype, torch.float32))
        if not self._drops_weights():
            window: dict[str, Any] = {"stride": self.stride, "dilation": dilation, "is_causal": self.is_causal}
            return neighborhood_attention(q, k, v, kernel, **window, scale=self.scale, bias=bias).flatten(-2)
        q, k, v = q.movedim(-2, 1), k.movedim(-2, 1), v.movedim(-2, 1)
        scores = neighborhood_scores(q * self.scale, k, kernel, dilation, self.is_causal, bias)
        out = neighborhood_sums(self.attn_drop(scores.softmax(-1)), v, kernel, dilation, self.is_causal)
        return out.movedim(1, -2).flatten(-2)

    def _drops_weights(self) -> bool:
        return self.training and self.attn_drop.p > 0

    def extra_repr(self) -> str:
        names = "num_heads", "head_dim", "kernel_size", "stride", "dilation", "is_causal"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


class NeighborhoodAttention1D(NeighborhoodAttention):
    """On [batch, length, embed_dim]."""

    rank = 1


class NeighborhoodAttention2D(NeighborhoodAttention):
    """On [batch, height, width, embed_dim]."""

    rank = 2


class NeighborhoodAttention3D(NeighborhoodAttention):
    """On [batch, time, height, width, embed_dim]."""

    rank = 3
