"""Running code in a fresh interpreter."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]


def environment(**changes):
    """This process's environment with changes; None removes a variable."""
    merged = {**os.environ, "TRITON_INTERPRET": None, **changes}
    return {name: str(value) for name, value in merged.items() if value is not None}


def start_python(code, **changes):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.Popen(
        command, env=environment(**changes), cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def output_of(process):
    out, errors = process.communicate(timeout=600)
    assert process.returncode == 0, errors
    return out.strip()


def run_python(code, **changes):
    return output_of(start_python(code, **changes))
