"""All that is asked for, once source projects have been read and served URLs replaced by names."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable
from pathlib import Path

from ninjaless.compat import catalog
from ninjaless.install import serving
from ninjaless.install.files import Request
from ninjaless.install.lines import Line, required_by
from ninjaless.install.pip import Release
from ninjaless.install.sources import Reader, Source


class Gathered:
    def __init__(self, request: Request, reader: Reader, held: Container[str]) -> None:
        self._requested, self._reader, self._held = request.lines, reader, held
        self.lines: list[Line] = []  # all but source projects
        self.sources: list[Source] = []  # each after those that it requires
        self.forks: dict[str, Line] = {}  # of served packages
        self.revisions: dict[str, Line] = {}  # served URLs whose branch or commit does not tell the release
        self._urls_below: set[Line] = set()
        self._read: dict[str, Source] = {}
        self._extras: set[tuple[str, str]] = set()  # of source projects, whose requirements have been taken
        self.constraints = [self._served_by_name(line) or line for line in request.constraints]
        self.forks |= {line.name: line for line in self.constraints if line.url and serving.package_named(line.name)}
        for line in sorted(request.lines, key=lambda line: not line.is_editable):
            self.take(line)

    @property
    def built(self) -> dict[str, Release]:
        return {each.release.name: each.release for each in self.sources if each.release}

    def take(self, line: Line, tree: Path | None = None) -> None:
        """`tree` is its source, if pip has fetched that."""
        if plain := self._served_by_name(line):
            self.lines.append(plain)
            return
        if (line.is_source or tree) and line.name not in self._held:
            line = self._take_source(line, tree)
        else:
            self.lines.append(line)
        if line.url and not serving.as_plain(line) and serving.package_named(line.name):
            self.forks[line.name] = line

    def take_from_below(self, below: list[Line]) -> bool:
        """What pip cannot see past a pretence: a source project's extras, and a served package's URL. Is any new?"""
        built, count = self.built, len(self.lines) + len(self.sources)
        for line in [*self.lines, *below]:
            if line.name in built:
                self._take_requirements(built[line.name], line.extras)
        for line in below:
            if line.url and serving.package_named(line.name) and line not in self._urls_below:
                self._urls_below.add(line)
                self.take(line)
        return len(self.lines) + len(self.sources) > count

    def options_of(self, name: str) -> tuple[str, ...]:
        return next((line.options for line in self.lines if line.name == name and line.options), ())

    def by_package(self, lines: Iterable[Line]) -> dict[str, list[Line]]:
        """Those that name a package which ninjaless may serve, with the constraints on it, by its module."""
        grouped, built = defaultdict(list), self.built
        for line in lines:
            package = serving.package_named(line.name)
            if package and line.name not in self.forks and not (line.name in built and serving.stands_in(package)):
                grouped[package.module].append(line)
        for line in self.constraints:
            if (package := serving.package_named(line.name)) and package.module in grouped:
                grouped[package.module].append(line)
        return grouped

    def check_sources(self, lines: Iterable[Line]) -> None:
        for source in self.sources:
            for line in (*lines, *self.constraints):
                release = source.release
                if release and line.name == release.name and not line.allows(release.version):
                    raise ValueError(f"{line.origin} asks for {line}, and {source.line.origin} for {source}; drop one")

    def _served_by_name(self, line: Line) -> Line | None:
        plain = serving.as_plain(line)
        if not (plain and serving.stands_in(catalog.parse(plain.name)[0]) and serving.candidate([plain])):
            return None
        if serving.revision(line) and not plain.specifier:
            self.revisions[plain.name] = line
        return plain

    def _take_source(self, line: Line, tree: Path | None) -> Line:
        """Returns it with its name."""
        key = line.url or line.name
        if is_new := key not in self._read:
            self._read[key] = self._reader.read(line, tree, self._requested)
        source = self._read[key]
        named = line._replace(name=source.release.name) if source.release else line
        if named.name in self._held:
            self.lines.append(named)
            return named
        if source.release:
            self._take_requirements(source.release, line.extras)
        if is_new:
            self._add(source)
        return named

    def _take_requirements(self, release: Release, extras: Iterable[str]) -> None:
        if new := {(release.name, extra) for extra in ("", *extras)} - self._extras:
            self._extras |= new
            for each in required_by(release.name, release.requires, [extra for _, extra in new]):
                if each not in self.lines:
                    self.take(each)

    def _add(self, source: Source) -> None:
        for other in self.sources:
            if source.release and other.release and source.release.name == other.release.name:
                if other.line.url.partition("#")[0] == source.line.url.partition("#")[0]:
                    return
                raise ValueError(
                    f"{source.release.name} is asked for twice: {other.line.origin} names {other.line}, and "
                    f"{source.line.origin} names {source.line}; drop one"
                )
        self.sources.append(source)
