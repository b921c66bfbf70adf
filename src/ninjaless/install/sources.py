"""Projects that come as source: what they require, and whether they must be compiled."""

from __future__ import annotations

import functools
import os
import re
import urllib.parse
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name

from ninjaless.diagnose import machine
from ninjaless.diagnose.toolchain import Toolchain
from ninjaless.install import holding, serving, trees
from ninjaless.install.lines import Line
from ninjaless.install.pip import (
    ALONE,
    NO_ISOLATION,
    NO_SECOND_TORCH,
    Failure,
    Pip,
    Rehearsal,
    Release,
    installed,
    release_in,
)
from ninjaless.repairs import installing
from ninjaless.runtime import cache

_MISSING = re.compile(r"(?:No module named|Cannot import) '(\w+)|invalid command 'bdist_(wheel)'")
_WANTS_TORCH = re.compile(r"No module named 'torch'|No matching distribution found for torch\b")


class Source(NamedTuple):
    line: Line
    release: Release | None
    uses_torch: bool  # so it is built in this environment, and not in an isolated one
    has_c: bool
    tools: Path | None = None  # a folder with what that build requires, and this environment lacks
    is_read: bool = True  # a dry run may be unable to tell what it requires, and even its name

    @property
    def needs_toolchain(self) -> bool:
        return self.uses_torch and self.has_c

    def with_tools(self, environment: Mapping[str, str]) -> dict[str, str]:
        folders = {"PYTHONPATH": self.tools, "PATH": self.tools / "bin"} if self.tools else {}
        lists = {name: filter(None, [str(folder), environment.get(name)]) for name, folder in folders.items()}
        return {**environment, **{name: os.pathsep.join(each) for name, each in lists.items()}}

    def __str__(self) -> str:
        return f"{self.release}, from {self.line}" if self.release and self.line.url else str(self.line)


class Reader:
    """Reading a project runs its setup.py. If one fails for want of the toolchain, `fetch` gets that, or says no."""

    def __init__(self, pip: Pip, journal: Path, fetch: Callable[[Toolchain, Line], bool]) -> None:
        self._pip, self._journal, self._fetch = pip, journal, fetch

    @functools.cached_property
    def toolchain(self) -> Toolchain:
        return Toolchain(machine.torch(), cache.folder() / "toolchains")

    @property
    def compiler(self) -> Toolchain:
        """For C that has nothing to do with CUDA."""
        return Toolchain(machine.torch()._replace(cuda=None), cache.folder() / "toolchains")

    def read(self, line: Line, tree: Path | None, requested: Sequence[Line]) -> Source:
        tree = tree or self._tree_of(line)
        here, source = Line(line.origin, "", url=tree.as_uri()), Source(line, None, *trees.traits(tree))
        if not source.uses_torch:
            result = self._pip.rehearse([here], *ALONE, NO_SECOND_TORCH)
            if not result.releases and _WANTS_TORCH.search(result.output):  # in a helper of its setup.py
                source = source._replace(uses_torch=True, has_c=True)
        if source.uses_torch:
            tools = _lacking(trees.build_requirements(tree, str(line)))
            while True:
                source = source._replace(tools=self._pip.install_aside(tools) if tools else None)
                result = self._beside_torch(here, source)
                if result.releases or not (tool := _missing_tool(result.output, requested)) or tool in tools:
                    break
                tools.append(tool)
            if not result.releases and source.needs_toolchain:
                if not self._fetch(self.toolchain, line):
                    return source._replace(release=release_in(tree), is_read=False)
                result = self._beside_torch(here, source)
        if not result.releases:
            hint = "; if its setup.py imports a package, add that to this command" if source.uses_torch else ""
            raise Failure(f"{line.origin}: pip cannot tell what {line} requires{hint}", result.output)
        return source._replace(release=result.releases[0])

    def _beside_torch(self, here: Line, source: Source) -> Rehearsal:
        """Most only want the toolchain's variables at this point, so it need not be there yet."""
        environment = installing.variables(self.toolchain, True, self._journal) if source.has_c else os.environ
        return self._pip.rehearse([here], *ALONE, NO_ISOLATION, environment=source.with_tools(environment))

    def _tree_of(self, line: Line) -> Path:
        root = line.path if line.path and line.path.is_dir() else self._pip.unpack(line)
        return root / urllib.parse.parse_qs(urllib.parse.urlsplit(line.url).fragment).get("subdirectory", [""])[0]


def _lacking(tools: Sequence[Line]) -> list[Line]:
    """A build gets this environment's torch and what goes with it, whatever it pins."""
    here = installed()
    ours = {*holding.held(here), *holding.COMPANIONS}
    unmet = (each for each in tools if not each.is_met_by(here))
    return [each for each in unmet if each.name not in ours and not serving.package_named(each.name)]


def _missing_tool(output: str, requested: Sequence[Line]) -> Line | None:
    """Only one that the user names: on an index, a module's name may be a stranger's package."""
    if not (found := _MISSING.search(output)):
        return None
    name = canonicalize_name(found[1] or found[2])
    known = [*requested, Line("", "setuptools"), Line("", "wheel")]
    return next((each for each in known if each.name == name and not each.is_source), None)
