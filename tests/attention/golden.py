"""Inputs and outputs recorded from real natten releases."""

import json
from pathlib import Path

from safetensors import safe_open


def golden_cases(name):
    """(arguments, tensors by name) of each case in a file."""
    with safe_open(Path(__file__).parents[1] / "data" / "natten" / f"{name}.safetensors", "pt") as file:
        cases = [(settings, {}) for settings in json.loads(file.metadata()["cases"])]
        for key in file.keys():  # noqa: SIM118
            index, tensor = key.split(".")
            cases[int(index)][1][tensor] = file.get_tensor(key)
    return cases
