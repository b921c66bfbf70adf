"""From a request to a plan: what ninjaless provides, what pip installs, and what must be built."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ninjaless.compat import catalog, installation
from ninjaless.compat.catalog import Served
from ninjaless.install import dependencies, holding, serving, trees
from ninjaless.install.files import Request
from ninjaless.install.gathering import Gathered
from ninjaless.install.lines import Line
from ninjaless.install.pip import Failure, Pip, Rehearsal, Release, installed, release_in
from ninjaless.install.sources import Reader, Source


@dataclass
class Plan:
    provided: dict[Served, str] = field(default_factory=dict)  # stand-ins and patches, each with who asked for it
    withdrawn: list[Served] = field(default_factory=list)  # stand-ins that make way for a real package
    packages: list[Line] = field(default_factory=list)  # for pip, each in one release
    sources: list[Source] = field(default_factory=list)  # each after those that it requires
    with_c: list[str] = field(default_factory=list)  # those of the packages that pip will compile
    notes: list[str] = field(default_factory=list)


class Planner:
    """pip resolves, while stand-ins and source projects pretend to be installed.

    A package further down may need one of those that no line names. pip then trips over it, and is asked again.
    """

    def __init__(self, request: Request, pip: Pip, reader: Reader, holds_torch: bool) -> None:
        self._pip, self._plan, self._installed = pip, Plan(), installed()
        self._held = holding.held(self._installed) if holds_torch else {}
        self._flags = ["--require-hashes"] if request.requires_hashes else []
        if "torch" in self._held:  # with no wheel allowed, an isolated build that wants torch downloads no second one
            self._flags += [f"--only-binary={','.join(holding.COMPANIONS)}", "--no-binary=torch"]
        self._asked = Gathered(request, reader, self._held)
        self._met: dict[str, str] = {}  # served releases that pip went to fetch
        self._unpacked: set[str] = set()  # extensions that it did

    def plan(self) -> Plan:
        releases, below = self._resolve()
        plan, lines = self._plan, [*self._asked.lines, *below]
        self._asked.check_sources(lines)
        # Nobody asks for Triton by requiring torch.
        self._serve([*self._asked.lines, *(each for each in below if each.name not in holding.TRITONS)], releases)

        for_pip, notes = self._for_pip()
        as_given = {line.name: line for line in for_pip if line.url or line.options}
        for name, release in releases.items():
            if note := holding.clash(release.line, self._held):
                notes.append(note)
            else:
                plan.packages.append(as_given.get(name, release.line))
        plan.sources = self._asked.sources
        plan.with_c += [str(each.line) for each in plan.sources if each.has_c and not each.uses_torch]
        coming = {name: each.version for name, each in (releases | self._asked.built).items()}
        packages = filter(None, map(serving.package_named, coming))
        plan.withdrawn = [served for each in packages if (served := installation.provided_as(each))]
        coming |= {serving.name_of(package): version for package, version in plan.provided if not package.is_patch}
        forks = self._asked.forks.items()
        plan.notes += [f"{line} is not {name}'s own address, so ninjaless does not serve it" for name, line in forks]
        plan.notes += [*notes, *dependencies.broken_by(coming, self._installed)]
        return plan

    def _resolve(self) -> tuple[dict[str, Release], list[Line]]:
        """What pip would install, and what the lines require in turn."""
        while True:
            result = self._rehearse()
            releases = {each.name: each for each in result.releases or ()}
            unpacked = {each[:2]: tree for tree in result.unpacked if (each := release_in(tree))}
            reached = [each[:2] for each in releases.values()] if result.releases is not None else list(unpacked)[-1:]
            direct = {name for name, each in releases.items() if each.url}
            if [each for each in reached if each[0] not in direct and self._set_aside(*each, unpacked.get(each))]:
                continue
            if result.releases is None:
                hint = (
                    f"; if torch must change for it, add {holding.FLAG}"
                    if "(constraint) torch" in result.output
                    else ""
                )
                raise Failure(f"pip cannot resolve the requirements{hint}", result.output)
            below = list(dependencies.below(self._for_pip()[0], releases, self._asked.built.keys() | self._held.keys()))
            if not self._asked.take_extras([*self._asked.lines, *below]):
                self._plan.with_c = [
                    each[0] for each in reached if each in unpacked and trees.traits(unpacked[each]).has_c
                ]
                return releases, below

    def _rehearse(self) -> Rehearsal:
        asked, built = self._by_package(self._asked.lines), self._asked.built
        ours = {module: served for module, lines in asked.items() if (served := self._stand_in_for(lines))}
        versions = {line.name: served.version for module, served in ours.items() for line in asked[module]}
        others = [line for line in self._asked.constraints if line.name not in versions]
        built_versions = {name: each.version for name, each in built.items()}

        unasked = [name for name in map(serving.name_of, catalog.PACKAGES) if name not in self._installed]
        pretended = {name: each.version for name in unasked if (each := self._stand_in_for([Line("", name)]))}
        pretended |= versions | self._met | dict.fromkeys(self._asked.forks, "0")  # or a stand-in passes for the fork
        pretended |= {name: version for name, version in self._held.items() if name not in self._installed}
        pretended |= built_versions

        constraints = [
            *holding.apply(others, self._held)[0],
            *(Release(name, version).line for name, version in (self._held | built_versions).items()),
            *(line._replace(extras=frozenset(), options=()) for each in ours for line in serving.deciding(asked[each])),
        ]
        return self._pip.rehearse(self._for_pip()[0], *self._flags, constraints=constraints, pretended=pretended)

    def _set_aside(self, name: str, version: str, tree: Path | None) -> bool:
        """Whether this release is no job for plain pip, and that is news."""
        package = serving.package_named(name)
        is_served = package and serving.stands_in(package) and catalog.is_release(package, version)
        if is_served and name not in self._met:
            self._met[name] = version
            return True
        if not tree or not trees.traits(tree).uses_torch or name in self._unpacked:
            return False
        self._unpacked.add(name)
        options = next((each.options for each in self._asked.lines if each.name == name), ())
        self._asked.take(Release(name, version).line._replace(options=options), tree)
        return True

    def _for_pip(self) -> tuple[list[Line], list[str]]:
        """With notes on those that are overruled. pip wants a package's line with hashes before its others."""
        groups = self._by_package(self._asked.lines).values()
        ours = {line.name for lines in groups if self._stand_in_for(lines) for line in lines}
        lines = sorted((line for line in self._asked.lines if line.name not in ours), key=lambda line: not line.options)
        return holding.apply(lines, self._held)

    def _by_package(self, lines: Iterable[Line]) -> dict[str, list[Line]]:
        """Those that name a package which ninjaless may serve, with the constraints on it, by its module."""
        grouped, built = defaultdict(list), self._asked.built
        for line in lines:
            package = serving.package_named(line.name)
            if (
                package
                and line.name not in self._asked.forks
                and not (line.name in built and serving.stands_in(package))
            ):
                grouped[package.module].append(line)
        for line in self._asked.constraints:
            if (package := serving.package_named(line.name)) and package.module in grouped:
                grouped[package.module].append(line)
        return grouped

    def _stand_in_for(self, lines: list[Line]) -> Served | None:
        """None if the real package is here and will do, or if no release that is served will."""
        if not serving.stands_in(package := catalog.parse(lines[0].name)[0]) or any(line.url for line in lines):
            return None
        real = catalog.real_version(package)
        return None if real and all(line.allows(real) for line in serving.deciding(lines)) else serving.candidate(lines)

    def _serve(self, lines: Iterable[Line], releases: Mapping[str, Release]) -> None:
        provided, needs = self._plan.provided, self._by_package(lines)
        for group in needs.values():
            if served := self._served(group, releases):
                provided[served] = serving.deciding(group)[0].origin
        for package, _ in list(provided):
            if package.needs and package.needs not in needs:
                provided |= {catalog.resolve(spec): package.name for spec in package.needed}
        installation.check(list(provided))

    def _served(self, lines: list[Line], releases: Mapping[str, Release]) -> Served | None:
        """If None, a note says why."""
        name, notes = lines[0].name, self._plan.notes
        package, coming = catalog.parse(name)[0], releases.get(name) or self._asked.built.get(name)
        if not coming and (served := self._stand_in_for(lines)):
            revision = None if any(line.specifier for line in lines) else self._asked.revisions.get(name)
            serving.check_generation(lines, revision)
            notes += [f"{served} stands in for {revision}, which tells no version"] if revision else []
            notes += [f"{served} also stands in for {line.name}" for line in lines if line.name != name]
            return served
        version = coming.version if coming else (self._held | self._installed).get(name, "0")
        if package.is_patch and catalog.is_release(package, version):
            return Served(package, version)
        is_unserved = coming or package.is_patch
        notes.append(
            f"ninjaless does not serve {name} {version}"
            if is_unserved
            else f"the real {name} {version} is installed, and stays"
        )
        return None
