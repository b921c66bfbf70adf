"""One requirement, in any form that pip takes."""

from __future__ import annotations

import os
import re
import shlex
import urllib.parse
import urllib.request
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from packaging.markers import InvalidMarker, Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

COMMAND_LINE = "the command line"
_ARCHIVES = (".whl", ".zip", ".tar.gz", ".tar.bz2", ".tar.xz", ".tgz", ".tar")
_SCHEME = r"(file:|[a-z][a-z0-9+]+://)"


class Line(NamedTuple):
    origin: str  # where it was asked for
    name: str  # canonical; empty if only a build can tell
    specifier: SpecifierSet = SpecifierSet()
    extras: frozenset[str] = frozenset()
    url: str = ""  # a path becomes a file URL
    options: tuple[str, ...] = ()  # its own, such as --hash
    is_editable: bool = False

    @property
    def file_name(self) -> str:
        return urllib.parse.unquote(urllib.parse.urlsplit(self.url).path).rpartition("/")[2]

    @property
    def path(self) -> Path | None:
        parts = urllib.parse.urlsplit(self.url)
        share = "" if parts.netloc in ("", "localhost") else f"//{parts.netloc}"
        return Path(urllib.request.url2pathname(share + parts.path)) if parts.scheme == "file" else None

    @property
    def is_source(self) -> bool:
        """Whether it points at a project, and not at a wheel or into an index."""
        return bool(self.url) and not self.file_name.endswith(".whl")

    @property
    def for_pip(self) -> str:
        named = self.name + (f"[{','.join(sorted(self.extras))}]" if self.extras else "")
        if self.is_source or (self.url and not self.extras):  # after a name, pip 23 would print a URL's password
            text = f"-e {self.url}" if self.is_editable else self.url
        else:
            text = f"{named} @ {self.url}" if self.url else f"{named}{self.specifier}"
        return " ".join([text, *map(shlex.quote, self.options)])

    @property
    def as_constraint(self) -> str:
        """pip takes none without a name, or with extras."""
        return f"{self.name} @ {self.url}" if self.url and self.name else self._replace(extras=frozenset()).for_pip

    def allows(self, version: str) -> bool:
        return self.specifier.contains(version, prereleases=True)

    def is_met_by(self, versions: Mapping[str, str]) -> bool:
        return self.name in versions and self.allows(versions[self.name])

    def __str__(self) -> str:
        return str(self.path or self.url or f"{self.name}{self.specifier}".replace("===", "=="))


def parse(text: str, origin: str, base: Path, is_editable: bool = False) -> Line | None:
    """None if its marker excludes this environment. A relative path starts at `base`."""
    is_url, text = bool(re.match(_SCHEME, text.strip(), re.I)), text.strip()
    given, _, marker = text.partition("; " if is_url else ";")
    is_named_url = re.match(rf"[\w.\-\[\], ]+@\s*{_SCHEME}", text, re.I)
    is_path = is_editable or re.match(r"[.~]|.*[/\\]", given) or given.partition("[")[0].strip().endswith(_ARCHIVES)
    try:
        if is_named_url or not (is_url or is_path):
            line = _named(requirement := Requirement(text), origin)._replace(is_editable=is_editable)
            return _from(base, line) if _applies(requirement) else None
        if marker.strip() and not Marker(marker).evaluate():
            return None
    except (InvalidRequirement, InvalidMarker) as error:
        cause = str(error).splitlines()[0]
        raise ValueError(f"{origin}: {text!r} is no requirement ({cause}); write it as in numpy==2.1.0") from None
    bracketed = re.search(r"\[([\w.,\- ]*)\](?=$|&)", place := given.strip())  # at the end, or that of an #egg=
    place, extras = (place.replace(bracketed[0], ""), bracketed[1]) if bracketed else (place, "")
    if not is_url:
        if not os.path.exists(path := base / os.path.expanduser(place)):
            raise ValueError(f"{origin}: there is no {path}; correct the path, or run this from the project's folder")
        place = path.resolve().as_uri()
    line = Line(origin, "", extras=frozenset(re.findall(r"[\w.-]+", extras)), url=place, is_editable=is_editable)
    egg = re.search(r"[#&]egg=([\w.-]+)", place)
    name = (egg[1] if egg else "") if line.is_source else line.file_name.partition("-")[0]
    return _from(base, line._replace(name=canonicalize_name(name)))


def _from(base: Path, line: Line) -> Line:
    """With a relative file URL made absolute."""
    if not line.path or line.path.is_absolute():
        return line
    _, mark, fragment = line.url.partition("#")
    return line._replace(url=(base / line.path).resolve().as_uri() + mark + fragment)


def required_by(name: str, requires: Iterable[str], extras: Iterable[str]) -> Iterator[Line]:
    """From a distribution's Requires-Dist, for these of its extras and those that they name in turn."""
    requirements, wanted = [], {"", *extras}
    for text in requires:
        try:
            requirements.append(Requirement(text))
        except InvalidRequirement:  # old pips installed such distributions
            continue
    own = [each for each in requirements if canonicalize_name(each.name) == name]
    while more := {extra for each in own if _applies(each, wanted) for extra in each.extras} - wanted:
        wanted |= more
    return (_named(each, name) for each in requirements if each not in own and _applies(each, wanted))


def _named(requirement: Requirement, origin: str) -> Line:
    name, extras = canonicalize_name(requirement.name), frozenset(requirement.extras)
    return Line(origin, name, requirement.specifier, extras, requirement.url or "")


def _applies(requirement: Requirement, extras: Iterable[str] = ("",)) -> bool:
    return not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in extras)
