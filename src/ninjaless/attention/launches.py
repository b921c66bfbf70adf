"""The launch of each attention kernel, as a pure function of its operands."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ninjaless.attention import tiling
from ninjaless.attention.geometry import Pattern, SlidingTiles
from ninjaless.attention.kernels import forward
from ninjaless.attention.kernels.forward import AdditionalKeys, Keys
from ninjaless.attention.kernels.softmax import Scale
from ninjaless.attention.operands import Addressing, mapped, widths
from ninjaless.attention.walks import divisor, walk
from ninjaless.runtime.arguments import Constant, Operand
from ninjaless.runtime.device import Gpu
from ninjaless.runtime.plans import Launch, planned

_LOG2_E = math.log2(math.e)


def _scale(scale: float, bias: Operand | None) -> Scale:
    return Scale(None, scale * _LOG2_E) if bias is None and scale > 0 else Scale(scale, _LOG2_E)


def _additional(keys: Operand | None, values: Operand | None, describe: Callable[[Operand], Any]) -> AdditionalKeys:
    if keys is None or values is None:
        return AdditionalKeys(None, None, None, Constant(False))
    return AdditionalKeys(describe(keys), describe(values), keys.shape[1], Constant(True))


@planned
def portable_forward(
    gpu: Gpu,
    query: Operand,
    key: Operand,
    value: Operand,
    bias: Operand | None,
    more_keys: Operand | None,
    more_values: Operand | None,
    out: Operand,
    lse: Operand,
    pattern: Pattern,
    scale: float,
) -> Launch:
    tile = tiling.portable_tile(gpu, pattern, widths(key, value))
    route = walk(pattern, tile, query)
    address = Addressing(query, key, value, bias, more_keys, more_values, out, lse)
    arguments = (
        route.argument,
        address.rows(query),
        Keys(address.rows(key), address.rows(value)),
        _additional(more_keys, more_values, address.rows),
        address.bias(bias),
        divisor(query.shape[-2] // key.shape[-2]),
        _scale(scale, bias),
        address.rows(out),
        address.scalars(lse),
    )
    return Launch(forward.attend, route.programs, arguments, {"num_warps": tile.warps, "num_stages": tile.stages})


@planned
def hopper_forward(
    gpu: Gpu,
    query: Operand,
    key: Operand,
    value: Operand,
    bias: None,
    more_keys: Operand | None,
    more_values: Operand | None,
    out: Operand,
    lse: Operand,
    pattern: Pattern,
    scale: float,
) -> Launch:
    from ninjaless.attention.kernels.hopper_forward import attend

    tile = tiling.hopper_tile(pattern)
    route = walk(pattern, tile, query)
    address = Addressing(out, lse)
    # Padding after the text may hold anything, and a weight of zero would not silence a NaN.
    length = pattern.video_length + pattern.text_length if isinstance(pattern, SlidingTiles) else None
    arguments = (
        route.argument,
        mapped(query, route.own_box),
        Keys(mapped(key, route.visited_box, length), mapped(value, route.visited_box, length)),
        _additional(more_keys, more_values, lambda operand: mapped(operand, (1, 1, tile.columns))),
        divisor(query.shape[-2] // key.shape[-2]),
        _scale(scale, bias),
        address.rows(out),
        address.scalars(lse),
        Constant(tile.stages),
    )
    registers = 65536 // (128 * (tile.parts + 1)) // 8 * 8  # the producer's warp is allotted a whole warpgroup's
    return Launch(attend, route.programs, arguments, {"num_warps": 4, "maxnreg": registers})
