"""Who requires what, among the releases that are installed and those that will be."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Container, Iterable, Iterator, Mapping

from ninjaless.install.lines import Line, required_by
from ninjaless.install.pip import Release


def below(lines: Iterable[Line], coming: Mapping[str, Release], skipped: Container[str]) -> Iterator[Line]:
    """All that these lines require in turn, but for what the `skipped` packages do."""
    waiting, seen = list(lines), set()
    while waiting:
        line = waiting.pop()
        if (key := (line.name, line.extras)) not in seen and line.name not in skipped:
            seen.add(key)
            requires = coming[line.name].requires if line.name in coming else _requires(line.name)
            waiting += (more := list(required_by(line.name, requires, line.extras)))
            yield from more


def of_installed(name: str, extras: Iterable[str] = ()) -> list[Line]:
    return [line._replace(origin=f"the installed {name}") for line in required_by(name, _requires(name), extras)]


def of_extras(line: Line) -> list[Line]:
    """What its extras add to the requirements of the release that is installed."""
    always = of_installed(line.name)
    return [each for each in of_installed(line.name, line.extras) if each not in always]


def broken_by(versions: Mapping[str, str], installed: Mapping[str, str]) -> Iterator[str]:
    """A note for each installed package whose requirement these new versions would no longer meet."""
    for name in sorted(installed.keys() - versions.keys()):
        for line in of_installed(name):
            if line.name in versions and not line.allows(versions[line.name]):
                yield f"the installed {name} requires {line}, and will get {versions[line.name]}"


def _requires(name: str) -> list[str]:
    return next((each.requires or [] for each in importlib.metadata.distributions(name=name)), [])
