from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from ninjaless.cli import building, signals
from ninjaless.cli.output import complain, errors, fail, say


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
    from ninjaless.runtime import cache

    if undo:
        if command or dry_run or no_repairs or keep:
            fail("--undo is given with CMD or another option; run `ninjaless build --undo` alone")
        say(f"Removed {installing.kept_file()}." if installing.undo() else "No toolchain was kept here.")
        return
    if not (command or keep or dry_run):
        fail("CMD is missing; give a command, such as `pip install ./some-extension`, or --keep")
    try:
        torch = machine.torch()
    except machine.ProbeError as error:
        fail(f"the toolchain must match torch, which does not import ({error}); install torch first", status=1)
    try:
        toolchain = Toolchain(torch, cache.folder() / "toolchains")
    except ValueError as error:
        fail(error, status=1)

    plan = building.described(toolchain, *[f"  to keep, by {installing.kept_file()}"] * keep, with_lists=dry_run)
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
        building.fetch(toolchain)
        if keep:
            installing.keep(toolchain, not no_repairs)
            complain("torch.utils.cpp_extension now has this toolchain, until `ninjaless build --undo`")
        status = building.run(command, toolchain, not no_repairs, warnings) if command else 0
    except OSError as error:
        fail(error, status=1)
    raise typer.Exit(status)
