"""Attention against a KV cache, and the op that appends to one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, cast, overload

from torch import Tensor

from ninjaless.attention import checks, dense
from ninjaless.attention.backends.appending import BACKENDS, AppendInputs, Rotary, append_in_pytorch
from ninjaless.attention.checks import Precision
from ninjaless.attention.dense import Options, Sequences, Window
from ninjaless.runtime import device
from ninjaless.runtime.ops import FLOATS, Op


@overload
def cached_attention(
    q: Tensor, key_cache: Tensor, value_cache: Tensor, lengths: Tensor, *, return_lse: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
@overload
def cached_attention(
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    lengths: Tensor,
    *,
    return_lse: Literal[False] = False,
    **options: Any,
) -> Tensor: ...
def cached_attention(  # type: ignore[misc]
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    lengths: Tensor,
    *,
    new_keys: Tensor | None = None,
    new_values: Tensor | None = None,
    page_table: Tensor | None = None,
    rotary: tuple[Tensor, Tensor] | None = None,
    rotary_interleaved: bool = False,
    is_causal: bool = True,
    window: Window = (None, None),
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    return_lse: bool = False,
    precision: Precision = "exact",
) -> Tensor | tuple[Tensor, Tensor]:
    """Append any new keys and values to a cache, in place, and attend to what it then holds. It has no gradients.

    Args:
        q: [batch, tokens, heads, dim]: the last tokens of each sequence.
        key_cache, value_cache: [batch, room, key heads, dim]; with a page table, [pages, page size, key heads, dim].
        lengths: integers [batch], how many tokens each cache holds before this call. They are not updated.
        new_keys, new_values: [batch, new tokens, key heads, dim]. Those that find no room are dropped.
        page_table: integers [batch, pages of each]. Token t lies in page `page_table[sample, t // page size]`.
        rotary: (cos, sin), each [positions, pairs of channels]. It turns q and the new keys, from `lengths` on.
        rotary_interleaved: pair neighbouring channels, not channel c with c + pairs.

    The other arguments and the result are as for `dense_attention`, but `is_causal` is on by default.
    """
    checks.no_gradients("cached_attention", q=q, new_keys=new_keys, new_values=new_values)
    if not (rotary is None or (isinstance(rotary, (tuple, list)) and len(rotary) == 2)):
        raise ValueError(f"rotary is a {type(rotary).__name__}; give a pair of tensors (cos, sin), or None")
    sequences = Sequences(key_lengths=lengths, page_table=page_table)
    options = Options(is_causal, window, "last", scale, softcap, precision=precision)
    if new_keys is not None or new_values is not None or rotary is not None:
        dense.check(q, key_cache, value_cache, sequences, options, alibi_slopes, _checked_attention)  # before writing
        cos, sin = rotary or (None, None)
        q = append(q, key_cache, value_cache, new_keys, new_values, lengths, page_table, cos, sin, rotary_interleaved)
        options = options._replace(appended=cast(Tensor, new_keys).shape[1])
    out, lse = dense.attend(q, key_cache, value_cache, sequences, options, alibi_slopes, checker=_checked_attention)
    return (out, lse) if return_lse else out


def append(
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    new_keys: Any,
    new_values: Any,
    lengths: Tensor,
    page_table: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    interleaved: bool = False,
    queries_advance: bool = True,
) -> Tensor:
    """Write the new keys, turned, and the new values. Returns the turned queries."""
    inputs = AppendInputs(q, key_cache, value_cache, new_keys, new_values, lengths, page_table, cos, sin)
    turned = _APPEND(inputs, (interleaved, queries_advance), _checked_append)
    return q if cos is None else turned


class _Append(Op[AppendInputs, Rotary, Tensor]):
    mutated = "key_cache", "value_cache"
    precedes_another = True

    def allocate(self, inputs: AppendInputs, rotary: Rotary) -> Tensor:
        return inputs.query.new_empty(0 if inputs.cos is None else inputs.query.shape)

    def in_pytorch(self, inputs: AppendInputs, rotary: Rotary) -> Tensor:
        return append_in_pytorch(inputs, rotary)

    def prepare(self, inputs: AppendInputs, rotary: Rotary) -> Callable[[AppendInputs], Tensor]:
        return device.choose(BACKENDS, inputs.query.device, inputs).prepare(inputs, rotary)


_APPEND = _Append("append_to_cache", AppendInputs, Rotary)


def _check_cache(q: Tensor, key_cache: Tensor, value_cache: Tensor, lengths: object, pages: Tensor | None) -> None:
    checks.alike(q=q, key_cache=key_cache, value_cache=value_cache)
    checks.shaped("q", q, ["batch", "tokens", "heads", "dim"], "with heads last")
    leading = [q.shape[0], "room"] if pages is None else ["pages", "page size"]
    checks.shaped("key_cache", key_cache, [*leading, "key heads", q.shape[-1]], "to match q")
    checks.shaped("value_cache", value_cache, [*key_cache.shape[:-1], "value dim"], "to match key_cache")
    checks.table("lengths", lengths, q, [q.shape[0]], "with one for each sample")
    if pages is not None:
        checks.table("page_table", pages, q, [q.shape[0], "pages"], "with a row for each sample")


def _checked_attention(inputs: dense.DenseInputs, *options: Any) -> dense.Dense:
    """The cache first, so that a mistake is reported under `cached_attention`'s own names."""
    _check_cache(inputs.query, inputs.key, inputs.value, inputs.key_lengths, inputs.page_table)
    return dense.checked(inputs, *options)


def _checked_append(inputs: AppendInputs, interleaved: object, queries_advance: object) -> Rotary:
    q, key_cache, value_cache, new_keys, new_values, lengths, pages, cos, sin = inputs
    if new_keys is None or new_values is None:
        missing = "new_keys" if new_keys is None else "new_values"
        raise ValueError(f"{missing} is None; appending and rotary need both new_keys and new_values")
    _check_cache(q, key_cache, value_cache, lengths, pages)
    checks.alike(q=q, new_keys=new_keys, new_values=new_values)
    batch, dim = q.shape[0], q.shape[-1]
    checks.shaped("new_keys", new_keys, [batch, "tokens", *key_cache.shape[2:]], "to match q and key_cache")
    checks.shaped("new_values", new_values, [*new_keys.shape[:3], value_cache.shape[3]], "to match new_keys")
    room = key_cache.shape[1] * (1 if pages is None else pages.shape[1])
    if new_keys.shape[1] > room:
        raise ValueError(
            f"new_keys has {new_keys.shape[1]} tokens and the cache has room for {room}; enlarge the cache"
        )
    if cos is not None or sin is not None:
        checks.table("cos", cos, q, ["positions", "pairs"], "with an angle for each pair of channels", FLOATS)
        shape = cast(Tensor, cos).shape
        checks.table("sin", sin, q, shape, "like cos", FLOATS)
        if not shape[0] or not 0 < 2 * shape[1] <= dim:
            raise ValueError(f"cos has shape {list(shape)} and the head dim is {dim}; give 1 to {dim // 2} pairs")
    return Rotary(bool(interleaved), bool(queries_advance))
