"""flash-attn's private forward and backward passes, from which ring attention and diffusers build their own."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ninjaless.attention import checks, dense
from ninjaless.compat.flash_attn import arguments, calls, padding, weights


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
    is_2_6: bool,
    max_seqlen_q: Any = None,
    max_seqlen_k: Any = None,
    **rest: Any,
) -> tuple[Tensor | None, ...]:
    """Gives (out, softmax_lse, S_dmask, rng_state). 2.6 has q, k, v and out again after the first."""
    sequences, options = _read(q, k, v, alibi_slopes, deterministic=False, **rest)
    out, lse, seed = calls.run(q, k, v, sequences, options, alibi_slopes)
    if return_softmax and seed is not None:
        signed: Tensor | None = weights.signed(
            q, k, sequences, options, alibi_slopes, seed, (max_seqlen_q, max_seqlen_k)
        )
    else:
        signed = weights.absent(q, is_2_6)
    results = calls.as_softmax_lse(lse), signed, q.new_empty(2, dtype=torch.int64) if seed is None else seed
    return (out, q, k, v, out, *results) if is_2_6 else (out, *results)


def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    alibi_slopes: Tensor | None,
    rng_state: Tensor | None,
    is_2_6: bool,
    **rest: Any,
) -> Any:
    """Fills dq, dk and dv, and gives softmax_d; 2.6 gives all four. `out` and `softmax_lse` may cover further keys."""
    sequences, options = _read(q, k, v, alibi_slopes, **rest)
    for name, tensor, like in (
        ("dout", dout, "q"),
        ("out", out, "q"),
        ("dq", dq, "q"),
        ("dk", dk, "k"),
        ("dv", dv, "k"),
    ):
        if tensor is not None or name in ("dout", "out"):
            _same_kind(name, tensor, like, q if like == "q" else k)
    _check_lse(softmax_lse, q)
    seed = _seed(rng_state, q, options.dropout) if options.dropout else None
    with torch.no_grad():
        lse = softmax_lse.transpose(-1, -2)
        found: Any = dense.gradients(dout, out, lse, q, k, v, sequences, options, alibi_slopes, seed)
        filled = [new if given is None else given.copy_(new) for given, new in zip((dq, dk, dv), found, strict=True)]
        softmax_d = _row_products(dout, out, options.dropout, sequences.query_offsets)
    return (*filled, softmax_d) if is_2_6 else softmax_d


def maybe_contiguous(x: Tensor | None) -> Tensor | None:
    return x if x is None or x.stride(-1) == 1 else x.contiguous()


def _read(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    alibi_slopes: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    softcap: float,
    deterministic: bool,
    window_size: Any = None,
    window_size_left: Any = None,
    window_size_right: Any = None,
    max_seqlen_q: Any = None,  # the engine needs no bound
    max_seqlen_k: Any = None,
    zero_tensors: bool = False,  # rows outside every sequence are always zero
    **varlen: Any,
) -> tuple[dense.Sequences, dense.Options]:
    window = (window_size_left, window_size_right) if window_size is None else window_size
    options = arguments.options(dropout_p, softmax_scale, causal, window, softcap, deterministic)
    if varlen:
        return arguments.varlen(q, k, v, alibi_slopes, **varlen), options
    return arguments.batched(q, k, v, alibi_slopes), options


def _same_kind(name: str, tensor: Any, other_name: str, other: Tensor) -> None:
    checks.alike(**{other_name: other, name: tensor})
    checks.shaped(name, tensor, other.shape, f"like {other_name}")


def _check_lse(softmax_lse: Tensor, q: Tensor) -> None:
    checks.alike(softmax_lse=softmax_lse)
    dtype = torch.promote_types(q.dtype, torch.float32)
    if softmax_lse.dtype != dtype or softmax_lse.device != q.device:
        raise ValueError(f"softmax_lse is {softmax_lse.dtype} on {softmax_lse.device}; give {dtype} on {q.device}")
    checks.shaped("softmax_lse", softmax_lse, [*q.shape[:-3], q.shape[-2], q.shape[-3]], "with heads before tokens")


def _seed(rng_state: Any, q: Tensor, probability: float) -> Tensor:
    if isinstance(rng_state, Tensor) and rng_state.dtype == torch.int64 and rng_state.shape == (2,):
        return rng_state.to(q.device)
    raise ValueError(
        f"rng_state is {rng_state!r} and dropout_p is {probability}; "
        "pass the rng_state that the forward pass gave, so that the same weights are dropped"
    )


def _row_products(dout: Tensor, out: Tensor, dropout: float, offsets: Tensor | None) -> Tensor:
    """Each row of dout times that of out, with the padding that flash-attn leaves after every sequence."""
    zero = out.new_zeros(1, dtype=torch.float32)  # it has the products taken in float32, with no copies
    products = torch.addcmul(zero, dout, out, value=1 - dropout).sum(-1).transpose(-1, -2)
    tokens = products.shape[-1]
    if offsets is None:
        return torch.nn.functional.pad(products, (0, -tokens % weights.BLOCK)).contiguous()
    batch = offsets.shape[0] - 1
    rows, samples = padding.samples_of_rows(offsets, tokens)
    padded = products.new_zeros(products.shape[0], tokens + weights.BLOCK * batch)
    return padded.index_copy_(1, rows + weights.BLOCK * samples.clamp(min=0), products)
