"""Whole models with random weights, beside what their users would run otherwise. All compute in bfloat16."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ninjaless import quant
from ninjaless.attention import neighborhood_attention
from ninjaless.attention.patterns.neighborhood import Axis, Neighborhood
from ninjaless.bench import attention, attention_peers, quant_peers, timing
from ninjaless.bench.attention_peers import Attention
from ninjaless.bench.cases import Call, Case, ModelTrial, Peer

Conversion = Callable[[nn.Module], Any]
_CACHED_TOKENS = 1024


class DiffusionBlock(nn.Module):
    """The single-stream block of FLUX and HunyuanVideo, without its modulation and rotary embedding."""

    def __init__(self, attend: Attention, **where: Any) -> None:
        super().__init__()
        self.attend, self.qkv, self.up = attend, nn.Linear(3072, 9216, **where), nn.Linear(3072, 12288, **where)
        self.down = nn.Linear(15360, 3072, **where)

    def forward(self, x: Tensor) -> Tensor:
        normed = functional.layer_norm(x, (3072,))
        q, k, v = self.qkv(normed).unflatten(-1, (3, 24, 128)).transpose(1, 3).unbind(2)
        mixed = self.attend(functional.rms_norm(q, (128,)), functional.rms_norm(k, (128,)), v)
        return x + self.down(torch.cat([mixed.transpose(1, 2).flatten(2), functional.gelu(self.up(normed))], -1))


class DinatBlock(nn.Module):
    def __init__(self, attend: Callable[..., Tensor], width: int, dilation: int) -> None:
        super().__init__()
        self.attend, self.dilation, self.bias = attend, dilation, nn.Parameter(torch.randn(width // 32, 13, 13) / 50)
        self.qkv, self.proj = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.GELU(), nn.Linear(3 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, 32)).unbind(-3)
        x = x + self.proj(self.attend(q, k, v, 7, dilation=self.dilation, bias=self.bias).flatten(-2))
        return x + self.mlp(x)


class Halving(nn.Conv2d):
    """On channels last."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.movedim(-1, 1)).movedim(1, -1)


