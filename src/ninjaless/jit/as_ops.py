"""Users' kernels as PyTorch ops. An op takes the launch's shape, then the leaves of the kernel's arguments."""

from __future__ import annotations

import hashlib
import re
import warnings
from collections.abc import Collection, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ninjaless.jit.launching import Launchable, Sizes, checked_shape
from ninjaless.jit.parameters import Kind, Leaf, Pointer, View
from ninjaless.runtime.nvidia.cubin import Shape
from ninjaless.runtime.ops import must_decompose

_SHAPE = "SymInt[] grid, SymInt[] block, SymInt shared_memory"


class Runnable(Protocol):
    """What an op needs of its kernel."""

    name: str
    parameters: Sequence[tuple[str, Kind]]
    leaves: Sequence[tuple[str, Leaf]]

    def image(self) -> bytes: ...
    def variables(self) -> list[str]: ...
    def run(self, shape: Shape, leaves: Sequence[object]) -> None: ...


def _own_name(kernel: Runnable, *details: object) -> str:
    """The same in every process, and new whenever the kernel is."""
    digest = hashlib.sha256(kernel.image() + repr((kernel.name, details)).encode()).hexdigest()
    return "ninjaless_jit::" + re.sub(r"\W+", "_", f"{kernel.name}_{digest[:12]}").lstrip("_")


def _schema(kernel: Runnable, mutated: Collection[int] = ()) -> str:
    kinds = [f"Tensor(a{slot}!)?" if slot in mutated else kind.schema for slot, (_, kind) in enumerate(kernel.leaves)]
    return ", ".join([_SHAPE, *(f"{kind} leaf{slot}" for slot, kind in enumerate(kinds))])


def _tensor_slots(kernel: Runnable, argument: str, names: Sequence[str]) -> list[int]:
    """The tensor leaves of the named parameters, gradients included."""
    slots = []
    for name in names:
        inside = [
            slot
            for slot, (leaf, kind) in enumerate(kernel.leaves)
            if isinstance(kind, Pointer | View) and (leaf == name or leaf.startswith((f"{name}.", f"{name}[")))
        ]
        if not inside:
            known = ", ".join(leaf for leaf, kind in kernel.leaves if isinstance(kind, Pointer | View))
            raise ValueError(f"{argument} names {name!r}, which is no tensor of {kernel.name}; choose from: {known}")
        slots += inside
    return slots


def _warn_of_hidden_state(kernel: Runnable) -> None:
    if names := kernel.variables():
        warnings.warn(
            f"the source of {kernel.name} has the variables {', '.join(names)}. torch.compile cannot see them, and may "
            "drop or reorder an op that writes one; keep that state in a tensor, or make them const",
            stacklevel=4,
        )


class KernelOp(Launchable):
    def __init__(self, kernel: Runnable, name: str | None, mutates: Sequence[str] | None) -> None:
        self.name, self.parameters = kernel.name, kernel.parameters
        if mutates is None:
            mutates = [
                leaf
                for leaf, kind in kernel.leaves
                if isinstance(kind, View) or (isinstance(kind, Pointer) and not kind.is_const)
            ]
        mutated = sorted(set(_tensor_slots(kernel, "mutates", [mutates] if isinstance(mutates, str) else mutates)))
        _warn_of_hidden_state(kernel)

        def launch(grid: Sizes, block: Sizes, shared_memory: int, *leaves: object) -> None:
            kernel.run(checked_shape(grid, block, shared_memory), leaves)

        self._op = torch.library.custom_op(
            name or _own_name(kernel, mutated),
            launch,
            mutates_args=[f"leaf{slot}" for slot in mutated],
            schema=f"({_schema(kernel, mutated)}) -> ()",
        )
        self._op.register_fake(lambda *_: None)

    def _launch(self, grid: Sizes, block: Sizes, shared_memory: int, /, *arguments: object, **named: object) -> None:
        self._op(grid, block, shared_memory, *self.flatten(arguments, named))


