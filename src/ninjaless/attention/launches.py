"""The launch of each attention kernel, as a pure function of its operands."""

from __future__ import annotations

import importlib
import math
from typing import Any, NamedTuple

from ninjaless.attention import tiling, walks
from ninjaless.attention.geometry import Neighborhood, Pattern, SlidingTiles, Triple
from ninjaless.attention.kernels import backward, bias_gradient, rows, unfused
from ninjaless.attention.kernels.forward import AdditionalKeys, Keys
from ninjaless.attention.kernels.softmax import Scale
from ninjaless.attention.operands import ABSENT, Addressing, mapped, widths
from ninjaless.attention.problem import Buffers
from ninjaless.attention.tiling import Job, Tile
from ninjaless.attention.walks import divisor
from ninjaless.runtime.arguments import Constant, Operand, Pointer, ceil_div
from ninjaless.runtime.device import Gpu
from ninjaless.runtime.plans import Launch, Planned

_LOG2_E = math.log2(math.e)
_REGISTERS_PER_PROCESSOR = 65536


class _Arguments:
    """The arguments that the fused kernels share. A Hopper kernel takes the same as its portable twin."""

    def __init__(self, gpu: Gpu, buffers: Buffers, pattern: Pattern, scale: float, path: str, job: Job) -> None:
        self._buffers, self._hopper, self._inverse = buffers, path == "hopper", job is Job.KEY_GRADIENTS
        sizes = widths(buffers.key, buffers.value)
        if self._hopper:
            self.tile = tiling.hopper_tile(pattern, job)
        else:
            self.tile = tiling.portable_tile(gpu, pattern, sizes, job, buffers.is_plain)
        self.walk = walks.walk(pattern, self.tile, buffers.query, inverse=self._inverse)
        self.address = Addressing(*buffers)
        self.bias = self.address.bias(buffers.bias)
        self.heads_per_key = divisor(buffers.query.shape[-2] // buffers.key.shape[-2])
        folded = buffers.bias is None and scale > 0
        self.scale = Scale(None, scale * _LOG2_E, scale) if folded else Scale(scale, _LOG2_E, scale)
        # Padding after the text may hold anything, and a weight of zero would not silence a NaN.
        self._key_count = pattern.video_length + pattern.text_length if isinstance(pattern, SlidingTiles) else None

    def _source(self, operand: Operand, box: Triple, length: int | None = None) -> Any:
        return mapped(operand, box, length) if self._hopper else self.address.rows(operand)

    def per_query(self, operand: Operand) -> Any:
        return self._source(operand, self.walk.visited_box if self._inverse else self.walk.own_box)

    @property
    def queries(self) -> backward.Queries:
        buffers = self._buffers
        scalars = map(self.address.scalars, (buffers.lse, buffers.delta))
        return backward.Queries(self.per_query(buffers.query), self.per_query(buffers.out_grad), *scalars)

    @property
    def keys(self) -> Keys:
        box = self.walk.own_box if self._inverse else self.walk.visited_box
        return Keys(*(self._source(each, box, self._key_count) for each in (self._buffers.key, self._buffers.value)))

    @property
    def additional(self) -> AdditionalKeys:
        keys, values, box = self._buffers.additional_keys, self._buffers.additional_values, (1, 1, self.tile.columns)
        if keys is None:
            return AdditionalKeys(None, None, None, Constant(False))
        return AdditionalKeys(self._source(keys, box), self._source(values, box), keys.shape[1], Constant(True))

    @property
    def key_grads(self) -> Keys:
        """One that this launch leaves to another has only its width."""
        buffers, rows = self._buffers, self.address.rows
        pairs = (buffers.key_grad, buffers.key), (buffers.value_grad, buffers.value)
        return Keys(*(rows(grad) if grad else rows(tensor)._replace(data=None) for grad, tensor in pairs))

    def launch(self, module: str, kernel: str, *arguments: Any) -> Launch:
        options = _options(self.tile)
        if self._hopper:  # the producer's warp is allotted a whole warpgroup's registers
            module = f"hopper_{module}"
            options = {"num_warps": 4, "maxnreg": _REGISTERS_PER_PROCESSOR // (128 * (self.tile.parts + 1)) // 8 * 8}
        function = getattr(importlib.import_module(f"ninjaless.attention.kernels.{module}"), kernel)
        return Launch(function, self.walk.programs, (self.walk.argument, *arguments), options)


def _options(tile: Tile) -> dict[str, Any]:
    return {"num_warps": tile.warps, "num_stages": tile.stages, "maxnreg": tile.registers}


@Planned
def attend(gpu: Gpu, buffers: Buffers, pattern: Pattern, scale: float, path: str) -> Launch:
    a = _Arguments(gpu, buffers, pattern, scale, path, Job.FORWARD)
    inputs = a.per_query(buffers.query), a.keys, a.additional, a.bias, a.heads_per_key, a.scale
    return a.launch("forward", "attend", *inputs, a.address.rows(buffers.out), a.address.scalars(buffers.lse))


@Planned
def query_gradient(gpu: Gpu, buffers: Buffers, pattern: Pattern, scale: float, path: str) -> Launch:
    a = _Arguments(gpu, buffers, pattern, scale, path, Job.QUERY_GRADIENT)
    lse_grad = ABSENT if buffers.lse_grad is None else a.address.scalars(buffers.lse_grad)
    inputs = a.queries, a.keys, a.additional, a.bias, a.heads_per_key, a.scale, a.address.rows(buffers.out), lse_grad
    return a.launch("backward", "query_gradient", *inputs, a.address.rows(buffers.query_grad))


@Planned
def key_gradients(gpu: Gpu, buffers: Buffers, pattern: Pattern, scale: float, path: str) -> Launch:
    a = _Arguments(gpu, buffers, pattern, scale, path, Job.KEY_GRADIENTS)
    return a.launch("backward", "key_gradients", a.queries, a.keys, a.bias, a.heads_per_key, a.scale, a.key_grads)


@Planned
def additional_gradients(gpu: Gpu, buffers: Buffers, pattern: Neighborhood, scale: float) -> Launch:
    """The gradients are [batch, slabs, additional keys, heads, dim]."""
    a = _Arguments(gpu, buffers, pattern, scale, "triton", Job.REDUCTION)
    batch, slab_count, key_count, heads, _ = buffers.key_grad.shape
    _, height, width = lengths = [axis.length for axis in tiling.three_axes(pattern)]
    key_blocks = ceil_div(key_count, a.tile.rows)
    slabs = backward.Slabs(
        rows=Constant(a.tile.rows),
        columns=Constant(a.tile.columns),
        heads=divisor(heads),
        key_blocks=divisor(key_blocks),
        slabs=divisor(slab_count),
        slab_length=ceil_div(math.prod(lengths), slab_count),
        length=math.prod(lengths),
        height=divisor(height),
        width=divisor(width),
    )
    arguments = slabs, a.queries, a.additional, a.heads_per_key, a.scale, a.key_grads
    return Launch(backward.additional_gradients, batch * heads * slab_count * key_blocks, arguments, _options(a.tile))


class BiasTiles(NamedTuple):
    """Where `bias_gradient_tiles` puts its boxes of keys, per axis: enough of them to reach every offset."""

    own: Triple
    visited: Triple
    first: list[int]
    counts: list[int]

    @classmethod
    def of(cls, gpu: Gpu, pattern: Neighborhood, sizes: tiling.Widths) -> BiasTiles:
        own, _, visited, _ = tiling.box_shapes(pattern, tiling.portable_tile(gpu, pattern, sizes, Job.REDUCTION), False)
        first, count = [], []
        for axis, queries, keys in zip(tiling.three_axes(pattern), own, visited, strict=True):
            half = axis.kernel // 2  # a box starts where an inner block's window does, so those need the fewest
            first.append(-half - ceil_div(axis.kernel - 1 - half, keys) * keys)
            count.append(ceil_div(queries + axis.kernel - 1 - first[-1], keys))
        return cls(own, visited, first, count)


@Planned
def bias_gradient_tiles(gpu: Gpu, buffers: Buffers, pattern: Neighborhood, scale: float) -> Launch:
    """The tiles are [shares, heads, *counts, *own, *visited]."""
    a = _Arguments(gpu, buffers, pattern, scale, "triton", Job.REDUCTION)
    walk = walks.box_walk(pattern, a.tile, buffers.query, inverse=False, heads_fastest=True)
    tiles = BiasTiles.of(gpu, pattern, widths(buffers.key, buffers.value))
    shifts = rows.Triple(*map(bias_gradient.Shifts, tiles.first, map(divisor, tiles.counts)))
    shares, heads = buffers.bias_tiles.shape[:2]
    inputs = a.queries, a.keys, a.bias, a.heads_per_key, a.scale
    arguments = walk.argument, shifts, divisor(shares), walk.programs // heads, *inputs, Pointer(buffers.bias_tiles, 4)
    return Launch(
        bias_gradient.bias_gradient_tiles, math.prod(buffers.bias_tiles.shape[:5]), arguments, _options(a.tile)
    )


@Planned
def window_scores(gpu: Gpu, operands: tuple[Any, ...], pattern: Neighborhood) -> Launch:
    query, key, bias, out = operands
    tile = tiling.portable_tile(gpu, pattern, widths(key, key), Job.UNFUSED)
    walk, address = walks.walk(pattern, tile, query), Addressing(*operands)
    arguments = walk.argument, address.rows(query), address.rows(key), address.bias(bias), address.slots(out)
    return Launch(unfused.window_scores, walk.programs, arguments, _options(tile))


@Planned
def window_sums(gpu: Gpu, operands: tuple[Any, ...], pattern: Neighborhood, inverse: bool) -> Launch:
    weights, value, out = operands
    tile = tiling.portable_tile(gpu, pattern, widths(value, value), Job.UNFUSED)
    walk, address = walks.walk(pattern, tile, value, inverse=inverse), Addressing(*operands)
    arguments = walk.argument, address.slots(weights), address.rows(value), address.rows(out)
    return Launch(unfused.window_sums, walk.programs, arguments, _options(tile))
