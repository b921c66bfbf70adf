"""flash-attn's rotary position embeddings, in plain PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ninjaless.attention import checks
from ninjaless.compat.flash_attn import padding


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Turn pairs of x's first channels by the angles in each token's row of cos and sin, or back if `conjugate`."""
    _check(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen)
    cos, sin = _for_tokens(x, cos.detach(), sin.detach(), seqlen_offsets, cu_seqlens)
    width, dtype = 2 * cos.shape[-1], torch.promote_types(x.dtype, torch.float32)
    cos, sin, sign = cos.to(dtype).unsqueeze(-2), sin.to(dtype).unsqueeze(-2), -1 if conjugate else 1
    a, b = _pairs(x[..., :width].to(dtype), interleaved)
    halves = torch.addcmul(a * cos, b, sin, value=-sign), torch.addcmul(b * cos, a, sin, value=sign)
    turned = _joined([half.to(x.dtype) for half in halves], interleaved)
    if inplace:
        _overwrite(x[..., :width], turned)
        if not turned.requires_grad:
            return x
    return turned if width == x.shape[-1] else torch.cat([turned, x[..., width:]], -1)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """x is [batch, tokens, heads, dim], or with `cu_seqlens` [total tokens, heads, dim]."""
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Turn q and k in place. qkv is [batch, tokens, 3, heads, dim], or has the three's heads end to end on one axis."""
    if qkv.dim() == 4:
        if num_heads_q is None or not 0 < num_heads_q < qkv.shape[2] or (qkv.shape[2] - num_heads_q) % 2:
            raise ValueError(
                f"num_heads_q is {num_heads_q} and qkv has {qkv.shape[2]} heads; "
                "give the number that are q's, with the rest shared equally by k and v"
            )
        end = (qkv.shape[2] + num_heads_q) // 2
        q, k, v = qkv[:, :, :num_heads_q], qkv[:, :, num_heads_q:end], qkv[:, :, end:]
    else:
        checks.shaped("qkv", qkv, ["batch", "tokens", 3, "heads", "dim"], "or have four axes, with num_heads_q")
        q, k, v = qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2]
    key_tables = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    _check(k, *key_tables, seqlen_offsets, None, None)  # before q is changed
    q = apply_rotary_emb(q, cos, sin, interleaved, True, seqlen_offsets)
    k = apply_rotary_emb(k, *key_tables, interleaved, True, seqlen_offsets)
    if not _is_recorded(qkv):
        return qkv
    return torch.cat([q, k, v], 2) if qkv.dim() == 4 else torch.stack([q, k, v], 2)


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Turn k in place."""
    checks.shaped("kv", kv, ["batch", "tokens", 2, "heads", "dim"], "with k before v")
    k = apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, True, seqlen_offsets)
    return torch.stack([k, kv[:, :, 1]], 2) if _is_recorded(kv) else kv


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Each pair of channels, a quarter turn on."""
    a, b = _pairs(x, interleaved)
    return _joined([-b, a], interleaved)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """The formula in its arguments' own precision. cos and sin have a row for each token, and may have a batch axis."""
    cos, sin = [_joined([table, table], interleaved).unsqueeze(-2) for table in (cos, sin)]
    turning, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    return torch.cat([turning * cos + rotate_half(turning, interleaved) * sin, rest], -1)


def _pairs(x: Tensor, interleaved: bool) -> Sequence[Tensor]:
    half = x.shape[-1] // 2
    return x.unflatten(-1, (half, 2)).unbind(-1) if interleaved else x.unflatten(-1, (2, half)).unbind(-2)


def _joined(halves: list[Tensor], interleaved: bool) -> Tensor:
    return torch.stack(halves, -1 if interleaved else -2).flatten(-2)


def _is_recorded(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


def _overwrite(target: Tensor, values: Tensor) -> None:
    """Unseen by autograd, as flash-attn's kernel is: programs turn leaves, and views whose siblings have been saved.

    So where a gradient is wanted, the in-place functions return a copy, which has the history.
    """
    target.data.copy_(values.detach())


def _for_tokens(x: Tensor, cos: Tensor, sin: Tensor, offsets: Any, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each token's row of the tables. One with no row, or in no sequence, is not turned."""
    if cu_seqlens is not None:
        rows, samples = padding.samples_of_rows(cu_seqlens, x.shape[0])
        nearest = samples.clamp(0, cu_seqlens.shape[0] - 2)
        positions = rows - cu_seqlens[nearest] + (offsets[nearest] if isinstance(offsets, Tensor) else offsets)
        positions = positions.masked_fill(samples != nearest, -1)
    elif isinstance(offsets, Tensor):
        positions = offsets[:, None] + torch.arange(x.shape[1], device=x.device)
    else:
        return cos[offsets : offsets + x.shape[1]], sin[offsets : offsets + x.shape[1]]
    listed = positions.clamp(0, cos.shape[0] - 1)
    unlisted = (listed != positions).unsqueeze(-1)
    return cos[listed].masked_fill(unlisted, 1), sin[listed].masked_fill(unlisted, 0)


def _check(x: Tensor, cos: Tensor, sin: Tensor, offsets: Any, cu_seqlens: Any, max_seqlen: Any) -> None:
    checks.alike(x=x)
    checks.alike(cos=cos, sin=sin)
    if cos.device != x.device:
        raise ValueError(f"cos is on {cos.device} but x is on {x.device}; move them together")
    if cu_seqlens is None:
        checks.shaped("x", x, ["batch", "tokens", "heads", "dim"], "or come with cu_seqlens")
        batch, longest = x.shape[0], x.shape[1]
    else:
        checks.shaped("x", x, ["total tokens", "heads", "dim"], "since cu_seqlens is given")
        _check_indices("cu_seqlens", cu_seqlens, x, "batch + 1")
        batch, longest = cu_seqlens.shape[0] - 1, max_seqlen if isinstance(max_seqlen, int) else 1
        if batch < 1:
            raise ValueError(
                f"cu_seqlens has shape {list(cu_seqlens.shape)}; give at least one sequence's start and end"
            )
    checks.shaped("cos", cos, ["positions", "rotary dim / 2"], "with a row for each position")
    checks.shaped("sin", sin, cos.shape, "like cos")
    if 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(f"cos has {cos.shape[1]} columns; give at most {x.shape[-1] // 2}, half of x's head dim")
    if isinstance(offsets, Tensor):
        _check_indices("seqlen_offsets", offsets, x, batch)
    elif offsets < 0:
        raise ValueError(f"seqlen_offsets is {offsets}; give 0 or more")
    needed = longest + (0 if isinstance(offsets, Tensor) else offsets)
    if cos.shape[0] < needed:
        raise ValueError(f"cos has {cos.shape[0]} rows; give at least {needed}, for the tokens and any seqlen_offsets")


def _check_indices(name: str, indices: Any, x: Tensor, length: int | str) -> None:
    if not isinstance(indices, Tensor):
        raise ValueError(f"{name} is {indices!r}; give an int32 tensor on {x.device}")
    if indices.dtype not in (torch.int32, torch.int64) or indices.device != x.device:
        raise ValueError(f"{name} is {indices.dtype} on {indices.device}; give int32 or int64, on {x.device}")
    checks.shaped(name, indices, [length], "to match the number of sequences")