def _dinat_tiny(attend: Callable[..., Tensor]) -> nn.Module:
    layers: list[nn.Module] = [Halving(3, 32, 3, 2, 1)]
    for width, depth, dilation in ((64, 3, 8), (128, 4, 4), (256, 18, 2), (512, 5, 1)):
        layers.append(Halving(width // 2, width, 3, 2, 1))
        layers += [DinatBlock(attend, width, dilation if index % 2 else 1) for index in range(depth)]
    return nn.Sequential(*layers)


def _masked_dense(q: Tensor, k: Tensor, v: Tensor, kernel: int, dilation: int, bias: Tensor) -> Tensor:
    entries = _bias_entries(q.shape[1], kernel, dilation, q.device)
    mask = functional.embedding(entries, functional.pad(bias.flatten(1), (0, 1), value=-torch.inf).T).movedim(-1, 0)
    image, (q, k, v) = q.shape[1:3], map(attention_peers.heads_first, (q, k, v))
    out = functional.scaled_dot_product_attention(q, k, v, mask.to(q.dtype).contiguous()[None])
    return out.transpose(1, 2).unflatten(1, image)


@functools.cache
def _bias_entries(side: int, kernel: int, dilation: int, device: torch.device) -> Tensor:
    """For each pair of tokens; the entry after the last is for those that are hidden."""
    y, x = places = attention_peers.coordinates(torch.arange(side * side, device=device), [side, side])
    pattern = Neighborhood((Axis(side, kernel, dilation=dilation),) * 2)
    down, across = ((each - each[:, None]) // dilation + kernel - 1 for each in places)
    seen = attention_peers.sees(pattern.axes, [y[:, None], x[:, None]], places)
    return (down * (2 * kernel - 1) + across).where(seen, (2 * kernel - 1) ** 2).int()


class LlamaLayer(nn.Module):
    """Of Llama 3 8B, for one new token, without its rotary embedding."""

    cache: Tensor

    def __init__(self, **where: Any) -> None:
        super().__init__()
        linear: Any = functools.partial(nn.Linear, bias=False, **where)
        self.q, self.k, self.v, self.o = (linear(4096, width) for width in (4096, 1024, 1024, 4096))
        self.gate, self.up, self.down = linear(4096, 14336), linear(4096, 14336), linear(14336, 4096)
        self.register_buffer("cache", torch.randn(2, 1, 8, _CACHED_TOKENS, 128, **where))

    def forward(self, x: Tensor) -> Tensor:
        normed = functional.rms_norm(x, (4096,))
        q, k, v = self.q(normed), self.k(normed), self.v(normed)
        self.cache[:, :, :, -1] = torch.stack([k, v]).view(2, 1, 8, 128)
        mixed = functional.scaled_dot_product_attention(
            q.view(1, 32, 1, 128), self.cache[0], self.cache[1], enable_gqa=True
        )
        x = x + self.o(mixed.view(1, 4096))
        normed = functional.rms_norm(x, (4096,))
        gate, up = self.gate(normed), self.up(normed)
        return x + self.down(functional.silu(gate) * up)


def _inference(model: nn.Module, convert: Conversion, x: Tensor) -> Call:
    convert(model.requires_grad_(False))
    return torch.no_grad()(lambda: model(x))


def _block(attend: Callable[[], Attention], convert: Conversion, tokens: int, device: torch.device) -> Call:
    where: dict[str, Any] = {"device": device, "dtype": torch.bfloat16}
    return _inference(DiffusionBlock(attend(), **where), convert, torch.randn(1, tokens, 3072, **where))


def _hunyuan(device: torch.device) -> ModelTrial:
    pattern = attention.HUNYUAN

    def version(attend: Callable[[], Attention]) -> Callable[[], Call]:
        return functools.partial(_block, attend, id, pattern.video_length + pattern.text_length, device)

    peers = {
        "fastvideo-kernel": Peer(version(lambda: attention_peers.fastvideo(pattern, 24))),
        "dense SDPA": Peer(version(lambda: attention_peers.dense), same_result=False),
    }
    return ModelTrial(version(lambda: attention.sliding_tiles(pattern)), peers)


def _flux(weights: str, activations: str | None, device: torch.device) -> ModelTrial:
    def version(convert: Conversion) -> Callable[[], Call]:
        return functools.partial(_block, lambda: attention_peers.dense, convert, 4608, device)

    peers = {"dense": Peer(version(id)), "optimum-quanto, int8": Peer(version(quant_peers.quanto_int8))}
    return ModelTrial(version(lambda model: quant.quantize(model, weights, activations)), peers)


def _dinat(device: torch.device) -> ModelTrial:
    def version(attend: Callable[..., Tensor]) -> Call:
        model, images = _dinat_tiny(attend).to(device), torch.randn(128, 224, 224, 3, device=device)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)

        def step() -> Tensor:
            with torch.autocast(device.type, torch.bfloat16):
                out = model(images)
            out.float().square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            return out

        return step

    return ModelTrial(lambda: version(neighborhood_attention), {"masked SDPA": Peer(lambda: version(_masked_dense))})


def _llama(in_graph: bool, device: torch.device) -> ModelTrial:
    def version(convert: Conversion) -> Call:
        where: dict[str, Any] = {"device": device, "dtype": torch.bfloat16}
        layers = nn.Sequential(*(LlamaLayer(**where) for _ in range(32)))
        model = nn.Sequential(layers, nn.Linear(4096, 128256, bias=False, **where))
        call = _inference(model, lambda _: convert(layers), torch.randn(1, 4096, **where))
        return timing.captured(call) if in_graph else call

    conversions: dict[str, Conversion] = {"dense": id, "tinygemm": quant_peers.on_tinygemm}
    peers = {name: Peer(functools.partial(version, convert)) for name, convert in conversions.items()}
    return ModelTrial(functools.partial(version, quant.quantize), peers)


def cases() -> list[Case]:
    llama = "one token through a Llama 3 8B with int4 layers and a bfloat16 head, after 1024"
    flux = "a FLUX single-stream block on 4608 tokens"
    return [
        Case("hunyuan-block", "a HunyuanVideo single-stream block, with sta-hunyuan's attention", _hunyuan),
        Case("dinat-step", "a training step of DiNAT-Tiny under autocast, on 128 images of 224x224", _dinat),
        Case("llama-eager", llama, functools.partial(_llama, False)),
        Case("llama-graph", f"{llama}, in a CUDA graph", functools.partial(_llama, True)),
        Case("flux-int8", f"{flux}, with int8 weights", functools.partial(_flux, "int8", None)),
        Case(
            "flux-w8a8", "the same, with float8 weights and activations", functools.partial(_flux, "float8", "float8")
        ),
    ]
