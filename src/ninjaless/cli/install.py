from __future__ import annotations

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ninjaless.cli import building, signals
from ninjaless.cli.output import complain, errors, fail, printable, say

if TYPE_CHECKING:
    from ninjaless.compat.catalog import Served
    from ninjaless.diagnose.toolchain import Toolchain
    from ninjaless.install.pip import Pip
    from ninjaless.install.planning import Plan

_LINES_OF_A_FAILURE = 25


@signals.unwinding()
def install(
    requirements: Annotated[
        list[str] | None, typer.Argument(metavar="REQUIREMENT...", help="As pip takes them, or a project's folder.")
    ] = None,
    files: Annotated[list[str] | None, typer.Option("-r", "--requirement", metavar="FILE")] = None,
    constraints: Annotated[list[str] | None, typer.Option("-c", "--constraint", metavar="FILE")] = None,
    editables: Annotated[list[str] | None, typer.Option("-e", "--editable", metavar="FOLDER")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the plan.")] = False,
    change_torch: Annotated[
        bool, typer.Option("--change-torch", help="Let pins replace the installed torch, Triton and NVIDIA wheels.")
    ] = False,
) -> None:
    """Install a project's requirements: provide those that ninjaless serves, and have pip install the rest."""
    from ninjaless.diagnose import explanation, machine, redaction, report
    from ninjaless.install import pip, planning, sources
    from ninjaless.install.files import Request

    if not (requirements or files or editables):
        fail("there is nothing to install; give -r requirements.txt, a project's folder or a requirement")

    def fetch(toolchain: Toolchain, line: object) -> bool:
        if not dry_run:
            _tell(f"{line} must be compiled, and needs the toolchain even to say what it requires.")
            _tell("\n".join(building.described(toolchain)))
            building.fetch(toolchain)
        return not dry_run

    with tempfile.TemporaryDirectory(prefix="ninjaless-", ignore_cleanup_errors=True) as scratch:
        try:
            request = Request.of(requirements or (), editables or (), files or (), constraints or ())
            installer = pip.Pip(Path(scratch), request.options)
            reader = sources.Reader(installer, Path(scratch, "repairs"), fetch)
            complain("resolving")
            plan = planning.Planner(request, installer, reader, holds_torch=not change_torch).plan()
            toolchain = reader.toolchain if any(each.needs_toolchain for each in plan.sources) else None
            if toolchain and change_torch and any(each.name == "torch" for each in plan.packages):
                fail("torch would change, and extensions must be built for the new one; install that torch first")
            compiler = reader.compiler if plan.with_c and _lacks_a_compiler() else None
        except pip.Failure as error:
            _tell("\n".join(error.output.splitlines()[-_LINES_OF_A_FAILURE:]))
            if "ResolutionImpossible" not in error.output:  # pip has just explained a conflict
                found = explanation.explain_text(error.output, redaction.without_secrets)
                if any(each.confidence != "low" for each in found.findings):
                    errors.print(report.as_text(found))
            fail(redaction.without_secrets(f"{error}. Nothing was changed."), status=1)
        except (ValueError, OSError, machine.ProbeError) as error:
            fail(redaction.without_secrets(str(error)), status=2 if isinstance(error, ValueError) else 1)
        _tell("\n".join(_described(plan, toolchain or compiler)))
        if not dry_run:
            _carry_out(plan, installer, toolchain, compiler)


def _tell(text: str) -> None:
    from ninjaless.diagnose.redaction import without_secrets

    say(printable(without_secrets(text)))


def _lacks_a_compiler() -> bool:
    """On Windows setuptools looks for MSVC itself, and that cannot be fetched."""
    return sys.platform == "linux" and not (os.environ.get("CC") or shutil.which("gcc"))


def _described(plan: Plan, toolchain: Toolchain | None) -> Iterator[str]:
    unread = " (what it requires is not known until the toolchain is here)"
    provided = [(served.package.is_patch, f"{served}, for {origin}") for served, origin in plan.provided.items()]
    sections = {
        "ninjaless stands in for": [text for is_patch, text in provided if not is_patch],
        "These stand-ins make way for a real package": list(map(str, plan.withdrawn)),
        "ninjaless patches": [text for is_patch, text in provided if is_patch],
        "pip installs": [
            *map(str, plan.packages),
            *(str(each) for each in plan.sources if not each.needs_toolchain),
        ],
        "Of those, these may compile C": plan.with_c,
        "These must be compiled, as by `ninjaless build`": [
            f"{each}{'' if each.is_read else unread}" for each in plan.sources if each.needs_toolchain
        ],
        "Notes": list(dict.fromkeys(plan.notes)),
    }
    for title, entries in sections.items():
        if entries:
            yield from (f"{title}:", *(f"  {entry}" for entry in entries))
    yield from building.described(toolchain) if toolchain else ()
    if not (plan.provided or plan.packages or plan.sources):
        yield "All is installed already."


def _carry_out(plan: Plan, installer: Pip, toolchain: Toolchain | None, compiler: Toolchain | None) -> None:
    from ninjaless.compat import installation

    environment = os.environ | ({name: compiler.settings[name] for name in ("CC", "CXX")} if compiler else {})
    stand_ins = [each for each in plan.provided if not each.package.is_patch]

    def check(status: int) -> None:
        if status:
            raise typer.Exit(status)

    with _undone_on_failure([*stand_ins, *plan.withdrawn]):
        for each in filter(None, (toolchain, compiler)):
            building.fetch(each)
        with signals.deferred():
            for package, _ in plan.withdrawn:
                installation.undo(package._replace(needs=""))
            installation.provide(stand_ins)
        if plan.packages:
            check(building.run_plainly(installer.command(plan.packages), environment))
        for source in plan.sources:
            command = installer.command([source.line], source.uses_torch)
            if toolchain and source.needs_toolchain:
                check(building.run(command, toolchain, adjust=source.with_tools))
            else:
                check(building.run_plainly(command, source.with_tools(environment)))
        with signals.deferred():
            installation.provide([each for each in plan.provided if each.package.is_patch])
    say("Installed.")


@contextmanager
def _undone_on_failure(stand_ins: list[Served]) -> Iterator[None]:
    """pip has no way back, so its changes are only listed."""
    from ninjaless.compat import installation
    from ninjaless.install.pip import installed

    before, earlier = installed(), [was for each in stand_ins if (was := installation.provided_as(each.package))]
    try:
        yield
    except BaseException as error:
        with signals.deferred():
            for each in stand_ins:
                installation.undo(each.package._replace(needs=""))
            for each in earlier:
                with suppress(ValueError):  # pip has put the real package in its place
                    installation.provide([each])
        after = installed()
        changed = sorted(name for name in before.keys() | after.keys() if before.get(name) != after.get(name))
        changes = [f"  {name}: {before.get(name, 'absent')} -> {after.get(name, 'absent')}" for name in changed]
        undone = "The stand-ins that it added are gone. " if stand_ins else ""
        outcome = "These changed:" if changes else "Nothing has changed."
        complain("\n".join([f"not installed. {undone}{outcome}", *changes]))
        if isinstance(error, OSError | ValueError):
            fail(error, status=1)
        raise
