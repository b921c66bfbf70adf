"""A backend builds kernel maps, and multiplies along them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from ninjaless.runtime import device
from ninjaless.sparse.backends.portable import PORTABLE
from ninjaless.sparse.backends.pytorch import PYTORCH
from ninjaless.sparse.maps.sorted_index import SortedIndex
from ninjaless.sparse.maps.tables import Pairs, Table


class Backend(Protocol):
    path: str

    def obstacle(self, where: torch.device, dtype: torch.dtype | None) -> str | None:
        """Why it cannot take this call, or None."""

    def index(self, coordinates: Tensor) -> SortedIndex:
        """What finds rows by their coordinates."""

    def convolution(
        self, x: Tensor, weight: Tensor, table: Table, weight_transposed: bool, taps_flipped: bool
    ) -> Callable[[Tensor, Tensor, Tensor | None, Table], Tensor]:
        """A function of x, weight, bias and table, for any that differ from these only in their rows.

        `weight` is `[*taps, in_channels, out_channels]`, once the two flags have been applied to it.
        """

    def weight_gradient(
        self, x: Tensor, out_grad: Tensor, pairs: Pairs, dtype: torch.dtype, taps_inside: bool
    ) -> Callable[[Tensor, Tensor, Pairs], Tensor]:
        """Likewise a function of x, out_grad and pairs. The taps are its result's first axis, or its middle one."""


BACKENDS: tuple[Backend, ...] = PORTABLE, PYTORCH


def backend_for(where: torch.device, dtype: torch.dtype | None = None) -> Backend:
    return device.choose(BACKENDS, where, where, dtype)
