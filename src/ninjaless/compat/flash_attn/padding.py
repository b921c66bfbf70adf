"""`flash_attn.bert_padding`: between a padded batch and its tokens laid end to end."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """[batch, seqlen, ...], with the tokens at their flat `indices` and zeros elsewhere."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).view(batch, seqlen, *hidden_states.shape[1:])


def unpad_input(hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None) -> tuple[Any, ...]:
    """The tokens of either mask, their flat indices, cu_seqlens, the longest length, and `attention_mask`'s lengths."""
    kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    return *unpad_input_2_6(hidden_states, kept), attention_mask.sum(-1, dtype=torch.int32)


def unpad_input_2_6(hidden_states: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    """The mask's tokens, their flat indices, cu_seqlens and the longest length."""
    return _unpadded(hidden_states, "attention_mask", attention_mask, attention_mask.sum(-1))


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Each row of the mask lists the lengths of the sequences in that sample, and then zeros."""
    lengths = attention_mask_in_length
    kept = torch.arange(lengths.shape[-1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _unpadded(hidden_states, "attention_mask_in_length", kept, lengths[lengths != 0])


def _unpadded(hidden_states: Tensor, name: str, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    if hidden_states.dim() < 2 or kept.numel() != hidden_states.shape[0] * hidden_states.shape[1]:
        raise ValueError(
            f"{name} has shape {list(kept.shape)} and hidden_states has {list(hidden_states.shape)}; "
            "both must start with [batch, tokens]"
        )
    indices = kept.flatten().nonzero().squeeze(1)
    offsets = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    longest = int(lengths.max()) if lengths.numel() else 0
    return index_first_axis(hidden_states.flatten(0, 1), indices), indices, offsets, longest


def samples_of_rows(offsets: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """Each packed row's number, and its sample's: -1 before the first offset, and the batch size from the last on."""
    rows = torch.arange(total, device=offsets.device)
    return rows, torch.searchsorted(offsets.long().contiguous(), rows, right=True) - 1
