"""The packages that we serve, and reading a SPEC."""

from __future__ import annotations

import importlib.metadata
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version


class Generation(NamedTuple):
    releases: tuple[str, ...]
    marks: str = ""  # what tells its programs from the other generations'
    used_by: str = ""  # only programs that have been run on it


class Package(NamedTuple):
    name: str  # as pip knows it
    module: str  # as programs import it
    is_patch: bool  # it stays installed and is patched; otherwise we stand in for it
    generations: tuple[Generation, ...]  # with several, a SPEC needs a version, unless `newest_will_do`
    also_patches: tuple[str, ...] = ()  # other modules through which programs get it
    newest_will_do: bool = False  # on the wrong generation a program fails, and never computes something else
    guests: tuple[str, ...] = ()  # subpackages that other distributions install in its folder
    also_stands_in: bool = False  # a patch that becomes a stand-in where the release asked for is not installed
    has_cuda_builds: bool = False  # pip also knows it as name-cu118, name-cu124 and so on
    needs: str = ""  # a package that is served with it, in the same build
    other_names: tuple[str, ...] = ()  # under which pip installs the same package
    and_later: bool = False  # releases after those listed are served too

    def is_named(self, name: str) -> bool:
        pattern = f"{self.module}(-cu[0-9]+)?" if self.has_cuda_builds else canonicalize_name(self.name)
        return bool(re.fullmatch("|".join([pattern, *self.other_names]), canonicalize_name(name)))

    @property
    def needed(self) -> list[str]:
        """As SPECs."""
        return [self.name.replace(self.module, self.needs)] if self.needs else []

    @property
    def patched(self) -> tuple[str, ...]:
        return (self.module,) * self.is_patch + self.also_patches

    @property
    def releases(self) -> list[str]:
        return [release for generation in self.generations for release in generation.releases]


class Served(NamedTuple):
    package: Package
    version: str

    def __str__(self) -> str:
        return f"{self.package.name}=={self.version}"


def _generation(releases: str, marks: str = "", used_by: str = "") -> Generation:
    return Generation(tuple(releases.split()), marks, used_by)


