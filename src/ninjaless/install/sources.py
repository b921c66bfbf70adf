"""Projects that come as source: what they require, and whether they must be compiled."""

from __future__ import annotations

import functools
import os
import re
import urllib.parse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name

from ninjaless.diagnose import machine
from ninjaless.diagnose.toolchain import Toolchain
from ninjaless.install import trees
from ninjaless.install.lines import Line
from ninjaless.install.pip import Failure, Pip, Rehearsal, Release, release_in
from ninjaless.repairs import installing
from ninjaless.runtime import cache

_REFUSED = re.compile(r"DO NOT MATCH THE HASHES|git checkout .* did not run successfully")
_MISSING = re.compile(r"(?:No module named|Cannot import) '(\w+)|invalid command 'bdist_(wheel)'")
_ALONE = "--no-deps", "--ignore-installed"
_NO_ISOLATION = "--no-build-isolation"


class Source(NamedTuple):
    line: Line
    release: Release | None
    uses_torch: bool  # so it is built in this environment, and not in an isolated one
    has_c: bool
    tools: Sequence[Line] = ()  # what that build imports, and this environment lacks
    is_read: bool = True  # a dry run may be unable to tell what it requires, and even its name

    @property
    def needs_toolchain(self) -> bool:
        return self.uses_torch and self.has_c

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
            result = self._pip.rehearse([here], *_ALONE)
            if not result.releases and "No module named 'torch'" in result.output:  # in a helper of its setup.py
                source = source._replace(uses_torch=True, has_c=True)
        if source.uses_torch:
            # Most only want the toolchain's variables at this point, so it need not be there yet.
            while not (result := self._beside_torch(here, source)).releases:
                if not (tool := _missing_tool(result.output, tree, line, requested)) or tool in source.tools:
                    break
                source = source._replace(tools=(*source.tools, tool))
            if not result.releases and source.needs_toolchain:
                if not self._fetch(self.toolchain, line):
                    return source._replace(release=release_in(tree), is_read=False)
                result = self._beside_torch(here, source)
        if not result.releases:
            hint = "; if its setup.py imports a package, add that to this command" if source.uses_torch else ""
            raise Failure(f"{line.origin}: pip cannot tell what {line} requires{hint}", result.output)
        return source._replace(release=result.releases[0])

    def _beside_torch(self, here: Line, source: Source) -> Rehearsal:
        environment = installing.variables(self.toolchain, True, self._journal) if source.has_c else dict(os.environ)
        if source.tools:
            folders = environment.get("PYTHONPATH"), str(self._pip.install_aside(source.tools))
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        return self._pip.rehearse([here], *_ALONE, _NO_ISOLATION, environment=environment)

    def _tree_of(self, line: Line) -> Path:
        """pip fetches it. An isolated build might download another torch, so it is asked for none, and may fail."""
        if line.path and line.path.is_dir():
            root = line.path
        else:
            result = self._pip.rehearse([line._replace(is_editable=False)], *_ALONE, _NO_ISOLATION, "--no-cache-dir")
            fetched = [each for each in result.unpacked if any(each.iterdir())]
            if not fetched or _REFUSED.search(result.output):
                raise Failure(f"{line.origin}: pip cannot fetch {line}", result.output)
            root = fetched[-1]
        return root / urllib.parse.parse_qs(urllib.parse.urlsplit(line.url).fragment).get("subdirectory", [""])[0]


def _missing_tool(output: str, tree: Path, line: Line, requested: Sequence[Line]) -> Line | None:
    """Only one that the user or the project names: on an index, a module's name may be a stranger's package."""
    if not (found := _MISSING.search(output)):
        return None
    name = canonicalize_name(found[1] or found[2])
    known = [*requested, *trees.build_requirements(tree, str(line)), Line("", "setuptools"), Line("", "wheel")]
    return next((each for each in known if each.name == name and not each.is_source), None)
