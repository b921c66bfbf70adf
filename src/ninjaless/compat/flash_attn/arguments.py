"""Checking flash-attn's arguments under its own names, and putting them in the engine's terms.

These run on every call, so each asks one quick question, and works out what to say only if the answer is no.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ninjaless.attention import checks
from ninjaless.attention.dense import Options, Sequences
from ninjaless.runtime.ops import FLOATS

# flash-attn holds 1 - dropout_p in float32, so less drops nothing. diffusers passes 1e-30 just to be given the lse.
_LEAST_DROPOUT = 2.0**-25
_WHOLE = Sequences()
_AXES = {3: ("total tokens", "heads", "dim"), 4: ("batch", "tokens", "heads", "dim")}
_WHY = {3: "with the sequences end to end", 4: "with heads after tokens"}


def options(
    dropout_p: Any,
    softmax_scale: Any,
    causal: Any,
    window_size: Any,
    softcap: Any,
    deterministic: Any,
    appended: int = 0,
) -> Options:
    try:
        left, right = window_size
        left, right = int(left), int(right)
    except (TypeError, ValueError):
        raise ValueError(
            f"window_size is {window_size!r}; give two ints, (left, right), with -1 for no bound"
        ) from None
    dropout, cap = _number("dropout_p", dropout_p), _number("softcap", softcap)
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout_p is {dropout_p!r}; give a probability from 0 up to, but not, 1")
    if cap > 0 and dropout > 0:
        raise ValueError(
            f"softcap is {softcap!r} and dropout_p is {dropout_p!r}; flash-attn takes one, so set one to 0"
        )
    return Options(
        is_causal=bool(causal),
        window=(None if left < 0 else left, None if causal or right < 0 else right),
        scale=None if softmax_scale is None else _number("softmax_scale", softmax_scale),
        softcap=cap if cap > 0 else None,
        dropout=dropout if dropout > _LEAST_DROPOUT else 0.0,
        deterministic=bool(deterministic),
        appended=appended,
    )


def _number(name: str, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not -math.inf < number < math.inf:
        raise ValueError(f"{name} is {value!r}; give a finite number")
    return number


def unstacked(name: str, stacked: Tensor, count: int, rank: int) -> Sequence[Tensor]:
    """The `count` tensors of this `rank` that a qkv or a kv holds."""
    if not (isinstance(stacked, Tensor) and stacked.dim() == rank + 1 and stacked.shape[-3] == count):
        checks.alike(**{name: stacked})
        checks.shaped(name, stacked, [*_AXES[rank][:-2], count, "heads", "dim"], _WHY[rank])
    return stacked.unbind(-3)


def operands(q: Tensor, k: Tensor, v: Tensor, rank: int, key_rank: int, names: tuple[str, str] = ("k", "v")) -> None:
    """All but the batch sizes, which a cache or a pool of pages need not share with q."""
    if isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor):
        queries, keys, dtype = q.shape, k.shape, q.dtype
        if (
            len(queries) == rank
            and len(keys) == key_rank
            and keys == v.shape
            and queries[-1] == keys[-1] > 0
            and queries[-2] >= keys[-2] > 0
            and queries[-2] % keys[-2] == 0
            and dtype == k.dtype == v.dtype
            and dtype in FLOATS
            and q.device == k.device == v.device
        ):
            return
    checks.alike(q=q, **{names[0]: k, names[1]: v})
    checks.shaped("q", q, _AXES[rank], _WHY[rank])
    first = "pages" if key_rank > rank else _AXES[key_rank][0]
    checks.shaped(names[0], k, [first, *_AXES[key_rank][1:-2], "key heads", q.shape[-1]], "to match q")
    checks.shaped(names[1], v, k.shape, f"like {names[0]}")
    if not q.shape[-1]:
        raise ValueError(f"q has shape {list(q.shape)}; its head dim must be at least 1")
    raise ValueError(
        f"q has {q.shape[-2]} heads and {names[0]} has {k.shape[-2]}; q's must be a positive multiple of {names[0]}'s"
    )


def integers(name: str, tensor: Any, q: Tensor, rows: int | None, columns: str | None = None) -> None:
    """Offsets, lengths and tables are int32, on q's device. With no `rows`, it is offsets for one sequence or more."""
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{name} is {tensor!r}; give an int32 tensor on {q.device}")
    if tensor.dtype != torch.int32 or tensor.device != q.device:
        raise ValueError(
            f"{name} is {tensor.dtype} on {tensor.device}; pass {name}.to({str(q.device)!r}, torch.int32) instead"
        )
    shape = tensor.shape
    if len(shape) != (2 if columns else 1) or (shape[0] < 2 if rows is None else shape[0] != rows):
        expected = f"{'sequences + 1' if rows is None else rows}{f', {columns}' if columns else ''}"
        why = "for one sequence or more" if rows is None else "to match the number of sequences"
        raise ValueError(f"{name} has shape {list(shape)}; it must be [{expected}], {why}")


def slopes(alibi_slopes: Any, q: Tensor, batch: int) -> None:
    if not isinstance(alibi_slopes, Tensor):
        raise ValueError(f"alibi_slopes is {alibi_slopes!r}; give a float32 tensor on {q.device}, or None")
    if alibi_slopes.dtype != torch.float32 or alibi_slopes.device != q.device:
        raise ValueError(
            f"alibi_slopes is {alibi_slopes.dtype} on {alibi_slopes.device}; "
            f"pass alibi_slopes.to({str(q.device)!r}, torch.float32) instead"
        )
    shape, heads = alibi_slopes.shape, q.shape[-2]
    if shape != ((heads,) if len(shape) == 1 else (batch, heads)):
        raise ValueError(f"alibi_slopes has shape {list(shape)}; it must be [{heads}] or [{batch}, {heads}]")


def batched(q: Tensor, k: Tensor, v: Tensor, alibi_slopes: Tensor | None) -> Sequences:
    operands(q, k, v, 4, 4)
    if q.shape[0] != k.shape[0]:
        checks.shaped("k", k, [q.shape[0], "tokens", "key heads", q.shape[-1]], "to match q")
    if alibi_slopes is not None:
        slopes(alibi_slopes, q, q.shape[0])
    return _WHOLE


def varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    alibi_slopes: Tensor | None,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
) -> Sequences:
    operands(q, k, v, 3, 3 if block_table is None else 4)
    integers("cu_seqlens_q", cu_seqlens_q, q, None)
    batch = cu_seqlens_q.shape[0] - 1
    integers("cu_seqlens_k", cu_seqlens_k, q, batch + 1)
    if alibi_slopes is not None:
        slopes(alibi_slopes, q, batch)
    if leftpad_k is not None:
        integers("leftpad_k", leftpad_k, q, batch)
    if seqused_k is not None:
        integers("seqused_k", seqused_k, q, batch)
    if block_table is None:
        return Sequences(cu_seqlens_q, cu_seqlens_k, key_starts=leftpad_k, key_lengths=seqused_k)
    pages(block_table, q, batch, leftpad_k=leftpad_k)
    lengths = cu_seqlens_k.diff() if seqused_k is None else seqused_k
    return Sequences(cu_seqlens_q, key_lengths=lengths, page_table=block_table)


def pages(block_table: Tensor, q: Tensor, batch: int, **excluded: Tensor | None) -> None:
    integers("block_table", block_table, q, batch, "pages for each")
    for name, tensor in excluded.items():
        if tensor is not None:
            raise ValueError(f"block_table and {name} are both given; flash-attn takes one, so pass None for the other")
