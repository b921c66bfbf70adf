"""The tensors of one attention call. Heads come last: [batch, *tokens, heads, dim]."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor


class Inputs(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None = None
    additional_keys: Tensor | None = None
    additional_values: Tensor | None = None


class Outcome(NamedTuple):
    """The forward pass's results, and the gradients that came back for them."""

    out: Tensor
    lse: Tensor
    out_grad: Tensor
    lse_grad: Tensor | None


class Buffers(NamedTuple):
    """All that a kernel may read or write: tensors in a call, and operands in its plan."""

    query: Any
    key: Any
    value: Any
    bias: Any
    additional_keys: Any
    additional_values: Any
    out: Any
    lse: Any
    out_grad: Any = None
    lse_grad: Any = None
    delta: Any = None
    query_grad: Any = None
    key_grad: Any = None  # one for each query head, of the window's keys or of the additional ones
    value_grad: Any = None
    bias_tiles: Any = None

    @property
    def is_plain(self) -> bool:
        return self.bias is None and self.additional_keys is None
