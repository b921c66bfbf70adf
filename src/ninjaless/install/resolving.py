"""Having pip resolve, while stand-ins and source projects pretend to be installed."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ninjaless.compat import catalog
from ninjaless.compat.catalog import Served
from ninjaless.install import dependencies, holding, serving, trees
from ninjaless.install.gathering import Gathered
from ninjaless.install.lines import Line, required_by
from ninjaless.install.pip import NO_SECOND_TORCH, Failure, Pip, Rehearsal, Release, release_in

_ABSENT = re.compile(r"(?:No matching distribution found for|depends on) (.+)")
_AGAINST_HELD = re.compile(r"\(constraint\) (torch|triton|nvidia-)|the installed torch asks for")


class Resolution(NamedTuple):
    releases: dict[str, Release]  # that pip would install
    below: list[Line]  # what the lines require in turn
    with_c: list[str]  # those of the releases that it would compile


class Resolver:
    """A package further down may need a stand-in or an extension. pip then trips over it, and is asked again."""

    def __init__(
        self, asked: Gathered, pip: Pip, installed: Mapping[str, str], held: Mapping[str, str], requires_hashes: bool
    ) -> None:
        self._asked, self._pip, self._installed, self._held = asked, pip, installed, held
        self._flags = ["--require-hashes"] if requires_hashes else []
        if "torch" in held:
            self._flags += [f"--only-binary={','.join(holding.COMPANIONS)}", NO_SECOND_TORCH]
        self._vital = holding.vital(installed, held)
        self._met: dict[str, str] = {}  # served releases that pip went to fetch
        self._trees: dict[tuple[str, str], Path] = {}  # of the source distributions that it did
        self._extensions: set[str] = set()

    def resolve(self) -> Resolution:
        while True:
            result = self._rehearse()
            unpacked = {each[:2]: tree for tree in result.unpacked if (each := release_in(tree))}
            self._trees |= unpacked
            if result.releases is None:
                last = [Release(*each) for each in list(unpacked)[-1:]]
                if self._serves_absent(result.output) or any(map(self._sets_aside, last)):
                    continue
                hint = (
                    f"; if torch must change for it, add {holding.FLAG}" if _AGAINST_HELD.search(result.output) else ""
                )
                raise Failure(f"pip cannot resolve the requirements{hint}", result.output)
            if [each for each in result.releases if not each.url and self._sets_aside(each)]:
                continue
            built = self._asked.built
            releases = {each.name: each for each in result.releases if each.name not in built}
            below = list(dependencies.below(self.for_pip()[0], releases, built.keys() | self._held.keys()))
            if not self._asked.take_from_below(below):
                compiled = (each for each in releases.values() if each[:2] in self._trees)
                return Resolution(releases, below, [e.name for e in compiled if trees.traits(self._trees[e[:2]]).has_c])

    def for_pip(self) -> tuple[list[Line], list[str]]:
        """With notes on those that are overruled. pip wants a package's line with hashes before its others."""
        ours = {line.name for _, lines in self._stand_ins() for line in lines}
        lines = sorted((line for line in self._asked.lines if line.name not in ours), key=lambda line: not line.options)
        left, notes = holding.apply(lines, self._held, self._vital)
        of_held = [each for line in lines if line.name in self._held for each in dependencies.of_extras(line)]
        return [*left, *of_held, *self._vital], notes

    def _stand_ins(self) -> list[tuple[Served, list[Line]]]:
        """Each with the lines that it serves."""
        groups = self._asked.by_package(self._asked.lines).values()
        return [(served, lines) for lines in groups if (served := serving.stand_in_for(lines))]

    def _rehearse(self) -> Rehearsal:
        ours = self._stand_ins()
        versions = {line.name: served.version for served, lines in ours for line in lines}
        built_versions = {name: each.version for name, each in self._asked.built.items()}

        unasked = [name for name in map(serving.name_of, catalog.PACKAGES) if name not in self._installed]
        pretended = {name: each.version for name in unasked if (each := serving.stand_in_for([Line("", name)]))}
        pretended |= versions | self._met | dict.fromkeys(self._asked.forks, "0")  # or a stand-in passes for the fork
        pretended |= {name: version for name, version in self._held.items() if name not in self._installed}
        pretended |= built_versions

        others = [line for line in self._asked.constraints if line.name not in versions]
        constraints = [
            *holding.apply(others, self._held, self._vital)[0],
            *(Release(name, version).line for name, version in {**self._held, **built_versions}.items()),
            *(line._replace(options=()) for _, lines in ours for line in serving.deciding(lines)),
        ]
        return self._pip.rehearse(self.for_pip()[0], *self._flags, constraints=constraints, pretended=pretended)

    def _serves_absent(self, output: str) -> bool:
        """Whether pip stopped at a release that is served and on no index, and that is news."""
        for line in required_by("", _ABSENT.findall(output), ()):
            if (
                serving.package_named(line.name)
                and line.name not in self._met
                and (served := serving.stand_in_for([line]))
            ):
                self._met[line.name] = served.version
                return True
        return False

    def _sets_aside(self, release: Release) -> bool:
        """Whether it is no job for plain pip, and that is news."""
        name, version, package = release.name, release.version, serving.package_named(release.name)
        if package and serving.stands_in(package) and catalog.is_release(package, version) and name not in self._met:
            self._met[name] = version
            return True
        if release.is_source and (name, version) not in self._trees:  # pip has cached a wheel, maybe for another torch
            self._trees[name, version] = self._pip.unpack(release.line)
        tree = self._trees.get((name, version))
        if not tree or not trees.traits(tree).uses_torch or name in self._extensions:
            return False
        self._extensions.add(name)
        self._asked.take(release.line._replace(options=self._asked.options_of(name)), tree)
        return True
