"""From a request to a plan: what ninjaless provides, what pip installs, and what must be built."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ninjaless.compat import catalog, installation
from ninjaless.compat.catalog import Served
from ninjaless.install import dependencies, holding, serving
from ninjaless.install.files import Request
from ninjaless.install.gathering import Gathered
from ninjaless.install.lines import Line
from ninjaless.install.pip import Pip, Release, installed
from ninjaless.install.resolving import Resolver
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
    def __init__(self, request: Request, pip: Pip, reader: Reader, holds_torch: bool) -> None:
        self._plan, self._installed = Plan(), installed()
        self._held = holding.held(self._installed) if holds_torch else {}
        self._asked = Gathered(request, reader, self._held)
        self._resolver = Resolver(self._asked, pip, self._installed, self._held, request.requires_hashes)

    def plan(self) -> Plan:
        (releases, below, with_c), plan, asked = self._resolver.resolve(), self._plan, self._asked
        asked.check_sources([*asked.lines, *below])
        plan.sources, coming = asked.sources, releases | asked.built
        plan.with_c = with_c + [str(each.line) for each in plan.sources if each.has_c and not each.uses_torch]
        # Nobody asks for Triton by requiring torch, and the URLs further down are among the lines by now.
        self._provide([*asked.lines, *(e for e in below if e.name not in holding.TRITONS and not e.url)], coming)
        self._leave_to_pip(releases.values())

        packages = filter(None, map(serving.package_named, coming))
        plan.withdrawn = [served for each in packages if (served := installation.provided_as(each))]
        for name, line in asked.forks.items():
            if name in coming:
                plan.notes.append(f"{line} is not {name}'s own address, so ninjaless does not serve it")
        versions = {name: each.version for name, each in coming.items()}
        versions |= {serving.name_of(package): version for package, version in plan.provided if not package.is_patch}
        plan.notes += dependencies.broken_by(versions, self._installed)
        return plan

    def _leave_to_pip(self, releases: Iterable[Release]) -> None:
        lines, notes = self._resolver.for_pip()
        self._plan.notes += notes
        with_urls = {line.name: line for line in lines if line.url}  # as given, since pip's report hides passwords
        for release in releases:
            line = with_urls.get(release.name) or release.line._replace(options=self._asked.options_of(release.name))
            if note := holding.clash(line, self._held):
                self._plan.notes.append(note)
            else:
                self._plan.packages.append(line)

    def _provide(self, lines: Iterable[Line], coming: Mapping[str, Release]) -> None:
        provided, needs = self._plan.provided, self._asked.by_package(lines)
        for group in needs.values():
            if served := self._served(group, coming.get(group[0].name)):
                provided[served] = serving.deciding(group)[0].origin
        for package, _ in list(provided):
            if package.needs and package.needs not in needs:
                provided |= {catalog.resolve(spec): package.name for spec in package.needed}
        installation.check(list(provided))

    def _served(self, lines: list[Line], coming: Release | None) -> Served | None:
        """If None, a note says why."""
        name, package, notes = lines[0].name, catalog.parse(lines[0].name)[0], self._plan.notes
        if not coming and (served := serving.stand_in_for(lines)):
            revision = None if any(line.specifier for line in lines) else self._asked.revisions.get(name)
            serving.check_generation(lines, revision)
            notes += [f"{served} stands in for {revision}, which tells no version"] if revision else []
            notes += [f"{served} also stands in for {line.name}" for line in lines if line.name != name]
            return served
        version = coming.version if coming else (self._held | self._installed).get(name, "0")
        if package.is_patch and catalog.is_release(package, version):
            return Served(package, version)
        if coming or package.is_patch:
            notes.append(f"ninjaless does not serve {name} {version}")
        else:
            notes.append(f"the real {name} {version} is installed, and stays")
        return None
