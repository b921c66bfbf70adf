"""A backend computes attention for any pattern that it does not refuse. `ops.BACKENDS` lists them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

from ninjaless.attention.buffers import Buffers
from ninjaless.attention.patterns import Pattern

Fill = Callable[[Buffers], None]  # writes the results of a call into its buffers


class Scoring(NamedTuple):
    """A call's arithmetic."""

    scale: float
    softcap: float = 0.0  # if not 0, each scaled score s becomes softcap * tanh(s / softcap)
    dropout: float = 0.0  # the pattern says which weights
    deterministic: bool = True
    precision: str = "exact"  # or "8bit", where the pattern is a `RoundablePattern`

    @property
    def unit(self) -> float:
        """What a kernel's score of 1 is worth in the softmax, where there is no bias. See `arguments.Scale`."""
        return self.softcap or (self.scale if self.scale > 0 else 1.0)


class Problem(NamedTuple):
    pattern: Pattern
    scoring: Scoring
    # Views a call's buffers, which have the op's own layout. A kernel reads only addresses, so it needs no such views.
    heads_last: Callable[[Buffers], Buffers]


class Backend(Protocol):
    """`sample` is one call's buffers, with heads last and meta tensors for the results. It must not be kept."""

    path: str

    def obstacle(self, problem: Problem, sample: Buffers) -> str | None:
        """Why it cannot take this call, or None."""

    def prepare_forward(self, problem: Problem, sample: Buffers) -> Fill:
        """The result fills `out` and `lse`."""


class TrainingBackend(Backend, Protocol):
    def prepare_backward(self, problem: Problem, sample: Buffers) -> Fill:
        """The result fills each gradient that is not None. The query's never is, and keys and values go together."""
