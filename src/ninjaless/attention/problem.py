"""The tensors of one attention call, as every path takes them."""

from __future__ import annotations

from typing import NamedTuple

import torch


class Inputs(NamedTuple):
    """Heads come last: [batch, *tokens, heads, dim]."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    bias: torch.Tensor | None = None
    additional_keys: torch.Tensor | None = None
    additional_values: torch.Tensor | None = None
