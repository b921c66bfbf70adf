"""How commands print."""

from __future__ import annotations

import sys
from typing import NoReturn

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

from ninjaless.runtime import paths

# Markup is off, so that text from users or peers is never read as styling.
out = Console(markup=False, emoji=False, highlight=False)
errors = Console(markup=False, emoji=False, highlight=False, stderr=True, soft_wrap=True)


def say(text: str) -> None:
    """Unwrapped, so that commands can be pasted, and in whatever the console can encode."""
    if sys.stdout:  # None when it is closed
        print(text.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding), flush=True)


def printable(text: str) -> str:
    """A path or an argument in it may hold characters that a terminal would act on."""
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)


def complain(message: object) -> None:
    errors.print(f"ninjaless: {printable(str(message))}")


def fail(message: object, status: int = 2) -> NoReturn:
    complain(message)
    raise typer.Exit(status)


def check_forced_path() -> None:
    """For commands that run ops, which would each raise."""
    try:
        paths.forced()
    except ValueError as error:
        fail(f"{error}, or unset it")


def table(words: list[str], numbers: list[str]) -> Table:
    return Table(*words, *(Column(header, justify="right") for header in numbers), box=box.SIMPLE_HEAD, pad_edge=False)


def duration(milliseconds: float) -> str:
    return f"{milliseconds:.3g} ms" if milliseconds < 999.5 else f"{milliseconds / 1000:.3g} s"
