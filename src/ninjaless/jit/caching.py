"""Users' compiled code in ninjaless's cache."""

from __future__ import annotations

import json
import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ninjaless.runtime import cache

_EPOCH = "jit-epoch"  # a file that every `clear` changes


def cached(inputs: object, build: Callable[[], bytes], is_current: Callable[[bytes], bool] = lambda _: True) -> bytes:
    """What `build` makes from `inputs`, which are JSON.

    The epoch is in the entry and not in its key, so that a program which always clears overwrites what it left.
    """
    epoch = _epoch()
    stored = cache.cached(
        json.dumps(inputs),
        lambda: epoch + build(),
        lambda stored: stored.startswith(epoch) and is_current(stored.removeprefix(epoch)),
    )
    return stored.removeprefix(epoch)


def clear() -> None:
    """Have every source compiled again at its next load, in any process."""
    with suppress(OSError):  # what cannot be written is still keyed by contents
        cache.folder().mkdir(parents=True, exist_ok=True)
        (cache.folder() / _EPOCH).write_text(secrets.token_hex(8))


def _epoch() -> bytes:
    with suppress(OSError):
        return (cache.folder() / _EPOCH).read_bytes() + b"\n"
    return b"\n"


def stamp(path: Path) -> tuple[str, int, int] | str:
    """Tells one build of a tool from another, without reading 100 MB. One that the system finds has only a name."""
    return (str(path), path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else str(path)


def switches(*prefixes: str) -> list[tuple[str, str]]:
    """The environment variables that steer a compiler."""
    return sorted((name, value) for name, value in os.environ.items() if name.startswith(prefixes))
