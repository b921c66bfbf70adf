"""A progress bar that short work never shows."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")
PATIENCE_SECONDS = 2.0


def with_progress(items: Sequence[Item], description: str) -> Iterator[Item]:
    start = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - start >= PATIENCE_SECONDS:
            from rich.console import Console
            from rich.progress import Progress

            with Progress(console=Console(stderr=True)) as bar:
                task = bar.add_task(description, total=len(items), completed=done)
                for remaining in items[done:]:
                    yield remaining
                    bar.advance(task)
            return
        yield item
