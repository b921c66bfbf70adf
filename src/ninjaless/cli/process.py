"""Handing over to another program."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NoReturn


def own_python_first() -> str:
    """PATH as if this environment were activated, since another Python may have no ninjaless."""
    path, own = os.environ.get("PATH", os.defpath), Path(sys.executable)
    found = shutil.which(own.name, path=path)
    if found and Path(found).parent.samefile(own.parent):
        return path
    return os.pathsep.join(filter(None, [*dict.fromkeys([str(own.parent), sysconfig.get_path("scripts")]), path]))


def _program(command: list[str], environment: dict[str, str]) -> str:
    program = shutil.which(os.path.expanduser(command[0]), path=environment.get("PATH"))
    if program is None:
        raise FileNotFoundError(
            f"CMD starts with {command[0]!r}, which is no program on PATH; for a script, put `python` first"
        )
    return program


def run_logged(command: list[str], environment: dict[str, str], log: Path) -> int:
    """Run `command`, showing its output and keeping a copy. Returns its exit code, as a shell would give it."""
    arguments, environment = [_program(command, environment), *command[1:]], environment | {"PYTHONUNBUFFERED": "1"}
    with (
        log.open("wb") as copy,
        subprocess.Popen(arguments, 0, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as child,
    ):
        assert child.stdout is not None
        try:
            while output := child.stdout.read(2**16):
                copy.write(output)
                if sys.stdout:
                    sys.stdout.buffer.write(output)
                    sys.stdout.flush()
        except (SystemExit, OSError):  # Ctrl+C reaches the child by itself
            child.terminate()
            raise
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


def replace_process(command: list[str], environment: dict[str, str]) -> NoReturn:
    """Become `command`, so that its exit code is ours and signals reach it."""
    program = _program(command, environment)
    if sys.platform == "win32":  # there, exec returns to the prompt at once
        child = subprocess.Popen([program, *command[1:]], env=environment)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the console sends Ctrl+C to the child as well
        sys.exit(child.wait())
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execve(program, [os.path.expanduser(command[0]), *command[1:]], environment)
