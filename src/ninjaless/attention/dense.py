"""Dense attention: padded or packed, with flash-attn's options."""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

from ninjaless.attention import checks
from ninjaless.attention.backends import Scoring
from ninjaless.attention.buffers import Buffers
from ninjaless.attention.checks import Precision
from ninjaless.attention.dropout import new_seed
from ninjaless.attention.ops import Attention
from ninjaless.attention.patterns.band import UNBOUNDED, Band, BandTensors, band
from ninjaless.runtime.ops import SymInt, autocast

Window = tuple[int | None, int | None]
Checker = Callable[..., "Dense"]


@overload
def dense_attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
@overload
def dense_attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False, **options: Any
) -> Tensor: ...
def dense_attention(  # type: ignore[misc]
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    is_causal: bool = False,
    window: Window = (None, None),
    align: Literal["last", "first"] = "last",
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    dropout: float = 0.0,
    query_offsets: Tensor | None = None,
    key_offsets: Tensor | None = None,
    key_lengths: Tensor | None = None,
    deterministic: bool = True,
    return_lse: bool = False,
    precision: Precision = "exact",
) -> Tensor | tuple[Tensor, Tensor]:
    """Attend from each query to the keys of its sequence. A query that sees none gets zeros.

    Args:
        q, k, v: [batch, tokens, heads, dim], with any strides; with offsets, [tokens, heads, dim]. k and v may have
            other tokens and fewer heads than q, and v another dim.
        is_causal: hide the keys after the query.
        window: how many keys (before, after) the query it sees, or None for all. It is cut short at a border.
        align: whether the "last" query and key are at the same position, as in flash-attn, or the "first", as in SDPA.
        scale: multiplies q.k; dim ** -0.5 by default.
        softcap: each score s becomes softcap * tanh(s / softcap).
        alibi_slopes: float32 [heads] or [sequences, heads]; times the distance, each is taken from the scores.
        dropout: the chance that a weight is dropped.
        query_offsets, key_offsets: integers [sequences + 1], where each packed sequence starts and the last ends.
        key_lengths: integers [sequences], how many of each one's keys are not padding.
        deterministic: if False, q's gradient may differ in its last bits from run to run, which saves a little time.
        return_lse: also return the log of each softmax's denominator, in q's shape without the dim.
        precision: "8bit" trades accuracy for speed where that is faster. It has no gradients.

    Returns:
        A contiguous tensor of q's shape, with v's dim.
    """
    q, k, v = autocast(q, k, v)
    options = Options(is_causal, window, align, scale, softcap, dropout, deterministic, precision=precision)
    seed = new_seed(q.device) if isinstance(q, Tensor) and dropout else None
    out, lse = attend(q, k, v, Sequences(query_offsets, key_offsets, None, key_lengths), options, alibi_slopes, seed)
    return (out, lse) if return_lse else out


class Sequences(NamedTuple):
    """Where each sequence lies. Its keys run from `key_starts` to `key_lengths`, counted within its own slot."""

    query_offsets: Tensor | None = None
    key_offsets: Tensor | None = None
    key_starts: Tensor | None = None
    key_lengths: Tensor | None = None
    page_table: Tensor | None = None  # [sequences, pages of each]; k and v are then [pages, page size, heads, dim]


