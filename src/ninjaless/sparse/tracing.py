"""Keeping torch.compile out of what depends on the coordinates' values.

Where a graph breaks inside a call, torch.compile starts again in each function below it, and compiles each of those
anew for every width and stencil. So the break is made at the layer, which then runs eagerly as a whole.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch

from ninjaless.runtime import internals

Function = TypeVar("Function", bound=Callable[..., Any])
Made = TypeVar("Made")


def untraced(function: Function, sites_in: Callable[[Sequence[Any]], list[Any]] | None = None) -> Function:
    """Runs eagerly under torch.compile, unless `fullgraph` forbids that.

    With `sites_in`, which finds the `Sites` among some values, it may be traced as a part of its caller's graph. But
    once a layer has run eagerly on some sites, all later ones do, or each stretch between two would be compiled.
    """

    def eagerly(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        for sites in sites_in([*args, *kwargs.values(), result]) if sites_in else ():
            sites.broke_a_graph = True
        return result

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        # Spelled from `torch`: the compiler passes over a function that names neither that nor a tensor.
        if torch.compiler.is_dynamo_compiling() and _may_break():
            if sites_in is None or _is_outermost():
                return _call_untraced(eagerly, *args, **kwargs)
            if True in [sites.broke_a_graph for sites in sites_in([*args, *kwargs.values()])]:
                return _call_untraced(eagerly, *args, **kwargs)
        return function(*args, **kwargs)

    # The limit on recompiles is counted for each code object.
    wrapper.__code__ = wrapper.__code__.replace(co_name=function.__name__)
    return cast(Function, functools.update_wrapper(wrapper, function))


def for_keeps(make: Callable[[], Made]) -> Made:
    """Make tensors that outlive the caller's modes: torch.compile, torch.func and inference mode."""
    return _call_untraced(_ordinarily, make) if "torch._dynamo" in sys.modules else _ordinarily(make)


def _ordinarily(make: Callable[[], Made]) -> Made:
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            return _ordinarily(make)
    return internals.outside_functorch(make)


@internals.never_traced
def _call_untraced(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@internals.while_tracing
def _may_break() -> bool:
    return internals.traced_frame()[0]


@internals.while_tracing
def _is_outermost() -> bool:
    return internals.traced_frame()[1] is globals()