NATTEN = Package(
    "natten",
    "natten",
    is_patch=False,
    generations=(
        _generation("0.14.1 0.14.2 0.14.4", "layers take (dim, kernel_size, num_heads)", "OneFormer"),
        _generation("0.14.5", "layers take (dim, num_heads, kernel_size); natten2dav(attn, v, dilation)"),
        _generation("0.14.6", "layers take bias=, on by default; natten2dav takes kernel_size", "NAT, allin1"),
        _generation("0.15.0 0.15.1", "as 0.14.6, with na2d_qk_with_bias and 3-D layers"),
        _generation(
            "0.17.0 0.17.1 0.17.3",
            "layers take rel_pos_bias=, off by default; FusedNeighborhoodAttention3D.apply returns one tensor",
            "WeatherMesh",
        ),
        _generation(
            "0.17.4", "as 0.17.3, but that apply returns (output, lse)", "transformers' DiNAT, NAT, k-diffusion, allin1"
        ),
        _generation("0.17.5", "as 0.17.4, less the natten2dav names"),
        _generation("0.20.0 0.20.1 0.21.0 0.21.1", "stride comes before dilation; no rpb"),
        _generation("0.21.5 0.21.6 0.21.7", "as 0.21.1, but attention() takes is_causal before scale", "LTX-2, NAF"),
    ),
    also_patches=("kernels",),
)
FASTVIDEO_KERNEL = Package(
    "fastvideo-kernel",
    "fastvideo_kernel",
    is_patch=True,
    generations=(
        _generation("0.2.2", "video_sparse_attn takes no q_variable_block_sizes", "FastVideo 0.1.7"),
        _generation("0.2.3 0.2.4 0.2.5 0.2.6", "it does; block_sparse_attn is only a module", "FastVideo 0.2.0"),
        _generation("0.3.0 0.3.1 0.3.2 0.3.4 0.3.5", "adds lists of blocks, and blocks of 256", "FastVideo 0.2.1"),
    ),
    newest_will_do=True,
    also_stands_in=True,
)
PACKAGES = (
    NATTEN,
    Package(
        "flash-attn",
        "flash_attn",
        is_patch=False,
        generations=(
            _generation("2.6.1 2.6.2 2.6.3", "unpad_input gives four values; _flash_attn_forward takes window_size"),
            _generation(
                "2.7.0 2.7.1 2.7.2 2.7.3 2.7.4 2.8.0 2.8.1 2.8.2 2.8.3",
                "unpad_input gives five; _flash_attn_forward takes window_size_left and window_size_right",
            ),
        ),
        newest_will_do=True,
        guests=("cute",),  # flash-attn-4
    ),
    Package(
        "sageattention",
        "sageattention",
        is_patch=False,
        generations=(
            _generation("1.0.5 1.0.6", "only sageattn and sageattn_varlen"),
            _generation(
                "2.0.1 2.1.0 2.1.1 2.2.0", "adds return_lse, and a function for each kernel", "ComfyUI, diffusers"
            ),
        ),
        newest_will_do=True,
    ),
    Package("st_attn", "st_attn", is_patch=False, generations=(_generation("0.0.2 0.0.3 0.0.4 0.0.6 0.0.7"),)),
    FASTVIDEO_KERNEL,
    Package("vsa", "vsa", is_patch=False, generations=(_generation("0.0.1 0.0.2 0.0.3 0.0.4"),)),
    Package(
        "torchsparse",
        "torchsparse",
        is_patch=False,
        generations=(
            _generation("1.4.0", "coordinates are x, y, z, batch; sparse_quantize shifts them to 0", "NeuralRecon"),
            _generation("2.0.0", "x, y, z, batch; no shift, and a stride drops some negative voxels, unlike 1.4.0"),
            _generation("2.1.0", "coordinates are batch, x, y, z, and are divided by the stride"),
        ),
    ),
    Package(
        "torch-scatter",
        "torch_scatter",
        is_patch=False,
        generations=(
            _generation("2.0.9 2.1.0 2.1.1", "scatter_logsumexp gives minus infinity for an empty group"),
            _generation("2.1.2", "it gives 0", "torch-geometric"),
        ),
        newest_will_do=True,  # it is what pip has chosen since 2023
    ),
    Package(
        "spconv",
        "spconv",
        is_patch=False,
        generations=(
            _generation(
                "2.2.0 2.2.1 2.2.2 2.2.3 2.2.6 2.3.0 2.3.1 2.3.2 2.3.3 2.3.4 2.3.5 2.3.6 2.3.7 2.3.8",
                "every weight is [out, *kernel, in], unlike in 1.x, 2.0 and 2.1",
                "TRELLIS, Pointcept, OpenPCDet",
            ),
        ),
        has_cuda_builds=True,
        needs="cumm",
    ),
    Package(
        "cumm",
        "cumm",
        is_patch=False,
        generations=(_generation("0.3.7 0.4.11 0.5.3 0.7.11", "only what spconv's voxelizers need"),),
        has_cuda_builds=True,
    ),
    Package("optimum-quanto", "optimum.quanto", is_patch=True, generations=(_generation("0.2.4 0.2.5 0.2.6 0.2.7"),)),
    Package(
        "slangtorch",
        "slangtorch",
        is_patch=True,
        generations=(
            Generation(
                (*(f"1.2.{patch}" for patch in range(1, 9)), *(f"1.3.{patch}" for patch in (*range(5), *range(7, 23))))
            ),
        ),
    ),
    Package(
        "triton",
        "triton",
        is_patch=True,
        generations=(_generation("3.4.0 3.5.0 3.5.1 3.6.0 3.7.0 3.7.1 3.8.0 3.9.0", "and later"),),
        other_names=("triton-windows", "pytorch-triton"),
        and_later=True,
    ),
)
INSTALLER = "ninjaless"  # in a stand-in's metadata
URL_ADVICE = "With pip, a git or URL requirement always builds: remove that line, or use `ninjaless install`."


def resolve_all(specs: Iterable[str]) -> list[Served]:
    chosen: dict[str, Served] = {}
    for served in map(resolve, specs):
        if chosen.setdefault(served.package.module, served) != served:
            raise ValueError(f"{chosen[served.package.module]} and {served} are both asked for; keep one")
    for needed in [resolve(spec) for package, _ in chosen.values() for spec in package.needed]:
        chosen.setdefault(needed.package.module, needed)
    return list(chosen.values())


