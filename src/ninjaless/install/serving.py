"""Which lines ninjaless serves, and in which release."""

from __future__ import annotations

import functools
import importlib.metadata
import operator
import re
import urllib.parse
from collections.abc import Sequence

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from ninjaless.compat import catalog
from ninjaless.compat.catalog import Package, Served
from ninjaless.install.lines import COMMAND_LINE, Line

# Where each package's makers keep it. Anywhere else it may be a fork, which may compute something else.
_HOMES = {
    "natten": ("github.com/shi-labs/natten", "shi-labs.com/natten", "natten.org", "whl.natten.org"),
    "flash-attn": ("github.com/dao-ailab/flash-attention", "github.com/hazyresearch/flash-attention"),
    "sageattention": ("github.com/thu-ml/sageattention",),
    "torchsparse": ("github.com/mit-han-lab/torchsparse",),
    "torch-scatter": ("github.com/rusty1s/pytorch_scatter", "data.pyg.org/whl", "pytorch-geometric.com/whl"),
    "spconv": ("github.com/traveller59/spconv",),
    "cumm": ("github.com/finddefinition/cumm",),
    "optimum-quanto": ("github.com/huggingface/optimum-quanto",),
    "slangtorch": ("github.com/shader-slang/slang-torch",),
}


def package_named(name: str) -> Package | None:
    return catalog.parse(name)[0] if any(each.is_named(name) for each in catalog.PACKAGES) else None


def name_of(package: Package) -> str:
    return canonicalize_name(package.name)


def stands_in(package: Package) -> bool:
    return not package.is_patch or package.also_stands_in


def as_plain(line: Line) -> Line | None:
    """A name and a specifier for a line whose URL is a served package's own repository or wheel."""
    parts = urllib.parse.urlsplit(line.url)
    path, _, ref = urllib.parse.unquote(parts.path).lower().partition("@")
    place = f"{(parts.hostname or '').removeprefix('www.')}{path.removesuffix('.git')}/"
    home = next((name for name, homes in _HOMES.items() if place.startswith(tuple(f"{at}/" for at in homes))), None)
    if not home or not catalog.parse(home)[0].is_named(line.name or home):
        return None
    if "subdirectory=" in parts.fragment or "/pull/" in f"/{ref}{path}" or ".." in path:  # other code lives there
        return None
    version = revision(line) if line.is_source else [*line.file_name.split("-"), ""][1]
    try:
        specifier = SpecifierSet(f"=={Version(version)}" if "." in version else "")
    except InvalidVersion:  # a branch or a commit
        specifier = SpecifierSet()
    return Line(line.origin, line.name or home, specifier)


def revision(line: Line) -> str:
    """The tag, branch or commit that a URL asks for, or a source distribution's version. Empty for the newest code."""
    ref = urllib.parse.unquote(urllib.parse.urlsplit(line.url).path).partition("@")[2]
    archive = re.fullmatch(r"(?:[a-z][\w-]*-(?=\d+\.))?(.*)\.(?:zip|tar\.gz)", line.file_name)
    found = ref.removeprefix("refs/tags/") or (archive[1] if archive else "")
    return "" if found in ("main", "master", "HEAD") else found


def deciding(lines: Sequence[Line]) -> Sequence[Line]:
    """A version on the command line overrules the files."""
    return [line for line in lines if line.origin == COMMAND_LINE and line.specifier] or lines


def candidate(lines: Sequence[Line]) -> Served | None:
    """The stand-in that is here already if it will do, or else the newest that satisfies these lines of one package."""
    name, specifier = lines[0].name, _combined(lines)
    here = next(iter(importlib.metadata.distributions(name=name)), None)
    if here and specifier.contains(here.version, prereleases=True):
        specifier = SpecifierSet(f"=={here.version}")
    try:
        return catalog.resolve(f"{name}{specifier or '>=0'}")
    except ValueError:
        return None


def stand_in_for(lines: Sequence[Line]) -> Served | None:
    """None if the real package is here and will do, or if no release that is served will."""
    if not stands_in(package := catalog.parse(lines[0].name)[0]) or any(line.url for line in lines):
        return None
    real = catalog.real_version(package)
    return None if real and all(line.allows(real) for line in deciding(lines)) else candidate(lines)


def check_generation(lines: Sequence[Line], unversioned: Line | None) -> None:
    """`unversioned` is a URL of some commit, which may be older than any generation that is served."""
    package, specifier = catalog.parse(lines[0].name)[0], _combined(lines)
    generations = [each for each in package.generations if any(map(specifier.contains, each.releases))]
    is_here = any(specifier.contains(each.version) for each in importlib.metadata.distributions(name=package.name))
    if (unversioned or len(generations) > 1) and not package.newest_will_do and not is_here:
        asked = f"{unversioned}, which tells no version" if unversioned else f"{package.name}{specifier}"
        raise ValueError(
            f"{lines[0].origin} asks for {asked}, and its generations read one call differently. Add the one that "
            f"the program was written for to this command:\n{catalog.listing(package, specifier.contains)}"
        )


def _combined(lines: Sequence[Line]) -> SpecifierSet:
    return functools.reduce(operator.and_, (line.specifier for line in deciding(lines)))
