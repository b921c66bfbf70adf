"""From a request to a plan: what ninjaless provides, what pip installs, and what must be built."""

from __future__ import annotations

import importlib.metadata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from packaging.specifiers import SpecifierSet

from ninjaless.compat import catalog, installation
from ninjaless.compat.catalog import Served
from ninjaless.install import holding, serving, sources
from ninjaless.install.files import Request
from ninjaless.install.lines import Line, required_by
from ninjaless.install.pip import Failure, Pip, Release, installed, release_in
from ninjaless.install.sources import Reader, Source


@dataclass
class Plan:
    provided: dict[Served, str] = field(default_factory=dict)  # stand-ins and patches, each with who asked for it
    packages: list[Line] = field(default_factory=list)  # for pip, each in one release
    sources: list[Source] = field(default_factory=list)  # each after those that it requires
    with_c: list[str] = field(default_factory=list)  # those of the packages that pip will compile
    notes: list[str] = field(default_factory=list)


class Planner:
    """pip resolves, while stand-ins and source projects pretend to be installed.

    A package further down may need one of those that no line names. pip then trips over it, and is asked again.
    """

    def __init__(self, request: Request, pip: Pip, reader: Reader, holds_torch: bool) -> None:
        self._request, self._pip, self._reader, self._plan = request, pip, reader, Plan()
        self._installed = installed()
        self._held = holding.held(self._installed) if holds_torch else {}
        self._lines: list[Line] = []  # all but source projects; a served URL is there as a plain line
        self._met: dict[str, str] = {}  # served releases that pip went to fetch
        self._forks: set[str] = set()
        self._urls: set[tuple[str, frozenset[str]]] = set()

    def plan(self) -> Plan:
        for line in sorted(self._request.lines, key=lambda line: not line.is_editable):
            self._take(line)
        while (releases := self._resolve()) is None:
            pass
        needs = self._by_package([*self._lines, *self._dependencies(releases)])
        for lines in needs.values():
            self._provide(lines, releases)
        self._plan.provided |= {
            catalog.resolve(spec): package.name
            for package, _ in self._plan.provided
            for spec in package.needed
            if catalog.parse(spec)[0].name not in needs
        }
        installation.check(list(self._plan.provided))
        asked = {line.name: line for line in self._for_pip()[0] if line.url or line.options}
        self._plan.packages = [asked.get(name) or _pinned(name, each.version) for name, each in releases.items()]
        self._plan.notes += self._for_pip()[1]
        return self._plan

    def _take(self, line: Line, tree: Path | None = None) -> None:
        plain = serving.as_plain(line)
        if plain and line.url and serving.stands_in(catalog.parse(plain.name)[0]) and serving.candidate([plain]):
            self._lines.append(plain)
            return
        if not (line.is_source or tree) or line.name in self._held:
            self._lines.append(line)
        elif (key := (line.url or line.name, line.extras)) not in self._urls:
            self._urls.add(key)
            source = self._reader.read(line, tree)
            if source.release:
                line = line._replace(name=source.release.name)
                for each in required_by(line.name, source.release.requires, line.extras):
                    self._take(each)
            if not any(each.line.url == line.url != "" for each in self._plan.sources):
                self._plan.sources.append(source)
        if line.url and not plain and serving.package_named(line.name):
            self._forks.add(line.name)
            self._plan.notes.append(f"{line} is not {line.name}'s own address, so ninjaless does not serve it")

    def _by_package(self, lines: Iterable[Line]) -> dict[str, list[Line]]:
        """Those that name a package which ninjaless may serve, with the constraints on it."""
        grouped, built = defaultdict(list), self._built()
        for line in lines:
            package = serving.package_named(line.name)
            if package and line.name not in self._forks and not (line.name in built and serving.stands_in(package)):
                grouped[line.name].append(line)
        for line in self._request.constraints:
            grouped.get(line.name, []).append(line)
        return grouped

    def _built(self) -> dict[str, Release]:
        return {each.release.name: each.release for each in self._plan.sources if each.release}

    def _stand_in_for(self, lines: list[Line]) -> Served | None:
        """None if the real package is here and will do, or if no release that is served will."""
        if not serving.stands_in(package := catalog.parse(lines[0].name)[0]):
            return None
        real, served = catalog.real_version(package), serving.candidate(lines)
        will_do = real and all(line.specifier.contains(real, prereleases=True) for line in serving.deciding(lines))
        return None if will_do or any(line.url for line in lines) else served

    def _for_pip(self) -> tuple[list[Line], list[str]]:
        ours = {name for name, lines in self._by_package(self._lines).items() if self._stand_in_for(lines)}
        return holding.apply([line for line in self._lines if line.name not in ours], self._held)

    def _resolve(self) -> dict[str, Release] | None:
        """What pip would install, or None if it must be asked again."""
        asked = self._by_package(self._lines)
        anyones = {name: [Line("", name)] for name in map(_own_name, catalog.PACKAGES) if name not in self._installed}
        stand_ins = {name: self._stand_in_for(lines) for name, lines in (anyones | asked).items()}
        versions = {name: each.version for name, each in stand_ins.items() if each and name not in self._forks}
        pretended = {name: Release(name, version) for name, version in (versions | self._met).items()} | self._built()
        overruled = [line for line in self._request.constraints if not (line.name in asked and stand_ins[line.name])]
        constraints = [
            *holding.apply(overruled, self._held)[0],
            *(_pinned(name, version) for name, version in self._held.items()),
            *(
                Line("", name, each.specifier)
                for name in asked
                if stand_ins[name]
                for each in serving.deciding(asked[name])
            ),
            *(_pinned(name, version) for name, version, _ in self._built().values()),
        ]
        flags = [f"--only-binary={','.join(holding.COMPANIONS)}"] * bool(self._held)
        result = self._pip.rehearse(self._for_pip()[0], *flags, constraints=constraints, pretended=pretended.values())

        releases = {each.name: each for each in result.releases or ()}
        trees = {each[:2]: tree for tree in result.unpacked if (each := release_in(tree))}
        reached = [each[:2] for each in releases.values()] if result.releases is not None else list(trees)[-1:]
        if [each for each in reached if self._set_aside(*each, trees.get(each), result.releases is None)]:
            return None
        if result.releases is None:
            hint = f"; if torch must change for it, add {holding.FLAG}" * ("(constraint) torch" in result.output)
            raise Failure(f"pip cannot resolve the requirements{hint}", result.output)
        self._plan.with_c = [each[0] for each in reached if each in trees and sources.has_c(trees[each])]
        self._plan.with_c += [str(each.line) for each in self._plan.sources if each.has_c and not each.uses_torch]
        return releases

    def _set_aside(self, name: str, version: str, tree: Path | None, has_failed: bool) -> bool:
        """Whether this release is no job for plain pip, and that is news."""
        package, line = serving.package_named(name), _pinned(name, version)
        is_direct = any(each.name == name and each.url for each in self._lines)
        if package and serving.stands_in(package) and catalog.is_release(package, version) and not is_direct:
            is_news, self._met[name] = name not in self._met, version
            if is_news:
                return True
        if tree and sources.uses_torch(tree) and name not in self._built():
            own = [each for each in self._lines if each.name == name]
            self._take(
                line._replace(
                    extras=frozenset().union(*(each.extras for each in own)), options=own[0].options if own else ()
                ),
                tree,
            )
            return True
        return False

    def _dependencies(self, releases: Mapping[str, Release]) -> Iterator[Line]:
        """All that the lines for pip require in turn, from what it would install and from what is here."""
        waiting, seen = list(self._for_pip()[0]), set()
        while waiting:
            if (key := ((line := waiting.pop()).name, line.extras)) in seen or line.name in self._built():
                continue
            seen.add(key)
            here = next(iter(importlib.metadata.distributions(name=line.name)), None)
            requires = releases[line.name].requires if line.name in releases else here and here.requires
            waiting += (more := list(required_by(line.name, requires or (), line.extras)))
            yield from (each for each in more if each.name not in holding.held({each.name: ""}))

    def _provide(self, lines: list[Line], releases: Mapping[str, Release]) -> None:
        package, name = catalog.parse(lines[0].name)[0], lines[0].name
        coming = releases.get(name) or self._built().get(name)
        version = coming.version if coming else self._installed.get(name, "0")
        if not coming and (served := self._stand_in_for(lines)):
            serving.check_generation(lines)
        elif package.is_patch and catalog.is_release(package, version):
            served = Served(package, version)
        else:
            is_here = f"the real {name} {version} is installed, and stays"
            self._plan.notes.append(
                f"ninjaless does not serve {name} {version}" if coming or package.is_patch else is_here
            )
            return
        self._plan.provided[served] = serving.deciding(lines)[0].origin


def _own_name(package: catalog.Package) -> str:
    return package.name.replace("_", "-")


def _pinned(name: str, version: str) -> Line:
    return Line("the plan", name, SpecifierSet(f"=={version}"))
