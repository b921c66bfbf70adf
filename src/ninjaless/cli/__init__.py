"""The `ninjaless` command: argument parsing and printing only. Commands import torch when they run, not before."""

from __future__ import annotations

import typer

from ninjaless.cli import bench, demo

app = typer.Typer(
    help="Fast GPU ops for PyTorch with no build step.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(demo.demo)
app.command()(bench.bench)


def main() -> None:
    app(prog_name="ninjaless")
