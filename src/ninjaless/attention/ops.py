"""The fused attention ops, as PyTorch sees them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ninjaless.attention import cuda_path, torch_path
from ninjaless.attention.geometry import Axis, Neighborhood, Pattern, SlidingTiles
from ninjaless.attention.problem import Inputs, Outcome
from ninjaless.attention.routing import route
from ninjaless.runtime.ops import define, differentiate, must_decompose
from ninjaless.runtime.prepared import Prepared, needs_no_dispatcher

_INPUTS = "Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? additional_keys, Tensor? additional_values"
_OUTCOME = "Tensor out, Tensor lse, Tensor out_grad, Tensor? lse_grad"
_GRADIENTS = ", ".join(["Tensor"] * len(Inputs._fields))


class FusedAttention:
    """One pattern's op. Its arguments are the fields of `Inputs`, the scale, then the pattern's settings.

    The backward op takes the fields of `Outcome` first, and which gradients are wanted after the tensors.
    """

    def __init__(self, name: str, settings: str, pattern: Callable[..., Pattern], *, heads_first: bool) -> None:
        self._pattern, self.heads_first = pattern, heads_first
        self.prepared = Prepared(self._prepare, len(Inputs._fields))
        self.forward = define(
            f"{name}({_INPUTS}, float scale, {settings}) -> (Tensor, Tensor)", self.prepared, _empty_results
        )
        backward = f"{name}_backward({_OUTCOME}, {_INPUTS}, bool[] wanted, float scale, {settings}) -> ({_GRADIENTS})"
        self._prepared_backward = Prepared(self._prepare_backward, len(Outcome._fields + Inputs._fields))
        self.backward = define(backward, self._backward, _empty_gradients)
        self.prepared.with_autograd = differentiate(self.forward, _save, self._gradients)

    def __call__(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        return self._in_pytorch(*arguments) if must_decompose() else self.forward(*arguments)

    def _swap(self, tensors: Sequence[Any]) -> Sequence[Any]:
        """Between the op's layout and heads last, either way."""
        return [None if t is None else t.transpose(1, 2) for t in tensors] if self.heads_first else tensors

    def _problem(self, arguments: Sequence[Any]) -> tuple[Pattern, Inputs, float]:
        inputs = Inputs._make(self._swap(arguments[:6]))
        return self._pattern(inputs.query, *arguments[7:]), inputs, arguments[6]

    def _in_pytorch(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        out, lse = self._swap(torch_path.forward(*self._problem(arguments)))
        return out.clone(memory_format=torch.contiguous_format), lse.clone(memory_format=torch.contiguous_format)

    def _prepare(self, *arguments: Any) -> Callable[..., tuple[Tensor, Tensor]]:
        problem, settings = self._problem(arguments), arguments[6:]
        path = route(*problem, forward=True)
        if path == "torch" or not arguments[0].numel():
            return lambda *tensors: self._in_pytorch(*tensors, *settings)
        out, lse = _empty_results(*arguments, device="meta")
        if path == "cuda":
            launch = cuda_path.prepare_forward(*problem, out, lse)
        else:
            from ninjaless.attention import kernel_path  # imports Triton

            launch = kernel_path.prepare_forward(path, *problem, *self._swap((out, lse)))
        out_shape, lse_shape = tuple(out.shape), tuple(lse.shape)

        def run(*tensors: Any) -> tuple[Tensor, Tensor]:
            results = tensors[0].new_empty(out_shape), tensors[0].new_empty(lse_shape, dtype=torch.float32)
            launch((*tensors, *results))
            return results

        return run

    def _backward(self, *arguments: Any) -> tuple[Tensor, ...]:
        return tuple(
            arguments[0].new_empty(0) if grad is None else grad for grad in self._prepared_backward(*arguments)
        )

    def _prepare_backward(self, *arguments: Any) -> Callable[..., list[Tensor | None]]:
        wanted, settings = arguments[10], arguments[11:]
        pattern, inputs, scale = self._problem((*arguments[4:10], *settings))
        path = route(pattern, inputs, scale, forward=False)
        fill: Callable[..., None] = functools.partial(_fill_in_pytorch, pattern, scale)
        if path != "torch" and inputs.query.numel():
            from ninjaless.attention import kernel_path

            future = self._swap(
                _only(wanted, [t if t is None else t.new_empty(t.shape, device="meta") for t in arguments[4:10]])
            )
            fill = kernel_path.prepare_backward(
                path, pattern, inputs, scale, Outcome(*self._swap(arguments[:4])), future
            )

        shapes = [tuple(t.shape) if want else None for t, want in zip(arguments[4:10], wanted, strict=True)]

        def run(*tensors: Any) -> list[Any]:
            grads = [shape and t.new_empty(shape) for t, shape in zip(tensors[4:], shapes, strict=True)]
            swapped = self._swap(tensors)
            fill(Inputs(*swapped[4:]), Outcome(*swapped[:4]), self._swap(grads))
            return grads

        return run

    def _gradients(self, ctx: Any, out_grad: Tensor | None, lse_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        *inputs, out, lse = ctx.saved_tensors
        outcome = out, lse, torch.zeros_like(out) if out_grad is None else out_grad, lse_grad
        _, key, value, bias, more_keys, more_values = needed = ctx.needs_input_grad[:6]
        if torch.is_grad_enabled() or must_decompose():  # the gradients will be differentiated in turn
            problem = self._problem([*inputs, *ctx.settings])
            grads = self._swap(torch_path.backward(*problem, Outcome._make(self._swap(outcome))))
        else:
            wanted = [True, key or value, key or value, bias, more_keys or more_values, more_keys or more_values]
            backward = self._prepared_backward if needs_no_dispatcher((*outcome, *inputs)) else self.backward
            grads = backward(*outcome, *inputs, wanted, *ctx.settings)
        return *_only(needed, grads), *[None] * len(ctx.settings)


def _only(wanted: Sequence[bool], tensors: Sequence[Any]) -> list[Tensor | None]:
    return [tensor if want else None for want, tensor in zip(wanted, tensors, strict=True)]


def _empty_results(query: Tensor, key: Tensor, value: Tensor, *_: Any, **where: Any) -> tuple[Tensor, Tensor]:
    out = query.new_empty((*query.shape[:-1], value.shape[-1]), **where)
    return out, out.new_empty(out.shape[:-1], dtype=torch_path.precise(query.dtype))


def _fill_in_pytorch(pattern: Pattern, scale: float, inputs: Inputs, outcome: Outcome, grads: Sequence[Any]) -> None:
    for grad, computed in zip(grads, torch_path.backward(pattern, inputs, scale, outcome), strict=True):
        if grad is not None:
            grad.copy_(computed)


def _empty_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    """An op cannot return None, so a gradient that is not wanted has no elements."""
    pairs = zip(arguments[4:10], arguments[10], strict=True)
    return tuple([t.new_empty(t.shape) if want else arguments[0].new_empty(0) for t, want in pairs])


def _save(ctx: Any, arguments: Sequence[Any], results: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*arguments[:6], *results)
    ctx.settings = arguments[6:]
    ctx.set_materialize_grads(False)


def _neighborhood(query: Tensor, kernel: Any, stride: Any, dilation: Any, causal: Any) -> Neighborhood:
    return Neighborhood(tuple(map(Axis, query.shape[1:-2], kernel, stride, dilation, map(bool, causal))))


def _sliding_tiles(query: Tensor, windows: Any, canvas: Any, tile: Any, text_length: int) -> SlidingTiles:
    triples = tuple(zip(windows[0::3], windows[1::3], windows[2::3], strict=True))
    return SlidingTiles(tuple(canvas), tuple(tile), triples, text_length)


NEIGHBORHOOD = FusedAttention(
    "neighborhood_attention",
    "int[] kernel_size, int[] stride, int[] dilation, int[] is_causal",  # torch.jit.trace takes no bool[]
    _neighborhood,
    heads_first=False,
)
SLIDING_TILE = FusedAttention(
    "sliding_tile_attention",
    "int[] windows, int[] canvas, int[] tile, SymInt text_length",
    _sliding_tiles,
    heads_first=True,
)
