"""The tuples that plans build and the kernels take. Each field holds what `runtime.arguments` calls a leaf on the host.

The annotations say what a kernel finds there. Nothing here imports Triton, so that planning needs none.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from ninjaless.runtime.arguments import Divisor

if TYPE_CHECKING:
    import triton.language as tl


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
    inverse: tl.constexpr
    block_m: tl.constexpr  # as in `Config`
    block_n: tl.constexpr
    warpgroups: tl.constexpr
    stages: tl.constexpr
    pattern: tl.tuple  # the arguments that only these functions read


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
    """A tensor as TMA sees it: [batch, t, y, x, head and channel]. TMA has five axes, so the last does for two."""

    descriptor: tl.tensor
    head: tl.tensor  # stride


class Scale(NamedTuple):
    """The softmax is of 2 ** (exponent * (early * q.k + bias))."""

    early: tl.tensor  # None unless there is a bias or the scale is not positive: it costs a multiplication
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
    present: tl.constexpr


class Queries(NamedTuple):
    """What the backward pass knows of each query."""

    query: tl.tuple
    out_grad: tl.tuple
    lse: Rows
    delta: Rows


class Splits(NamedTuple):
    """All queries in storage order, cut into equal parts as in split-K."""

    block_m: tl.constexpr
    block_n: tl.constexpr
    heads: Divisor
    key_blocks: Divisor
    splits: Divisor
    split_length: tl.tensor
    length: tl.tensor
    height: Divisor
    width: Divisor
