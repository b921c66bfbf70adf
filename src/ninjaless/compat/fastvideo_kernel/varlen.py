"""Block-sparse attention on packed sequences. They are padded to whole blocks and run as one, with no sync."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ninjaless import attention
from ninjaless.compat.fastvideo_kernel.calls import BLOCK


def block_sparse_attn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_kv: Tensor,
    q2k_idx_list: Sequence[Tensor],
    q2k_num_list: Sequence[Tensor],
    variable_block_sizes_list: Sequence[Tensor],
    q_variable_block_sizes_list: Sequence[Tensor] | None = None,
    block_size: int = BLOCK,
) -> Tensor:
    key_sizes, query_sizes = variable_block_sizes_list, q_variable_block_sizes_list
    if query_sizes is None:
        query_sizes = [counts.new_full(counts.shape[-1:], block_size) for counts in q2k_num_list]
    _check_lengths(
        len(cu_seqlens_q) - 1,
        cu_seqlens_kv=len(cu_seqlens_kv) - 1,
        q2k_idx_list=len(q2k_idx_list),
        q2k_num_list=len(q2k_num_list),
        variable_block_sizes_list=len(key_sizes),
        q_variable_block_sizes_list=len(query_sizes),
    )
    query_rows, key_rows = (
        _rows(q, cu_seqlens_q, query_sizes, block_size),
        _rows(k, cu_seqlens_kv, key_sizes, block_size),
    )
    out = attention.block_sparse_attention(
        _padded(q, query_rows),
        _padded(k, key_rows),
        _padded(v, key_rows),
        _joined_lists(q2k_idx_list, key_sizes),
        counts=torch.cat(list(q2k_num_list), 2),
        block_size=block_size,
        key_sizes=torch.cat(list(key_sizes)).to(k.device),
    )[0].transpose(0, 1)
    return out.new_zeros(len(q) + 1, *out.shape[1:]).index_put((query_rows,), out)[:-1]


def _rows(packed: Tensor, offsets: Tensor, sizes: Sequence[Tensor], block: int) -> Tensor:
    """The packed row that each padded row holds. Padding gets the row after the last."""
    offsets, places, rows = offsets.to(packed.device), torch.arange(block, device=packed.device), []
    for index, each in enumerate(sizes):
        size = each.to(packed.device).clamp(0, block)[:, None]
        row = offsets[index] + size.cumsum(0) - size + places
        rows.append(row.where((places < size) & (row < offsets[index + 1]), len(packed)))
    return torch.cat(rows).flatten().clamp(0, len(packed))


def _padded(packed: Tensor, rows: Tensor) -> Tensor:
    return pad(packed, (0, 0, 0, 0, 0, 1)).index_select(0, rows).transpose(0, 1)[None]


def _joined_lists(lists: Sequence[Tensor], key_sizes: Sequence[Tensor]) -> Tensor:
    """An index outside its own sequence becomes -1, so that it cannot name a neighbour's block."""
    width, first, joined = max(each.shape[-1] for each in lists), 0, []
    for blocks, sizes in zip(lists, key_sizes, strict=True):
        shifted = (blocks + first).where((blocks >= 0) & (blocks < len(sizes)), -1)
        joined.append(pad(shifted, (0, width - blocks.shape[-1]), value=-1))
        first += len(sizes)
    return torch.cat(joined, 2)


def _check_lengths(sequences: int, **lengths: int) -> None:
    if sequences < 1:
        raise ValueError(f"cu_seqlens_q has {sequences + 1} offsets; give 0, and then the end of each sequence")
    for name, length in lengths.items():
        if length != sequences:
            raise ValueError(f"{name} is for {length} sequences, and cu_seqlens_q for {sequences}; make them agree")
