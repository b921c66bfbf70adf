"""The disk cache of compiled code. It is disposable: a damaged or unwritable entry only costs a compile."""

from __future__ import annotations

import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import platformdirs

import ninjaless
from ninjaless.runtime import folders

VARIABLE = "NINJALESS_CACHE"
_DIGEST_SIZE = hashlib.sha256().digest_size


def folder() -> Path:
    if chosen := os.environ.get(VARIABLE):
        return Path(os.path.expanduser(chosen)).absolute()
    with suppress(RuntimeError, OSError):
        if (usual := platformdirs.user_cache_path("ninjaless", appauthor=False)).is_absolute():
            return usual
    return Path(_without_a_home().name)


@functools.cache
def _without_a_home() -> tempfile.TemporaryDirectory[str]:
    """It lasts as long as the process. Under a fixed name, another user could plant code in it."""
    return tempfile.TemporaryDirectory(prefix="ninjaless-", ignore_cleanup_errors=True)


def cached(key: str, build: Callable[[], bytes], is_current: Callable[[bytes], bool] = lambda _: True) -> bytes:
    """Return what `build` makes. Among processes that ask for one key at once, one builds and the others wait.

    `is_current` may reject an entry, for when what it depends on is only known after building it.
    """
    entry = folder() / "kernels" / hashlib.sha256(f"{ninjaless.__version__} {key}".encode()).hexdigest()[:40]
    if (content := _read(entry)) is not None and is_current(content):
        return content
    with ExitStack() as held:
        with suppress(OSError, NotImplementedError):  # some network file systems have no locks
            held.enter_context(folders.lock(entry.with_suffix(".lock")))
        if (content := _read(entry)) is None or not is_current(content):
            content = build()
            with suppress(OSError):
                _publish(entry, content)
        return content


def _read(entry: Path) -> bytes | None:
    try:
        stored = entry.read_bytes()
    except OSError:
        return None
    digest, content = stored[:_DIGEST_SIZE], stored[_DIGEST_SIZE:]
    return content if hashlib.sha256(content).digest() == digest else None


def _publish(entry: Path, content: bytes) -> None:
    draft = entry.with_suffix(".draft")
    try:
        draft.write_bytes(hashlib.sha256(content).digest() + content)
        draft.replace(entry)
    finally:
        draft.unlink(missing_ok=True)
