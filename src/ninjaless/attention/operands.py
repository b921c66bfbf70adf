"""Tensors of [batch, *tokens, heads, dim], as the arguments by which kernels address them."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ninjaless.attention.kernels.rows import Rows, Triple
from ninjaless.attention.tiling import Widths, padded_width
from ninjaless.runtime.arguments import (
    Constant,
    Integer,
    Operand,
    Pointer,
    TensorMap,
    need_wide_offsets,
)

ABSENT = Rows._make([None] * len(Rows._fields))


class Addressing:
    """Describes one launch's operands. Offsets take 64 bits only if one of them needs that."""

    def __init__(self, *operands: Operand | None) -> None:
        self._wide = need_wide_offsets(operands)

    def rows(self, operand: Operand) -> Rows:
        *strides, channel = operand.live_strides
        adjoining = channel == 1
        alignment = operand.row_alignment if adjoining else 1
        width = operand.shape[-1]
        channel_stride = Constant(1) if adjoining else Integer(channel, wide=self._wide)
        return Rows(*self._located(operand, strides, alignment), channel_stride, *_widths(width))

    def scalars(self, operand: Operand) -> Rows:
        """A tensor of [batch, *tokens, heads]."""
        return Rows(*self._located(operand, operand.live_strides, 1), Constant(0), *_widths(1))

    def slots(self, operand: Operand) -> Rows:
        """A tensor of [batch, *tokens, heads, keys of a window]. Kernels never hold a whole row of it."""
        *strides, slot = operand.live_strides
        slot_stride = Constant(1) if slot == 1 and not self._wide else Integer(slot, wide=self._wide)
        return Rows(*self._located(operand, strides, 1), slot_stride, *_widths(1))

    def bias(self, operand: Operand | None) -> Rows:
        if operand is None:
            return ABSENT
        head, *offsets = operand.live_strides
        return Rows(*self._located(operand, (0, *offsets, head), 1), Constant(0), *_widths(1))

    def _located(self, operand: Operand, strides: Any, alignment: int) -> tuple[Any, Any, Any, Any]:
        batch, *tokens, head = (Integer(stride, alignment, self._wide) for stride in strides)
        return Pointer(operand, alignment), batch, Triple(*[Constant(0)] * (3 - len(tokens)), *tokens), head


def _widths(width: int) -> tuple[Constant, Constant]:
    return Constant(width), Constant(padded_width(width))


def widths(key: Operand | Tensor, value: Operand | Tensor) -> Widths:
    return Widths(padded_width(key.shape[-1]), padded_width(value.shape[-1]), key.dtype.itemsize)


def mapped(operand: Operand, box: tuple[int, int, int], length: int | None = None) -> Any:
    """The operand for TMA. Past `length` on its last token axis, it reads as zeros."""
    from ninjaless.attention.kernels.hopper import Mapped

    batch, *tokens, heads, width = operand.shape
    *strides, head_stride, _ = operand.live_strides
    padding = 3 - len(tokens)
    shape = batch, *[1] * padding, *tokens[:-1], length or tokens[-1], (heads - 1) * head_stride + width
    layout = strides[0], *[0] * padding, *strides[1:], 1
    return Mapped(TensorMap(operand, shape, layout, (1, *box, width)), head_stride)
