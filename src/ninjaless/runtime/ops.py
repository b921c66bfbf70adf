"""Registering functions as PyTorch ops, so that autograd, torch.compile and torch.export see them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from packaging.version import Version

if Version(torch.__version__).release < (2, 4):
    raise ImportError(f"ninjaless's ops need torch 2.4 or later, not {torch.__version__}; run: pip install -U torch")

_AUTOCAST_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
FLOATS = (*_AUTOCAST_DTYPES, torch.float64)
_library = torch.library.Library("ninjaless", "DEF")


def define(schema: str, compute: Callable[..., Any], allocate: Callable[..., Any]) -> Any:
    """Define an op that returns fresh tensors. `allocate` makes them, unfilled, for tracing."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, compute, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ninjaless::{name}", allocate, lib=_library)
    return getattr(torch.ops.ninjaless, name).default


def differentiate(op: Any, save: Callable[..., None], backward: Callable[..., Any]) -> Callable[..., Any]:
    """Give an op its derivative: `save(ctx, inputs, output)`, then `backward(ctx, *output_gradients)`.

    This is `torch.library.register_autograd` less the 20 microseconds that it spends on flattening arguments.
    Returns a way past the dispatcher, which takes the op's inputs and then a function of none that computes it.
    """

    def below_autograd(*inputs: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op(*inputs)

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = inputs[-1]()
        if isinstance(output, torch.Tensor) and output._is_view():  # autograd would forbid changing it in place
            output = output.detach()
        save(ctx, inputs[:-1], output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(lambda *given: (*backward(*given), None))}
    function: Any = type(op.overloadpacket.__name__, (torch.autograd.Function,), methods)

    def dispatch(*inputs: Any) -> Any:
        if is_recorded(inputs):
            return function.apply(*inputs, lambda: below_autograd(*inputs))
        return below_autograd(*inputs)

    _library.impl(op, dispatch, "Autograd")
    return function.apply


def is_recorded(inputs: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and True in [getattr(each, "requires_grad", False) for each in inputs]


def must_decompose() -> bool:
    """Whether the caller's transform needs plain PyTorch ops: torch.func, forward-mode autograd or ONNX export."""
    return bool(
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or _is_exporting_to_onnx()
    )


def _is_exporting_to_onnx() -> bool:
    """Asking takes microseconds, so only while something traces."""
    traces = torch.compiler.is_compiling() or torch._C._is_tracing() or torch._C._len_torch_dispatch_stack()
    return bool(traces and "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export())


def is_distributed(tensor: torch.Tensor) -> bool:
    """Whether it is a DTensor. Importing that class takes a second, which only those who use it should pay."""
    return type(tensor) is not torch.Tensor and type(tensor).__name__ == "DTensor"


def autocast(*tensors: Any) -> tuple[Any, ...]:
    """Cast tensors as autocast would a matrix product's operands. The first decides which device's setting applies."""
    kind = tensors[0].device.type if isinstance(tensors[0], torch.Tensor) else "meta"
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return tensors
    dtype = torch.get_autocast_dtype(kind)
    return tuple(t.to(dtype) if isinstance(t, torch.Tensor) and t.dtype in _AUTOCAST_DTYPES else t for t in tensors)
