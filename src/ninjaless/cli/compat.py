from __future__ import annotations

import os
from typing import Annotated

import typer

from ninjaless.cli.output import fail, out
from ninjaless.cli.process import replace_process


def run(
    command: Annotated[list[str], typer.Argument(metavar="CMD...", help="The program and its arguments.")],
    specs: Annotated[
        list[str], typer.Option("--as", metavar="SPEC", help="A package to serve, such as natten==0.17.4.")
    ],
) -> None:
    """Run an unchanged program, and its subprocesses, on ninjaless's ops."""
    from ninjaless.compat import activation, catalog

    try:
        folder = activation.prepare(catalog.resolve_all(specs))
    except (ValueError, OSError) as error:
        fail(error)
    try:
        replace_process(command, {**os.environ, "PYTHONPATH": activation.python_path(str(folder))})
    except OSError as error:
        fail(error, status=127)


def provide(
    specs: Annotated[list[str], typer.Argument(metavar="SPEC...", help="Packages to serve, such as natten==0.17.4.")],
    undo: Annotated[bool, typer.Option("--undo", help="Remove what `provide` added.")] = False,
) -> None:
    """Serve packages in this Python environment, for good."""
    from ninjaless.compat import catalog, installation

    try:
        if undo:
            for package, _ in [catalog.parse(spec) for spec in specs]:
                out.print(f"{package.name}: {'removed' if installation.undo(package) else 'was not provided here'}")
            return
        chosen = catalog.resolve_all(specs)
        installation.provide(chosen)
    except (ValueError, OSError) as error:
        fail(error)
    for served in chosen:
        effect = (
            "is patched when imported" if served.package.is_patch else "is provided, and pip counts it as installed"
        )
        out.print(f"{served} {effect}.", soft_wrap=True)
    if not all(served.package.is_patch for served in chosen):
        out.print(f"{catalog.URL_ADVICE}\nWith uv, use `uv sync --inexact`: a plain sync removes this.", soft_wrap=True)
