"""The PyTorch path on tensor cores, for Turing and for machines without Triton.

It cuts a call into the same parts and chunks, and gives each to torch's memory-efficient attention.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ninjaless.attention.backends import Fill, Problem, pytorch
from ninjaless.attention.backends.pytorch import PartHeads, gather
from ninjaless.attention.buffers import Buffers
from ninjaless.attention.patterns.band import UNBOUNDED, Band, BandTensors, CutBand
from ninjaless.attention.patterns.chunks import GRID_SIDE, Chunk
from ninjaless.runtime import internals

_NO_MASK, _CAUSAL_FROM_FIRST, _CAUSAL_FROM_LAST = range(3)  # torch's numbers
_VECTOR, _LSE_ROWS = 8, 32  # its rows are multiples of the first, and it pads an lse to the second


class MemoryEfficient:
    path = "torch"

    def obstacle(self, problem: Problem, sample: Buffers) -> str | None:
        (pattern, scoring, _), query = problem, sample.query
        if not _has_kernels(query):
            return f"this torch has no such kernels for {query.dtype} on this device"
        slopes = BandTensors(*sample.pattern_tensors).alibi_slopes if isinstance(pattern, Band) else None
        if scoring.softcap or scoring.dropout or scoring.scale <= 0 or sample.bias is not None or slopes is not None:
            return "it takes plain scores"
        if sample.lse_grad is not None:
            return "it takes no gradient of the lse"
        if query.shape[-1] % _VECTOR or sample.value.shape[-1] % _VECTOR:
            return f"it takes head dims that are multiples of {_VECTOR}"
        if query.shape[0] * query.shape[-2] > GRID_SIDE:
            return f"it takes at most {GRID_SIDE} heads in all"
        return None

    def prepare_forward(self, problem: Problem, sample: Buffers) -> Fill:
        return functools.partial(pytorch.fill, functools.partial(pytorch.forward, of_part=_forward), problem)

    def prepare_backward(self, problem: Problem, sample: Buffers) -> Fill:
        of_part = functools.partial(_backward, deterministic=problem.scoring.deterministic)
        return functools.partial(pytorch.fill, functools.partial(pytorch.backward, of_part=of_part), problem)


MEMORY_EFFICIENT = MemoryEfficient()


def _has_kernels(like: Tensor) -> bool:
    is_known = internals.efficient_attention and internals.efficient_attention_backward and torch.__version__ >= "2.5"
    if not is_known or not like.is_cuda or like.itemsize != 2 or torch.version.hip:
        return False
    trial, cuda = like.new_empty(1, 1, _VECTOR, _VECTOR), torch.backends.cuda
    return cuda.can_use_efficient_attention(cuda.SDPAParams(trial, trial, trial, None, 0.0, False, False))


def _forward(heads: PartHeads) -> tuple[Tensor, Tensor]:
    if (mask := _whole_mask(heads)) is not None:
        out, lse = _attend(*_whole(heads), mask, heads.scale)
        return out[:, :, 0].transpose(1, 2), lse[:, :, 0].transpose(1, 2)
    placed, outs, lses = [], [], []
    for chunk in heads.chunks():
        out, lse = _attend(*_blocks(heads, chunk), _bias(heads, chunk), heads.scale)
        sees_nothing = ~chunk.visible.any(-1, keepdim=True) & (heads.more_keys is None or not heads.more_keys.shape[2])
        placed.append(chunk.destinations(heads.length))
        outs.append(out.masked_fill(sees_nothing, 0))
        lses.append(lse.masked_fill(sees_nothing, -torch.inf))
    return pytorch.in_token_order(outs, placed, heads.length), pytorch.in_token_order(lses, placed, heads.length)


def _backward(
    heads: PartHeads, grads: PartHeads, out: Tensor, out_grad: Tensor, lse: Tensor, delta: Tensor, deterministic: bool
) -> None:
    settings = heads.scale, 1 if deterministic else None
    if (mask := _whole_mask(heads)) is not None:
        found = _gradients(_whole(heads), [each[:, :, None] for each in (out, out_grad, lse)], mask, *settings)
        for sums, grad in zip((grads.query, grads.key, grads.value), found, strict=True):
            sums += grad[:, :, 0].unflatten(1, (sums.shape[1], -1)).sum(2, dtype=sums.dtype)
        return
    for chunk in heads.chunks():
        results = *(gather(each, chunk.queries, out.dtype) for each in (out, out_grad)), pytorch.normalizers(lse, chunk)
        query_grad, key_grad, value_grad = _gradients(_blocks(heads, chunk), results, _bias(heads, chunk), *settings)
        pytorch.scatter_add(grads.query, chunk.queries, query_grad.float())
        grads.add_seen(grads.key, grads.more_keys, chunk, key_grad)
        grads.add_seen(grads.value, grads.more_values, chunk, value_grad)


def _whole_mask(heads: PartHeads) -> int | None:
    """Torch's name for the part's mask, if it has one and every query and key takes part."""
    if not isinstance(heads.pattern, CutBand) or (band := heads.pattern.band).left < UNBOUNDED:
        return None
    queries, keys = heads.length, heads.key.shape[2]
    if band.right == UNBOUNDED or (band.aligns_last and queries == 1):
        return _NO_MASK
    uses_all = queries <= keys if band.aligns_last else queries >= keys
    if band.right == 0 and uses_all and not heads.pattern.dropped_keys:
        return _CAUSAL_FROM_LAST if band.aligns_last else _CAUSAL_FROM_FIRST
    return None


def _whole(heads: PartHeads) -> tuple[Tensor, Tensor, Tensor]:
    """As one block."""
    key, value = (heads.for_query_heads(each)[:, :, None] for each in (heads.key, heads.value))
    return heads.query[:, :, None], key, value


def _blocks(heads: PartHeads, chunk: Chunk) -> tuple[Tensor, Tensor, Tensor]:
    seen = functools.partial(heads.seen, chunk=chunk, dtype=heads.query.dtype)
    queries = gather(heads.query, chunk.queries, heads.query.dtype)
    return queries, seen(heads.key, heads.more_keys), seen(heads.value, heads.more_values)


def _bias(heads: PartHeads, chunk: Chunk) -> Tensor:
    """[batch * heads, blocks, queries, keys], of which only what differs is stored."""
    blocks, queries = chunk.queries.shape
    in_window = chunk.keys.shape[1]
    keys = in_window + (0 if heads.more_keys is None else heads.more_keys.shape[2])
    bias = heads.query.new_zeros(*chunk.visible.shape[:-1], keys + -keys % _VECTOR)
    bias[..., :in_window].masked_fill_(~chunk.visible, -torch.inf)
    return bias.expand(heads.batch, heads.heads, blocks, queries, -1).flatten(0, 1)[..., :keys]


def _as_samples(blocks: Tensor) -> Tensor:
    """[batch, heads, blocks, tokens, dim] as torch's [samples, tokens, heads, dim], aligned. Blocks are its heads."""
    return blocks.flatten(0, 1).transpose(1, 2).clone(memory_format=torch.contiguous_format)


