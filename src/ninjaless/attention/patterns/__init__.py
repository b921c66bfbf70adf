"""A pattern says who sees whom. A new one is a file here, its walk in `kernels/walks`, and a public function."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ninjaless.attention.buffers import Buffers
from ninjaless.attention.kernels.arguments import NO_DROPOUT, NO_TABLE, Dropout, Table

if TYPE_CHECKING:
    from torch import Tensor

    from ninjaless.attention.patterns.chunks import Budget, Chunk

Extents = tuple[int, int, int]  # along t, y and x
EIGHT_BIT_PATHS = "hopper-8bit", "triton-8bit"
SMALL_WINDOW = 512  # keys; below it a block's time goes to loading and masking, not to products


class Config(NamedTuple):
    """The shape of a thread block's work."""

    block_m: int  # own tokens: of each warpgroup on Hopper, and of the whole block elsewhere
    block_n: int  # tokens visited at a step
    warps: int
    stages: int
    warpgroups: int = 1
    registers: int | None = None  # a cap, per thread
    is_aligned: bool = False  # visited boxes start at multiples of their extents, as the 8-bit copies need
    uses_tma: bool = False  # so every side of a box is a power of two
    panel_width: int = 0  # if not 0, each warp has whole rows of scores; see `kernels/portable/panels.py`
    trims_panels: bool = False  # a head's second panel may be narrower than its first


class WalkPlan(NamedTuple):
    functions: Sequence[object]  # in the order of `kernels.arguments.Walk`
    arguments: tuple[object, ...]  # which they find as `walk.pattern`
    programs: int
    own_box: Extents
    visited_box: Extents
    dropout: Dropout = NO_DROPOUT
    additional_lengths: Table = NO_TABLE  # how many of each sample's additional keys are not padding
    has_short_boxes: bool = False  # many visited boxes are mostly padding
    has_lookups: bool = False  # a visited box's address comes from a table


class Chunked(Protocol):
    def chunks(self, buffers: Buffers, budget: Budget) -> Iterator[Chunk]:
        """Small dense problems that cover each query once."""


class Part(NamedTuple):
    """For the PyTorch path: the samples, tokens and heads that share a pattern, as indices into the tensors."""

    pattern: Chunked
    queries: tuple[Any, ...] = ()
    keys: tuple[Any, ...] = ()
    additional: tuple[Any, ...] = ()


class Pattern(Hashable, Protocol):
    """It holds settings and sizes. Any tensors of its own come as `Buffers.pattern_tensors`.

    Queries and keys may differ in number. A query that sees no key gets zeros, and an lse of minus infinity.
    """

    @property
    def volume(self) -> int:
        """The most keys that a query sees, apart from those that all see."""

    @property
    def key_count(self) -> int | None:
        """Keys past this many are padding, which may hold anything. None if there is no such number."""

    @property
    def is_ragged(self) -> bool:
        """Whether lengths lie on the device, so that padding may follow the end of any box."""

    @property
    def paths(self) -> tuple[str, ...]:
        """The kernels' paths that suit it, fastest first."""

    def obstacle(self, path: str) -> str | None:
        """Why that path's kernels cannot walk it, or None."""

    def pairs(self, buffers: Buffers) -> int:
        """How many pairs of a query and a key meet in all samples and heads, at most."""

    def clear(self, buffers: Buffers) -> None:
        """Before a pass of the kernels, fill whichever results its walks do not write in full.

        In the forward pass the buffers have the op's own layout.
        """

    def parts(self, buffers: Buffers) -> Iterable[Part]:
        """No two share a query, and one that is in none sees no key. This may read the pattern's tensors."""

    def scores_per_token(self, config: Config, inverse: bool) -> float:
        """How many a kernel would compute for each own token, hidden ones included."""

    def walk(self, config: Config, buffers: Buffers, inverse: bool) -> WalkPlan:
        """For the kernels. Blocks own queries and visit keys, or the other way round if `inverse`."""


class RoundablePattern(Pattern, Protocol):
    """One whose op takes `precision="8bit"`. Its walk obeys `Config.is_aligned`."""

    def visited_box(self, config: Config) -> Extents:
        """As the forward pass's `WalkPlan` will have it."""

    def real_keys(self, buffers: Buffers) -> tuple[Tensor | None, Tensor | None]:
        """Which keys, and which additional keys, are not padding: bools [batch or 1, *tokens], or None for all."""
