"""What flash-attn computes, one sequence at a time and in float64, and how the stand-in is compared with that."""

import itertools
import math

import torch

TOLERANCES = {torch.float32: 2e-5, torch.float16: 6e-3}


def randn(device, *shape):
    """In the precision that users of that device have."""
    return torch.randn(shape).to(device, torch.float32 if device == "cpu" else torch.float16)


def int32(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def exact(tensor):
    return tensor.detach().cpu().double().requires_grad_(tensor.requires_grad)


def assert_close(actual, expected, like=None):
    """`like` has the dtype that the result was computed from, if that is not its own."""
    tolerance = TOLERANCES[(actual if like is None else like).dtype]
    torch.testing.assert_close(exact(actual), exact(expected), atol=tolerance, rtol=tolerance)


def assert_same_gradients(out, inputs, expected, exact_inputs):
    grad = torch.randn_like(out)
    actual = torch.autograd.grad(out, inputs, grad)
    for pair in zip(actual, torch.autograd.grad(expected, exact_inputs, exact(grad)), strict=True):
        assert_close(*pair)


def scores(q, k, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None):
    """[heads, queries, keys], from [tokens, heads, dim]."""
    k = k[:, torch.arange(q.shape[1]) * k.shape[1] // q.shape[1]]
    result = torch.einsum("ihd,jhd->hij", q, k) * (softmax_scale or 1 / math.sqrt(q.shape[2]))
    if softcap:
        result = softcap * torch.tanh(result / softcap)
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    if alibi_slopes is not None:
        result = result - exact(alibi_slopes)[:, None, None] * ahead.abs()
    left, right = (math.inf if side < 0 else side for side in window_size)
    return result.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -math.inf)


def attend(q, k, v, factors=1, **options):
    """The output and the lse. `factors` multiply the weights, as dropout does."""
    logits = scores(q, k, **options)
    lse = logits.detach().logsumexp(2)
    empty = lse.isneginf()
    weights = logits.masked_fill(empty[..., None], 0).softmax(2) * ~empty[..., None] * factors
    v = v[:, torch.arange(q.shape[1]) * v.shape[1] // q.shape[1]]
    return torch.einsum("hij,jhd->ihd", weights, v), lse.masked_fill(empty, math.inf)


def each(qs, ks, vs, alibi_slopes=None, **options):
    """The outputs and the lses of several sequences."""
    slopes = [None] * len(qs) if alibi_slopes is None else alibi_slopes.expand(len(qs), -1)
    results = [attend(*qkv, alibi_slopes=row, **options) for *qkv, row in zip(qs, ks, vs, slopes, strict=True)]
    return zip(*results, strict=True)


def batched(q, k, v, **options):
    return [torch.stack(parts) for parts in each(q, k, v, **options)]


def pieces(packed, offsets):
    return [packed[start:end] for start, end in itertools.pairwise(offsets)]


def varlen(q, k, v, query_offsets, key_offsets, **options):
    outs, lses = each(pieces(q, query_offsets), pieces(k, key_offsets), pieces(v, key_offsets), **options)
    return torch.cat(outs), torch.cat(lses, 1)


def turned(x, cos, sin, positions, interleaved):
    """[tokens, heads, dim], by multiplying complex numbers."""
    half = cos.shape[1]
    real, imaginary = (
        (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else (slice(half), slice(half, 2 * half))
    )
    factors = torch.complex(exact(cos), exact(sin))[list(positions), None]
    product, result = torch.complex(x[..., real], x[..., imaginary]) * factors, x.clone()
    result[..., real], result[..., imaginary] = product.real, product.imag
    return result


def rotary_tables(device, positions, pairs):
    angles = randn(device, positions, pairs) * 3
    return angles.cos(), angles.sin()
