"""Counting FLOPs, by formula or with fvcore, which counts a multiply-add as one."""

from __future__ import annotations

import importlib
import math
from collections.abc import Sequence
from typing import Any

from ninjaless.compat.natten.arguments import check_kernel_size_arg


def by_formula(
    products: int,
    kernel_size: Any,
    return_macs: bool,
    q_shape: Sequence[int] = (),
    v_shape: Sequence[int] = (),
    **_: Any,
) -> int:
    """Of the matrix products, with no discount for causal masking."""
    shape = v_shape or q_shape
    window = math.prod(check_kernel_size_arg(len(shape) - 3, kernel_size))
    return products * int(math.prod(shape)) * window * (1 if return_macs else 2)


def get_flops(model: Any, input: Any, disable_warnings: bool) -> int:
    """The multiply-adds of `model(input)`. It needs fvcore."""
    counter = add_natten_handle(importlib.import_module("fvcore.nn").FlopCountAnalysis(model, input))
    return counter.unsupported_ops_warnings(not disable_warnings).total()


def add_natten_handle(flop_ctr: Any) -> Any:
    handles = {"neighborhood_attention": _fused, "neighborhood_scores": _scores, "neighborhood_sums": _sums}
    return flop_ctr.set_op_handle(**{f"ninjaless::{name}": handle for name, handle in handles.items()})


def _shape(value: Any) -> list[int]:
    return value.type().sizes()


def _fused(inputs: list[Any], _: Any) -> int:
    *queries, dim = _shape(inputs[0])
    window = math.prod(size.toIValue() for size in inputs[7].node().inputs())
    return int(math.prod(queries) * window * (dim + _shape(inputs[2])[-1]))


def _scores(inputs: list[Any], outputs: list[Any]) -> int:
    return math.prod(_shape(outputs[0])) * _shape(inputs[0])[-1]


def _sums(inputs: list[Any], _: Any) -> int:
    return math.prod(_shape(inputs[0])) * _shape(inputs[1])[-1]
