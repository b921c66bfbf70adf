"""Reading paths. cmd.exe leaves `~` to the program, and so does every shell after `--option=` or inside quotes."""

from __future__ import annotations

import os
from pathlib import Path

import typer


def path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def file(text: str) -> Path:
    if not os.path.exists(found := path(text)) or found.is_dir():
        raise typer.BadParameter(f"{text!r} is no file; give one that exists")
    return found


def folder(text: str) -> Path:
    if not os.path.isdir(found := path(text)):
        raise typer.BadParameter(f"{text!r} is no folder; give one that exists")
    return found
