"""The `ninjaless provide` command that takes the place of a package which failed."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from ninjaless.diagnose.patterns import Match
from ninjaless.diagnose.rules.schema import older


class Package(NamedTuple):
    """What `explain` needs of a package in `compat.catalog`. That is a layer above, so a test keeps the two alike."""

    name: str
    releases: str = ""  # a regular expression for those that have a stand-in
    traces: tuple[str, ...] = ()  # patterns that only its own build prints
    newest_will_do: bool = True
    is_patch: bool = False  # a real installation stays

    @property
    def spelled(self) -> str:
        return self.name.replace("_", "-").replace("-", "<-|_>") + "<|-cu{cuda_tag}>" * (self.name == "spconv")

    @property
    def module(self) -> str:
        return self.name.replace("-", "_")

    @property
    def pin(self) -> str:
        return f"{self.spelled}<==|-|(| (>{{release}}"

    @property
    def build_started(self) -> str:
        return f"<wheel|install> for {self.spelled}< |:>"

    @property
    def build_succeeded(self) -> str:
        return f"created wheel for {self.spelled}:"

    @property
    def named_as_failed(self) -> tuple[str, ...]:
        """By pip or uv."""
        return (
            f"<failed building wheel|could not build wheels|no matching distribution found> for {self.spelled}< |:|,|==>",
            f"failed to <download and |>build '{self.spelled}<==| >",
        )

    @property
    def signs_of_installing(self) -> tuple[str, ...]:
        return f"pip-install-{{name}}/{self.spelled}<_|/>", f"{self.module}-{{release}}*.whl is not a supported", f"no module named '{self.module}' "

    @property
    def signs_of_importing(self) -> tuple[str, ...]:
        return () if self.is_patch else (
            f"-packages/{self.module}/*<.py', line|.so:|.pyd>",
            f"-packages/{self.module}_*.so:",
            f"<while importing|no module named> '{self.module}_<2_|>cuda",
        )


PACKAGES = (
    Package("natten", r"0\.(14\.[12456]|15\.[01]|17\.[01345]|20\.[01]|21\.[01567])", ("building natten", "/natten_", "libnatten", "natten.dir", "natten/csrc"), newest_will_do=False),
    # Before vsa and st_attn, whose sources it builds too.
    Package("fastvideo-kernel", r"0\.(2\.[2-6]|3\.[01245])", ("fastvideo_kernel_ops.dir", "fastvideo_kernel/triton_kernels/<st_attn|block_sparse_attn|fused_compress|index|sla>"), is_patch=True),
    Package("vsa", r"0\.0\.[1-4]", ("vsa_cuda",)),
    Package("st_attn", r"0\.0\.[23467]", ("st_attn<_cuda|/|.o|_h100>",)),
    Package("optimum-quanto", traces=("quanto_<cuda|cpp>", "quanto/library/extensions"), is_patch=True),
    Package("slangtorch", traces=("_slangtorch_{name}'", "slangtorch/util/compile", "slangtorch_cache"), is_patch=True),
    Package("torchsparse", r"1\.4\.0|2\.[01]\.0", ("torchsparse<.|/>backend",), newest_will_do=False),
    Package("sageattention", r"1\.0\.[56]|2\.(0\.1|1\.[01]|2\.0)", ("sageattention<.|/>_qattn_sm", "sageattention/<quant|attn_qk_int8>_per_block")),
    Package("flash-attn", r"2\.(6\.[1-3]|7\.[0-4]|8\.[0-3])(\.post\d+)?", ("flash_attn_2_cuda", "csrc/flash_attn/", "/flash-attn_{name}/setup.py", "guessing wheel url: */flash_attn-2.")),
    Package("torch-scatter", r"2\.(0\.9|1\.[0-2])", ("building 'torch_scatter.", "csrc/<cpu|cuda>/<scatter|segment_csr|segment_coo>_<cpu|cuda>", "and torch_scatter were compiled")),
    Package("spconv", r"2\.(2\.[0-36]|3\.[0-8])", ("spconv<.|/>core_cc", "spconv/build/", "<cumm|spconv>/<tensorview|core_cc|src/csrc>", "tv::tensor' in function")),
)
_STAND_INS = [each for each in PACKAGES if each.releases]  # the others cannot be provided unless they install
_SOURCE = "{name}.tar.gz"
_EARLY_FAILURE = "<requirements to build wheel|setup.py egg_info|metadata (pyproject.toml)> did not run successfully"
_ONLY_IN_SPCONV_1 = ("libspconv.so", "src/spconv/", "spconv/spconv_ops")
_TRITON_BUILDS_C = ("triton/runtime/build.py", "/cuda_utils.c", "__triton_launcher", "failed to find c compiler", "libcuda.so cannot found")
_OTHER_GPUS = ("<hip|spirv>_utils", "triton/backends/<amd|intel>/", "+rocm")

PATTERNS = (
    _SOURCE, _EARLY_FAILURE, *_ONLY_IN_SPCONV_1, *_TRITON_BUILDS_C, *_OTHER_GPUS,
    *(trace for each in PACKAGES for trace in each.traces),
    *(sign for each in _STAND_INS for sign in (each.pin, each.build_started, each.build_succeeded, *each.named_as_failed, *each.signs_of_installing, *each.signs_of_importing)),
)


def for_triton(found: Mapping[str, list[Match]], facts: Mapping[str, str]) -> list[str]:
    """Whatever stopped Triton's C from building, it need not be built."""
    if found.keys().isdisjoint(_TRITON_BUILDS_C) or found.keys() & _OTHER_GPUS or older("torch", 2, 8)(facts):
        return []
    needs = "" if "torch" in facts else " That takes torch 2.8 or later."
    return [f"Have Triton and torch.compile launch through ninjaless, which builds nothing.{needs}", "    ninjaless provide triton", "Or else:"]


