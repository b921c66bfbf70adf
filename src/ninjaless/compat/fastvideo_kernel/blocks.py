"""fastvideo-kernel's helpers for pooling blocks, choosing among them, and turning maps into lists."""

from __future__ import annotations

import torch
from torch import Tensor

from ninjaless.attention import choosing
from ninjaless.compat.fastvideo_kernel.calls import batched_map


def map_to_index(block_map: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's blocks in ascending order, followed by -1; and how many there are."""
    return choosing.marked(batched_map(block_map))


def topk_index_to_map(index: Tensor, num_kv_blocks: int, transpose_map: bool = False) -> Tensor:
    """`transpose_map` changes the strides, not the shape."""
    places = index.long().where((index >= 0) & (index < num_kv_blocks), num_kv_blocks)
    with_spare = index.new_zeros(*index.shape[:-1], num_kv_blocks + 1, dtype=torch.bool)
    block_map = with_spare.scatter_(-1, places, True)[..., :-1]
    return block_map.mT.contiguous().mT if transpose_map else block_map.contiguous()


def fused_block_mean(x: Tensor, variable_block_sizes: Tensor, block_elements: int) -> Tensor:
    sums = x.unflatten(2, (-1, block_elements)).sum(3, dtype=torch.promote_types(x.dtype, torch.float32))
    return (sums / variable_block_sizes[:, None]).to(x.dtype)


def fused_topk_mask(scores: Tensor, topk: int) -> Tensor:
    """Ties go to the lowest index."""
    return topk_index_to_map(scores.argsort(descending=True, stable=True)[..., :topk], scores.shape[-1])
