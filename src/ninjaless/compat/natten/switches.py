"""natten's global switches and capability queries. They are remembered, and choose no kernel."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

import torch


class MemoryUsagePreference(str, enum.Enum):
    Default = "default"
    Strict = "strict"
    Unrestricted = "unrestricted"


class Switches:
    """Some switches, as attributes with natten's own names."""

    def __init__(self, **defaults: Any) -> None:
        self.defaults = defaults
        self.reset()

    def reset(self) -> None:
        vars(self).update(self.defaults)


GENERAL: Any = Switches(
    is_deterministic_mode_enabled=False,
    is_fused_na_enabled=False,
    is_kv_parallelism_enabled=False,
    is_flex_compile_allowed=False,
    is_flex_compile_backprop_allowed=False,
    training_memory_preference=MemoryUsagePreference.Default,
)
AUTOTUNER: Any = Switches(
    enabled_for_forward=False,
    enabled_for_backward=False,
    thorough_mode_forward=False,
    thorough_mode_backward=False,
    warmup_steps_forward=5,
    warmup_steps_backward=5,
    steps_forward=5,
    steps_backward=5,
)
KERNELS = Switches(tf32=True, tiled=True, gemm=True)
_OWNERS = {name: owner for owner in (GENERAL, AUTOTUNER, KERNELS) for name in owner.defaults}


def start(*, kv_parallelism: bool) -> None:
    """As they are when natten has just been imported."""
    GENERAL.defaults["is_kv_parallelism_enabled"] = kv_parallelism
    for owner in (GENERAL, AUTOTUNER, KERNELS):
        owner.reset()


def setter(**sources: str | bool) -> Callable[..., None]:
    """Sets each named switch to a constant, or to the argument of that name."""

    def set_switches(**arguments: Any) -> None:
        for switch, source in sources.items():
            setattr(_OWNERS[switch], switch, arguments[source] if isinstance(source, str) else source)

    return set_switches


def getter(*switches: str) -> Callable[[], bool]:
    """Says whether any of the switches is on."""
    return lambda: any(getattr(_OWNERS[switch], switch) for switch in switches)


def _may_be_nondeterministic(feature: str) -> bool:
    """natten ignores such a request in torch's deterministic mode, and refuses it in its own."""
    if torch.are_deterministic_algorithms_enabled():
        return False
    if GENERAL.is_deterministic_mode_enabled:
        raise RuntimeError(f"natten's deterministic mode excludes {feature}; ask for only one of them")
    return True


def use_kv_parallelism(mode: bool) -> None:
    if not mode or _may_be_nondeterministic("KV parallelism"):
        GENERAL.is_kv_parallelism_enabled = bool(mode)


def use_fused_na(mode: bool, kv_parallel: bool, **_: Any) -> None:
    use_kv_parallelism(mode and kv_parallel)
    GENERAL.is_fused_na_enabled = bool(mode)


def is_fused_na_enabled() -> bool:
    return GENERAL.is_fused_na_enabled


def use_autotuner(forward_pass: bool | None, backward_pass: bool | None, **settings: Any) -> None:
    """None leaves a setting as it is."""
    for name, value in {"forward_pass": forward_pass, "backward_pass": backward_pass, **settings}.items():
        if value is not None and not hasattr(value, "__index__"):
            raise ValueError(f"{name} is {value!r}; give {'an int' if 'steps' in name else 'a bool'}, or None")
    if not (forward_pass or backward_pass) or _may_be_nondeterministic("the autotuner"):
        settings |= {"enabled_for_forward": forward_pass, "enabled_for_backward": backward_pass}
        vars(AUTOTUNER).update({name: value for name, value in settings.items() if value is not None})


def set_memory_usage_preference(pref: str) -> None:
    if pref not in (known := [each.value for each in MemoryUsagePreference]):
        raise ValueError(f"pref is {pref!r}; use one of {', '.join(map(repr, known))}")
    GENERAL.training_memory_preference = MemoryUsagePreference(pref)


def get_memory_usage_preference() -> MemoryUsagePreference:
    return GENERAL.training_memory_preference


def prefers(preference: str) -> Callable[[], bool]:
    return lambda: GENERAL.training_memory_preference == preference


def supported(**_: Any) -> bool:
    return True


def has_cuda() -> bool:
    return torch.cuda.is_available()


def get_device_cc(device_index: Any) -> int:
    major, minor = torch.cuda.get_device_capability(device_index) if has_cuda() else (0, 0)
    return 10 * major + minor
