"""diffusers' own models with random weights, sparse beside their stock selves. All compute in bfloat16."""

from __future__ import annotations

import functools
import importlib.util
from typing import Any

import torch

from ninjaless.bench.cases import Call, Case, ModelTrial, Peer, times

_GRID = 21, 45, 80  # 81 frames of 720x1280
_WINDOW = 3, 3, 5


def _wan_block(is_sparse: bool, device: torch.device) -> Call:
    from ninjaless.attention.diffusers import enable_sliding_tile_attention

    # The defaults are the 14B model's. The call passes through the whole transformer, whose hook finds the grid.
    with device:
        model = importlib.import_module("diffusers").WanTransformer3DModel(num_layers=1)
    model.bfloat16().eval().requires_grad_(False)
    model.rope.float()  # as from_pretrained leaves it
    if is_sparse:
        enable_sliding_tile_attention(model, _WINDOW)
    where: dict[str, Any] = {"device": device, "dtype": torch.bfloat16}
    frames, height, width = _GRID
    latents, text = torch.randn(1, 16, frames, 2 * height, 2 * width, **where), torch.randn(1, 512, 4096, **where)
    timestep = torch.full((1,), 500, device=device)
    return torch.no_grad()(lambda: model(latents, timestep, text).sample)


def _wan(device: torch.device) -> ModelTrial:
    peers = {"dense SDPA": Peer(functools.partial(_wan_block, False, device), same_result=False)}
    return ModelTrial(functools.partial(_wan_block, True, device), peers)


def cases() -> list[Case]:
    """None without diffusers."""
    description = (
        f"diffusers' Wan 14B cut to one block, at 720p: {times(_GRID)} tokens, with a window of {times(_WINDOW)} tiles"
    )
    return [Case("wan-block", description, _wan)] if importlib.util.find_spec("diffusers") else []
