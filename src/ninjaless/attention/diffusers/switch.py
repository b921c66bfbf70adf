"""The hooks on a transformer, which hand each sparse layer its plan for the length of one call."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ninjaless.attention.diffusers import processors
from ninjaless.attention.diffusers.models import Model
from ninjaless.attention.diffusers.plans import Neighborhoods, Plan, Tiles
from ninjaless.attention.diffusers.steps import StepCounter
from ninjaless.runtime import internals

_SWITCH = "_ninjaless_switch"
State = list[tuple[Plan | None, bool]]  # of each sparse layer's slot


class Switch:
    """Its hooks are torch's: diffusers' own replace `forward`, which CPU offload undoes and `deepcopy` shares."""

    def __init__(
        self, transformer: nn.Module, model: Model, pattern: Tiles | Neighborhoods, layers: list[int], dense_steps: int
    ) -> None:
        self.model, self.pattern, self.layers, self.dense_steps = model, pattern, layers, dense_steps
        has_strategy = isinstance(pattern, Tiles) and pattern.strategy is not None
        self.steps = StepCounter() if dense_steps or has_strategy else None
        self.names = list(inspect.signature(type(transformer).forward).parameters)[1:]
        every = model.layers(transformer)
        self.modules: list[Any] = [every[layer] for layer in layers]
        self.before: State = []
        for module in self.modules:
            setattr(module, processors.SLOT, processors.Slot())
            processors.make_sparse(module.processor)
        self.handles = [
            transformer.register_forward_pre_hook(self.begin, with_kwargs=True),
            transformer.register_forward_hook(self.end, always_call=True),
        ]
        setattr(transformer, _SWITCH, self)

    # A compiled transformer's hooks run outside its graph, so they may read tensors and keep count.
    @torch.compiler.disable
    def begin(self, transformer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.before = _state_of(self.modules)  # if this call is itself checkpointed, a backward pass may be running
        arguments = {**dict(zip(self.names, args, strict=False)), **kwargs}
        layout, latents, step = self.model.layout(transformer.config, arguments), arguments["hidden_states"], 0
        if self.steps is not None:
            if transformer.training and torch.is_grad_enabled():
                raise ValueError(
                    "dense_steps or mask_strategy is set, but training has no order of steps; give a window alone, "
                    "or call transformer.eval() to sample"
                )
            step = self.steps.count(arguments["timestep"], latents, layout.grid)
        for module in self.modules:
            processors.make_sparse(module.processor)  # fusing projections or loading an adapter replaces it
        plans: Sequence[Plan | None] = [None] * len(self.layers)
        if step >= self.dense_steps:
            plans = self.pattern.plans(layout, step, self.layers, latents.device)
        _hand_out(self.modules, [(plan, True) for plan in plans])

    @torch.compiler.disable
    def end(self, transformer: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if output is not None and output[0].requires_grad:
            # Changing a view in place would bypass a hook on it.
            whole = output[0] if output[0]._base is None else output[0]._base
            whole.register_hook(functools.partial(_resume, self.modules, _state_of(self.modules)))
        _hand_out(self.modules, self.before)
        self.before = []


def _resume(modules: Sequence[nn.Module], state: State, _: object) -> None:
    """Checkpointed blocks run again in the backward pass, perhaps after a call with another grid or step."""
    _hand_out(modules, state)
    internals.after_backward(functools.partial(_hand_out, modules, [(None, False)] * len(modules)))


def _state_of(modules: Sequence[nn.Module]) -> State:
    return [(slot.plan, slot.is_running) for slot in (getattr(module, processors.SLOT) for module in modules)]


def _hand_out(modules: Sequence[nn.Module], state: State) -> None:
    """Slots are looked up anew, since a dense teacher may turn them off and on before the backward pass."""
    for module, (plan, is_running) in zip(modules, state, strict=False):
        if slot := getattr(module, processors.SLOT, None):
            slot.plan, slot.is_running = plan, is_running


def turn_off(transformer: nn.Module) -> None:
    if (switch := vars(transformer).pop(_SWITCH, None)) is None:
        return
    for handle in switch.handles:
        handle.remove()
    for module in switch.modules:
        delattr(module, processors.SLOT)
    for module in switch.model.layers(transformer):
        processors.make_stock(module.processor)
