"""The tensors of one attention call, by name."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

Buffer: TypeAlias = Any  # a Tensor in a call, an Operand in its plan, and None where the call has no such tensor


class Buffers(NamedTuple):
    """All that a backend may read or write. It sees them with heads last: [batch, *tokens, heads, dim]."""

    query: Buffer
    key: Buffer
    value: Buffer
    bias: Buffer = None
    additional_keys: Buffer = None
    additional_values: Buffer = None
    out: Buffer = None
    lse: Buffer = None
    out_grad: Buffer = None
    lse_grad: Buffer = None
    query_grad: Buffer = None
    key_grad: Buffer = None
    value_grad: Buffer = None
    bias_grad: Buffer = None
    additional_keys_grad: Buffer = None
    additional_values_grad: Buffer = None
    delta: Buffer = None
    lse_copy: Buffer = None  # these four serve `kernels/portable/query_sums.py`
    extremes: Buffer = None
    bounds: Buffer = None
    query_sums: Buffer = None
    taken: Buffer = None  # as in `kernels.arguments.Queue`
    key_codes: Buffer = None  # these four are `kernels.arguments.Copies`
    value_codes: Buffer = None
    key_scales: Buffer = None
    channels: Buffer = None
    pattern_tensors: Buffer = ()  # a tuple of them, such as lengths or lists of blocks; they get no gradient


INPUTS = Buffers._fields[: Buffers._fields.index("out")]
GRADIENTS = tuple(f"{name}_grad" for name in INPUTS)
