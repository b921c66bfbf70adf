"""The quantized linear cases. All are bfloat16 with a bias, on random data."""

from __future__ import annotations

import copy
import functools
import importlib
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ninjaless import quant
from ninjaless.bench import timing
from ninjaless.bench.cases import Call, Case, HostTrial, Peer, Trial
from ninjaless.quant.formats import FORMATS

SHAPES = ((8192, 8192), (4096, 14336), (3072, 12288))  # inputs x outputs; the others are Llama's and FLUX's
ROWS = (1, 8, 16, 128, 4096)
_COPIES = 6  # used in turn, so that no weight is still in the L2 cache, as in a model
_GROUP = 128

Linear = Callable[[Tensor], Tensor]


def layer_of(
    weights: str, activations: str | None, shape: tuple[int, int], device: torch.device, dtype: torch.dtype
) -> Any:
    layer = torch.nn.Linear(*shape, device=device, dtype=dtype).requires_grad_(False)
    quant.quantize(layer, weights, activations)
    return layer


def dense(layer: Any) -> Linear:
    return functools.partial(torch.nn.functional.linear, weight=layer.dequantized(), bias=layer.bias)


def _int4_codes(layer: Any) -> Tensor:
    return torch.cat([layer.codes & 15, layer.codes >> 4]).view(layer.weight_shape)


def _tinygemm(layer: Any) -> Linear:
    """As quanto calls it. A weight is `(code - 8) * scale + zero`."""
    codes = _int4_codes(layer)
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    affine = (
        torch.cat([layer.scale, 8 * layer.scale - layer.shift], 1).view(len(codes), -1, 2).transpose(0, 1).contiguous()
    )
    return lambda x: torch._weight_int4pack_mm(x, packed, _GROUP, affine) + layer.bias


def _gemlite(layer: Any) -> Linear:
    helper = importlib.import_module("gemlite.helper")
    settings = {"device": layer.codes.device, "dtype": layer.scale.dtype}
    if layer.shift is None:
        codes = layer.codes.view(FORMATS[layer.format].dtype).clone()
        return helper.A16W8(**settings).from_weights(codes, layer.bias, layer.scale.data)
    zeros = layer.shift / layer.scale
    return helper.A16Wn(**settings).from_weights(_int4_codes(layer), layer.scale.data, zeros, 4, _GROUP, layer.bias)


def _trial(weights: str, activations: str | None, shape: tuple[int, int], rows: int, device: torch.device) -> Trial:
    layer = layer_of(weights, activations, shape, device, torch.bfloat16)
    x = torch.randn(rows, shape[0], device=device, dtype=torch.bfloat16)

    def in_turn(make: Callable[[Any], Linear]) -> Call:
        copies = itertools.cycle([make(layer) for _ in range(_COPIES)])
        return lambda: next(copies)(x)

    others = {"dense": dense} | ({"tinygemm": _tinygemm} if weights == "int4" else {})
    others |= {} if activations else {"gemlite": _gemlite}
    peers = {name: Peer(functools.partial(in_turn, make)) for name, make in others.items()}
    moved = sum(tensor.nbytes for tensor in layer.parameters()) + rows * sum(shape) * x.itemsize
    clock = functools.partial(timing.replayed, calls=_COPIES * (10 if rows < 1024 else 1))
    return Trial(in_turn(copy.deepcopy), moved, 2 * rows * shape[0] * shape[1], peers, clock)


def _eager(device: torch.device) -> HostTrial:
    layer = layer_of("int4", None, (1024, 1024), device, torch.bfloat16)
    x = torch.randn(1, 1024, device=device, dtype=torch.bfloat16)
    floats = torch.nn.Linear(1024, 1024, device=device, dtype=x.dtype).requires_grad_(False)
    return HostTrial(lambda: layer(x), timing.host_milliseconds, {"dense": Peer(lambda: lambda: floats(x))})


def cases() -> list[Case]:
    found = []
    for shape in SHAPES:
        variants: list[tuple[str, str, str | None, int]] = [
            (weights, weights, None, rows) for weights in ("int4", "int8", "float8") for rows in ROWS
        ]
        for name, weights, activations, rows in [*variants, ("w8a8", "float8", "float8", ROWS[-1])]:
            about = f"{weights} weights" + f" and {activations} activations" * bool(activations)
            build = functools.partial(_trial, weights, activations, shape, rows)
            found.append(Case(f"{name}-{shape[0]}x{shape[1]}-m{rows}", f"{about}, {rows} rows", build))
    return [*found, Case("int4-eager", "the host's time for one row through a small layer", _eager)]
