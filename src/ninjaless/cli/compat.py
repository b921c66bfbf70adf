from __future__ import annotations

import os
from typing import Annotated

import typer

from ninjaless.cli import signals
from ninjaless.cli.output import check_forced_path, fail, say
from ninjaless.cli.process import own_python_first, replace_process


def run(
    command: Annotated[list[str], typer.Argument(metavar="CMD...", help="The program and its arguments.")],
    specs: Annotated[
        list[str], typer.Option("--as", metavar="SPEC", help="A package to serve, such as natten==0.17.4.")
    ],
) -> None:
    """Run an unchanged program, and its subprocesses, on ninjaless's ops."""
    from ninjaless.compat import activation, catalog

    check_forced_path()
    try:
        folder = activation.prepare(catalog.resolve_all(specs))
    except (ValueError, OSError) as error:
        fail(error)
    changes = {"PATH": own_python_first(), "PYTHONPATH": activation.python_path(str(folder))}
    try:
        replace_process(command, os.environ | changes)
    except OSError as error:
        fail(error, status=127)


def provide(
    specs: Annotated[list[str], typer.Argument(metavar="SPEC...", help="Packages to serve, such as natten==0.17.4.")],
    undo: Annotated[bool, typer.Option("--undo", help="Remove what `provide` added.")] = False,
) -> None:
    """Serve packages in this Python environment, for good."""
    from ninjaless.compat import catalog, installation

    try:
        packages = [catalog.parse(spec)[0] for spec in specs]
        chosen = [] if undo else catalog.resolve_all(specs)
        with signals.deferred():
            removed = [(package.name, installation.undo(package)) for package in packages if undo]
            replaced = [was for each in chosen if (was := installation.provided_as(each.package)) not in (None, each)]
            installation.provide(chosen)
    except (ValueError, OSError) as error:
        fail(error)
    for name, was_there in removed:
        say(f"{name}: {'removed' if was_there else 'was not provided here'}")
    for was in replaced:
        say(f"{was} is replaced.")
    for served in chosen:
        effect = (
            "is patched when imported" if served.package.is_patch else "is provided, and pip counts it as installed"
        )
        say(f"{served} {effect}.")
    if not all(served.package.is_patch for served in chosen):
        say(f"{catalog.URL_ADVICE}\nWith uv, use `uv sync --inexact`: a plain sync removes this.")
