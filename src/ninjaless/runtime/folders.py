"""Folders that behave on Windows as they do elsewhere."""

from __future__ import annotations

import ctypes
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

DRAFT_PREFIX = ".ninjaless-"
_LONGEST_PATH = 2**15


@contextmanager
def drafts(parent: Path, prefix: str = DRAFT_PREFIX) -> Iterator[Path]:
    """A temporary folder for files that will be moved into `parent`. Its name is `prefix` and eight characters.

    On Windows, files from `tempfile`'s stay closed to other accounts, and it retries for hours where it may not write.
    """
    (folder := parent / f"{prefix}{secrets.token_hex(4)}").mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def check_writable(folder: Path) -> None:
    """Raises OSError. On Windows `os.access` says yes to every folder."""
    folder.mkdir(parents=True, exist_ok=True)
    with drafts(folder):
        pass


def lock(path: Path) -> filelock.BaseFileLock:
    """On Windows filelock would take a folder that it may not write for a lock that is held, and wait."""
    check_writable(path.parent)
    return filelock.FileLock(path)


def short_name(path: str) -> str:
    """For NVIDIA's tools, which on Windows read paths in a legacy code page. A drive may keep no such names."""
    if sys.platform == "win32" and not path.isascii():
        short = ctypes.create_unicode_buffer(_LONGEST_PATH)
        if ctypes.windll.kernel32.GetShortPathNameW(path, short, _LONGEST_PATH):
            return short.value
        if (parent := os.path.dirname(path)) != path:  # what is not there yet has only its own name
            return os.path.join(short_name(parent), os.path.basename(path))
    return path