def _as_blocks(samples: Tensor, like: Tensor) -> Tensor:
    return samples.transpose(1, 2).unflatten(0, like.shape[:2])


def _bias_and_kind(mask: Tensor | int) -> tuple[Tensor | None, int]:
    return (mask, _NO_MASK) if isinstance(mask, Tensor) else (None, mask)


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | int, scale: float) -> tuple[Tensor, Tensor]:
    (bias, kind), inputs, not_packed = _bias_and_kind(mask), map(_as_samples, (query, key, value)), [None] * 4
    out, lse, *_ = internals.efficient_attention(*inputs, bias, *not_packed, 0.0, kind, True, scale=scale)
    return _as_blocks(out, query), lse[..., : query.shape[3], None].unflatten(0, query.shape[:2])


def _gradients(
    inputs: Sequence[Tensor], results: Sequence[Tensor], mask: Tensor | int, scale: float, splits: int | None
) -> list[Tensor]:
    (query, key, value), (out, out_grad, lse) = inputs, results
    (bias, kind), queries, no_seed = _bias_and_kind(mask), query.shape[3], torch.zeros((), dtype=torch.int64)
    padded = pad(lse[..., 0].flatten(0, 1), (0, -queries % _LSE_ROWS), value=torch.inf)
    lse = padded.clone(memory_format=torch.contiguous_format)
    tensors = *map(_as_samples, (out_grad, query, key, value)), bias, _as_samples(out)
    lengths, no_dropout = (None, None, queries, key.shape[3]), (0.0, no_seed, no_seed)
    *grads, _ = internals.efficient_attention_backward(
        *tensors, *lengths, lse, *no_dropout, kind, False, scale=scale, num_splits_key=splits
    )
    return [_as_blocks(grad, query) for grad in grads]
