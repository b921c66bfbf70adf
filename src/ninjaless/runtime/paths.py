"""Which implementation a call takes, why, and how a user overrides that."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

PATHS = ("hopper", "cuda", "triton", "torch")
VARIABLE = "NINJALESS_PATH"


class Route(NamedTuple):
    """The path that a call takes, and why it takes no faster one."""

    path: str
    reason: str


class _Answer(BaseException):
    """Carries a route out of a call that `which_path` began, before anything is launched."""


def _checked(path: str | None, source: str) -> str | None:
    if path is not None and path not in PATHS:
        raise ValueError(f"{source} is {path!r}; use one of {', '.join(map(repr, PATHS))}")
    return path


_forced = os.environ.get(VARIABLE) or None  # checked at its first use, so that the package imports
_asking = ContextVar("asking", default=False)
_warned: set[str] = set()


@contextmanager
def force_path(path: str | None) -> Iterator[None]:
    """Make ops take one path: "hopper", "cuda", "triton" or "torch". None restores the automatic choice.

    It holds for the whole process, because autograd runs backward passes on threads of its own.
    """
    global _forced
    previous, _forced = _forced, _checked(path, "path")
    try:
        yield
    finally:
        _forced = previous


def forced() -> str | None:
    return _checked(_forced, VARIABLE)


def is_being_asked() -> bool:
    return _asking.get()


def which_path(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Route:
    """Say which path the first ninjaless op in `function(*args, **kwargs)` would take, without running that op."""
    token = _asking.set(True)
    try:
        function(*args, **kwargs)
    except _Answer as answer:
        return Route(*answer.args)
    finally:
        _asking.reset(token)
    raise ValueError(f"function {function!r} called no ninjaless op; pass an op, or a module that uses one")


def choose_path(obstacles: Mapping[str, str | None], *, on_gpu: bool) -> str:
    """Pick the first path with no obstacle. `obstacles` lists an op's kernel paths, fastest first."""
    if forced() is not None and _forced and obstacles.get(_forced):
        raise RuntimeError(
            f"The {_forced!r} path is forced, but {obstacles[_forced]}. Drop force_path() or unset {VARIABLE}."
        )
    if _forced is not None and _forced in (*obstacles, "torch"):
        path, reason = _forced, "it is forced"
    else:
        path, reason = "torch", "it is the fastest for this call"
        for candidate, obstacle in obstacles.items():
            if obstacle is None:
                path = candidate
                break
            reason = obstacle
    if _asking.get():
        raise _Answer(path, reason)
    if on_gpu and path == "torch" != _forced and reason not in _warned:
        _warned.add(reason)
        warnings.warn(f"ninjaless is using its slower PyTorch path: {reason}.", stacklevel=2)
    return path
