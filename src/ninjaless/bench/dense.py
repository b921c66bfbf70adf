"""The benchmark cases of dense, packed and cached attention, beside the kernels that come with torch. All bfloat16."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ninjaless import attention as native
from ninjaless.bench import timing
from ninjaless.bench.attention import random_inputs
from ninjaless.bench.attention_peers import Attention
from ninjaless.bench.cases import Call, Case, Peer, Trial, times

_BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}
_SHAPES = {
    "dense-long": ((1, 32768, 24, 128), False),
    "dense-causal": ((4, 4096, 32, 128), True),
    "dense-short": ((16, 1024, 16, 64), False),
}
_HEADS, _KEY_HEADS, _DIM, _CACHED_KEYS, _LAYERS = 32, 8, 128, 8192, 8


def sdpa(backend: SDPBackend, is_causal: bool = False) -> Attention:
    """With heads last, like ours."""

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        heads_first = [each.transpose(1, 2) for each in (q, k, v)]
        options = {"is_causal": is_causal, "enable_gqa": q.shape[2] != k.shape[2]}
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(*heads_first, **options).transpose(1, 2)  # type: ignore[arg-type]

    return attend


def _with(function: Any, **options: object) -> Attention:
    return functools.partial(function, **options)


def _pass_of(attention: Attention, inputs: Sequence[Tensor], is_backward: bool) -> Call:
    if not is_backward:
        return lambda: attention(*inputs)
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out, out_grad = attention(*leaves), inputs[2].flip(1)
    return lambda: torch.autograd.grad(out, leaves, out_grad, retain_graph=True)[0]


def _trial(ours: Attention, peers: dict[str, Attention], inputs: list[Tensor], pairs: int, is_backward: bool) -> Trial:
    others = {name: Peer(functools.partial(_pass_of, peer, inputs, is_backward)) for name, peer in peers.items()}
    products, tensors = (5, 8) if is_backward else (2, 4)
    operations = 2 * products * pairs * inputs[0].shape[-2] * inputs[0].shape[-1]
    return Trial(_pass_of(ours, inputs, is_backward), tensors * inputs[0].nbytes, operations, others)


def _dense(
    shape: Sequence[int], is_causal: bool, is_backward: bool, is_repeatable: bool, device: torch.device
) -> Trial:
    ours = _with(native.dense_attention, is_causal=is_causal, deterministic=is_repeatable)
    peers = {name: sdpa(backend, is_causal) for name, backend in _BACKENDS.items()}
    return _trial(ours, peers, random_inputs(shape, device), shape[0] * shape[1] ** 2 // (1 + is_causal), is_backward)


def _packed(lengths: Sequence[int], heads: int, dim: int, is_backward: bool, device: torch.device) -> Trial:
    offsets, longest = torch.tensor([0, *lengths], device=device).cumsum(0, dtype=torch.int32), max(lengths)

    def varlen(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        function = importlib.import_module("torch.nn.attention.varlen").varlen_attn
        return function(q, k, v, offsets, offsets, longest, longest)

    ours = _with(native.dense_attention, query_offsets=offsets, key_offsets=offsets)
    inputs, pairs = random_inputs((sum(lengths), heads, dim), device), sum(length**2 for length in lengths)
    return _trial(ours, {"torch's varlen": varlen}, inputs, pairs, is_backward)


def _decode(batch: int, page_size: int | None, device: torch.device) -> Trial:
    """One step through several layers, so that no cache is still in L2 when its turn comes."""
    q = torch.randn(batch, 1, _HEADS, _DIM, dtype=torch.bfloat16, device=device)
    layers = torch.randn(_LAYERS, 2, batch, _CACHED_KEYS, _KEY_HEADS, _DIM, dtype=q.dtype, device=device)
    lengths = torch.full((batch,), _CACHED_KEYS, dtype=torch.int32, device=device)
    pages, table = layers, None
    if page_size:
        order = torch.randperm(batch * _CACHED_KEYS // page_size, device=device)
        pages = layers.view(_LAYERS, 2, -1, page_size, _KEY_HEADS, _DIM)[:, :, order]
        table = order.argsort().view(batch, -1).int()

    def step(attention: Callable[..., Tensor], caches: Tensor) -> Call:
        pairs = [cache.unbind() for cache in caches]
        return lambda: [attention(q, *pair) for pair in pairs][-1]

    def heads_first() -> Tensor:
        return layers.transpose(3, 4).contiguous().transpose(3, 4)

    peers = {name: Peer(functools.partial(step, sdpa(backend), layers)) for name, backend in _BACKENDS.items()}
    peers["cuDNN, heads first"] = Peer(lambda: step(sdpa(SDPBackend.CUDNN_ATTENTION), heads_first()))
    ours = step(_with(native.cached_attention, lengths=lengths, page_table=table), pages)
    operations = 4 * _LAYERS * q.numel() * _CACHED_KEYS
    return Trial(ours, layers.nbytes, operations, peers, functools.partial(timing.replayed, calls=1))


def cases() -> list[Case]:
    found = []
    passes = {"": (False, True), "-backward": (True, True), "-backward-unordered": (True, False)}
    for name, (shape, is_causal) in _SHAPES.items():
        for suffix, (is_backward, is_repeatable) in passes.items():
            about = times(shape) + ", causal" * is_causal + ", deterministic=False" * (not is_repeatable)
            found.append(
                Case(name + suffix, about, functools.partial(_dense, shape, is_causal, is_backward, is_repeatable))
            )
    packings = {
        "packed-short": ("256 sequences of 64", [64] * 256, 16, 128),
        "packed-narrow": ("256 sequences of 64", [64] * 256, 16, 64),
        "packed-mixed": ("32 sequences of 100 to 3200", range(100, 3201, 100), 16, 128),
    }
    for name, (about, lengths, heads, dim) in packings.items():
        for suffix, is_backward in (("", False), ("-backward", True)):
            build = functools.partial(_packed, lengths, heads, dim, is_backward)
            found.append(Case(name + suffix, f"{about}, {heads} heads of {dim}", build))
    about = f"{_CACHED_KEYS} keys, {_HEADS} heads of {_DIM} on {_KEY_HEADS}; {_LAYERS} layers in a CUDA graph"
    for batch in (1, 16):
        found.append(Case(f"decode-{batch}", f"batch {batch}, {about}", functools.partial(_decode, batch, None)))
    for size in (16, 256):
        build = functools.partial(_decode, 16, size)
        found.append(Case(f"decode-pages-{size}", f"batch 16 in pages of {size}, which the peers lack; {about}", build))
    return found
