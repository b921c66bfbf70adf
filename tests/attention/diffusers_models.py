"""Tiny diffusers transformers and pipelines with random weights, and their stock selves under an explicit mask."""

import contextlib
import math
from typing import NamedTuple
from unittest import mock

import diffusers
import torch
from torch.nn import functional

from tests.attention import reference

HEADS, LAYERS, WORDS, PROMPTS = 2, 2, 7, (7, 3)
NAMES = "wan", "hunyuan", "cogvideox", "ltx", "flux"
TEXT = {
    "wan": (0, 0),
    "hunyuan": (0, WORDS),
    "cogvideox": (WORDS, 0),
    "ltx": (0, 0),
    "flux": (WORDS, 0),
}  # (before, after)


def transformer(name, dim=16, **options):
    torch.manual_seed(0)
    shared = {"num_attention_heads": HEADS, "attention_head_dim": dim, "in_channels": 4, "out_channels": 4}
    stacks, rope = {"num_layers": 1, "num_single_layers": 1}, (dim // 4, dim * 3 // 8, dim * 3 // 8)
    kind, own = {
        "wan": ("WanTransformer3DModel", {"num_layers": LAYERS, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16}),
        "hunyuan": (
            "HunyuanVideoTransformer3DModel",
            {**stacks, "num_refiner_layers": 1, "text_embed_dim": 8, "pooled_projection_dim": 8, "rope_axes_dim": rope},
        ),
        "cogvideox": (
            "CogVideoXTransformer3DModel",
            {"num_layers": LAYERS, "text_embed_dim": 8, "time_embed_dim": 8, "use_rotary_positional_embeddings": True},
        ),
        "ltx": (
            "LTXVideoTransformer3DModel",
            {"num_layers": LAYERS, "cross_attention_dim": HEADS * dim, "caption_channels": 8},
        ),
        "flux": (
            "FluxTransformer2DModel",
            {**stacks, "joint_attention_dim": 8, "pooled_projection_dim": 8, "axes_dims_rope": rope},
        ),
    }[name]
    model = getattr(diffusers, kind)(**shared | own | options).eval()
    with torch.no_grad():  # so that attention is a large part of the output
        for key, parameter in model.named_parameters():
            if key.endswith("to_v.weight"):
                parameter *= 8
    return model


def inputs(name, grid, device="cpu", dtype=torch.float32, timestep=500.0):
    """A batch of two, whose prompts have different lengths."""
    (t, h, w), generator = grid, torch.Generator().manual_seed(1)

    def noise(*shape):
        return torch.randn(2, *shape, generator=generator).to(device, dtype)

    is_word = (torch.arange(WORDS) < torch.tensor(PROMPTS)[:, None]).to(device)
    time = torch.full((2,), timestep, device=device)
    shared = {"encoder_hidden_states": noise(WORDS, 8) * is_word[..., None], "timestep": time}
    if name == "wan":
        return shared | {"hidden_states": noise(4, t, 2 * h, 2 * w)}
    if name == "hunyuan":
        more = {"encoder_attention_mask": is_word, "pooled_projections": noise(8), "guidance": time}
        return shared | more | {"hidden_states": noise(4, t, 2 * h, 2 * w)}
    if name == "cogvideox":
        return shared | {"hidden_states": noise(t, 4, 2 * h, 2 * w)}
    if name == "ltx":
        more = {"encoder_attention_mask": is_word, "num_frames": t, "height": h, "width": w}
        return shared | more | {"hidden_states": noise(t * h * w, 4)}
    ids = {"img_ids": points(grid).to(device, dtype), "txt_ids": torch.zeros(WORDS, 3, device=device, dtype=dtype)}
    return shared | ids | {"hidden_states": noise(h * w, 4), "pooled_projections": noise(8), "timestep": time / 1000}


def points(grid):
    return torch.cartesian_prod(*map(torch.arange, grid))


class Tiles(NamedTuple):
    window: tuple
    tile: tuple

    def mask(self, grid):
        """[heads or 1, queries, keys], in row-major order."""
        tiles, masks = points(grid) // torch.tensor(self.tile), []
        for window in self.window if isinstance(self.window, list) else [self.window]:
            last, radius = tiles.amax(0), torch.tensor(window) // 2
            first = (tiles - radius).minimum(last - 2 * radius).clamp(min=0)[:, None]
            masks.append(((tiles >= first) & (tiles <= first + 2 * radius)).all(-1))
        return torch.stack(masks)


class Neighborhoods(NamedTuple):
    kernel_size: tuple
    stride: tuple = (1, 1, 1)

    def mask(self, grid):
        return reference.neighborhood_mask(grid, self.kernel_size, self.stride, (1,) * 3, (False,) * 3)[None]


@contextlib.contextmanager
def masked(grid, text, patterns):
    """Each call of SDPA on all the tokens takes the next of `patterns`, or is dense for None. All must be used."""
    stock, left = functional.scaled_dot_product_attention, list(patterns)

    def attend(query, key, value, attn_mask=None, *rest, **options):
        if query.shape[-2] == key.shape[-2] == math.prod(grid) + sum(text) and (pattern := left.pop(0)):
            mask = functional.pad(pattern.mask(grid), text * 2, value=True).to(query.device)[None]
            attn_mask = mask if attn_mask is None else mask & attn_mask
        return stock(query, key, value, attn_mask, *rest, **options)

    with mock.patch.object(functional, "scaled_dot_product_attention", attend):
        yield
    assert not left


def pipeline(name):
    """Returns it, and a function that samples latents on a grid, with guidance where the pipeline has it."""
    small = {"in_channels": 3, "out_channels": 3, "latent_channels": 4, "layers_per_block": 1}
    parts = {"text_encoder": None, "tokenizer": None, "scheduler": diffusers.FlowMatchEulerDiscreteScheduler()}
    second = {"text_encoder_2": None, "tokenizer_2": None}
    if name == "wan":
        vae = diffusers.AutoencoderKLWan(base_dim=3, z_dim=4, dim_mult=[1] * 4, num_res_blocks=1)
        scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
        pipe = diffusers.WanPipeline(**parts | {"scheduler": scheduler}, vae=vae, transformer=transformer(name))
    elif name == "hunyuan":
        pipe = diffusers.HunyuanVideoPipeline(**parts, **second, vae=None, transformer=transformer(name))
    elif name == "cogvideox":
        vae = diffusers.AutoencoderKLCogVideoX(**small, block_out_channels=(4,) * 4, norm_num_groups=2)
        parts["scheduler"] = diffusers.CogVideoXDDIMScheduler()
        pipe = diffusers.CogVideoXPipeline(**parts, vae=vae, transformer=transformer(name))
    elif name == "ltx":
        pipe = diffusers.LTXPipeline(**parts, vae=None, transformer=transformer(name))
    else:
        pipe = diffusers.FluxPipeline(**parts, **second, vae=None, transformer=transformer(name))
    pipe.set_progress_bar_config(disable=True)

    def sample(grid, steps):
        given, (t, h, w) = inputs(name, grid), grid
        words, pixels = given["encoder_hidden_states"], 32 if name == "ltx" else 16
        options = {"prompt_embeds": words, "height": h * pixels, "width": w * pixels}
        if name != "flux":
            options["num_frames"] = (t - 1) * (8 if name == "ltx" else 4) + 1
        if name in ("wan", "cogvideox", "ltx"):
            options["negative_prompt_embeds"] = -words
        else:
            options["pooled_prompt_embeds"] = given["pooled_projections"]
        if name in ("hunyuan", "ltx"):
            options["prompt_attention_mask"] = given["encoder_attention_mask"]
        if name == "ltx":
            options["negative_prompt_attention_mask"] = given["encoder_attention_mask"].flip(0)
        generator = torch.Generator().manual_seed(2)
        return pipe(**options, num_inference_steps=steps, generator=generator, output_type="latent")[0]

    return pipe, sample