class Differentiated(Launchable):
    """A Slang kernel and its backward derivative, as one function of its inputs that returns new outputs.

    That derivative adds into the inputs' gradients, zeroes the outputs' gradients as it reads them, and writes the
    outputs again. So it gets zeros for the first and copies of the other two.
    """

    def __init__(self, kernel: Runnable, derivative: Runnable, outputs: Sequence[str]) -> None:
        self.name, self.parameters = kernel.name, kernel.parameters
        gradients = {
            slot for slot, (_, kind) in enumerate(kernel.leaves) if isinstance(kind, View) and kind.is_gradient
        }
        written = [slot for slot in _tensor_slots(kernel, "outputs", outputs) if slot not in gradients]
        read = [slot - 1 for slot in sorted(gradients) if slot - 1 not in written]  # a gradient follows its tensor
        self._gradients = sorted(gradients)
        _warn_of_hidden_state(kernel)

        def prepared(leaves: Sequence[object]) -> list[Any]:
            dense: list[Any] = [leaf.contiguous() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            return [leaf.clone() if slot in written else leaf for slot, leaf in enumerate(dense)]

        def forward(grid: Sizes, block: Sizes, shared_memory: int, *leaves: object) -> list[Tensor]:
            kernel.run(checked_shape(grid, block, shared_memory), values := prepared(leaves))
            return [values[slot] for slot in written]

        def backward(grid: Sizes, block: Sizes, shared_memory: int, *tensors: object) -> object:
            values = prepared(tensors[: len(kernel.leaves)])
            upstream: dict[int, Any] = dict(zip(written, tensors[len(values) :], strict=True))
            for slot in gradients:
                values[slot] = torch.zeros_like(values[slot - 1], dtype=torch.float32)
                if slot - 1 in written:
                    values[slot].copy_(upstream[slot - 1])
            derivative.run(checked_shape(grid, block, shared_memory), values)
            return _returned([values[slot + 1].to(values[slot].dtype) for slot in read])

        def like(slots: list[int], given: Sequence[Any]) -> list[Tensor]:
            return [given[3 + slot].new_empty(given[3 + slot].shape) for slot in slots]

        name, schema = _own_name(kernel, "outputs", written), _schema(kernel)
        self._op = torch.library.custom_op(name, forward, mutates_args=(), schema=f"({schema}) -> Tensor[]")
        self._op.register_fake(lambda *given: like(written, given))
        # It takes and returns no lists, so that torch can loop over a batch of gradients by itself.
        upstreams = ", ".join(f"Tensor upstream{index}" for index in range(len(written)))
        backward_schema = f"({schema}, {upstreams}) -> ({', '.join(['Tensor'] * len(read))})"
        backward_op = torch.library.custom_op(f"{name}_gradients", backward, mutates_args=(), schema=backward_schema)
        backward_op.register_fake(lambda *given: _returned(like(read, given)))

        def save(ctx: Any, inputs: Sequence[object], output: object) -> None:
            ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in inputs))
            ctx.others = [None if isinstance(value, Tensor) else value for value in inputs]

        def gradients_of(ctx: Any, upstream: list[Tensor]) -> tuple[Tensor | None, ...]:
            inputs = [
                other if saved is None else saved for saved, other in zip(ctx.saved_tensors, ctx.others, strict=True)
            ]
            results = backward_op(*inputs, *upstream)
            found = dict(zip(read, [results] if len(read) == 1 else results or (), strict=True))
            return None, None, None, *(found.get(slot) for slot in range(len(kernel.leaves)))

        self._op.register_autograd(gradients_of, setup_context=save)

    def _launch(self, grid: Sizes, block: Sizes, shared_memory: int, /, *arguments: object, **named: object) -> object:
        if must_decompose(leaves := self.flatten(arguments, named)):
            raise NotImplementedError(f"torch.func and forward mode cannot transform {self.name}; use {self.name}.fwd")
        return _returned(
            self._op(grid, block, shared_memory, *[None if i in self._gradients else x for i, x in enumerate(leaves)])
        )


def _returned(tensors: list[Tensor]) -> Tensor | tuple[Tensor, ...] | None:
    """As an op returns none, one or several."""
    return tensors[0] if len(tensors) == 1 else tuple(tensors) if tensors else None
