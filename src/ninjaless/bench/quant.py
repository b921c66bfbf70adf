"""The quantized linear cases. All are bfloat16 with a bias, on random data."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

import ninjaless
from ninjaless import quant
from ninjaless.bench import quant_peers, timing
from ninjaless.bench.cases import Call, Case, HostTrial, Peer, Trial, on_paths, times

Shape = tuple[int, int]  # inputs x outputs
_SHAPES = ((8192, 8192), (4096, 14336), (3072, 12288))  # the others are Llama's and FLUX's
_MORE_SHAPES = ((4096, 1024), (4096, 4096), (14336, 4096), (3072, 3072), (2880, 2880))  # the last has groups of 96
_FEWEST_COPIES, _LARGER_THAN_L2 = 6, 100 * 2**20  # copies are used in turn, so that none is cached, as in a model


def layer_of(weights: str, activations: str | None, shape: Shape, device: torch.device, dtype: torch.dtype) -> Any:
    layer = torch.nn.Linear(*shape, device=device, dtype=dtype).requires_grad_(False)
    quant.quantize(layer, weights, activations)
    return layer


def layer_trial(weights: str, activations: str | None, shape: Shape, rows: int, device: torch.device) -> Trial:
    layer = layer_of(weights, activations, shape, device, torch.bfloat16)
    x = torch.randn(rows, shape[0], device=device, dtype=torch.bfloat16)
    count = max(_FEWEST_COPIES, _LARGER_THAN_L2 // layer.codes.nbytes)

    def in_turn(make: Callable[[Any], quant_peers.Linear]) -> Call:
        copies = itertools.cycle([make(layer) for _ in range(count)])
        return lambda: next(copies)(x)

    ours, others = in_turn(copy.deepcopy), {"dense": quant_peers.dense}
    others |= {"tinygemm": quant_peers.tinygemm} if weights == "int4" else {}
    others |= {"scaled_mm": quant_peers.scaled_mm} if activations else {"gemlite": quant_peers.gemlite}
    peers = {name: Peer(functools.partial(in_turn, make)) for name, make in others.items()}
    if shape == _SHAPES[0]:
        peers |= on_paths(ours, *["triton"] * (ninjaless.which_path(ours).path != "triton"), "torch")
    moved = sum(tensor.nbytes for tensor in layer.parameters()) + rows * sum(shape) * x.itemsize
    clock = functools.partial(timing.replayed, calls=count * (max(60 // count, 1) if rows <= 128 else 1))
    return Trial(ours, moved, 2 * rows * shape[0] * shape[1], peers, clock, 8 if activations else 16)


def _eager(device: torch.device) -> HostTrial:
    layer = layer_of("int4", None, (1024, 1024), device, torch.bfloat16)
    x = torch.randn(1, 1024, device=device, dtype=torch.bfloat16)
    floats = torch.nn.Linear(1024, 1024, device=device, dtype=x.dtype).requires_grad_(False)
    return HostTrial(lambda: layer(x), timing.host_milliseconds, {"dense": Peer(lambda: lambda: floats(x))})


def _case(name: str, shape: Shape, rows: int) -> Case:
    weights, activations = ("float8", "float8") if name == "w8a8" else (name, None)
    about = f"{weights} weights" + f" and {activations} activations" * bool(activations)
    return Case(
        f"{name}-{times(shape)}-m{rows}",
        f"{about}, {rows} rows",
        functools.partial(layer_trial, weights, activations, shape, rows),
    )


def cases() -> list[Case]:
    variants = [*itertools.product(("int4", "int8", "float8"), (1, 8, 16, 128, 4096)), ("w8a8", 4096)]
    found = [_case(name, shape, rows) for shape in _SHAPES for name, rows in variants]
    return [*found, Case("int4-eager", "the host's time for one row through a small layer", _eager)]


def sweep() -> list[Case]:
    """Between the named cases."""
    between = itertools.product(_SHAPES[1:], ("int4", "float8"), (32, 64, 256, 512))
    beside = itertools.product(_MORE_SHAPES, ("int4", "float8"), (1, 16, 32, 64, 128, 256, 512))
    return [_case(name, shape, rows) for shape, name, rows in (*between, *beside, ((7168, 9216), "int4", 4000))]
