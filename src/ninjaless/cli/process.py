"""Handing over to another program."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
from typing import NoReturn


def replace_process(command: list[str], environment: dict[str, str]) -> NoReturn:
    """Become `command`, so that its exit code is ours and signals reach it."""
    program = shutil.which(command[0], path=environment.get("PATH"))
    if program is None:
        raise FileNotFoundError(
            f"CMD starts with {command[0]!r}, which is no program on PATH; for a script, put `python` first"
        )
    sys.stdout.flush()
    if sys.platform == "win32":  # there, exec returns to the prompt at once
        child = subprocess.Popen([program, *command[1:]], env=environment)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the console sends Ctrl+C to the child as well
        sys.exit(child.wait())
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execve(program, command, environment)
