"""The stand-in for sageattention 1 and 2. Its functions differ only in their kernels, so here they are one."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ninjaless.attention import checks, dense
from ninjaless.attention.dropout import new_seed
from ninjaless.compat import namespace, sdpa
from ninjaless.compat.namespace import Export


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: object,
    is_causal: object,
    sm_scale: float | None,
    return_lse: object = False,
    attn_mask: Tensor | None = None,
    **more: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention in 8 bits, on [batch, heads, tokens, dim] ("HND") or [batch, tokens, heads, dim] ("NHD")."""
    if not isinstance(tensor_layout, str) or tensor_layout not in ("HND", "NHD"):
        shown = "a tensor" if isinstance(tensor_layout, Tensor) else repr(tensor_layout)
        raise ValueError(f"tensor_layout is {shown}; give 'HND' or 'NHD', and pass SDPA's arguments by name")
    checks.alike(q=q, k=k, v=v)
    axes = ["heads", "tokens"] if tensor_layout == "HND" else ["tokens", "heads"]
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        checks.shaped(name, tensor, ["batch", *axes, "dim"], f"as tensor_layout {tensor_layout!r} says")
    if tensor_layout == "HND":
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    options = _options(q, k, v, is_causal, sm_scale, more)
    if attn_mask is None:
        out, lse = _attend(q, k, v, dense.Sequences(), options)
    elif return_lse or is_causal:
        name = "return_lse" if return_lse else "is_causal"
        raise ValueError(f"attn_mask is given and {name} is True; give only one of them")
    else:
        out = _under_mask(q, k, v, attn_mask, options)
    out = (out.transpose(1, 2) if tensor_layout == "HND" else out).contiguous()
    return (out, lse.transpose(1, 2).contiguous()) if return_lse else out


def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    is_causal: object,
    sm_scale: float | None,
    attn_mask: Tensor | None = None,
    **more: Any,
) -> Tensor:
    """Attention in 8 bits, on sequences that lie end to end in [tokens, heads, dim]."""
    if attn_mask is not None:
        raise ValueError(
            "attn_mask is given, and packed sequences take none; leave the hidden keys out, or call sageattn"
        )
    checks.alike(q=q, k=k, v=v)
    options = _options(q, k, v, is_causal, sm_scale, more)
    return _attend(q, k, v, dense.Sequences(cu_seqlens_q, cu_seqlens_k), options)[0]


def _options(
    q: Tensor, k: Tensor, v: Tensor, is_causal: object, scale: float | None, more: dict[str, Any]
) -> dense.Options:
    """Programs put `sageattn` in SDPA's place, so SDPA's keywords count. The others only choose kernels."""
    # sageattention would silently cut the graph here, and programs that never call backward rely on its not raising.
    needs_gradients = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    return dense.Options(
        is_causal=bool(is_causal),
        align="first",
        scale=more.get("scale") if scale is None else scale,
        dropout=more.get("dropout_p") or 0.0,
        precision="exact" if needs_gradients else "8bit",
    )


def _attend(
    q: Tensor, k: Tensor, v: Tensor, sequences: dense.Sequences, options: dense.Options
) -> tuple[Tensor, Tensor]:
    return dense.attend(q, k, v, sequences, options, seed=new_seed(q.device) if options.dropout else None)


def _under_mask(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: dense.Options) -> Tensor:
    """No pattern of ours is an arbitrary mask, so this is torch's own attention."""
    dense.check(q, k, v, dense.Sequences(), options._replace(dropout=0.0), None)
    pairs = [q.shape[0], q.shape[2], q.shape[1], k.shape[1]]
    if (
        not isinstance(mask, Tensor)
        or mask.device != q.device
        or not (mask.dtype == torch.bool or mask.is_floating_point())
    ):
        given = f"{mask.dtype} on {mask.device}" if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
        raise ValueError(f"attn_mask is {given}; give a tensor of bools or floats on {q.device}")
    if mask.dim() > 4 or any(size not in (1, full) for size, full in zip(mask.shape[::-1], pairs[::-1], strict=False)):
        raise ValueError(f"attn_mask has shape {list(mask.shape)}; it must broadcast to {pairs}")
    if mask.dtype not in (torch.bool, q.dtype):  # a finite number must not become minus infinity
        mask = mask.to(torch.promote_types(mask.dtype, q.dtype))
        mask = mask.where(mask.isinf(), mask.clamp(min=torch.finfo(q.dtype).min)).to(q.dtype)
    mask = mask[(None,) * (4 - mask.dim())]
    with torch.autocast(q.device.type, enabled=False):  # like the calls without a mask
        return sdpa.attend(q, k, v, attn_mask=mask, dropout_p=options.dropout, scale=options.scale)


def get_cuda_arch_versions() -> list[str]:
    return ["sm{}{}".format(*torch.cuda.get_device_capability(index)) for index in range(torch.cuda.device_count())]


def _function(since: str, name: str, parameters: str, until: str = "2.2.0") -> Export:
    target = packed_attention if name == "sageattn_varlen" else attention
    signature = f"{name}(q, k, v, {parameters}, **kwargs)"
    return Export(since, until, ["core", ""], name, lambda home: namespace.function(signature, target, home))


_LAYOUT, _LAST = "tensor_layout='HND', is_causal=False", "smooth_k=True, return_lse=False"
_SMOOTHING = "smooth_k=True, smooth_v=False, return_lse=False"
_CUDA = f"{_LAYOUT}, qk_quant_gran='per_thread', sm_scale=None, pv_accum_dtype"
_TRITON = "tensor_layout='HND', quantization_backend='triton', is_causal=False, {}sm_scale=None, " + _LAST
_OFFSETS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
EXPORTS = [
    _function("1.0.5", "sageattn", f"{_LAYOUT}, sm_scale=None, smooth_k=True", until="1.0.6"),
    _function("2.0.1", "sageattn", f"{_LAYOUT}, sm_scale=None, return_lse=False"),
    _function("1.0.5", "sageattn_varlen", f"{_OFFSETS}, is_causal=False, sm_scale=None, smooth_k=True"),
    _function("2.0.1", "sageattn_qk_int8_pv_fp16_triton", _TRITON.format(""), until="2.1.1"),
    _function("2.2.0", "sageattn_qk_int8_pv_fp16_triton", _TRITON.format("attn_mask=None, ")),
    _function("2.0.1", "sageattn_qk_int8_pv_fp16_cuda", f"{_CUDA}='fp32', {_SMOOTHING}"),
    _function("2.0.1", "sageattn_qk_int8_pv_fp8_cuda", f"{_CUDA}='fp32+fp16', {_SMOOTHING}"),
    _function("2.1.0", "sageattn_qk_int8_pv_fp8_cuda_sm90", f"{_CUDA}='fp32+fp32', {_LAST}"),
    *namespace.constant_exports("2.0.1", "2.2.0", ["core"], {"get_cuda_arch_versions": get_cuda_arch_versions}),
]


def populate(name: str, version: str) -> None:
    namespace.populate(name, version, EXPORTS, raises=True, remedy="For its raw kernels, call sageattention.sageattn")