def resolve(spec: str) -> Served:
    """The release that pip would choose for a requirement."""
    package, requirement = parse(spec)
    if package.also_stands_in:
        real = real_version(package)
        package = package._replace(is_patch=bool(real and requirement.specifier.contains(real, prereleases=True)))
    if package.is_patch:
        return Served(package, _installed_version(package, requirement))
    if not requirement.specifier and len(package.generations) > 1 and not package.newest_will_do:
        raise ValueError(
            f"SPEC {spec!r} needs a version, as generations read one call differently:\n{listing(package)}"
        )
    # An exact pin is kept as written, with any local suffix, so that pip counts it as satisfied.
    named = [clause for clause in requirement.specifier if "*" not in clause.version]
    pinned = [clause.version for clause in named if clause.operator == "=="]
    floors = [clause.version for clause in named if clause.operator in (">=", "~=")]  # as in ~=2.7.4.post1
    for version in [*pinned, *reversed(package.releases), *floors]:
        if requirement.specifier.contains(version) and is_release(package, version):
            return Served(package, str(Version(version)))
    raise ValueError(f"SPEC {spec!r} matches no release that ninjaless serves:\n{listing(package)}")


def parse(spec: str) -> tuple[Package, Requirement]:
    if "://" in spec or re.match(r"\s*(-e|git\+)", spec):
        raise ValueError(f"SPEC {spec!r} is a URL; give a name and version, such as natten==0.17.4. {URL_ADVICE}")
    try:
        requirement = Requirement(spec)
    except InvalidRequirement:
        raise ValueError(f"SPEC {spec!r} is no requirement; write it as pip does, such as natten==0.17.4") from None
    for package in PACKAGES:
        if package.is_named(requirement.name):
            name = canonicalize_name(requirement.name) if package.has_cuda_builds else package.name
            return package._replace(name=name), requirement
    names = ", ".join(package.name for package in PACKAGES)
    raise ValueError(f"SPEC {spec!r} names no package that ninjaless serves; use one of: {names}")


def is_release(package: Package, version: str) -> bool:
    base, releases = Version(Version(version).base_version), list(map(Version, package.releases))
    return base in releases or (package.and_later and base > releases[0])


def real_version(package: Package) -> str | None:
    """That of the installation which an import would find, unless it is a stand-in."""
    found = next(iter(importlib.metadata.distributions(name=package.name)), None)
    return found.version if found and is_real(found) else None


def is_real(distribution: importlib.metadata.Distribution) -> bool:
    return (distribution.read_text("INSTALLER") or "").strip() != INSTALLER


def _installed_version(package: Package, requirement: Requirement) -> str:
    wanted = [release for release in package.releases if requirement.specifier.contains(release)] or package.releases
    remedy = f"run: pip install {package.name}=={wanted[-1]}"
    if package.module == "triton":  # each torch needs its own
        remedy = "it comes with torch 2.8 and later for NVIDIA GPUs, or on Windows as triton-windows"
    names = package.name, *package.other_names
    found = (each.version for name in names for each in importlib.metadata.distributions(name=name))
    if not (version := next(found, None)):
        raise ValueError(f"{package.name} is patched, not replaced, and is not installed; {remedy}")
    if not is_release(package, version) or not requirement.specifier.contains(version, prereleases=True):
        raise ValueError(
            f"SPEC is {str(requirement)!r} and {package.name} {version} is installed; {remedy}. "
            f"ninjaless serves:\n{listing(package)}"
        )
    return version


def listing(package: Package, among: Callable[[str], bool] = lambda _: True) -> str:
    """A line for each generation, with those of its releases that are `among` the wanted."""
    lines = []
    for generation in package.generations:
        if releases := list(filter(among, generation.releases)):
            older = f" (or {', '.join(releases[:-1])})" if releases[:-1] else ""
            notes = "; ".join(filter(None, [generation.marks, generation.used_by and f"for {generation.used_by}"]))
            lines.append(f"  {package.name}=={releases[-1]}{older}" + (notes and f": {notes}"))
    return "\n".join(lines)
