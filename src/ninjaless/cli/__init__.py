"""The `ninjaless` command: argument parsing and printing only. Commands import torch when they run, not before."""

from __future__ import annotations

import io
import os
import sys
from typing import Annotated

import typer

import ninjaless
from ninjaless.cli import bench, build, compat, demo, diagnose, install, output

app = typer.Typer(
    help="Fast GPU ops for PyTorch with no build step.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(demo.demo)
app.command()(bench.bench)
app.command(context_settings={"allow_interspersed_args": False})(compat.run)
app.command()(compat.provide)
app.command()(install.install)
app.command()(diagnose.explain)
app.command()(diagnose.doctor)
app.command(context_settings={"allow_interspersed_args": False})(build.build)


def _print_version(wanted: bool) -> None:
    if wanted:
        output.say(f"ninjaless {ninjaless.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows a pipe has a legacy code page, which a path may exceed
        sys.stdout.reconfigure(errors="replace")
    try:
        app(prog_name="ninjaless")
    except OSError as error:  # such as a full disk behind standard output
        if error.errno is None:
            raise
        if sys.stdout:  # or Python would try the rest of its buffer again as it exits
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        output.complain(error if error.filename else f"cannot read or write a stream ({error.strerror or error})")
        sys.exit(1)
