from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ninjaless.cli import signals
from ninjaless.cli.output import complain, errors, fail, say
from ninjaless.cli.process import run_logged

if TYPE_CHECKING:
    from ninjaless.diagnose.toolchain import Toolchain


@signals.unwinding()
def build(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="CMD...", help="For instance: pip install ./some-extension")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the plan.")] = False,
    no_repairs: Annotated[bool, typer.Option("--no-repairs", help="Build the project as it is written.")] = False,
    keep: Annotated[
        bool, typer.Option("--keep", help="Give torch.utils.cpp_extension this toolchain for good. CMD is optional.")
    ] = False,
    undo: Annotated[bool, typer.Option("--undo", help="Remove what --keep added.")] = False,
) -> None:
    """Run a build command with a toolchain that matches torch, and repair what the extension's age breaks."""
    from ninjaless.diagnose import machine
    from ninjaless.diagnose.toolchain import Toolchain
    from ninjaless.repairs import installing
    from ninjaless.runtime import cache, folders

    if undo:
        if command or dry_run or no_repairs or keep:
            fail("--undo is given with CMD or another option; run `ninjaless build --undo` alone")
        say(f"Removed {installing.kept_file()}." if installing.undo() else "No toolchain was kept here.")
        return
    if not (command or keep or dry_run):
        fail("CMD is missing; give a command, such as `pip install ./some-extension`, or --keep")
    home = cache.folder()
    try:
        torch = machine.torch()
    except machine.ProbeError as error:
        fail(f"the toolchain must match torch, which does not import ({error}); install torch first", status=1)
    try:
        toolchain = Toolchain(torch, home / "toolchains")
    except ValueError as error:
        fail(error, status=1)

    plan = [f"For torch {torch.version}, in {home / 'toolchains'}:"]
    plan += [f"  {'already here' if each.is_complete else 'to download'}: {each}" for each in toolchain.downloads]
    plan += [f"  {name}={value}" for name, value in toolchain.settings.items()]
    plan += [f"  {name} starts with {value}" for name, value in toolchain.additions.items() if dry_run]
    plan += [f"  to keep, by {installing.kept_file()}"] * keep + toolchain.notes
    if sys.flags.ignore_environment and not (keep or no_repairs):
        plan.append("This Python ignores PYTHONPATH, so repairs reach it only with --keep.")
    (say if dry_run else errors.print)("\n".join(plan))
    projects = [Path(word).parent if word.endswith("setup.py") else Path(word) for word in command or ()]
    warnings = [line for each in projects if os.path.isdir(each) for line in machine.submodule_warnings(each)]
    for line in dict.fromkeys(warnings):
        complain(line)
    if dry_run:
        return
    try:
        for folder in (home / "toolchains", home / "builds"):
            folders.check_writable(folder)
        toolchain.fetch()
        if keep:
            installing.keep(toolchain, not no_repairs)
            complain("torch.utils.cpp_extension now has this toolchain, until `ninjaless build --undo`")
        status = _run(command, toolchain, not no_repairs, home / "builds", set(warnings)) if command else 0
    except OSError as error:
        fail(error, status=1)
    raise typer.Exit(status)


def _run(command: list[str], toolchain: Toolchain, repairs: bool, logs: Path, said: set[str]) -> int:
    from ninjaless.diagnose import explanation, reading, report
    from ninjaless.repairs import installing

    log = logs / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"
    with _relaying(log.with_suffix(".repairs"), said) as journal:
        status = run_logged(command, installing.variables(toolchain, repairs, journal), log)
    if status:
        with log.open("rb") as stream, suppress(ValueError):
            tried = dict.fromkeys(["had_toolchain", *["had_repairs"] * repairs], "yes")
            found = explanation.explain(reading.pieces(stream, "the log"), given=tried)
            errors.print(f"\n{report.as_text(found)}" if found.findings else "")
    if made := sorted(line for line in said if line.startswith("repair:")):
        with log.open("a", encoding="utf-8") as stream:
            stream.writelines(f"ninjaless: {line}\n" for line in made)
    outcome = f"the command ended with status {status}" if status else "done"
    hint = " (--no-repairs builds without the repairs)" * bool(status and made)
    errors.print(f"ninjaless: {outcome}{hint}; its log is {log}")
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
