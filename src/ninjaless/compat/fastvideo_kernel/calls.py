"""fastvideo-kernel's attention functions, with its argument names."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from ninjaless import attention
from ninjaless.compat.st_attn import attend

BLOCK = 64
VOLUMES = 64, 128, 256
BlockSize = int | Sequence[int]


def sliding_tile_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window_size: Sequence[Sequence[int]],
    text_length: int,
    has_text: bool = True,
    seq_shape: str = "30x48x80",
) -> Tensor:
    return attend(q, k, v, window_size, text_length, has_text, seq_shape)


def video_sparse_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    variable_block_sizes: Tensor,
    q_variable_block_sizes: Tensor,
    topk: int,
    block_size: BlockSize = BLOCK,
    compress_attn_weight: Tensor | None = None,
) -> Tensor:
    volume = _volume(block_size)
    _check_sizes("variable_block_sizes", variable_block_sizes, "k", k, volume)
    _check_sizes("q_variable_block_sizes", q_variable_block_sizes, "q", q, volume)
    return attention.video_sparse_attention(
        q,
        k,
        v,
        topk,
        block_size=volume,
        key_sizes=variable_block_sizes,
        query_sizes=q_variable_block_sizes,
        gate=compress_attn_weight,
    )


def early_video_sparse_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    variable_block_sizes: Tensor,
    topk: int,
    block_size: BlockSize = BLOCK,
    compress_attn_weight: Tensor | None = None,
) -> Tensor:
    """In 0.2.2 and in `vsa`, queries have the keys' sizes."""
    sizes = variable_block_sizes
    return video_sparse_attn(q, k, v, sizes, sizes, topk, block_size, compress_attn_weight)


def video_sparse_attn_bshd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    variable_block_sizes: Tensor,
    q_variable_block_sizes: Tensor,
    topk: int,
    block_size: BlockSize = BLOCK,
    compress_attn_weight: Tensor | None = None,
) -> Tensor:
    q, k, v = _heads_first(q, k, v)
    gate = None if compress_attn_weight is None else compress_attn_weight.transpose(1, 2)
    out = video_sparse_attn(q, k, v, variable_block_sizes, q_variable_block_sizes, topk, block_size, gate)
    return out.transpose(1, 2).contiguous()


def block_sparse_attn(
    q: Tensor, k: Tensor, v: Tensor, block_map: Tensor, variable_block_sizes: Tensor
) -> tuple[Tensor, Tensor]:
    return _by_map(q, k, v, block_map, variable_block_sizes, BLOCK)


def block_sparse_attn_from_indices(
    q: Tensor, k: Tensor, v: Tensor, q2k_idx: Tensor, q2k_num: Tensor, variable_block_sizes: Tensor
) -> tuple[Tensor, Tensor]:
    return _with_aux(q, k, v, q2k_idx, q2k_num, variable_block_sizes, BLOCK)


def block_sparse_attn_128(
    q: Tensor, k: Tensor, v: Tensor, logical_block_map_128: Tensor, logical_variable_block_sizes_128: Tensor
) -> tuple[Tensor, Tensor]:
    return _by_map(q, k, v, logical_block_map_128, logical_variable_block_sizes_128, 128)


def block_sparse_attn_256(
    q: Tensor, k: Tensor, v: Tensor, logical_block_map_256: Tensor, logical_variable_block_sizes_256: Tensor
) -> tuple[Tensor, Tensor]:
    return _by_map(q, k, v, logical_block_map_256, logical_variable_block_sizes_256, 256)


def block_sparse_attn_128_bshd(
    q: Tensor, k: Tensor, v: Tensor, logical_block_map_128: Tensor, logical_variable_block_sizes_128: Tensor
) -> tuple[Tensor, Tensor]:
    out, aux = _by_map(*_heads_first(q, k, v), logical_block_map_128, logical_variable_block_sizes_128, 128)
    return out.transpose(1, 2).contiguous(), aux


def block_sparse_attn_256_bshd(
    q: Tensor, k: Tensor, v: Tensor, logical_block_map_256: Tensor, logical_variable_block_sizes_256: Tensor
) -> tuple[Tensor, Tensor]:
    out, aux = _by_map(*_heads_first(q, k, v), logical_block_map_256, logical_variable_block_sizes_256, 256)
    return out.transpose(1, 2).contiguous(), aux


class SparseLinearAttention:
    """The sparse half of SLA. In fastvideo-kernel it is an autograd function."""

    @staticmethod
    def apply(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        k_block_id: Tensor,  # the same choice as `lut`, as a map
        lut: Tensor,
        topk: int,
        BLOCK_M: int,
        BLOCK_N: int,
        qk_scale: float | None = None,
    ) -> Tensor:
        if lut.shape[-1] != topk:
            raise ValueError(f"topk is {topk}, but lut lists {lut.shape[-1]} blocks to a row; pass lut.shape[-1]")
        return attention.block_sparse_attention(q, k, v, lut, block_size=(BLOCK_M, BLOCK_N), scale=qk_scale)


def _by_map(q: Tensor, k: Tensor, v: Tensor, block_map: Tensor, sizes: Tensor, block: int) -> tuple[Tensor, Tensor]:
    return _with_aux(q, k, v, batched_map(block_map), None, sizes, block)


def _with_aux(
    q: Tensor, k: Tensor, v: Tensor, blocks: Tensor, counts: Tensor | None, sizes: Tensor, block: int
) -> tuple[Tensor, Tensor]:
    """The second result is what upstream's Triton kernel gives: the lse in base 2, with no gradient."""
    _check_sizes("variable_block_sizes", sizes, "k", k, block)
    out, lse = attention.block_sparse_attention(
        q, k, v, blocks, counts=counts, block_size=block, key_sizes=sizes, return_lse=True
    )
    return out, lse.detach() / math.log(2)


def batched_map(block_map: Tensor) -> Tensor:
    if block_map.ndim not in (3, 4):
        raise ValueError(
            f"block_map has shape {tuple(block_map.shape)}; give [batch, heads, query blocks, key blocks], "
            "with or without the batch"
        )
    return (block_map if block_map.ndim == 4 else block_map[None]).bool()


def _heads_first(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


def _volume(block_size: BlockSize) -> int:
    """Upstream cubes any int, so that its own default of 64 cannot work. Here that is the volume."""
    if isinstance(block_size, int):
        return block_size if block_size in VOLUMES else block_size**3
    if not isinstance(block_size, Sequence) or len(block_size) != 3:
        raise ValueError(f"block_size is {block_size!r}; give a tile's three extents, such as (4, 4, 4)")
    return block_size[0] * block_size[1] * block_size[2]


def _check_sizes(name: str, sizes: Tensor, owner: str, tokens: Tensor, block: int) -> None:
    if not isinstance(sizes, Tensor):
        raise ValueError(
            f"{name} is {sizes!r}; give a tensor of each block's real tokens. "
            "A program that passes topk here was written for fastvideo-kernel==0.2.2"
        )
    if tokens.ndim == 4 and (sizes.ndim != 1 or sizes.shape[0] * block != tokens.shape[2]):
        raise ValueError(
            f"{name} has shape {tuple(sizes.shape)}, and {owner} has {tokens.shape[2]} tokens; "
            f"pad each block to {block} tokens, and give one size for each"
        )
