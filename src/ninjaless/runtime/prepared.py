"""Doing an op's thinking once. A small kernel runs in less time than Python takes to check and plan it."""

from __future__ import annotations

import marshal
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ninjaless.runtime import paths
from ninjaless.runtime.ops import must_decompose

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_MOST_ENTRIES = 4096


class Prepared:
    """An op's implementation, from `prepare(*tensors, *settings)`, which returns `run(*tensors)`.

    `prepare` may depend on anything but the tensors' contents and addresses. It runs once for each kind of call.
    """

    def __init__(self, prepare: Callable[..., Callable[..., Any]], tensor_count: int) -> None:
        self._prepare, self._count = prepare, tensor_count
        self._runs: dict[Any, Callable[..., Any]] = {}

    def __call__(self, *arguments: Any) -> Any:
        return self.after(None, arguments[: self._count], arguments[self._count :])

    def after(self, check: Callable[..., Sequence[Any]] | None, tensors: Sequence[Any], options: Sequence[Any]) -> Any:
        """Run on what a user passed. `check(*tensors, *options)` raises, or returns the op's arguments."""
        key = _key(check, tensors, options)
        run = self._runs.get(key)
        if run is None:
            run = self._prepare(*(check(*tensors, *options) if check else (*tensors, *options)))
            if len(self._runs) >= _MOST_ENTRIES:
                self._runs.clear()
            if key is not None:
                self._runs[key] = run
        return run(*tensors)


def _key(check: Any, tensors: Sequence[Any], options: Any) -> Any:
    if paths.is_being_asked():
        return None
    try:
        facts = [t if t is None else (t.dtype, t.shape, t.stride(), t.device, t.data_ptr() & 15) for t in tensors]
        # Unlike a hash, marshal takes lists and tells 1 from True. It refuses all but Python's own types.
        return check, paths.forced(), marshal.dumps(options, 2), *facts
    except (ValueError, RuntimeError):  # such options, or a tensor with no strides
        return None


def needs_no_dispatcher(tensors: Sequence[Any]) -> bool:
    """Whether nothing in PyTorch wants to see this call, so that an op's implementation may be called directly."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
        or must_decompose()
    ):
        return False
    recording = torch.is_grad_enabled()
    for t in tensors:
        if t is not None and (type(t) not in _PLAIN or (recording and t.requires_grad) or t.is_meta or t.is_neg()):
            return False
    return True
