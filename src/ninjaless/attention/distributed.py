"""Sequence-parallel attention in the manner of DeepSpeed-Ulysses, as video models use it.

Each rank holds a slice of the tokens, in rank order. One all-to-all trades that for all tokens of some heads, and
another trades the result back. Inputs that every rank holds whole (a bias, additional keys, text) get, on each rank,
the part of their gradient that its heads produce: sum over ranks, as DDP and FSDP do for the weights behind them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ninjaless.attention import checks, functional

__all__ = ["neighborhood_attention", "sliding_tile_attention"]


def neighborhood_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kernel_size: functional.PerAxis,
    *,
    group: dist.ProcessGroup | None = None,
    lengths: Sequence[int] | None = None,
    **options: Any,
) -> Any:
    """`ninjaless.attention.neighborhood_attention` on tensors that are split along their first token axis.

    `lengths` is each rank's size on that axis. Without it the ranks ask one another, which waits for the GPU.
    """
    checks.alike(q=q, k=k, v=v)
    checks.query_key_value(q, k, v, heads_axis=-2)
    trade = _Trade(q, k, group, lengths)
    for name, axis in (("bias", 0), ("additional_keys", -2), ("additional_values", -2)):
        if options.get(name) is not None:
            options[name] = trade.own_heads(options[name], axis)
    q, k, v = map(trade.for_heads, (q, k, v))
    result = functional.neighborhood_attention(q, k, v, kernel_size, **options)
    if isinstance(result, Tensor):
        return trade.for_tokens(result)
    return trade.for_tokens(result[0]), trade.for_tokens(result[1][..., None])[..., 0]


def sliding_tile_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: Sequence[int] | Sequence[Sequence[int]],
    *,
    text: tuple[Tensor, Tensor, Tensor] | None = None,
    group: dist.ProcessGroup | None = None,
    lengths: Sequence[int] | None = None,
    **options: Any,
) -> Tensor:
    """`ninjaless.attention.sliding_tile_attention` on tensors that are split along their tokens.

    `window` covers all heads; each goes with its head. The text is either part of the split sequence, or is given as
    `text`, a (q, k, v) that every rank holds whole: then each rank's result is its own tokens, followed by the text.
    """
    checks.alike(q=q, k=k, v=v)
    checks.shaped("q", q, ["batch", "heads", "tokens", "dim"], "with heads first")
    checks.query_key_value(q, k, v, heads_axis=1)
    windows = functional.windows_per_head(window, q.shape[1])
    trade = _Trade(q.transpose(1, 2), k.transpose(1, 2), group, lengths)
    whole = [trade.for_heads(tensor.transpose(1, 2)).transpose(1, 2) for tensor in (q, k, v)]
    if text is not None:
        whole = [torch.cat([video, trade.own_heads(words, 1)], 2) for video, words in zip(whole, text, strict=True)]
    own_windows = windows[0] if len(windows) == 1 else windows[trade.share(len(windows))]
    out = functional.sliding_tile_attention(whole[0], whole[1], whole[2], own_windows, **options)
    return trade.for_tokens(out.transpose(1, 2)).transpose(1, 2).contiguous()


class _Trade:
    """Between a share of the tokens and a share of the heads, on [batch, tokens, ..., heads, dim]."""

    def __init__(self, q: Tensor, k: Tensor, group: dist.ProcessGroup | None, lengths: Sequence[int] | None) -> None:
        self._group, self._ranks, self._rank = group, dist.get_world_size(group), dist.get_rank(group)
        if k.shape[-2] % self._ranks:
            raise ValueError(f"k has {k.shape[-2]} heads and the group {self._ranks} ranks; the ranks must divide them")
        if lengths is None:
            each = [q.new_zeros(1, dtype=torch.int64) for _ in range(self._ranks)]
            dist.all_gather(each, each[0] + q.shape[1], group)
            lengths = torch.cat(each).tolist()
        if len(lengths) != self._ranks or lengths[self._rank] != q.shape[1]:
            raise ValueError(
                f"lengths is {list(lengths)}, but rank {self._rank} of {self._ranks} holds {q.shape[1]} tokens; "
                "give every rank's count, or None"
            )
        self._lengths = list(lengths)

    def share(self, heads: int) -> slice:
        return slice(heads // self._ranks * self._rank, heads // self._ranks * (self._rank + 1))

    def own_heads(self, tensor: Tensor, axis: int) -> Tensor:
        return tensor.movedim(axis, 0)[self.share(tensor.shape[axis])].movedim(0, axis)

    def for_heads(self, tensor: Tensor) -> Tensor:
        by_rank = tensor.unflatten(-2, (self._ranks, -1)).movedim((-3, 1), (0, 1))
        sent = [tensor.shape[1]] * self._ranks
        return _AllToAll.apply(by_rank.flatten(0, 1), sent, self._lengths, self._group).movedim(0, 1)

    def for_tokens(self, tensor: Tensor) -> Tensor:
        """Tokens after the split ones go to every rank."""
        by_token = tensor.movedim(1, 0)
        if common := len(by_token) - sum(self._lengths):
            *shares, tail = by_token.split([*self._lengths, common])
            by_token = torch.cat([piece for share in shares for piece in (share, tail)])
        sent = [length + common for length in self._lengths]
        received = _AllToAll.apply(by_token, sent, [sent[self._rank]] * self._ranks, self._group)
        return received.unflatten(0, (self._ranks, -1)).movedim((0, 1), (-3, 1)).flatten(-3, -2).contiguous()


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.reversed = received, sent, group
        result = rows.new_empty((sum(received), *rows.shape[1:]))
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(grad, *ctx.reversed), None, None, None
