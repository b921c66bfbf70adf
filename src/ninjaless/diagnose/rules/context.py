"""What the rest of a log says about a line: the facts that choose between rules, and between the steps of a fix."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ninjaless.diagnose import environment
from ninjaless.diagnose.environment import Facts
from ninjaless.diagnose.patterns import Match

# Where two set one fact, the later wins.
_IMPLIED = {
    "/bin/nvcc": {"failed_step": "nvcc"},  # which program Windows could not start
    "failed: *.<o|obj> cl ": {"failed_step": "cl"},
    "failed: *.cuda.o": {"failed_step": "nvcc"},
    "<-i:/|:/include >": {"lists_cuda_homes": "yes"},
    "running build_ext": {"builds_extension": "yes"},
    "<setup.py|build_meta.py|getting requirements to build|build_wheel>": {"runs_setup": "yes"},
    "guessing wheel url": {"guesses_wheel": "yes"},
    "<pip-build-env-|installing build dependencies|/builds-v0/>": {"is_isolated": "yes"},
    "<torch_extensions/|_jit_compile|_import_module_from_library|setting up pytorch plugin|nvdiffrast_plugin>": {"builds_at_run_time": "yes"},
    "<named|importing> '<fused|upfirdn2d|upfirdn2d_plugin|bias_act_plugin|cpu_adam|fused_adam>$": {"builds_at_run_time": "yes"},
    "<_run_ninja_build|error checking compiler version|setting up cuda (>": {"tries_to_build": "yes"},
    "<dll load failed|visual studio|msvc|.pyd|.dll>": {"hints_at_windows": "yes"},
    "<you have |torch.__version__ = |pytorch version: |torch==|torch->{torch}+cpu": {"cpu_torch": "yes"},
}
# These name what is installed, and so overrule any other version.
_STATED = (
    "(you have {torch}+<cpu|cu{cuda_tag}>",
    "python *(you have {python}.{number})",
    "pytorch has cuda version<=| >{torch_cuda}",
    "but pytorch has version {torch}",
)
# A version that is followed by this belongs to some wheel's name, and says nothing of the machine.
_OF_A_WHEEL = re.compile(r" with cuda \d|torch\d|pt\d|\S* is not a supported wheel|\S* requires-python", re.I)

PATTERNS = (*environment.PATTERNS, *_IMPLIED, *_STATED)


def facts_from(found: Mapping[str, list[Match]]) -> Facts:
    own = {pattern: [each for each in matches if not _is_of_a_wheel(each)] for pattern, matches in found.items()}
    facts = environment.facts_from({pattern: matches for pattern, matches in own.items() if matches})
    for pattern in filter(found.__contains__, _STATED):
        facts |= {name: value for name, value in found[pattern][0].captures.items() if name != "number"}
    for pattern in filter(found.__contains__, _IMPLIED):
        facts |= _IMPLIED[pattern]
    if tag := facts.pop("cuda_tag", None):
        facts["torch_cuda"] = f"{tag[:-1]}.{tag[-1]}"
    if "cpu_torch" in facts:
        facts.pop("torch_cuda", None)
    if facts.pop("hints_at_windows", None):
        facts.setdefault("system", "Windows")
    return facts


def _is_of_a_wheel(match: Match) -> bool:
    return bool(match.captures.keys() & {"torch", "cuda_tag", "python_tag", "python"} and _OF_A_WHEEL.match(match.after.lstrip("0123456789")))
