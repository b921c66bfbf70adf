"""Every private name of torch and Triton that ninjaless uses, and what it does where one is gone or has changed.

Each is tried once, at import. Without it a call is slower, never wrong: it goes through PyTorch's dispatcher, or
stock `triton.compile`.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def _private(name: str, works: Callable[[Any], object] = callable) -> Any:
    """`torch.<name>`, or None unless it passes a trial."""
    try:
        found = operator.attrgetter(name)(torch)
        return found if works(found) else None
    except Exception:
        return None


def _query(name: str) -> Callable[[], int] | None:
    return _private(name, lambda function: isinstance(function(), int))


_in_functorch = _query("_C._are_functorch_transforms_active")
_has_dual_level = _private("autograd.forward_ad", lambda module: isinstance(module._current_level, int))
_dispatch_modes = _query("_C._len_torch_dispatch_stack")
_watchers = (
    (_dispatch_modes, 0),
    (_query("_C._len_torch_function_stack"), 0),
    (_query("_C._is_tracing"), False),
    (_query("_C._autograd._profiler_enabled"), False),
    (_in_functorch, False),
    (_has_dual_level and functools.partial(getattr, forward_ad, "_current_level"), -1),
)
# All that may want to see an op, each as a question and its answer when idle. If one cannot be asked, it never is idle.
WATCHERS = [(ask, idle) if ask else (bool, True) for ask, idle in _watchers]

# Without it, each op asks about its own device.
is_any_autocast_enabled: Callable[[], int] = _query("_C._is_any_autocast_enabled") or (lambda: True)

# A context in which an op skips its own autograd kernel. Without it, `torch.library.register_autograd` does the work.
below_autograd = _private("_C._AutoDispatchBelowAutograd", lambda guard: hasattr(guard, "__enter__"))


def is_transformed(tensors: Iterable[object]) -> bool:
    """Whether torch.func or forward-mode autograd is at work, which see only plain PyTorch ops."""
    if _in_functorch and _has_dual_level:
        return bool(_in_functorch() or forward_ad._current_level >= 0)
    return any(isinstance(each, Tensor) and _is_wrapped(each) for each in tensors)


def _is_wrapped(tensor: Tensor) -> bool:
    if not torch.compiler.is_compiling() and torch.func.debug_unwrap(tensor, recurse=False) is not tensor:
        return True
    return forward_ad.unpack_dual(tensor).tangent is not None


def teach_flop_counters(formulas: Mapping[object, Callable[..., int]]) -> None:
    """Give any active `FlopCounterMode` our formulas. Registering them at import would import Triton."""
    with contextlib.suppress(AttributeError):
        for mode in torch.utils._python_dispatch._get_current_dispatch_mode_stack():
            getattr(getattr(mode, "counter", mode), "flop_registry", {}).update(formulas)


def stream_getter(index: int) -> Callable[[int], int]:
    """From a device's index to its current CUDA stream. The public way builds an object each time."""

    def public(index: int) -> int:
        return torch.cuda.current_stream(index).cuda_stream

    return _private("_C._cuda_getCurrentRawStream", lambda quick: quick(index) == public(index)) or public


def gluon_source() -> Any:
    """The class that `triton.compile` takes for a Gluon kernel. Without it, the portable kernels run."""
    try:
        from triton.experimental.gluon._runtime import GluonASTSource
    except ImportError:
        return None
    return GluonASTSource


def triton_compile(scratch: str, *arguments: object) -> Any:
    """`triton.compile`, with the folder `scratch` in place of Triton's cache.

    That cache needs a writable home, trusts whatever it finds there, and hashes all of Triton for its first key. So
    this runs a copy of the function with other globals, which changes nothing for anyone else.
    """
    import triton

    try:
        files = object.__new__(sys.modules["triton.runtime.cache"].FileCacheManager)
        files.cache_dir = files.lock_path = scratch
        stock = triton.compile
        replaced = {"get_cache_manager": lambda _: files, "get_cache_key": lambda *_, **__: "", "triton_key": str}
        return types.FunctionType(stock.__code__, stock.__globals__ | replaced, argdefs=stock.__defaults__)(*arguments)
    except (AttributeError, KeyError, TypeError):
        return triton.compile(*arguments)
