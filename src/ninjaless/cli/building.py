"""Running a build: its toolchain, its log, its repairs as they are made, and the cause if it fails."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from ninjaless.cli.output import complain, errors
from ninjaless.cli.process import run_logged

if TYPE_CHECKING:
    from ninjaless.diagnose.toolchain import Toolchain


def described(toolchain: Toolchain, *more: str, with_lists: bool = False) -> list[str]:
    from ninjaless.runtime import cache

    return [
        f"For torch {toolchain.torch.version}, in {cache.folder() / 'toolchains'}:",
        *(f"  {'already here' if each.is_complete else 'to download'}: {each}" for each in toolchain.downloads),
        *(f"  {name}={value}" for name, value in toolchain.settings.items()),
        *(f"  {name} starts with {value}" for name, value in toolchain.additions.items() if with_lists),
        *more,
        *toolchain.notes,
    ]


def fetch(toolchain: Toolchain) -> None:
    from ninjaless.runtime import cache, folders

    for name in ("toolchains", "builds"):
        folders.check_writable(cache.folder() / name)
    toolchain.fetch()


def run(
    command: list[str],
    toolchain: Toolchain,
    repairs: bool = True,
    already_said: Iterable[str] = (),
    adjust: Callable[[dict[str, str]], dict[str, str]] = dict,
) -> int:
    from ninjaless.repairs import installing

    log, said = _new_log(), set(already_said)
    with _relaying(log.with_suffix(".repairs"), said) as journal:
        environment = adjust(installing.variables(toolchain, repairs, journal))
        status = _explained(command, environment, log, "had_toolchain", *["had_repairs"] * repairs)
    if made := sorted(line for line in said if line.startswith("repair:")):
        with log.open("a", encoding="utf-8") as stream:
            stream.writelines(f"ninjaless: {line}\n" for line in made)
    outcome = f"the command ended with status {status}" if status else "done"
    hint = " (--no-repairs builds without the repairs)" * bool(status and made)
    errors.print(f"ninjaless: {outcome}{hint}; its log is {log}")
    return status


def run_plainly(command: list[str], environment: dict[str, str]) -> int:
    """With no toolchain."""
    if status := _explained(command, environment, log := _new_log()):
        errors.print(f"ninjaless: the command ended with status {status}; its log is {log}")
    return status


def _new_log() -> Path:
    from ninjaless.runtime import cache, folders

    folders.check_writable(logs := cache.folder() / "builds")
    return logs / f"{datetime.now():%Y%m%d-%H%M%S.%f}-{os.getpid()}.log"


def _explained(command: list[str], environment: dict[str, str], log: Path, *tried: str) -> int:
    from ninjaless.diagnose import explanation, reading, report  # now, since pip may replace what they import

    if status := run_logged(command, environment, log):
        with log.open("rb") as stream, suppress(ValueError):
            found = explanation.explain(reading.pieces(stream, "the log"), given=dict.fromkeys(tried, "yes"))
            errors.print(f"\n{report.as_text(found)}" if found.findings else "")
    return status


@contextmanager
def _relaying(journal: Path, said: set[str]) -> Iterator[Path]:
    """Print each new line that the hooks add to `journal`, as it comes, and add it to `said`."""
    ended = threading.Event()

    def relay() -> None:
        is_last = False
        while not is_last:
            is_last = ended.wait(0.1)
            for line in journal.read_text("utf-8", "replace").split("\n")[:-1]:
                if line not in said:
                    said.add(line)
                    complain(line)

    journal.touch()
    (thread := threading.Thread(target=relay, daemon=True)).start()
    try:
        yield journal
    finally:
        ended.set()
        thread.join()
        with suppress(OSError):  # on Windows, a process that the command left may have it open
            journal.unlink()
