"""The benchmark cases of 8-bit attention, beside our exact kernels. The inputs are bfloat16, and rounding is timed."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from ninjaless import attention as native
from ninjaless.attention.patterns.sliding_tile import SlidingTiles
from ninjaless.bench import attention, attention_peers, dense, video_sparse
from ninjaless.bench.attention import HUNYUAN, HUNYUAN_HEADS, random_inputs
from ninjaless.bench.cases import Case, Peer, Trial, times

Function = Callable[..., Any]
_WAN = SlidingTiles(canvas=(21, 45, 80), tile=(6, 8, 8), windows=((3, 3, 5),), text_length=0)
_DENSE = {
    "dense-long": ((1, 32768, 24, 128), False),
    "dense-flux": ((1, 4608, 24, 128), False),
    "dense-narrow": ((2, 17776, 30, 64), False),
    "dense-causal": ((1, 16384, 32, 128), True),
}


def _trial(ours: Function, inputs: Sequence[Tensor], keys_seen: int, peers: dict[str, Callable[[], Function]]) -> Trial:
    def peer(make: Callable[[], Function]) -> Peer:
        return Peer(lambda: functools.partial(make(), *inputs))

    others = {name: peer(make) for name, make in ({"exact": lambda: ours} | peers).items()}
    moved, operations = (len(inputs) + 1) * inputs[0].nbytes, 4 * inputs[0].numel() * keys_seen
    return Trial(functools.partial(ours, *inputs, precision="8bit"), moved, operations, others, bits=8)


def _sageattention(is_causal: bool) -> Function:
    function = importlib.import_module("sageattention").sageattn
    if function.__module__.startswith("ninjaless"):
        raise RuntimeError("it is ninjaless's stand-in")
    return functools.partial(function, tensor_layout="NHD", is_causal=is_causal)


def _dense(shape: Sequence[int], is_causal: bool, device: torch.device) -> Trial:
    peers = {
        "cuDNN": lambda: dense.sdpa(SDPBackend.CUDNN_ATTENTION, is_causal),
        "sageattention": lambda: _sageattention(is_causal),  # last, since its first release changes k
    }
    ours = functools.partial(native.dense_attention, is_causal=is_causal)
    return _trial(ours, random_inputs(shape, device), shape[1] // (1 + is_causal), peers)


def _tiles(pattern: SlidingTiles, heads: int, device: torch.device) -> Trial:
    inputs = random_inputs((1, heads, pattern.key_count, 128), device)
    peers = {"fastvideo-kernel": lambda: attention_peers.fastvideo(pattern, heads)} if pattern == HUNYUAN else {}
    return _trial(attention.sliding_tiles(pattern), inputs, pattern.volume + 2 * pattern.text_length, peers)


def _neighborhood(shape: Sequence[int], kernel: Sequence[int], stride: Sequence[int], device: torch.device) -> Trial:
    ours = functools.partial(native.neighborhood_attention, kernel_size=kernel, stride=stride)
    return _trial(ours, random_inputs(shape, device), math.prod(kernel), {})


def _video_sparse(grid: Sequence[int], heads: int, top_k: int, device: torch.device) -> Trial:
    inputs, sizes = video_sparse.padded_inputs(grid, heads, device)
    attend = functools.partial(native.video_sparse_attention, top_k=top_k, key_sizes=sizes, query_sizes=sizes)
    peers = {"fastvideo-kernel": lambda: video_sparse.fastvideo(sizes, top_k, is_paired=False)}
    keys_seen = top_k * inputs[0].shape[2] // len(sizes)  # with the padding
    return _trial(lambda *each, **more: attend(*each[:3], gate=each[3], **more), inputs, keys_seen, peers)


def cases() -> list[Case]:
    found = [
        ("sta-hunyuan", "as `sta-hunyuan`", functools.partial(_tiles, HUNYUAN, HUNYUAN_HEADS)),
        ("sta-wan", "canvas 21x45x80, 40 heads of 128, window 3x3x5 tiles", functools.partial(_tiles, _WAN, 40)),
    ]
    for name in ("na3d-strided", "na3d-sliding"):
        found.append((name, f"as `{name}`", functools.partial(_neighborhood, *attention.NEIGHBORHOODS[name])))
    for name, (_, grid, heads, top_k) in video_sparse.PRESETS.items():
        found.append((name, f"as `{name}`", functools.partial(_video_sparse, grid, heads, top_k)))
    for name, (shape, is_causal) in _DENSE.items():
        found.append((name, times(shape) + ", causal" * is_causal, functools.partial(_dense, shape, is_causal)))
    return [Case(f"8bit-{name}", about, build) for name, about, build in found]
