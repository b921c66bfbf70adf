"""Fused attention as PyTorch ops, for any pattern: which backend takes a call, and its derivative."""

from __future__ import annotations

import typing
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import torch
from torch import Tensor

from ninjaless.attention.backends import Backend, Problem, Scoring, TrainingBackend, pytorch
from ninjaless.attention.backends.flash import eight_bit
from ninjaless.attention.backends.flash.hopper import HOPPER
from ninjaless.attention.backends.flash.portable import PORTABLE
from ninjaless.attention.backends.memory_efficient import MEMORY_EFFICIENT
from ninjaless.attention.backends.pytorch import PYTORCH
from ninjaless.attention.backends.small_window import SMALL_WINDOW
from ninjaless.attention.buffers import GRADIENTS, INPUTS, Buffers
from ninjaless.attention.patterns import Pattern
from ninjaless.runtime import device, paths
from ninjaless.runtime.ops import Gradients, Op

TRAINING_BACKENDS: tuple[TrainingBackend, ...] = HOPPER, PORTABLE, PYTORCH
BACKENDS: tuple[Backend, ...] = SMALL_WINDOW, *TRAINING_BACKENDS

Chosen = TypeVar("Chosen", bound=Backend)
Results = tuple[Tensor, Tensor]  # out and lse
_HAVE_HEADS_SECOND = {*Buffers._fields} - {"bias", "bias_grad", "pattern_tensors"}  # in an op whose heads come first


class Inputs(NamedTuple):
    """A pattern that carries tensors declares a tuple with these fields, and then its own."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    additional_keys: Tensor | None
    additional_values: Tensor | None


class Settings(Protocol):
    """A NamedTuple, from which the rest of the op's schema follows."""

    @property
    def scoring(self) -> Scoring: ...

    def pattern(self, buffers: Buffers) -> Pattern:
        """The buffers have heads last."""

    def of_heads(self, heads: slice) -> Settings:
        """The settings of the rank that holds these heads."""


View = Callable[[Buffers], Buffers]
Derive = Callable[[Buffers, Any], Buffers]


def _as_they_are(buffers: Buffers, settings: object = None) -> Buffers:
    return buffers


def from_heads_first(buffers: Buffers) -> Buffers:
    pairs = zip(Buffers._fields, buffers, strict=True)
    return Buffers(*[t.transpose(1, 2) if t is not None and name in _HAVE_HEADS_SECOND else t for name, t in pairs])


def _posed(buffers: Buffers, settings: Settings, heads_last: View) -> tuple[Problem, Buffers]:
    buffers = heads_last(buffers)
    return Problem(settings.pattern(buffers), settings.scoring, heads_last), buffers


def _backend_for(problem: Problem, sample: Buffers, backends: Sequence[Chosen]) -> Chosen:
    by_path = {backend.path: backend for backend in backends}
    order = [by_path[path] for path in (*problem.pattern.paths, "torch", paths.override) if path in by_path]
    if problem.scoring.precision == "8bit":  # then this is a forward pass
        order = cast(list[Chosen], eight_bit.before(order, problem, sample))
    chosen = device.choose(order, sample.query.device, problem, sample)
    if not sample.query.numel() or not sample.key.numel():
        return by_path["torch"]
    is_fallback = chosen.path == "torch" != paths.override  # forced, that path is the float32 reference
    return cast(Chosen, MEMORY_EFFICIENT) if is_fallback and not MEMORY_EFFICIENT.obstacle(problem, sample) else chosen


def _in_pytorch(compute: Callable[..., dict[str, Tensor]], problem: Problem, buffers: Buffers) -> Buffers:
    """The results in the op's own layout, but for any batch axis that `heads_last` added."""
    results = Buffers(None, None, None, **compute(problem.pattern, buffers, problem.scoring))
    return problem.heads_last(results)


