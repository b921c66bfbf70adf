"""The tuples that plans build and the kernels take. Each field holds what `runtime.arguments` calls a leaf on the host.

The annotations say what a kernel finds there. Nothing here imports Triton, so that planning needs none.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from ninjaless.runtime.arguments import Divisor, Integer

if TYPE_CHECKING:
    import triton.language as tl

    from ninjaless.runtime.plans import Operand

RAGGED_LENGTH = 2**30
WIDEST_ROUNDED = 128  # head dim
SCALE_COPIES = 8  # of a slot's key scale, to fill the narrowest row that TMA swizzles


class Table(NamedTuple):
    """A small tensor of one or two axes, such as lengths, by its strides."""

    data: tl.tensor
    row: tl.tensor
    column: tl.tensor


class Dropout(NamedTuple):
    seed: tl.tensor  # two numbers
    stride: tl.tensor
    threshold: tl.tensor  # as in `attention.dropout`
    gain: tl.tensor


NO_TABLE, NO_DROPOUT = Table(None, None, None), Dropout(None, None, None, None)


def table(operand: Operand | None, by_column: bool = False) -> Table:
    """A tensor of one axis is one column, or `by_column` one row that stands for all."""
    if operand is None:
        return NO_TABLE
    strides = operand.live_strides
    padded = strides if len(strides) == 2 else [0, *strides] if by_column else [*strides, 0]
    return Table(operand.pointer(), *[Integer(stride, wide=operand.span >= 2**31) for stride in padded])


class Walk(NamedTuple):
    """Which keys a block's queries see; or, if `inverse`, which queries see a block's keys."""

    locate: (
        tl.constexpr
    )  # (walk, program) -> a block: its `batch`, `head` and `steps`, and whatever else the walk needs
    own: tl.constexpr  # (walk, block, warpgroup, rows) -> the Box of tokens that a warpgroup owns
    row_bounds: tl.constexpr  # (walk, block, warpgroup, rows) -> whatever `mask` needs to know of those tokens
    start: tl.constexpr  # (walk, block) -> a cursor
    advance: tl.constexpr  # (walk, block, cursor) -> the next cursor
    visited: tl.constexpr  # (walk, block, cursor, columns) -> the Box at the cursor
    is_seen: tl.constexpr  # (walk, bounds, cursor) -> false if this warpgroup may skip the box
    mask: tl.constexpr  # (walk, bounds, cursor, columns, scores) -> the scores, with minus infinity for hidden pairs
    pattern: tl.tuple  # the arguments that only these functions read
    dropout: Dropout
    inverse: tl.constexpr
    block_m: tl.constexpr  # as in `Config`
    block_n: tl.constexpr
    warpgroups: tl.constexpr
    stages: tl.constexpr
    registers: tl.constexpr
    is_aligned: tl.constexpr
    panel_width: tl.constexpr
    trims_panels: tl.constexpr


class Triple(NamedTuple):
    """One of anything for each token axis. With fewer axes the leading ones are constants, which compile to nothing."""

    t: Any
    y: Any
    x: Any


class Rows(NamedTuple):
    """A tensor of [batch, t, y, x, head, channel], by its strides."""

    data: tl.tensor
    batch: tl.tensor
    tokens: Triple
    head: tl.tensor
    channel: tl.tensor
    width: tl.constexpr
    padded_width: tl.constexpr


class Mapped(NamedTuple):
    """A tensor as TMA sees it: [batch, t, y, x, head and channel]. TMA has five axes, so the last does for two.

    TMA reads zeros past the end of an axis, and a ragged tensor's samples end sooner. So its y and x are made
    `RAGGED_LENGTH` long, and each box is moved until its sample ends where they do. The other two axes make up for
    that: the first, now a fine one, adds where the sample really ends, and t takes away the two lengths, by wrapping
    the address around 2 ** 64. The descriptor itself cannot start early, since TMA touches its address.
    """

    descriptor: tl.tensor
    head: tl.tensor  # stride
    is_ragged: tl.constexpr
    batch: tl.tensor  # if so, the other strides, in steps of the first axis
    tokens: tl.tuple
    quarter: tl.tensor = None  # for a quarter of a box's tokens and 64 channels: TMA takes as long over zeros as keys


class Queue(NamedTuple):
    """The work of a persistent kernel: a thread block starts on its own program, and then takes the next one free."""

    taken: tl.tensor  # a counter that starts at 0; None if there is a thread block for each program
    programs: tl.tensor


class Scale(NamedTuple):
    """The softmax is of 2 ** (exponent * (early * q.k + bias)). A softcap takes the tanh of `early * q.k`."""

    is_capped: tl.constexpr
    early: tl.tensor  # None unless there is a bias, a cap or a scale that is not positive: it costs a multiplication
    exponent: tl.tensor
    whole: tl.tensor  # as the user gave it


class Keys(NamedTuple):
    """Each is `Rows`, or `Mapped` where TMA reads it."""

    key: tl.tuple
    value: tl.tuple


class AdditionalKeys(NamedTuple):
    """Keys that every query sees."""

    key: tl.tuple
    value: tl.tuple
    length: tl.tensor
    lengths: Table  # of each sample, if they differ
    present: tl.constexpr


class Queries(NamedTuple):
    """What the backward pass knows of each query."""

    query: tl.tuple
    out_grad: tl.tuple
    lse: Rows
    delta: Rows


class Slots(NamedTuple):
    """A grid of boxes that covers one head's keys. The 8-bit copies hold box after box, each in a slot."""

    across: Divisor  # boxes along x
    down: Divisor  # along y
    count: tl.tensor
    first: tl.tensor  # additional keys have a grid of their own, whose slots follow the others'
    per_head: tl.tensor  # of both grids
    heads: Divisor
    frames: tl.constexpr  # a box's extents
    height: tl.constexpr
    width: tl.constexpr


class Copies(NamedTuple):
    """Keys and values in 8 bits; `kernels/eight_bit.py` has the formats. Each is a pointer, or a TMA descriptor."""

    key_codes: tl.tensor  # [slots, tokens, key_width]
    value_codes: tl.tensor  # [slots, value_width, tokens]
    key_scales: tl.tensor  # [slots, SCALE_COPIES]
    channels: tl.tensor  # [batch, key heads, 3, WIDEST_ROUNDED]: the keys' means, their units, and the values' units
    key_width: tl.constexpr
    value_width: tl.constexpr


class Splits(NamedTuple):
    """All queries in storage order, cut into equal parts as in split-K."""

    block_m: tl.constexpr
    block_n: tl.constexpr
    is_ragged: tl.constexpr
    heads: Divisor
    key_blocks: Divisor
    splits: Divisor
    split_length: tl.tensor
    length: tl.tensor
    height: Divisor
    width: Divisor
