"""The `ninjaless provide` command that takes the place of a package which failed."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from ninjaless.diagnose import environment
from ninjaless.diagnose.patterns import Match
from ninjaless.diagnose.rules.schema import older


class StandIn(NamedTuple):
    """`compat.catalog` is a layer above, so a test holds the two together."""

    name: str
    releases: str  # a regular expression
    signs: tuple[str, ...] = ()  # that it is the one that failed, besides those of any package
    newest_will_do: bool = True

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
    def signs_of_installing(self) -> tuple[str, ...]:
        return (
            f"<failed building wheel|could not build wheels|no matching distribution found> for {self.spelled}< |:|,|==>",
            f"failed to <download and |>build '{self.spelled}<==| >",
            f"pip-install-{{name}}/{self.spelled}<_|/>",
            f"{self.module}-{{release}}*.whl is not a supported",
            f"no module named '{self.module}' ",
            *self.signs,
        )

    @property
    def signs_of_importing(self) -> tuple[str, ...]:
        return (
            f"-packages/{self.module}/*<.py', line|.so:|.pyd>",
            f"-packages/{self.module}_*.so:",
            f"<while importing|no module named> '{self.module}_<2_|>cuda",
        )


STAND_INS = (
    StandIn("natten", r"0\.(14\.[12456]|15\.[01]|17\.[01345]|20\.[01]|21\.[01567])", newest_will_do=False),
    StandIn("flash-attn", r"2\.(6\.[1-3]|7\.[0-4]|8\.[0-3])(\.post\d+)?"),
    StandIn("sageattention", r"1\.0\.[56]|2\.(0\.1|1\.[01]|2\.0)"),
    StandIn("st_attn", r"0\.0\.[23467]"),
    StandIn("vsa", r"0\.0\.[1-4]"),
    StandIn("torchsparse", r"1\.4\.0|2\.[01]\.0", newest_will_do=False),
    StandIn("torch-scatter", r"2\.(0\.9|1\.[0-2])", ("building 'torch_scatter.", "csrc/<cpu|cuda>/<scatter|segment_csr|segment_coo>_<cpu|cuda>", "and torch_scatter were compiled")),
    StandIn("spconv", r"2\.(2\.[0-36]|3\.[0-8])", ("spconv<.|/>core_cc", "spconv/build/", "<cumm|spconv>/<tensorview|core_cc|src/csrc>", "tv::tensor' in function")),
)
_ONLY_IN_SPCONV_1 = ("libspconv.so", "src/spconv/", "spconv/spconv_ops")
_TRITON_BUILDS_C = ("triton/runtime/build.py", "/cuda_utils.c", "__triton_launcher", "failed to find c compiler", "libcuda.so cannot found")
_OTHER_GPUS = ("<hip|spirv>_utils", "triton/backends/<amd|intel>/", "+rocm")

PATTERNS = (*_ONLY_IN_SPCONV_1, *_TRITON_BUILDS_C, *_OTHER_GPUS, *(sign for each in STAND_INS for sign in (each.pin, *each.signs_of_installing, *each.signs_of_importing)))


def for_triton(found: Mapping[str, list[Match]], facts: Mapping[str, str]) -> list[str]:
    """Whatever stopped Triton's C from building, it need not be built."""
    if found.keys().isdisjoint(_TRITON_BUILDS_C) or found.keys() & _OTHER_GPUS or older("torch", 2, 8)(facts):
        return []
    needs = "" if "torch" in facts else " That takes torch 2.8 or later."
    return [f"Have Triton and torch.compile launch through ninjaless, which builds nothing.{needs}", "    ninjaless provide triton", "Or else:"]


def steps(found: Mapping[str, list[Match]], facts: Mapping[str, str]) -> list[str]:
    failed = (each.name for each in STAND_INS if each.name == environment.failed_early(found) or found.keys() & {*each.signs_of_installing, *each.signs_of_importing})
    if not (name := facts.get("package") or next(failed, None)):
        return []
    offer = f"Or build nothing, since ninjaless runs {name} programs itself"
    if not (stand_in := next((each for each in STAND_INS if each.name == name), None)):  # it is patched
        return [f"{offer}:", f"    ninjaless provide {name}" + (f"=={facts['package_version']}" if "package_version" in facts else "")]
    captures = found[stand_in.pin][0].captures if stand_in.pin in found else {}
    is_served = re.fullmatch(stand_in.releases, captures.get("release", ""))
    if name == "spconv" and ((captures and not is_served) or found.keys() & _ONLY_IN_SPCONV_1):
        return []  # its older releases lay weights out otherwise
    spec = name + (f"-cu{captures['cuda_tag']}" if "cuda_tag" in captures else "")
    return [
        f"{offer}:" if is_served or stand_in.newest_will_do else f"{offer}. This lists the releases to choose from:",
        # `provide` never overwrites a real installation.
        *[f"    pip uninstall -y {name}"] * (name != "spconv" and bool(found.keys() & stand_in.signs_of_importing)),
        f"    ninjaless provide {spec}" + (f"=={captures['release']}" if is_served else ""),
        *["If it finds a real spconv or cumm, uninstall that one first."] * (name == "spconv"),
    ]
