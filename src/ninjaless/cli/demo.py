from __future__ import annotations

import functools
import platform
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ninjaless.cli.output import check_forced_path, complain, duration, errors, out, say, table
from ninjaless.runtime import paths

if TYPE_CHECKING:
    import torch


def demo(
    report: Annotated[
        bool, typer.Option("--report", help="Print every result as Markdown, to paste into a bug report.")
    ] = False,
) -> None:
    """Run every op on this machine, check it and time it. On a GPU, also check every kind of kernel."""
    check_forced_path()

    from ninjaless.bench import timing
    from ninjaless.demo import checks, ops

    device = timing.default_device()
    out.print(_heading(device, report), soft_wrap=True)
    steps: list[tuple[str, Callable[[], Any]]] = []
    if device.type == "cuda" and paths.override is None:
        check = functools.partial(checks.verdict, device=device, dtype=ops.dtype_for(device))
        steps += [(f"{each.name} ({each.path})", functools.partial(check, each)) for each in checks.checks()]
    steps += [(f"demonstration {number}", step) for number, step in enumerate(ops.demonstrations(device), 1)]
    finished, failures = _run(steps)
    verdicts = [each for each in finished if isinstance(each, checks.Verdict)]
    outcomes = [each for each in finished if isinstance(each, ops.Outcome)]

    headers = ["op", "path"], ["error", "time", "PyTorch"]
    rows = [
        (each.name, each.path, f"{each.error:.0e}", duration(each.milliseconds), duration(each.plain_milliseconds))
        for each in outcomes
    ]
    if report:
        rows += [(each.name, each.path, f"{each.error:.0e}", "", "") for each in verdicts]
        say(
            "\n".join(["", *(f"| {' | '.join(row)} |" for row in ([*headers[0], *headers[1]], ["---"] * 5, *rows)), ""])
        )
    else:
        results = table(*headers)
        for row in rows:
            results.add_row(*row)
        out.print(results)
    out.print("Errors are relative, against float64. PyTorch's time is for the dense, unquantized op.")
    if verdicts:
        passed = sum(each.error <= each.tolerance for each in verdicts)
        out.print(f"{passed} of {len(verdicts)} checks of this card's kernels pass, with their gradients.")
    for reason in {outcome.reason for outcome in outcomes if outcome.path == "torch"}:
        out.print(f"The torch path is taken because {reason}.")
    for remark in (each for each in finished if isinstance(each, str)):
        out.print(remark)
    for failure in failures:
        complain(failure)
    judged: list[checks.Verdict | ops.Outcome] = [*verdicts, *outcomes]
    wrong = [each for each in judged if not each.error <= each.tolerance]
    for each in wrong:
        errors.print(f"WRONG RESULT: {each.name} ({each.path}) errs by {each.error:.1e}, over {each.tolerance:.1e}.")
    if wrong or failures:
        errors.print(
            "Please report this, with the " + ("lines above." if report else "output of: ninjaless demo --report")
        )
        raise typer.Exit(1)


def _heading(device: torch.device, is_full: bool) -> str:
    import torch

    from ninjaless.bench.cases import machine

    facts = machine(device)
    if not is_full:
        return f"{facts['card']}, torch {facts['versions']['torch']}"
    card = (
        facts["card"] + " (sm_{}{})".format(*torch.cuda.get_device_capability(device))
        if device.type == "cuda"
        else facts["card"]
    )
    return ", ".join([card, platform.platform(), *(f"{name} {version}" for name, version in facts["versions"].items())])


def _run(steps: list[tuple[str, Callable[[], Any]]]) -> tuple[list[Any], list[str]]:
    """What they returned, and a line for each that raised: the others still tell what works on this card."""
    finished, failures = [], []
    for number, (name, step) in enumerate(steps, 1):
        with errors.status(f"running {number} of {len(steps)}; the first time compiles each kernel"):
            try:
                finished.append(step())
            except Exception as error:
                first_line = next(iter(str(error).strip().splitlines()), "")
                failures.append(f"{name} FAILED with {type(error).__name__}: {first_line}")
    return finished, failures
