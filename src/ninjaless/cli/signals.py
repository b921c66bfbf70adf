"""Ending on a signal with nothing left half done."""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

_ENDING = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]


@contextmanager
def _handled(numbers: Iterable[int], handler: Callable[[int], object]) -> Iterator[None]:
    heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]  # nohup ignores SIGHUP
    previous = {number: signal.signal(number, lambda number, _: handler(number)) for number in heeded}
    try:
        yield
    finally:
        for number, each in previous.items():
            signal.signal(number, each)


@contextmanager
def unwinding() -> Iterator[None]:
    """Being told to end raises SystemExit, so that temporary folders and child processes are cleaned up."""
    with _handled(_ENDING, lambda number: sys.exit(128 + number)):
        yield


@contextmanager
def deferred() -> Iterator[None]:
    """For a step that is over in a moment: a signal takes effect after it."""
    received: list[int] = []
    try:
        with _handled([signal.SIGINT, *_ENDING], received.append):
            yield
    finally:
        for number in received:
            signal.raise_signal(number)