def steps(found: Mapping[str, list[Match]]) -> list[str]:
    """To add to the fix, if the package that failed is served."""
    if not (package := _failed_package(found)):
        return []
    name, captures = package.name, found[package.pin][0].captures if package.pin in found else {}
    is_served = bool(captures and re.fullmatch(package.releases, captures["release"]))
    if name == "spconv" and ((captures and not is_served) or found.keys() & _ONLY_IN_SPCONV_1):
        return []  # its older releases have other weight layouts
    offer = f"Or build nothing, since ninjaless runs {name} programs itself"
    spec = name + (f"-cu{captures['cuda_tag']}" if "cuda_tag" in captures else "")
    return [
        f"{offer}:" if is_served or package.newest_will_do else f"{offer}. This lists the releases to choose from:",
        # `provide` never overwrites a real installation.
        *[f"    pip uninstall -y {name}"] * (name != "spconv" and bool(found.keys() & package.signs_of_importing)),
        f"    ninjaless provide {spec}" + (f"=={captures['release']}" if is_served else ""),
        *["If it finds a real spconv or cumm, uninstall that one first."] * (name == "spconv"),
    ]


def _failed_package(found: Mapping[str, list[Match]]) -> Package | None:
    """One log may install many packages, so the strongest evidence counts first."""
    seen, unbuilt = found.keys(), [each for each in _STAND_INS if each.build_succeeded not in found]
    candidates = (
        *(each for each in _STAND_INS if seen & each.named_as_failed),
        *(each for each in PACKAGES if seen & each.traces or (each in unbuilt and each.build_started in seen)),
        *(each for each in _STAND_INS if each.name.replace("_", "-") == _failed_early(found)),
        *(each for each in _STAND_INS if seen & {*each.signs_of_installing, *each.signs_of_importing}),
    )
    return next(iter(candidates), None)


def _failed_early(found: Mapping[str, list[Match]]) -> str:
    """When setup.py fails before it builds anything, pip names no package. It is the one whose source came last."""
    failure = found[_EARLY_FAILURE][0].position if _EARLY_FAILURE in found else -1
    sources = sorted((each.position, each.captures["name"]) for each in found.get(_SOURCE, ()))
    earlier = [name for position, name in sources if position < failure]
    return earlier[-1].rpartition("-")[0].lower().replace("_", "-") if earlier else ""
