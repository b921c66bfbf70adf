"""The diffusers transformers that are served: where each keeps its self-attention, its grid and its text."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ninjaless.attention.patterns import Extents
from ninjaless.attention.tile_order import DEFAULT_TILE

Arguments = Mapping[str, Any]  # of the transformer's forward, by name


class Layout(NamedTuple):
    """The tokens of self-attention: a grid in row-major order, with any text before or after it."""

    grid: Extents
    text: int = 0
    text_is_first: bool = False
    masks_text: bool = False  # each sample's mask hides a tail of the text, which is then last

    @property
    def length(self) -> int:
        return math.prod(self.grid) + self.text

    @property
    def video_rows(self) -> slice:
        return slice(self.text, None) if self.text_is_first else slice(math.prod(self.grid))

    @property
    def text_rows(self) -> slice:
        return slice(self.text) if self.text_is_first else slice(math.prod(self.grid), None)


class Model(NamedTuple):
    layout: Callable[[Any, Arguments], Layout]  # from the transformer's config and arguments
    stacks: tuple[str, ...]  # its lists of blocks, in the order in which they run
    attention: str  # a block's self-attention
    tile: Extents = DEFAULT_TILE
    is_image: bool = False

    def layers(self, transformer: nn.Module) -> list[nn.Module]:
        return [getattr(block, self.attention) for stack in self.stacks for block in getattr(transformer, stack)]


def _wan(config: Any, arguments: Arguments) -> Layout:
    (frames, height, width), (t, y, x) = arguments["hidden_states"].shape[2:], config.patch_size
    return Layout((frames // t, height // y, width // x))


def _hunyuan(config: Any, arguments: Arguments) -> Layout:
    (frames, height, width), side = arguments["hidden_states"].shape[2:], config.patch_size
    grid = frames // config.patch_size_t, height // side, width // side
    return Layout(grid, arguments["encoder_hidden_states"].shape[1], masks_text=True)


def _cogvideox(config: Any, arguments: Arguments) -> Layout:
    (_, frames, _, height, width), side = arguments["hidden_states"].shape, config.patch_size
    grid = frames // (config.patch_size_t or 1), height // side, width // side
    return Layout(grid, arguments["encoder_hidden_states"].shape[1], text_is_first=True)


def _ltx(config: Any, arguments: Arguments) -> Layout:
    if (coordinates := arguments.get("video_coords")) is not None:
        return Layout(_grid_of("video_coords", coordinates, "conditions after the first frame"))
    grid: Any = arguments.get("num_frames"), arguments.get("height"), arguments.get("width")
    tokens = arguments["hidden_states"].shape[1]
    if any(side is None for side in grid) or math.prod(grid) != tokens:
        raise ValueError(
            f"num_frames, height and width are {grid} but hidden_states has {tokens} tokens; give the latent grid"
        )
    return Layout(grid)


def _flux(config: Any, arguments: Arguments) -> Layout:
    if (ids := arguments.get("img_ids")) is None:
        raise ValueError("img_ids is None; give each image token's (0, row, column)")
    # The model reads only the first sample's.
    grid = _grid_of("img_ids", (ids[0] if ids.dim() == 3 else ids).T[None], "reference images")
    if grid[0] != 1:
        raise ValueError(_no_grid("img_ids", ids.shape[-2], "reference images"))
    return Layout(grid, arguments["encoder_hidden_states"].shape[1], text_is_first=True)


def _grid_of(name: str, coordinates: Tensor, extras: str) -> Extents:
    """The grid whose points, in row-major order, are each sample's of `coordinates`: [batch, 3, tokens]."""
    points = coordinates.detach().cpu().double()
    t, y, x = (len(axis.unique()) for axis in points[0])
    for sample in points:
        axes = [axis.unique() for axis in sample]
        is_whole = [len(axis) for axis in axes] == [t, y, x] and t * y * x == sample.shape[1]
        if not (is_whole and torch.equal(torch.cartesian_prod(*axes).T, sample)):
            raise ValueError(_no_grid(name, sample.shape[1], extras))
    return t, y, x


def _no_grid(name: str, tokens: int, extras: str) -> str:
    return (
        f"{name} does not place its {tokens} tokens on one grid in row-major order, so they have no windows; leave out "
        f"any {extras}, or call disable_sparse_attention(transformer)"
    )


_TWO_STACKS = "transformer_blocks", "single_transformer_blocks"
MODELS = {
    "WanTransformer3DModel": Model(_wan, ("blocks",), "attn1"),
    "HunyuanVideoTransformer3DModel": Model(_hunyuan, _TWO_STACKS, "attn"),
    "CogVideoXTransformer3DModel": Model(_cogvideox, ("transformer_blocks",), "attn1"),
    "LTXVideoTransformer3DModel": Model(_ltx, ("transformer_blocks",), "attn1"),
    "FluxTransformer2DModel": Model(_flux, _TWO_STACKS, "attn", tile=(1, 16, 16), is_image=True),
}


def recognize(transformer: object) -> tuple[nn.Module, Model]:
    """The transformer, out of any `torch.compile` wrapper, and its entry."""
    module: Any = getattr(transformer, "_orig_mod", transformer)
    # A subclass with a forward of its own may order its tokens in any way.
    owner = next((each for each in type(module).__mro__ if "forward" in vars(each)), object)
    if owner.__name__ in MODELS and owner.__module__.startswith("diffusers."):
        return module, MODELS[owner.__name__]
    remedy = "its .transformer" if hasattr(module, "transformer") else f"one of diffusers' {', '.join(MODELS)}"
    raise ValueError(f"transformer is a {type(module).__name__}, whose token layout is unknown; give {remedy}")
