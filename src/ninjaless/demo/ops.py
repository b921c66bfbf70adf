"""Run every op on this machine, check it and time it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

import ninjaless
from ninjaless import sparse
from ninjaless.attention import to_tile_order
from ninjaless.attention.patterns.neighborhood import Axis, Neighborhood
from ninjaless.attention.patterns.sliding_tile import SlidingTiles
from ninjaless.bench import attention, attention_peers, jit, quant, quant_peers, scans, timing
from ninjaless.bench.cases import Call, relative_error, times
from ninjaless.quant.backends import pytorch
from ninjaless.quant.formats import Layout
from ninjaless.runtime.device import triton_obstacle

_CHECKED_ROWS = 64
# The five sparse windows of HunyuanVideo's published strategy.
_PUBLISHED_WINDOWS = ((5, 3, 3), (1, 6, 10), (3, 3, 5), (5, 1, 10), (5, 6, 1))


@dataclass(frozen=True)
class Outcome:
    name: str
    path: str
    reason: str
    error: float
    tolerance: float
    milliseconds: float
    plain_milliseconds: float


def _outcome(name: str, ours: Call, plain: Call, actual: Tensor, expected: Tensor) -> Outcome:
    durations = [timing.milliseconds(call, actual.device) for call in (ours, plain)]
    tolerance = max(2 * torch.finfo(actual.dtype).eps, 1e-5)
    return Outcome(name, *ninjaless.which_path(ours), relative_error(actual.cpu(), expected), tolerance, *durations)


def _has_fast_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and not triton_obstacle(device)


def dtype_for(device: torch.device) -> torch.dtype:
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if _has_fast_kernels(device) else torch.float16  # Turing has no bfloat16


def _inputs(shape: tuple[int, ...], device: torch.device) -> list[Tensor]:
    return attention.random_inputs(shape, device, dtype_for(device))


def _spread_rows(length: int) -> Tensor:
    return torch.linspace(0, length - 1, _CHECKED_ROWS).long()


def _exact_rows(inputs: list[Tensor], rows: Tensor, masks: list[Tensor]) -> Tensor:
    """Masked dense attention in float64, for some rows of the last batch item's first heads: one head per mask."""
    q, k, v = (tensor[-1, : len(masks)].cpu().double() for tensor in inputs)
    scores = (q[:, rows] @ k.mT / math.sqrt(q.shape[-1])).masked_fill(~torch.stack(masks), -torch.inf)
    return scores.softmax(-1) @ v


def _sliding_tiles(device: torch.device) -> Outcome:
    if _has_fast_kernels(device):
        pattern, heads, dim = attention.HUNYUAN, attention.HUNYUAN_HEADS, attention.HUNYUAN_DIM
    else:
        pattern, heads, dim = SlidingTiles((10, 24, 40), (2, 4, 4), (), text_length=64), 5, 64
    pattern = pattern._replace(windows=(_PUBLISHED_WINDOWS * heads)[:heads])
    length = pattern.video_length + pattern.text_length
    inputs = _inputs((1, heads, length, dim), device)
    ours = functools.partial(attention.sliding_tiles(pattern), *inputs)

    rows = _spread_rows(length)
    token = to_tile_order(torch.arange(length), pattern.canvas, pattern.tile, dim=0)
    is_text = (token[rows, None] >= pattern.video_length) | (token >= pattern.video_length)
    places = [attention_peers.coordinates(index, list(pattern.canvas)) for index in (token[rows, None], token)]
    masks = [is_text | attention_peers.sees(pattern.as_neighborhood(w).axes, *places) for w in _PUBLISHED_WINDOWS]
    name = f"sliding tiles {times(pattern.canvas)}, {heads} heads"
    plain = functools.partial(attention_peers.dense, *inputs)
    return _outcome(name, ours, plain, ours()[-1, : len(masks), rows], _exact_rows(inputs, rows, masks))


