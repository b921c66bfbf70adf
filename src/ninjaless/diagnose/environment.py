"""The machine as a log reveals it."""

from __future__ import annotations

from collections.abc import Mapping

from ninjaless.diagnose import versions
from ninjaless.diagnose.patterns import Match

Facts = dict[str, str]

# For each fact, the most trustworthy pattern comes first. nvidia-smi's "CUDA Version" is only the driver's ceiling.
_CAPTURING = (
    "cpython-{python_tag}",
    "/python{python}/",
    "/python{python_tag}/",
    "python version: {python}",
    "-cp{python_tag}-",
    "torch.__version__ = {torch}",
    "pytorch version: {torch}",
    "torch<==|-|: | |=>{torch}+cu",
    "satisfied: torch*({torch}",
    "compile<| >pytorch ({torch_cuda})",
    "versions.', '{cuda}', '{torch_cuda}')",
    "versions./n', '{cuda}', '{torch_cuda}')",
    "cuda used to build pytorch: {torch_cuda}",
    "compiled with cuda {torch_cuda}",
    "torch was compiled with {torch_cuda}",
    "+cu{cuda_tag}",
    "detected cuda version ({cuda})",
    "cuda compilation tools, release {cuda}",
    "cuda compiler identification is nvidia {cuda}",
    "installed cuda version {cuda}",
    "cuda-{cuda}/",
    "/cuda/v{cuda}",
    "version bounds defined for cuda version {cuda}",
    "compiler identification is gnu {gcc}",
    "gcc version<: (gcc)|:|> {gcc}.",
    "gcc version: (*) {gcc}.",
    "/include/c++/{gcc}",
    "/<g++|gcc>-{gcc} ",
    "compiler identification is <apple|>clang {clang}",
    "/msvc/14.{msvc}",
    "compiler identification is msvc 19.{msvc}",
)
_TARGETS = ("arch=compute_{target}", "-arch=sm_{target}")
_STANDARDS = "std<=|:>c++{standard}"
_SYSTEMS = {
    "Windows": (
        "win-amd64",
        "win_amd64",
        "cl.exe",
        "/appdata/",
        "program files",
        "c:/users",
        "winerror",
        "lib\\site-packages",
        "error lnk",
        "error c{number}",
        "createprocess",
        "python_embeded",
    ),
    "macOS": ("macosx-", "/opt/homebrew", "xcode.app"),
    "Linux": ("linux", "/usr/", "/home/", "/tmp/", ".so"),
}
PATTERNS = (*_CAPTURING, *_TARGETS, _STANDARDS, *(sign for signs in _SYSTEMS.values() for sign in signs))


def facts_from(found: Mapping[str, list[Match]]) -> Facts:
    facts: Facts = {}
    for pattern in _CAPTURING:
        facts = (found[pattern][0].captures if pattern in found else {}) | facts
    if tag := facts.pop("python_tag", None):
        facts.setdefault("python", f"{tag[0]}.{tag[1:]}")
    if tag := facts.pop("cuda_tag", None):
        facts.setdefault("torch_cuda", f"{tag[:-1]}.{tag[-1]}")
    if targets := {match.captures["target"] for pattern in _TARGETS for match in found.get(pattern, ())}:
        facts["targets"] = ", ".join(f"sm_{target}" for target in sorted(targets, key=versions.release)[:12])
    if _STANDARDS in found:
        facts["flagged_standard"] = min(match.captures["standard"] for match in found[_STANDARDS])
    if system := next((name for name, signs in _SYSTEMS.items() if found.keys() & signs), None):
        facts["system"] = system
    return facts


def described(facts: Facts) -> dict[str, str]:
    """The facts that a report shows, by their labels."""
    forms = {
        "OS": ("system", "{}"),
        "Python": ("python", "{}"),
        "torch": ("torch", "{}"),
        "torch's CUDA": ("torch_cuda", "{}"),
        "CUDA toolkit": ("cuda", "{}"),
        "gcc": ("gcc", "{}"),
        "clang": ("clang", "{}"),
        "MSVC": ("msvc", "19.{}"),
        "target GPUs": ("targets", "{}"),
    }
    return {label: form.format(facts[name]) for label, (name, form) in forms.items() if name in facts}


def with_advice(facts: Facts) -> Facts:
    """Add the versions that a fix should name."""
    derived, cuda = {}, versions.release(facts.get("cuda"))
    if cuda or "max_gcc" in facts:
        derived["good_gcc"] = str(min(int(facts.get("max_gcc") or versions.newest_gcc(cuda)), 12))
    if wanted := facts.get("torch_cuda") or facts.get("cuda"):
        derived["wanted_cuda"] = wanted
    if arch := versions.release(facts.get("arch")):
        derived["dotted_arch"] = f"{arch[0] // 10}.{arch[0] % 10}"
        derived["older_arch"] = "9.0" if arch[0] > 90 and cuda >= (11, 8) else "8.0" if arch[0] > 80 else "7.0"
        if toolkit := versions.first_toolkit_for(arch[0]):
            derived["needed_cuda"] = toolkit
    return derived | facts
