"""The `ninjaless` command: argument parsing and printing only. Commands import torch when they run, not before."""

from __future__ import annotations

import typer

from ninjaless.cli import bench, compat, demo, diagnose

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
app.command()(diagnose.explain)
app.command()(diagnose.doctor)
app.command(context_settings={"allow_interspersed_args": False})(diagnose.build)


def main() -> None:
    app(prog_name="ninjaless")
