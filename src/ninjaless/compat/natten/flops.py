"""Teaching fvcore's FLOP counter about our ops. It counts a multiply-add as one."""

from __future__ import annotations

import math
from typing import Any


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
