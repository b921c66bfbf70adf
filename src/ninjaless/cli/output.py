"""How commands print."""

from __future__ import annotations

from typing import NoReturn

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

# Markup is off, so that text from users or peers is never read as styling.
out = Console(markup=False, emoji=False, highlight=False)
errors = Console(markup=False, emoji=False, highlight=False, stderr=True, soft_wrap=True)


def fail(message: object, status: int = 2) -> NoReturn:
    errors.print(f"ninjaless: {message}")
    raise typer.Exit(status)


def table(words: list[str], numbers: list[str]) -> Table:
    return Table(*words, *(Column(header, justify="right") for header in numbers), box=box.SIMPLE_HEAD, pad_edge=False)


def duration(milliseconds: float) -> str:
    return f"{milliseconds:.3g} ms" if milliseconds < 999.5 else f"{milliseconds / 1000:.3g} s"