def _fresh(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor.reshape(shape).clone(memory_format=torch.contiguous_format)


def _flops(problem: Problem, buffers: Buffers, key_products: int, value_products: int) -> int:
    pairs = problem.pattern.pairs(buffers)
    if buffers.additional_keys is not None:
        pairs += buffers.query.numel() // buffers.query.shape[-1] * buffers.additional_keys.shape[1]
    return 2 * pairs * (key_products * buffers.key.shape[-1] + value_products * buffers.value.shape[-1])


class Attention(Op[Any, Any, Results]):
    """One pattern's op. `heads_last` views its tensors as [batch, *tokens, heads, dim].

    Before each pass, `derive(buffers, settings)` may replace the user's `pattern_tensors` by those that it walks.
    """

    results, has_gradients, saves_results = 2, True, True

    def __init__(
        self,
        name: str,
        inputs: type,
        settings: type[Settings],
        heads_last: View = _as_they_are,
        derive: Derive = _as_they_are,
    ) -> None:
        super().__init__(name, inputs, settings)
        self._heads_last, self._derive = heads_last, derive
        self._backward = _Backward(f"{name}_backward", inputs, settings, heads_last, derive)

    def _posed(self, inputs: Inputs, settings: Settings, *results: Tensor) -> tuple[Problem, Buffers]:
        return _posed(self._derive(_buffers(inputs, *results), settings), settings, self._heads_last)

    def allocate(self, inputs: Inputs, settings: Settings, device: str | None = None) -> Results:
        out = inputs.query.new_empty((*inputs.query.shape[:-1], inputs.value.shape[-1]), device=device)
        return out, out.new_empty(out.shape[:-1], dtype=torch.promote_types(out.dtype, torch.float32))

    def in_pytorch(self, inputs: Inputs, settings: Settings) -> Results:
        results = _in_pytorch(pytorch.forward, *self._posed(inputs, settings))
        rows = inputs.query.shape[:-1]
        return _fresh(results.out, (*rows, inputs.value.shape[-1])), _fresh(results.lse, rows)

    def prepare(self, inputs: Inputs, settings: Settings) -> Callable[[Inputs], Results]:
        out, lse = self.allocate(inputs, settings, "meta")
        problem, sample = self._posed(inputs, settings, out, lse)
        fill = _backend_for(problem, sample, BACKENDS).prepare_forward(problem, sample)
        out_shape, lse_shape, lse_dtype = tuple(out.shape), tuple(lse.shape), lse.dtype

        def run(inputs: Inputs) -> Results:
            out, lse = inputs.query.new_empty(out_shape), inputs.query.new_empty(lse_shape, dtype=lse_dtype)
            fill(self._derive(_buffers(inputs, out, lse), settings))
            return out, lse

        return run

    def flops(self, inputs: Inputs, settings: Settings) -> int:
        return _flops(*self._posed(inputs, settings), key_products=1, value_products=1)

    def gradients(self, inputs: Any, settings: Any, needed: Container[str], *results: Any) -> Gradients:
        if settings.scoring.precision != "exact":  # a program that was exported without gradients is asked for them
            raise ValueError(f"precision is {settings.scoring.precision!r}, which has no gradients; give 'exact'")
        out, lse, out_grad, lse_grad = results
        of_keys = "key" in needed or "value" in needed
        of_additional = "additional_keys" in needed or "additional_values" in needed
        wanted = True, of_keys, of_keys, "bias" in needed, of_additional, of_additional
        backward, out_grad = self._backward, torch.zeros_like(out) if out_grad is None else out_grad
        of_backward = backward.settings(wanted, *[getattr(settings, name) for name in backward.settings._fields[1:]])
        grads = backward(backward.tensors(out, lse, out_grad, lse_grad, *inputs), of_backward)
        return dict(zip(INPUTS, grads, strict=True))

    def on_dtensors(self, inputs: Inputs, settings: Settings) -> Results:
        from ninjaless.attention.sharding import on_shards

        def on_shard(heads: slice, *shards: Tensor | None) -> Results:
            return self(self.tensors(*shards, *inputs[len(INPUTS) :]), settings.of_heads(heads))

        if any(each is not None for each in inputs[len(INPUTS) :]):
            raise NotImplementedError(
                "DTensors do not go with lengths, offsets, slopes or dropout; call this on each one's to_local()"
            )
        axis = 1 if self._heads_last is from_heads_first else inputs.query.dim() - 2
        out, lse = on_shards(on_shard, inputs[: len(INPUTS)], head_axes=(axis, axis, axis, 0, 2, 2))
        return out, lse


def _buffers(inputs: Sequence[Tensor | None], *more: Tensor | None) -> Buffers:
    """`more` are the fields of `Buffers` from `out` on."""
    return Buffers(*inputs[: len(INPUTS)], *more, pattern_tensors=inputs[len(INPUTS) :])  # type: ignore[misc]


class _Backward(Op[Any, Any, tuple[Tensor, ...]]):
    """It takes the results and their gradients, then the inputs; and which gradients are wanted, then the settings."""

    results = len(INPUTS)

    def __init__(self, name: str, inputs: type, settings: type, heads_last: View, derive: Derive) -> None:
        outcome = {"out": Tensor, "lse": Tensor, "out_grad": Tensor, "lse_grad": Tensor | None}
        super().__init__(name, _prefixed(outcome, inputs), _prefixed({"wanted": tuple[bool, ...]}, settings))
        self._forward_settings, self._heads_last, self._derive = settings, heads_last, derive

    def _posed(self, tensors: Any, settings: Any, *grads: Tensor | None) -> tuple[Problem, Buffers]:
        (out, lse, out_grad, lse_grad, *inputs), of_forward = tensors, self._forward_settings(*settings[1:])
        buffers = _buffers(tuple(inputs), out, lse, out_grad, lse_grad, *grads)
        return _posed(self._derive(buffers, of_forward), of_forward, self._heads_last)

    def allocate(self, tensors: Any, settings: Any, device: str | None = None) -> tuple[Tensor, ...]:
        """An op cannot return None, so a gradient that is not wanted has no elements."""
        inputs = [getattr(tensors, name) if want else None for name, want in zip(INPUTS, settings.wanted, strict=True)]
        return tuple([tensors.out.new_empty(0) if t is None else t.new_empty(t.shape, device=device) for t in inputs])

    def in_pytorch(self, tensors: Any, settings: Any) -> tuple[Tensor, ...]:
        grads = _in_pytorch(pytorch.backward, *self._posed(tensors, settings))
        pairs = [(getattr(grads, grad), getattr(tensors, name)) for grad, name in zip(GRADIENTS, INPUTS, strict=True)]
        return tuple([None if grad is None else grad.reshape(tensor.shape) for grad, tensor in pairs])  # type: ignore[misc]

    def prepare(self, tensors: Any, settings: Any) -> Callable[[Any], tuple[Tensor, ...]]:
        future = zip(self.allocate(tensors, settings, "meta"), settings.wanted, strict=True)
        problem, sample = self._posed(tensors, settings, *(grads := [grad if want else None for grad, want in future]))
        fill = _backend_for(problem, sample, TRAINING_BACKENDS).prepare_backward(problem, sample)
        shapes = [None if grad is None else tuple(grad.shape) for grad in grads]
        of_forward = self._forward_settings(*settings[1:])

        def run(tensors: Any) -> tuple[Any, ...]:
            out, lse, out_grad, lse_grad, *inputs = tensors
            grads = [None if shape is None else t.new_empty(shape) for t, shape in zip(inputs, shapes, strict=False)]
            fill(self._derive(_buffers(tuple(inputs), out, lse, out_grad, lse_grad, *grads), of_forward))
            return tuple(grads)

        return run

    def flops(self, tensors: Any, settings: Any) -> int:
        """As PyTorch counts its own: the scores again, dP, and the three gradients."""
        return _flops(*self._posed(tensors, settings), key_products=3, value_products=2)


def _prefixed(fields: dict[str, Any], rest: type) -> Any:
    """Gradients are always exact, so a precision, which comes last, is left out."""
    kept = [field for field in typing.get_type_hints(rest).items() if field[0] != "precision"]
    return NamedTuple(f"Backward{rest.__name__}", [*fields.items(), *kept])  # type: ignore[misc]