def _neighborhood(shape: tuple[int, ...], kernel: tuple[int, ...], device: torch.device) -> Outcome:
    pattern = Neighborhood(tuple(map(Axis, shape[1:-2], kernel)))
    inputs = _inputs(shape, device)
    ours = functools.partial(attention.neighborhood(pattern), *inputs)

    flat = [attention_peers.heads_first(tensor).contiguous() for tensor in inputs]
    tokens, rows = torch.arange(flat[0].shape[2]), _spread_rows(flat[0].shape[2])
    places = [attention_peers.coordinates(index, list(shape[1:-2])) for index in (rows[:, None], tokens)]
    expected = _exact_rows(flat, rows, [attention_peers.sees(pattern.axes, *places)])
    name = f"neighborhood {times(shape[1:-2])}, kernel {times(kernel)}"
    plain = functools.partial(attention_peers.dense, *flat)
    return _outcome(name, ours, plain, attention_peers.heads_first(ours())[-1, :1, rows], expected)


def _quantized(weights: str, rows: int, device: torch.device) -> Outcome:
    side, dtype = 8192 if device.type == "cuda" else 2048, dtype_for(device)
    layer, x = quant.layer_of(weights, None, (side, side), device, dtype), torch.randn(rows, side).to(device, dtype)
    channels = slice(0, _CHECKED_ROWS)
    weight = pytorch.dequantize(layer.encoded, Layout.of(layer.encoded, *layer.matrix), channels)
    expected = x.cpu().double() @ weight.cpu().double().T + layer.bias[channels].cpu()
    ours, plain = functools.partial(layer, x), functools.partial(quant_peers.dense(layer), x)
    return _outcome(f"{weights} linear {side}x{side}, batch {rows}", ours, plain, ours()[:, channels], expected)


def _sparse(device: torch.device) -> Outcome:
    (size, channels), dtype = (0.1, 64) if _has_fast_kernels(device) else (0.3, 32), dtype_for(device)
    points = scans.simulated_sweep().to(device)
    cells = sparse.voxelize(points, points, size)[0].coordinates
    x = sparse.SparseTensor(torch.randn(len(cells), channels).to(device, dtype), cells - cells.amin(0))
    layer = sparse.Conv3d(channels, channels, bias=False).to(device, dtype).requires_grad_(False)

    grid, weight, rows = (
        torch.nn.functional.pad(x.dense(), (1,) * 6),
        layer.weight.permute(4, 3, 0, 1, 2),
        _spread_rows(len(cells)),
    )
    windows = [grid[0, :, i : i + 3, j : j + 3, k : k + 3] for _, i, j, k in x.coordinates[rows].tolist()]
    expected = torch.stack(windows).flatten(1).cpu().double() @ weight.flatten(1).cpu().double().T
    name = f"sparse convolution, {len(cells)} voxels"
    return _outcome(name, lambda: layer(x), lambda: torch.conv3d(grid, weight), layer(x).features[rows], expected)


def _own_kernel(language: str, load: Callable[[], jit.Saxpy], device: torch.device) -> Outcome | str:
    try:
        saxpy = load()
    except (RuntimeError, OSError) as obstacle:
        return f"{language} is skipped: {obstacle}."
    if device.type != "cuda":
        return f"{language} compiles here; running it needs an NVIDIA GPU."
    x, y = torch.randn(2, 2**25, device=device)
    expected = (2 * x.double() + y).cpu()
    saxpy(x, y)
    error = relative_error(y.cpu(), expected)
    durations = [timing.milliseconds(call, device) for call in (lambda: saxpy(x, y), lambda: y.add_(x, alpha=2))]
    return Outcome(f"your own kernel, in {language}", "nvrtc", "", error, 1e-6, *durations)


def demonstrations(device: torch.device) -> Iterator[Callable[[], Outcome | str]]:
    """Real sizes where the kernels run, and small ones elsewhere. A step that cannot run here returns a sentence."""
    large = _has_fast_kernels(device)
    yield functools.partial(_sliding_tiles, device)
    yield functools.partial(_neighborhood, (8 if large else 1, 128, 128, 4, 64), (7, 7), device)
    video = ((1, 30, 48, 80, 8, 128), (18, 24, 24)) if large else ((1, 12, 32, 32, 2, 64), (5, 7, 7))
    yield functools.partial(_neighborhood, *video, device)
    yield functools.partial(_quantized, "int4", 1, device)
    yield functools.partial(_quantized, "float8", 32, device)
    yield functools.partial(_sparse, device)
    yield functools.partial(_own_kernel, "CUDA C++", jit.cuda_saxpy, device)
    yield functools.partial(_own_kernel, "Slang", jit.slang_saxpy, device)
