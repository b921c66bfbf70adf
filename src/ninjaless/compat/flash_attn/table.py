"""Every name of flash-attn that we serve: its releases, its modules, its signature there, and what it does."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from ninjaless.compat.flash_attn import calls, decoding, modules, padding, passes, rotary, weights
from ninjaless.compat.namespace import Export, constant_exports, function

_ALL, _2_6, _LATER = ("2.6.1", "2.8.3"), ("2.6.1", "2.6.3"), ("2.7.0", "2.8.3")
_PRIVATE, _PUBLIC = ["flash_attn_interface"], ["flash_attn_interface", ""]

_OPTIONS = "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False, return_attn_probs=False"
_OFFSETS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
_CACHE = "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, return_softmax_lse=False"
_SAVED = "dout, q, k, v, out, softmax_lse, dq, dk, dv"
_SCORES = "dropout_p, softmax_scale, causal"
_VARLEN_EXTRAS = (
    "softcap=0.0, alibi_slopes=None, return_softmax=False, block_table=None, leftpad_k=None, seqused_k=None"
)
_BACKWARD_EXTRAS = "softcap, alibi_slopes, deterministic, rng_state=None"


def _function(
    releases: tuple[str, str], homes: list[str], signature: str, target: Callable[..., Any], **fixed: Any
) -> Export:
    return Export(
        *releases, homes, signature.partition("(")[0], lambda home: function(signature, target, home, **fixed)
    )


def _values(releases: tuple[str, str], homes: str, **values: Any) -> list[Export]:
    return constant_exports(*releases, homes.split(), values)


def _named(homes: str, *functions: Callable[..., Any]) -> list[Export]:
    return _values(_ALL, homes, **{each.__name__: each for each in functions})


def _with_apply(**functions: Callable[..., Any]) -> dict[str, type]:
    """In flash-attn these are autograd functions."""
    return {name: type(name, (), {"apply": staticmethod(each)}) for name, each in functions.items()}


def _attention(releases: tuple[str, str]) -> Iterator[Export]:
    for signature, target in (
        (f"flash_attn_func(q, k, v, {_OPTIONS})", calls.attention),
        (f"flash_attn_kvpacked_func(q, kv, {_OPTIONS})", calls.kv_stacked),
        (f"flash_attn_qkvpacked_func(qkv, {_OPTIONS})", calls.qkv_stacked),
        (f"flash_attn_varlen_func(q, k, v, {_OFFSETS}, {_OPTIONS}, block_table=None)", calls.attention),
        (f"flash_attn_varlen_kvpacked_func(q, kv, {_OFFSETS}, {_OPTIONS})", calls.kv_stacked),
        (f"flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens, max_seqlen, {_OPTIONS})", calls.qkv_stacked),
    ):
        yield _function(releases, _PUBLIC, signature, target, is_varlen="varlen" in signature, is_2_6=releases == _2_6)


def _passes(
    releases: tuple[str, str], prefix: str, window: str, default_window: str, last: str = ""
) -> Iterator[Export]:
    for signature, target in (
        (f"forward(q, k, v, {_SCORES}, {window}, softcap, alibi_slopes, return_softmax)", passes.forward),
        (f"backward({_SAVED}, {_SCORES}, {window}, {_BACKWARD_EXTRAS})", passes.backward),
        (f"varlen_forward(q, k, v, {_OFFSETS}, {_SCORES}, {default_window}, {_VARLEN_EXTRAS}{last})", passes.forward),
        (f"varlen_backward({_SAVED}, {_OFFSETS}, {_SCORES}, {window}, {_BACKWARD_EXTRAS}{last})", passes.backward),
    ):
        yield _function(releases, _PRIVATE, f"{prefix}_flash_attn_{signature}", target, is_2_6=releases == _2_6)


def _later_passes(releases: tuple[str, str], last: str = "") -> Iterator[Export]:
    for prefix in ("", "_wrapped"):
        yield from _passes(
            releases, prefix, "window_size_left, window_size_right", "window_size_left=-1, window_size_right=-1", last
        )


EXPORTS = [
    *_attention(_2_6),
    *_attention(_LATER),
    _function(_ALL, _PUBLIC, f"flash_attn_with_kvcache({_CACHE})", decoding.with_kvcache),
    *_passes(_2_6, "", "window_size", "window_size=(-1, -1)"),
    *_later_passes(("2.7.0", "2.7.2")),
    *_later_passes(("2.7.3", "2.8.3"), ", zero_tensors=False"),
    _function(_ALL, _PRIVATE, "_get_block_size_n(device, head_dim, is_dropout, is_causal)", weights.block_size),
    *_named("flash_attn_interface", passes.maybe_contiguous),
    *_named("bert_padding", padding.pad_input, padding.unpad_input_for_concatenated_sequences),
    *_named("bert_padding", padding.index_first_axis, padding.index_put_first_axis, padding.index_first_axis_residual),
    *_values(
        _ALL,
        "bert_padding",
        **_with_apply(IndexFirstAxis=padding.index_first_axis, IndexPutFirstAxis=padding.index_put_first_axis),
    ),
    *_values(_2_6, "bert_padding", unpad_input=padding.unpad_input_2_6),
    *_values(_LATER, "bert_padding", unpad_input=padding.unpad_input),
    *_named("ops.triton.rotary layers.rotary", rotary.apply_rotary),
    *_named("layers.rotary", rotary.apply_rotary_emb, rotary.apply_rotary_emb_qkv_, rotary.apply_rotary_emb_kv_),
    *_named("layers.rotary", rotary.apply_rotary_emb_torch, rotary.rotate_half),
    *_values(_ALL, "layers.rotary", apply_rotary_emb_func=rotary.apply_rotary_emb),
    *_values(
        _ALL,
        "layers.rotary",
        **_with_apply(
            ApplyRotaryEmb=rotary.apply_rotary_emb,
            ApplyRotaryEmbQKV_=rotary.apply_rotary_emb_qkv_,
            ApplyRotaryEmbKV_=rotary.apply_rotary_emb_kv_,
        ),
    ),
    *_values(("2.6.1", "2.7.4"), "layers.rotary", RotaryEmbedding=modules.EarlyRotaryEmbedding),
    *_values(("2.8.0", "2.8.3"), "layers.rotary", RotaryEmbedding=modules.RotaryEmbedding),
]
