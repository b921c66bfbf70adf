"""The attention benchmark cases. All are bfloat16, on random data."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import ninjaless
from ninjaless.attention import neighborhood_attention, read_mask_strategy, sliding_tile_attention
from ninjaless.attention.patterns import Extents
from ninjaless.attention.patterns.neighborhood import Axis, Neighborhood
from ninjaless.attention.patterns.sliding_tile import SlidingTiles
from ninjaless.attention.unfused import neighborhood_scores, neighborhood_sums
from ninjaless.bench import attention_peers as peers
from ninjaless.bench import flex, timing
from ninjaless.bench.attention_peers import Attention
from ninjaless.bench.cases import Arranged, Call, Case, Peer, Trial, on_paths, times

HUNYUAN = SlidingTiles(canvas=(30, 48, 80), tile=(6, 8, 8), windows=((3, 3, 3),), text_length=256)
HUNYUAN_HEADS, HUNYUAN_DIM = 24, 128
_HOST_BOUND_ELEMENTS = 2**26


def random_inputs(shape: Sequence[int], device: torch.device, dtype: torch.dtype = torch.bfloat16) -> list[Tensor]:
    return [torch.randn(tuple(shape), dtype=dtype, device=device) for _ in range(3)]


def sliding_tiles(pattern: SlidingTiles) -> Callable[..., Tensor]:
    window: Any = pattern.windows if len(pattern.windows) > 1 else pattern.windows[0]
    settings: dict[str, Any] = {"canvas": pattern.canvas, "tile": pattern.tile, "text_length": pattern.text_length}
    return functools.partial(sliding_tile_attention, window=window, **settings)


def neighborhood(pattern: Neighborhood) -> Attention:
    function: Any = neighborhood_attention
    return functools.partial(function, **peers.window_of(pattern))


class Workload:
    """A forward pass, or a forward and a backward pass, of any implementation."""

    def __init__(self, training: bool, with_own_paths: bool = True) -> None:
        self.training, self.with_own_paths = training, with_own_paths
        # Matrix products for each visible pair, and tensors of q's size that must be read or written.
        self.products, self.tensors = (7, 12) if training else (2, 4)

    def call(self, attention: Attention, inputs: Sequence[Tensor]) -> Call:
        if not self.training:
            return lambda: attention(*inputs)
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        return lambda: torch.autograd.grad(attention(*leaves), leaves, inputs[2])[0]

    def trial(self, ours: Attention, inputs: list[Tensor], pairs: int, others: dict[str, Peer]) -> Trial:
        call = self.call(ours, inputs)
        if self.with_own_paths:
            others = others | on_paths(call, *["triton"] * (ninjaless.which_path(call).path != "triton"), "torch")
            if self.training and inputs[0].numel() < _HOST_BOUND_ELEMENTS:
                others["no autograd thread"] = Peer(lambda: _on_this_thread(call), is_rival=False)
        return Trial(call, self.tensors * inputs[0].nbytes, 2 * self.products * pairs * inputs[0].shape[-1], others)


def _on_this_thread(call: Call) -> Call:
    """Waking autograd's thread and being woken by it can take longer than a small backward pass."""

    def wrapped() -> Any:
        with torch.autograd.set_multithreading_enabled(False):
            return call()

    return wrapped


def hunyuan_inputs(device: torch.device) -> list[Tensor]:
    return random_inputs((1, HUNYUAN_HEADS, HUNYUAN.video_length + HUNYUAN.text_length, HUNYUAN_DIM), device)


def _hunyuan_pairs(windows: Sequence[Extents]) -> int:
    video, text = HUNYUAN.video_length, HUNYUAN.text_length
    return sum(video * (HUNYUAN.as_neighborhood(window).volume + 2 * text) + text * text for window in windows)


def _sta(work: Workload, device: torch.device) -> Trial:
    inputs = hunyuan_inputs(device)
    others = {
        "fastvideo-kernel": Peer(lambda: work.call(peers.fastvideo(HUNYUAN, HUNYUAN_HEADS), inputs)),
        "FlexAttention": Peer(lambda: work.call(flex.sliding_tiles(HUNYUAN, device), inputs)),
        "dense SDPA": Peer(lambda: work.call(peers.dense, inputs), same_result=False),
    }
    if work.training:
        del others["fastvideo-kernel"]  # it has no backward pass
    return work.trial(sliding_tiles(HUNYUAN), inputs, _hunyuan_pairs(HUNYUAN.windows * HUNYUAN_HEADS), others)


