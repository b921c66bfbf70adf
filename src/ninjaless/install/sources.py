"""Projects that come as source: what they require, and whether they must be compiled."""

from __future__ import annotations

import functools
import re
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ninjaless.diagnose import machine
from ninjaless.diagnose.toolchain import Toolchain
from ninjaless.install.lines import Line
from ninjaless.install.pip import Failure, Pip, Rehearsal, Release, release_in
from ninjaless.repairs import installing
from ninjaless.runtime import cache

_REFUSED = re.compile(r"DO NOT MATCH THE HASHES|git checkout .* did not run successfully")
_ALONE = "--no-deps", "--ignore-installed"


class Source(NamedTuple):
    line: Line
    release: Release | None
    uses_torch: bool  # so it is built in this environment, with `build`'s toolchain
    has_c: bool
    is_read: bool = True  # a dry run may be unable to tell what it requires, and even its name

    def __str__(self) -> str:
        return f"{self.release}, from {self.line}" if self.release and self.line.url else str(self.line)


def uses_torch(tree: Path) -> bool:
    return _setup_has(tree, rb"(?m)cpp_extension|^\s*(import|from) torch\b")


def has_c(tree: Path) -> bool:
    return _setup_has(tree, rb"ext_modules")


def _setup_has(tree: Path, mark: bytes) -> bool:
    return (tree / "setup.py").is_file() and bool(re.search(mark, (tree / "setup.py").read_bytes()))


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

    def read(self, line: Line, tree: Path | None = None) -> Source:
        tree = tree or self._tree_of(line)
        here, with_torch = Line(line.origin, "", url=tree.as_uri()), uses_torch(tree)
        if not with_torch:
            result = self._pip.rehearse([here], *_ALONE)
            with_torch = not result.releases and "No module named 'torch'" in result.output  # from a helper module
        if with_torch and not (result := self._with_toolchain(here)).releases:
            if not self._fetch(self.toolchain, line):
                return Source(line, release_in(tree), True, True, is_read=False)
            result = self._with_toolchain(here)
        if not result.releases:
            raise Failure(f"{line.origin}: pip cannot tell what {line} requires", result.output)
        return Source(line, result.releases[0], with_torch, has_c(tree))

    def _with_toolchain(self, line: Line) -> Rehearsal:
        """Most only want its variables at this point, so it need not be there yet."""
        return self._pip.rehearse(
            [line], *_ALONE, environment=installing.variables(self.toolchain, True, self._journal)
        )

    def _tree_of(self, line: Line) -> Path:
        """pip fetches it. An isolated build might download another torch, so it is asked for none, and may fail."""
        if line.path and line.path.is_dir():
            root = line.path
        else:
            result = self._pip.rehearse(
                [line._replace(is_editable=False)], *_ALONE, "--no-build-isolation", "--no-cache-dir"
            )
            if not (trees := [each for each in result.unpacked if any(each.iterdir())]) or _REFUSED.search(
                result.output
            ):
                raise Failure(f"{line.origin}: pip cannot fetch {line}", result.output)
            root = trees[-1]
        return root / urllib.parse.parse_qs(urllib.parse.urlsplit(line.url).fragment).get("subdirectory", [""])[0]
