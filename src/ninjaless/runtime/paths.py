"""The names of the paths that a call may take, and how a user asks which, or overrides the choice."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

PATHS = ("hopper", "cuda", "triton", "torch", "hopper-8bit", "triton-8bit")
VARIABLE = "NINJALESS_PATH"


class Route(NamedTuple):
    """The path that a call takes, and why it takes no faster one."""

    path: str
    reason: str


class Answer(BaseException):
    """Carries a route out of a call that `which_path` began, before anything is launched."""


override = os.environ.get(VARIABLE) or None  # checked at its first use, so that the package still imports
# Set while calls launch nothing and must not be remembered: to `Answer` by `which_path`, or by `device.rehearse`.
dry_run: ContextVar[object] = ContextVar("dry_run", default=None)


def _checked(path: str | None, source: str) -> str | None:
    if path is not None and path not in PATHS:
        raise ValueError(f"{source} is {path!r}; use one of {', '.join(map(repr, PATHS))}")
    return path


def forced() -> str | None:
    return _checked(override, VARIABLE)


@contextmanager
def force_path(path: str | None) -> Iterator[None]:
    """Make ops take one path: "hopper", "cuda", "triton" or "torch". None restores the automatic choice.

    "hopper-8bit" and "triton-8bit" apply only to attention with `precision="8bit"`.

    It holds for the whole process, because autograd runs backward passes on threads of its own.
    """
    global override
    previous, override = override, _checked(path, "path")
    try:
        yield
    finally:
        override = previous


def which_path(function: Callable[..., object], /, *args: object, **kwargs: object) -> Route:
    """Say which path the first ninjaless op in `function(*args, **kwargs)` would take, without running that op."""
    token = dry_run.set(Answer)
    try:
        function(*args, **kwargs)
    except Answer as answer:
        return Route(*answer.args)
    finally:
        dry_run.reset(token)
    raise ValueError(f"function {function!r} called no ninjaless op; pass an op, or a module that uses one")
