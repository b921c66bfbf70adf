"""Users' kernels as PyTorch ops. An op takes the launch's shape, then the leaves of the kernel's arguments."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ninjaless.jit.launching import Launchable, checked_shape
from ninjaless.jit.parameters import Pointer, View
from ninjaless.runtime.ops import must_decompose

if TYPE_CHECKING:
    from ninjaless.jit.kernel import Kernel

_SHAPE = "SymInt[] grid, SymInt[] block, SymInt shared_memory"


def _own_name(kernel: Kernel, *details: Any) -> str:
    """The same in every process, and new whenever the kernel is."""
    digest = hashlib.sha256(kernel.binary(kernel.compiler.arch)[0] + repr((kernel.name, details)).encode()).hexdigest()
    return "ninjaless_jit::" + re.sub(r"\W+", "_", f"{kernel.name}_{digest[:12]}").lstrip("_")


def _schema(kernel: Kernel, mutated: Collection[int] = ()) -> str:
    kinds = [f"Tensor(a{slot}!)?" if slot in mutated else kind.schema for slot, (_, kind) in enumerate(kernel.leaves)]
    return ", ".join([_SHAPE, *(f"{kind} leaf{slot}" for slot, kind in enumerate(kinds))])


def _tensor_slots(kernel: Kernel, argument: str, names: Sequence[str]) -> list[int]:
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


class KernelOp(Launchable):
    def __init__(self, kernel: Kernel, name: str | None, mutates: Sequence[str] | None) -> None:
        self.name, self.parameters = kernel.name, kernel.parameters
        if mutates is None:
            mutates = [
                leaf
                for leaf, kind in kernel.leaves
                if isinstance(kind, View) or (isinstance(kind, Pointer) and not kind.is_const)
            ]
        mutated = sorted(set(_tensor_slots(kernel, "mutates", [mutates] if isinstance(mutates, str) else mutates)))

        def launch(grid: Any, block: Any, shared_memory: int, *leaves: Any) -> None:
            kernel.run(checked_shape(grid, block, shared_memory), leaves)

        self._op = torch.library.custom_op(
            name or _own_name(kernel, mutated),
            launch,
            mutates_args=[f"leaf{slot}" for slot in mutated],
            schema=f"({_schema(kernel, mutated)}) -> ()",
        )
        self._op.register_fake(lambda *_: None)

    def _launch(self, grid: Any, block: Any, shared_memory: Any, /, *arguments: Any, **named: Any) -> None:
        self._op(grid, block, shared_memory, *self.flatten(arguments, named))


class Differentiated(Launchable):
    """A Slang kernel and its backward derivative, as one function of its inputs that returns new outputs.

    That derivative adds into the inputs' gradients, zeroes the outputs' gradients as it reads them, and writes the
    outputs again. So it gets zeros for the first and copies of the other two.
    """

    def __init__(self, kernel: Kernel, derivative: Kernel, outputs: Sequence[str]) -> None:
        self.name, self.parameters = kernel.name, kernel.parameters
        gradients = {
            slot for slot, (_, kind) in enumerate(kernel.leaves) if isinstance(kind, View) and kind.is_gradient
        }
        written = [slot for slot in _tensor_slots(kernel, "outputs", outputs) if slot not in gradients]
        read = [slot - 1 for slot in sorted(gradients) if slot - 1 not in written]  # a gradient follows its tensor
        self._gradients = sorted(gradients)

        def prepared(leaves: Sequence[Any]) -> list[Any]:
            dense = [leaf.contiguous() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            return [leaf.clone() if slot in written else leaf for slot, leaf in enumerate(dense)]

        def forward(grid: Any, block: Any, shared_memory: int, *leaves: Any) -> list[Tensor]:
            kernel.run(checked_shape(grid, block, shared_memory), values := prepared(leaves))
            return [values[slot] for slot in written]

        def backward(upstream: list[Tensor], grid: Any, block: Any, shared_memory: int, *leaves: Any) -> list[Tensor]:
            values = prepared(leaves)
            for slot in gradients:
                values[slot] = torch.zeros_like(values[slot - 1], dtype=torch.float32)
                if slot - 1 in written:
                    values[slot].copy_(upstream[written.index(slot - 1)])
            derivative.run(checked_shape(grid, block, shared_memory), values)
            return [values[slot + 1].to(values[slot].dtype) for slot in read]

        name, schema = _own_name(kernel, "outputs", written), _schema(kernel)
        self._op = torch.library.custom_op(name, forward, mutates_args=(), schema=f"({schema}) -> Tensor[]")
        self._op.register_fake(lambda *given: [given[3 + slot].new_empty(given[3 + slot].shape) for slot in written])
        backward_op = torch.library.custom_op(
            f"{name}_backward", backward, mutates_args=(), schema=f"(Tensor[] upstream, {schema}) -> Tensor[]"
        )
        backward_op.register_fake(lambda *given: [given[4 + slot].new_empty(given[4 + slot].shape) for slot in read])

        def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in inputs))
            ctx.others = [None if isinstance(value, Tensor) else value for value in inputs]

        def gradients_of(ctx: Any, upstream: list[Tensor]) -> tuple[Any, ...]:
            inputs = [
                other if saved is None else saved for saved, other in zip(ctx.saved_tensors, ctx.others, strict=True)
            ]
            found = dict(zip(read, backward_op(upstream, *inputs), strict=True))
            return None, None, None, *(found.get(slot) for slot in range(len(kernel.leaves)))

        self._op.register_autograd(gradients_of, setup_context=save)

    def _launch(self, grid: Any, block: Any, shared_memory: Any, /, *arguments: Any, **named: Any) -> Any:
        if must_decompose():
            raise NotImplementedError(f"torch.func and forward mode cannot transform {self.name}; use {self.name}.fwd")
        leaves = self.flatten(arguments, named)
        results = self._op(
            grid, block, shared_memory, *[None if i in self._gradients else x for i, x in enumerate(leaves)]
        )
        return results[0] if len(results) == 1 else tuple(results)
