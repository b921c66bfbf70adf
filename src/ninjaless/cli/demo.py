from __future__ import annotations

import typer

from ninjaless.cli.output import check_forced_path, duration, errors, out, table


def demo() -> None:
    """Run every op on this machine, check it and time it."""
    check_forced_path()

    from ninjaless.bench import cases, timing
    from ninjaless.demo.ops import demonstrations

    device = timing.default_device()
    machine = cases.machine(device)
    out.print(f"{machine['card']}, torch {machine['versions']['torch']}")
    steps, finished = list(demonstrations(device)), []
    for number, step in enumerate(steps, 1):
        with errors.status(f"running {number} of {len(steps)}"):
            finished.append(step())
    outcomes = [each for each in finished if not isinstance(each, str)]

    results = table(["op", "path"], ["error", "time", "PyTorch"])
    for outcome in outcomes:
        times = duration(outcome.milliseconds), duration(outcome.plain_milliseconds)
        results.add_row(outcome.name, outcome.path, f"{outcome.error:.0e}", *times)
    out.print(results)
    out.print("Errors are relative, against float64. PyTorch's time is for the dense, unquantized op.")
    for reason in {outcome.reason for outcome in outcomes if outcome.path == "torch"}:
        out.print(f"The torch path is taken because {reason}.")
    for remark in (each for each in finished if isinstance(each, str)):
        out.print(remark)
    if wrong := [outcome.name for outcome in outcomes if not outcome.error <= outcome.tolerance]:
        errors.print(f"WRONG RESULT: {'; '.join(wrong)}. Please report this, with the lines above.")
        raise typer.Exit(1)
