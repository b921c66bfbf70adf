"""A small problem for every kind of kernel, forward and backward, against the PyTorch path in float64 on the CPU."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import ninjaless
from ninjaless import attention, quant, sparse
from ninjaless.attention.unfused import neighborhood_scores, neighborhood_sums
from ninjaless.bench.cases import relative_error

Function = Callable[..., Tensor]
_EIGHT_BIT_ERROR = 0.06
_ROUNDINGS = 2  # times the dtype's epsilon


class Check(NamedTuple):
    name: str
    path: str
    function: Function  # takes tensors of `shapes`, on any device and in any dtype
    shapes: Sequence[Sequence[int]]
    has_gradients: bool = True
    is_8bit: bool = False


class Verdict(NamedTuple):
    name: str
    path: str
    error: float  # the largest of the output's and the gradients'
    tolerance: float


def _qkv(*shape: int) -> list[Sequence[int]]:
    return [shape] * 3


def _window(q: Tensor, k: Tensor, v: Tensor, *more: Tensor, kernel_size: int) -> Tensor:
    named = zip(("additional_keys", "additional_values", "bias"), more, strict=False)
    return attention.neighborhood_attention(q, k, v, kernel_size, return_lse=False, **dict(named))


def _packed(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    offsets = torch.tensor([0, 70, len(q)], device=q.device)
    return attention.dense_attention(q, k, v, query_offsets=offsets, key_offsets=offsets, is_causal=True, **options)


def _blocks(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    lower = torch.ones(1, 1, 4, 4, dtype=torch.bool, device=q.device).tril()
    sizes = torch.tensor([64, 9, 30, 64], device=q.device)
    return attention.block_sparse_attention(q, k, v, lower, key_sizes=sizes, **options)


def _video_sparse(q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> Tensor:
    return attention.video_sparse_attention(q, k, v, top_k=4, gate=gate)  # all blocks: float64 may rank otherwise


def _decoding(q: Tensor, caches: Tensor, new: Tensor) -> Tensor:
    lengths, (keys, values) = torch.tensor([700, 33], device=q.device), caches.clone()
    return attention.cached_attention(q, keys, values, lengths, new_keys=new[0], new_values=new[1])


def _unfused(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return neighborhood_sums(neighborhood_scores(q / 6, k, 5).softmax(-1), v, 5)


def _attention() -> Iterator[Check]:
    tiles = functools.partial(attention.sliding_tile_attention, window=(1, 1, 3), canvas=(6, 8, 28), text_length=20)
    patterns: list[tuple[str, Function, list[Sequence[int]]]] = [
        ("large windows", functools.partial(_window, kernel_size=23), _qkv(1, 30, 33, 1, 64) + [(1, 9, 1, 64)] * 2),
        ("sliding tiles", tiles, _qkv(1, 1, 6 * 8 * 28 + 25, 128)),
        ("packed sequences", _packed, _qkv(1200, 2, 64)),
        ("block-sparse", _blocks, _qkv(1, 2, 256, 128)),
    ]
    for path in ("hopper", "triton"):
        for name, function, shapes in patterns:
            yield Check(name, path, function, shapes)
        for name, function, shapes in patterns[1::2]:
            in_8_bits = functools.partial(function, precision="8bit")
            yield Check(f"{name} in 8 bits", f"{path}-8bit", in_8_bits, shapes, has_gradients=False, is_8bit=True)
    yield Check("long sequences", "hopper", attention.dense_attention, [(1, 300, 1, 128), *[(1, 6400, 1, 128)] * 2])
    small, image = functools.partial(_window, kernel_size=7), _qkv(1, 21, 37, 2, 32)
    yield Check("small windows", "cuda", small, image, has_gradients=False)
    yield Check("small windows, with a bias", "triton", small, [*image, *[(1, 5, 2, 32)] * 2, (2, 13, 13)])
    yield Check("unfused windows", "triton", _unfused, _qkv(1, 2, 12, 13, 32))
    yield Check("video sparse attention", "triton", _video_sparse, [(1, 2, 256, 128)] * 4)
    yield Check("decoding", "triton", _decoding, [(2, 1, 4, 64), (2, 2, 1024, 2, 64), (2, 2, 1, 2, 64)], False)


def _linear(weights: str, activations: str | None = None) -> Function:
    quant.quantize(layer := nn.Linear(2048, 264), weights, activations)
    return lambda x: copy.deepcopy(layer).to(x.device)(x)


def _quantized() -> Iterator[Check]:
    for weights in ("int4", "float8"):
        layer = _linear(weights)
        for path, rows in (("cuda", 3), ("cuda", 50), ("cuda", 200), ("hopper", 100), ("triton", 50), ("triton", 300)):
            yield Check(f"{weights} linear, {rows} rows", path, layer, [(rows, 2048)])
    yield Check("float8 activations", "triton", _linear("int8", "float8"), [(300, 2048)], False, is_8bit=True)


def _convolution(layer: nn.Module, cells: Tensor, features: Tensor, weight: Tensor) -> Tensor:
    x = sparse.SparseTensor(features, cells.to(features.device))
    return torch.func.functional_call(layer, {"weight": weight / 16}, x).features


def _sparse() -> Iterator[Check]:
    cells = (torch.rand(1, 12, 12, 12) < 0.3).nonzero().int()
    for kernel, stride in ((3, 1), (3, 2), (2, 2)):
        layer = sparse.Conv3d(32, 48, kernel, stride, bias=False)
        function, shapes = functools.partial(_convolution, layer, cells), [(len(cells), 32), layer.weight.shape]
        yield Check(f"sparse convolution, kernel {kernel}, stride {stride}", "triton", function, shapes)


def checks() -> list[Check]:
    torch.manual_seed(0)
    return [*_attention(), *_quantized(), *_sparse()]


def results(check: Check, inputs: Sequence[Tensor]) -> list[Tensor]:
    leaves = [each.detach().requires_grad_(check.has_gradients) for each in inputs]
    with torch.set_grad_enabled(check.has_gradients):
        out = check.function(*leaves)
    if not check.has_gradients:
        return [out]
    out_grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(out)
    return [out.detach(), *torch.autograd.grad(out, leaves, out_grad)]


def verdict(check: Check, device: torch.device, dtype: torch.dtype) -> Verdict | None:
    """None if this machine cannot take the check's path."""
    inputs = [torch.randn(tuple(shape)).to(device, dtype) for shape in check.shapes]
    with ninjaless.force_path(check.path):
        try:
            torch.no_grad()(ninjaless.which_path)(check.function, *inputs)
        except RuntimeError:
            return None
        actual = results(check, inputs)
    with ninjaless.force_path("torch"):
        expected = results(check, [each.cpu().double() for each in inputs])
    errors = torch.tensor([relative_error(a.cpu(), b) for a, b in zip(actual, expected, strict=True)])
    tolerance = _EIGHT_BIT_ERROR if check.is_8bit else _ROUNDINGS * torch.finfo(dtype).eps
    return Verdict(check.name, check.path, float(errors.max()), tolerance)  # unlike Python's max, this keeps a NaN