class Options(NamedTuple):
    """As the user gave them."""

    is_causal: Any = False
    window: Any = (None, None)
    align: Any = "last"
    scale: Any = None
    softcap: Any = None
    dropout: Any = 0.0
    deterministic: Any = True
    appended: Any = 0  # added to each of `key_lengths`
    precision: Any = "exact"


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sequences: Sequences,
    options: Options,
    alibi_slopes: Tensor | None = None,
    seed: Tensor | None = None,
    checker: Checker | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and the lse, for the public functions and the stand-ins. A `checker` runs in place of `checked`."""
    checks.precision(options.precision, q=q, k=k, v=v)
    if sequences.page_table is not None:
        checks.no_gradients("attention over pages", q=q, k=k, v=v)
    inputs = DenseInputs(q, k, v, None, None, None, *sequences, alibi_slopes, seed if options.dropout else None)
    return DENSE(inputs, (*options,), checker or checked)


def check(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sequences: Sequences,
    options: Options,
    alibi_slopes: Tensor | None,
    checker: Checker | None = None,
) -> None:
    """Raise whatever `attend` would."""
    checks.precision(options.precision)
    DENSE.check(DenseInputs(q, k, v, None, None, None, *sequences, alibi_slopes, None), (*options,), checker or checked)


def gradients(
    out_grad: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sequences: Sequences,
    options: Options,
    alibi_slopes: Tensor | None = None,
    seed: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    """Those of q, k and v. `out` and `lse` may be of a softmax over more keys than these, as in ring attention."""
    inputs = DenseInputs(q, k, v, None, None, None, *sequences, alibi_slopes, seed if options.dropout else None)
    settings = checked(inputs, *options)
    checks.alike(q=q, out=out, out_grad=out_grad)
    for name, tensor in (("out", out), ("out_grad", out_grad)):
        checks.shaped(name, tensor, [*q.shape[:-1], v.shape[-1]], "to match q and v")
    checks.table("lse", lse, q, q.shape[:-1], "to match q", (torch.promote_types(q.dtype, torch.float32),))
    if sequences.page_table is not None:
        raise ValueError("page_table is given, and attention over pages has no gradients; gather the keys first")
    grads = DENSE.gradients(inputs, settings, ("query", "key", "value"), out, lse, out_grad, None)
    return grads["query"], grads["key"], grads["value"]


class DenseInputs(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    additional_keys: Tensor | None
    additional_values: Tensor | None
    query_offsets: Tensor | None
    key_offsets: Tensor | None
    key_starts: Tensor | None
    key_lengths: Tensor | None
    page_table: Tensor | None
    alibi_slopes: Tensor | None
    seed: Tensor | None


class Dense(NamedTuple):
    scale: float
    softcap: float  # 0 for none
    left: int
    right: int
    aligns_last: bool
    appended: SymInt
    dropout: float
    deterministic: bool
    precision: str = "exact"

    @property
    def scoring(self) -> Scoring:
        return Scoring(self.scale, self.softcap, self.dropout, self.deterministic, self.precision)

    def pattern(self, buffers: Buffers) -> Band:
        sides = {"left": self.left, "right": self.right, "aligns_last": self.aligns_last}
        return band(buffers, **sides, appended=self.appended, dropout=self.dropout, score_unit=self.scoring.unit)

    def of_heads(self, heads: slice) -> Dense:
        return self


def _with_batch_axes(buffers: Buffers) -> Buffers:
    """Packed sequences, and a pool of pages, are each one sample."""
    if not buffers.pattern_tensors:
        return buffers
    tensors = BandTensors(*buffers.pattern_tensors)
    names: list[str] = []
    if tensors.query_offsets is not None:
        names += "query", "out", "lse", "out_grad", "lse_grad", "query_grad"
    if tensors.key_offsets is not None or tensors.page_table is not None:
        names += "key", "value", "key_grad", "value_grad"
    return buffers._replace(**{name: t[None] for name in names if (t := getattr(buffers, name)) is not None})


DENSE = Attention("dense_attention", DenseInputs, Dense, heads_last=_with_batch_axes)


def checked(inputs: DenseInputs, *given: Any) -> Dense:
    q, k, v, options = inputs.query, inputs.key, inputs.value, Options(*given)
    checks.alike(q=q, k=k, v=v)
    count = _checked_sequences(inputs)
    checks.shaped("v", v, [*k.shape[:-1], "value dim"], "to match k")
    checks.heads_and_dims(q, k, v, heads_axis=-2)
    if (slopes := inputs.alibi_slopes) is not None:
        shape = [count, q.shape[-2]] if isinstance(slopes, Tensor) and slopes.dim() == 2 else [q.shape[-2]]
        checks.table("alibi_slopes", slopes, q, shape, "with one for each head of q", (torch.float32,))

    is_causal, deterministic = (_flag(name, getattr(options, name)) for name in ("is_causal", "deterministic"))
    if options.align not in ("last", "first"):
        raise ValueError(f"align is {options.align!r}; give 'last' or 'first'")
    window = checks.plain("window", options.window)
    if not isinstance(window, tuple) or len(window) != 2 or not all(map(_is_side, window)):
        raise ValueError(f"window is {options.window!r}; give (before, after), each an int from 0 up, or None for all")
    left, right = (UNBOUNDED if side is None else min(int(side), UNBOUNDED) for side in window)
    softcap = 0.0 if options.softcap is None else options.softcap
    if not isinstance(softcap, Real) or not 0 <= float(softcap) < math.inf:
        raise ValueError(f"softcap is {softcap!r}; give a positive number, or None")
    if not isinstance(options.dropout, Real) or not 0 <= float(options.dropout) <= 1:
        raise ValueError(f"dropout is {options.dropout!r}; give a probability from 0 to 1")
    if options.dropout:
        if inputs.page_table is not None:
            raise ValueError(
                f"dropout is {options.dropout} and page_table is given; pages are for inference, so give 0"
            )
        checks.table("seed", inputs.seed, q, [2], "as the forward pass returned it", (torch.int64,))
    scale = checks.scale_or_default(options.scale, q.shape[-1])
    sides = left, 0 if is_causal else right, options.align == "last"
    return Dense(
        scale, float(softcap), *sides, options.appended, float(options.dropout), deterministic, options.precision
    )


def _checked_sequences(inputs: DenseInputs) -> int:
    """Returns the number of sequences."""
    q, k, offsets, pages = inputs.query, inputs.key, inputs.query_offsets, inputs.page_table
    if (inputs.key_offsets is not None) != (offsets is not None and pages is None):
        raise ValueError("only one of query_offsets and key_offsets is given; give both, or neither")
    if offsets is None:
        checks.shaped("q", q, ["batch", "tokens", "heads", "dim"], "or else packed, with offsets")
        count, leading = q.shape[0], [q.shape[0], "tokens"]
    else:
        checks.shaped("q", q, ["tokens", "heads", "dim"], "with the sequences packed end to end")
        checks.table("query_offsets", offsets, q, ["sequences + 1"], "from 0 to the last sequence's end")
        count, leading = offsets.shape[0] - 1, ["tokens"]
        if count < 1:
            raise ValueError(f"query_offsets has {count + 1} entries; give at least a start and an end")
    checks.shaped(
        "k", k, [*(leading if pages is None else ["pages", "page size"]), "key heads", q.shape[-1]], "to match q"
    )
    shapes: dict[str, list[int | str]] = {
        "key_offsets": [count + 1],
        "key_starts": [count],
        "key_lengths": [count],
        "page_table": [count, "pages"],
    }
    for name, shape in shapes.items():
        if (tensor := getattr(inputs, name)) is not None:
            checks.table(name, tensor, q, shape, "to match the number of sequences in q")
    longest = max(q.shape[-3], k.shape[-3] * (1 if pages is None else pages.shape[1]))
    if longest > UNBOUNDED:
        raise ValueError(f"q or k has {longest} tokens; split the call, so that each has at most 2**29")
    return count


def _flag(name: str, value: object) -> bool:
    if not isinstance(flag := checks.plain(name, value), bool):
        raise ValueError(f"{name} is {value!r}; give True or False")
    return flag


def _is_side(side: object) -> bool:
    return side is None or (isinstance(side, Integral) and not isinstance(side, bool) and int(side) >= 0)
