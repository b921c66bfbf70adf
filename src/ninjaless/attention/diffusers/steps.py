"""Which denoising step a call belongs to. A transformer is told only the timestep."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ninjaless.attention.patterns import Extents


class StepCounter:
    """A lower timestep is the next step, and the same one is guidance. A higher one, or another grid, is a new run."""

    def __init__(self) -> None:
        self.step, self.time = 0, -math.inf
        self.grid: Extents | None = None
        self.latents: Tensor | None = None

    def count(self, timestep: Tensor | float, latents: Tensor, grid: Extents) -> int:
        timestep = torch.as_tensor(timestep)
        time = float(timestep.detach().max())  # the tokens of a conditioning frame have a lower one
        if time > self.time or grid != self.grid:
            self.step = 0
        elif time < self.time or self._has_moved(latents):
            self.step += 1
        self.time, self.grid = time, grid
        # In 16 bits two steps may have one timestep, and only their latents differ. At step 0 that is a new run.
        is_rounded = timestep.dtype in (torch.float16, torch.bfloat16)
        self.latents = latents.detach().clone() if is_rounded and self.step else None
        return self.step

    def _has_moved(self, latents: Tensor) -> bool:
        return self.latents is not None and not torch.equal(self.latents.to(latents.device), latents)
