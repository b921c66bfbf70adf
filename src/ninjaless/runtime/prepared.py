"""Doing an op's thinking once. A small kernel runs in less time than Python takes to check and plan it."""

from __future__ import annotations

import marshal
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ninjaless.runtime import paths
from ninjaless.runtime.ops import is_recorded, must_decompose

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_MOST_ENTRIES = 4096


class Prepared:
    """An op's implementation, from `prepare(*tensors, *settings)`, which returns `run(*tensors)`.

    `prepare` may depend on anything but the tensors' contents and addresses. It runs once for each kind of call.
    """

    def __init__(self, prepare: Callable[..., Callable[..., Any]], tensor_count: int) -> None:
        self._prepare, self._count = prepare, tensor_count
        self._known: dict[Any, tuple[Callable[..., Any], Sequence[Any]]] = {}
        self.with_autograd: Any = None  # what `differentiate` returned for the op

    def __call__(self, *arguments: Any) -> Any:
        tensors = arguments[: self._count]
        return self._find(None, tensors, arguments[self._count :])[0](*tensors)

    def after(self, check: Callable[..., Sequence[Any]], tensors: Sequence[Any], options: Sequence[Any]) -> Any:
        """Run on what a user passed. `check(*tensors, *options)` raises, or returns the op's arguments."""
        run, settings = self._find(check, tensors, options)
        if is_recorded(tensors):
            return self.with_autograd(*tensors, *settings, lambda: run(*tensors))
        return run(*tensors)

    def _find(self, check: Any, tensors: Sequence[Any], options: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        key = _key(check, tensors, options)
        found = self._known.get(key)
        if found is None:
            arguments = check(*tensors, *options) if check else (*tensors, *options)
            found = self._prepare(*arguments), arguments[self._count :]
            if len(self._known) >= _MOST_ENTRIES:
                self._known.clear()
            if key is not None:
                self._known[key] = found
        return found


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
    """Whether nothing in PyTorch but autograd wants to see this call, so that `Prepared.after` may take it."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
        or must_decompose()
    ):
        return False
    try:  # meta tensors, and autograd's lazy zeros, have a null address
        return not [t for t in tensors if t is not None and (type(t) not in _PLAIN or t.is_neg() or not t.data_ptr())]
    except RuntimeError:  # a batched gradient has none at all
        return False
