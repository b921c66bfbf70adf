"""The benchmark cases of video sparse attention, at Wan 2.1's sizes and beside fastvideo-kernel. All bfloat16."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ninjaless import attention as native
from ninjaless.bench.attention_peers import fastvideo_ops
from ninjaless.bench.cases import Call, Case, Peer, Trial, times
from ninjaless.compat.fastvideo_kernel import tiles

Gated = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of q, k, v and the gate
_BLOCK, _DIM = math.prod(tiles.TILE), 128
PRESETS = {  # the grid of tokens, heads, and the blocks that each sees
    "vsa-480p": ("Wan 1.3B", (21, 30, 52), 12, 125),
    "vsa-720p": ("Wan 14B", (21, 45, 80), 40, 144),
}


def _kernels() -> Any:
    return importlib.import_module("fastvideo_kernel.block_sparse_attn")


class _FasterKernels(torch.autograd.Function):
    """fastvideo-kernel's CUDA forward pass with its Triton backward pass, a pairing that it does not offer."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, block_map: Tensor, sizes: Tensor) -> tuple[Tensor, None]:
        lists = _kernels()._map_to_index(block_map)
        out, aux = _kernels().block_sparse_attn_sm90(q, k, v, *lists, sizes)
        ctx.save_for_backward(q, k, v, out, aux, *lists, sizes)
        return out, None

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor, _: None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        q, k, v, out, aux, *blocks = ctx.saved_tensors
        lse = aux[..., 0] / (-math.sqrt(q.shape[-1]) * math.log(2))  # CUDA saves -sqrt(dim) ln; Triton wants log2
        return *_kernels().block_sparse_attn_backward_triton(out_grad, q, k, v, out, lse, *blocks), None, None


def fastvideo(sizes: Tensor, top_k: int, is_paired: bool) -> Gated:
    ops = fastvideo_ops()

    def stock(q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> Tensor:
        return ops.video_sparse_attn(q, k, v, sizes, sizes, top_k, tiles.TILE, gate)

    if is_paired and _kernels()._is_sm90() and all(_kernels()._get_sm90_ops()):  # elsewhere it has only Triton
        return mock.patch.object(ops, "block_sparse_attn", _FasterKernels.apply)(stock)
    return stock


def _pass_of(attention: Gated, inputs: Sequence[Tensor], is_training: bool) -> Call:
    if not is_training:
        return lambda: attention(*inputs)
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    return lambda: torch.autograd.grad(attention(*leaves), leaves, inputs[2])[0]


def padded_inputs(grid: Sequence[int], heads: int, device: torch.device) -> tuple[list[Tensor], Tensor]:
    """q, k, v and the gate; and the blocks' sizes."""
    sizes = tiles.build_vsa_metadata(grid, device=device)["variable_block_sizes"]
    is_real = (torch.arange(_BLOCK, device=device) < sizes[:, None]).view(-1, 1)
    inputs = [
        torch.randn(1, heads, len(is_real), _DIM, dtype=torch.bfloat16, device=device) * is_real for _ in range(4)
    ]
    return inputs, sizes


def _trial(grid: Sequence[int], heads: int, top_k: int, is_training: bool, device: torch.device) -> Trial:
    inputs, sizes = padded_inputs(grid, heads, device)

    def ours(q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> Tensor:
        return native.video_sparse_attention(q, k, v, top_k, key_sizes=sizes, query_sizes=sizes, gate=gate)

    def peer(is_paired: bool) -> Peer:
        return Peer(lambda: _pass_of(fastvideo(sizes, top_k, is_paired), inputs, is_training))

    peers = {"fastvideo-kernel": peer(is_paired=is_training)}
    if is_training:
        peers["fastvideo-kernel, as shipped"] = peer(is_paired=False)
    products, tensors = (7, 15) if is_training else (2, 5)
    operations = 2 * products * inputs[0].numel() * top_k * _BLOCK  # with the padding
    return Trial(_pass_of(ours, inputs, is_training), tensors * inputs[0].nbytes, operations, peers)


def cases() -> list[Case]:
    return [
        Case(
            name + "-train" * is_training,
            f"{model}: {times(grid)}, {heads} heads of {_DIM}, the best {top_k} blocks, gated"
            + "; forward and backward" * is_training,
            functools.partial(_trial, grid, heads, top_k, is_training),
        )
        for name, (model, grid, heads, top_k) in PRESETS.items()
        for is_training in (False, True)
    ]
