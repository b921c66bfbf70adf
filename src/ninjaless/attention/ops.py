"""The fused attention ops, as PyTorch sees them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ninjaless.attention import torch_path
from ninjaless.attention.geometry import Axis, Neighborhood, Pattern, SlidingTiles
from ninjaless.attention.problem import Inputs
from ninjaless.attention.routing import route
from ninjaless.runtime.ops import define, differentiate, must_decompose


class FusedAttention:
    """One pattern's op. Its arguments are the fields of `Inputs`, the scale, then the pattern's settings."""

    def __init__(self, name: str, settings: str, pattern: Callable[..., Pattern], *, heads_first: bool) -> None:
        self._pattern, self._heads_first = pattern, heads_first
        tensors = (
            "Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? additional_keys, Tensor? additional_values"
        )
        self.forward = define(
            f"{name}({tensors}, float scale, {settings}) -> (Tensor, Tensor)", self._compute, _results
        )
        differentiate(self.forward, _save, self._gradients)

    def __call__(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        if not must_decompose():
            return self.forward(*arguments)
        out, lse = torch_path.forward(*self._problem(arguments))
        return self._swap(out).contiguous(), self._swap(lse).contiguous()

    def _swap(self, tensor: Any) -> Any:
        """Between the op's layout and heads last, either way."""
        return tensor.transpose(1, 2) if self._heads_first and tensor is not None else tensor

    def _problem(self, arguments: Sequence[Any]) -> tuple[Pattern, Inputs, float]:
        inputs = Inputs._make(map(self._swap, arguments[:6]))
        return self._pattern(inputs.query, *arguments[7:]), inputs, arguments[6]

    def _compute(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        pattern, inputs, scale = self._problem(arguments)
        path = route(pattern, inputs, scale)
        results = _results(*arguments)
        out, lse = map(self._swap, results)
        if path == "torch":
            for result, computed in zip((out, lse), torch_path.forward(pattern, inputs, scale), strict=True):
                result.copy_(computed)
        elif out.numel():
            from ninjaless.attention import launches  # imports Triton

            launch = launches.hopper_forward if path == "hopper" else launches.portable_forward
            launch(*inputs, out, lse, pattern, scale)
        return results

    def _gradients(self, ctx: Any, out_grad: Tensor | None, lse_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        *inputs, out, lse = ctx.saved_tensors
        out_grad = torch.zeros_like(out) if out_grad is None else out_grad
        problem = self._problem([*inputs, *ctx.settings])
        grads = map(self._swap, torch_path.backward(*problem, *map(self._swap, (out, lse, out_grad, lse_grad))))
        return *grads, *[None] * len(ctx.settings)


def _results(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    rows = query.shape[:-1]
    return query.new_empty((*rows, value.shape[-1])), query.new_empty(rows, dtype=torch_path.precise(query.dtype))


def _save(ctx: Any, arguments: Sequence[Any], results: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*arguments[:6], *results)
    ctx.settings = arguments[6:]
    ctx.set_materialize_grads(False)


def neighborhood(query: Tensor, *per_axis: Sequence[Any]) -> Neighborhood:
    return Neighborhood(tuple(map(Axis, query.shape[1:-2], *per_axis)))


def _sliding_tiles(query: Tensor, windows: Any, canvas: Any, tile: Any, text_length: int) -> SlidingTiles:
    triples = tuple(zip(windows[0::3], windows[1::3], windows[2::3], strict=True))
    return SlidingTiles(tuple(canvas), tuple(tile), triples, text_length)


NEIGHBORHOOD = FusedAttention(
    "neighborhood_attention",
    "int[] kernel_size, int[] stride, int[] dilation, bool[] is_causal",
    neighborhood,
    heads_first=False,
)
SLIDING_TILE = FusedAttention(
    "sliding_tile_attention",
    "int[] windows, int[] canvas, int[] tile, SymInt text_length",
    _sliding_tiles,
    heads_first=True,
)