def _sta_step(layers: list[list[Extents]], device: torch.device) -> Trial:
    inputs = hunyuan_inputs(device)

    def each_layer(implementation: Callable[[SlidingTiles], Attention]) -> Call:
        *earlier, last = (implementation(HUNYUAN._replace(windows=tuple(windows))) for windows in layers)

        def call() -> Tensor:
            for attention in earlier:
                attention(*inputs)
            return last(*inputs)

        return call

    pairs = sum(map(_hunyuan_pairs, layers))
    fastvideo = Peer(lambda: each_layer(functools.partial(peers.fastvideo, heads=HUNYUAN_HEADS)))
    moved = 4 * len(layers) * inputs[0].nbytes
    return Trial(each_layer(sliding_tiles), moved, 4 * pairs * HUNYUAN_DIM, {"fastvideo-kernel": fastvideo})


def _best_flex(work: Workload, pattern: Neighborhood, inputs: list[Tensor]) -> Call:
    def on(tiling: flex.Tiling) -> Arranged:
        attention = flex.tuned(tiling.mask(inputs[0].device))
        return Arranged(work.call(attention, list(map(tiling.arranged, inputs))), tiling.restored, str(tiling))

    *others, last = flex.tilings(pattern)
    if not others:
        return on(last)
    elapsed = {tiling: timing.milliseconds(on(tiling), inputs[0].device) for tiling in others}
    elapsed[last] = timing.milliseconds(call := on(last), inputs[0].device)
    best = min(elapsed, key=elapsed.__getitem__)
    return call if best == last else on(best)  # only the last one is still compiled


def neighborhood_trial(work: Workload, shape: tuple[int, ...], pattern: Neighborhood, device: torch.device) -> Trial:
    inputs = random_inputs(shape, device)

    def dense() -> Call:
        return work.call(peers.dense, [peers.heads_first(tensor).contiguous() for tensor in inputs])

    others = {
        "natten": Peer(lambda: work.call(peers.natten(pattern), inputs)),
        "FlexAttention": Peer(functools.partial(_best_flex, work, pattern, inputs)),
        "dense SDPA": Peer(dense, same_result=False),
    }
    pairs = shape[0] * shape[-2] * math.prod(map(_pairs_on, pattern.axes))
    return work.trial(neighborhood(pattern), inputs, pairs, others)


def _pairs_on(axis: Axis) -> int:
    return axis.length * axis.kernel - axis.causal * axis.kernel * (axis.kernel - 1) // 2


def _unfused(shape: tuple[int, ...], kernel: Sequence[int], device: torch.device) -> Trial:
    batch, *lengths, heads, dim = shape
    q, k, v = random_inputs((batch, heads, *lengths, dim), device)
    slots = q.numel() // dim * math.prod(kernel)
    moved = 4 * q.nbytes + 2 * slots * q.itemsize
    return Trial(lambda: neighborhood_sums(neighborhood_scores(q, k, kernel), v, kernel), moved, 4 * slots * dim)


NEIGHBORHOODS = {
    "na3d-strided": ((1, 30, 48, 80, 24, 128), (18, 24, 24), (16, 8, 8)),
    "na3d-sliding": ((1, 30, 48, 80, 24, 128), (18, 24, 24), (1, 1, 1)),
    "na2d-dinat": ((64, 56, 56, 2, 32), (7, 7), (1, 1)),
    "na2d-hdit": ((8, 128, 128, 4, 64), (7, 7), (1, 1)),
}


def cases(mask_strategy: Path | None = None) -> list[Case]:
    hunyuan = "canvas 30x48x80 and 256 text tokens, 24 heads of 128"
    found = []
    for suffix, work in (("", Workload(training=False)), ("-train", Workload(training=True))):
        found.append(Case(f"sta-hunyuan{suffix}", f"{hunyuan}, window 3x3x3 tiles", functools.partial(_sta, work)))
        for name, (shape, kernel, stride) in NEIGHBORHOODS.items():
            about = f"{times(shape)}, kernel {times(kernel)}, stride {times(stride)}"
            pattern = Neighborhood(tuple(map(Axis, shape[1:-2], kernel, stride)))
            found.append(Case(name + suffix, about, functools.partial(neighborhood_trial, work, shape, pattern)))
    for name, (shape, kernel, _) in NEIGHBORHOODS.items():
        if len(kernel) == 2:
            about = f"{times(shape)}, kernel {times(kernel)}; scores, then sums"
            found.append(Case(f"{name}-unfused", about, functools.partial(_unfused, shape, kernel)))
    if mask_strategy:
        layers = read_mask_strategy(mask_strategy)[-1]
        about = f"{hunyuan}; the {len(layers)} layers of the strategy's last step"
        found.append(Case("sta-hunyuan-step", about, functools.partial(_sta_step, layers)))
    return found
