"""The packages that we serve, and reading a SPEC."""

from __future__ import annotations

import importlib.metadata
import re
from collections.abc import Iterable
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version


class Generation(NamedTuple):
    releases: tuple[str, ...]
    used_by: str = ""


class Package(NamedTuple):
    name: str  # as pip knows it
    module: str  # as programs import it
    is_patch: bool  # it stays installed and is patched; otherwise we stand in for it
    generations: tuple[Generation, ...]  # with several, a SPEC needs a version

    @property
    def releases(self) -> list[str]:
        return [release for generation in self.generations for release in generation.releases]


class Served(NamedTuple):
    package: Package
    version: str

    def __str__(self) -> str:
        return f"{self.package.name}=={self.version}"


def _generation(releases: str, used_by: str = "") -> Generation:
    return Generation(tuple(releases.split()), used_by)


NATTEN = Package(
    "natten",
    "natten",
    is_patch=False,
    generations=(
        _generation("0.14.1 0.14.2 0.14.4", "OneFormer"),
        _generation("0.14.5 0.14.6", "the first NAT and DiNAT releases, allin1"),
        _generation("0.15.0 0.15.1", "programs that call na2d_qk_with_bias"),
        _generation(
            "0.17.0 0.17.1 0.17.3 0.17.4",
            "transformers' DiNAT, k-diffusion, StyleNAT, NAT, OverLoCK, WeatherMesh, allin1",
        ),
        _generation("0.17.5", "as 0.17.4, less the natten2dav names"),
        _generation("0.20.0 0.20.1 0.21.0 0.21.1 0.21.5 0.21.6 0.21.7", "Cosmos, PhysicsNeMo, NAF"),
    ),
)
PACKAGES = (
    NATTEN,
    Package("st_attn", "st_attn", is_patch=False, generations=(_generation("0.0.2 0.0.3 0.0.4 0.0.6 0.0.7"),)),
    Package(
        "fastvideo-kernel",
        "fastvideo_kernel",
        is_patch=True,
        generations=(_generation("0.2.6 0.3.0 0.3.1 0.3.2 0.3.4 0.3.5"),),
    ),
    Package(
        "torchsparse",
        "torchsparse",
        is_patch=False,
        generations=(
            _generation("1.4.0", "mmdetection3d's MinkUNet and SPVCNN, One-2-3-45, early spvnas; x, y, z, batch"),
            _generation("2.0.0", "as 1.4.0, with backbones"),
            _generation("2.1.0", "spvnas, TRELLIS, Direct3D-S2; batch, x, y, z"),
        ),
    ),
    Package("optimum-quanto", "optimum.quanto", is_patch=True, generations=(_generation("0.2.4 0.2.5 0.2.6 0.2.7"),)),
    Package(
        "slangtorch",
        "slangtorch",
        is_patch=True,
        generations=(
            Generation(
                (*(f"1.2.{patch}" for patch in range(9)), *(f"1.3.{patch}" for patch in (*range(5), *range(7, 23))))
            ),
        ),
    ),
)
URL_ADVICE = "A git or URL requirement always builds: remove that line, or make it a plain name==version."


def resolve_all(specs: Iterable[str]) -> list[Served]:
    chosen: dict[Package, Served] = {}
    for served in map(resolve, specs):
        if chosen.setdefault(served.package, served) != served:
            raise ValueError(f"{chosen[served.package]} and {served} are both asked for; keep one")
    return list(chosen.values())


def resolve(spec: str) -> Served:
    """The release that pip would choose for a requirement."""
    package, requirement = parse(spec)
    if package.is_patch:
        return Served(package, _installed_version(package, requirement))
    if not requirement.specifier and len(package.generations) > 1:
        raise ValueError(
            f"SPEC {spec!r} needs a version, as generations read one call differently:\n{_listing(package)}"
        )
    # An exact pin is kept as written, with any local suffix, so that pip counts it as satisfied.
    pinned = [
        clause.version for clause in requirement.specifier if clause.operator == "==" and "*" not in clause.version
    ]
    for version in [*pinned, *reversed(package.releases)]:
        if requirement.specifier.contains(version) and _is_release(package, version):
            return Served(package, str(Version(version)))
    raise ValueError(f"SPEC {spec!r} matches no release that ninjaless serves:\n{_listing(package)}")


def parse(spec: str) -> tuple[Package, Requirement]:
    if "://" in spec or re.match(r"\s*(-e|git\+)", spec):
        raise ValueError(f"SPEC {spec!r} is a URL; give a name and version, such as natten==0.17.4. {URL_ADVICE}")
    try:
        requirement = Requirement(spec)
    except InvalidRequirement:
        raise ValueError(f"SPEC {spec!r} is no requirement; write it as pip does, such as natten==0.17.4") from None
    for package in PACKAGES:
        if canonicalize_name(package.name) == canonicalize_name(requirement.name):
            return package, requirement
    raise ValueError(f"SPEC {spec!r} names no package that ninjaless serves:\n" + "\n".join(map(_listing, PACKAGES)))


def _is_release(package: Package, version: str) -> bool:
    return Version(Version(version).base_version) in map(Version, package.releases)


def _installed_version(package: Package, requirement: Requirement) -> str:
    wanted = [release for release in package.releases if requirement.specifier.contains(release)] or package.releases
    remedy = f"run: pip install {package.name}=={wanted[-1]}"
    try:
        version = importlib.metadata.version(package.name)
    except importlib.metadata.PackageNotFoundError:
        raise ValueError(f"{package.name} is patched, not replaced, and is not installed; {remedy}") from None
    if not _is_release(package, version) or not requirement.specifier.contains(version, prereleases=True):
        raise ValueError(
            f"SPEC is {str(requirement)!r} and {package.name} {version} is installed; {remedy}. "
            f"ninjaless serves:\n{_listing(package)}"
        )
    return version


def _listing(package: Package) -> str:
    lines = [
        f"  {package.name} {', '.join(releases)}" + (f"  ({used_by})" if used_by else "")
        for releases, used_by in package.generations
    ]
    return "\n".join(lines)
