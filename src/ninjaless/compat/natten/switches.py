"""natten's global switches and capability queries. They are remembered, and choose no kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_DEFAULTS_ON = ("kv_parallelism", "tf32", "tiled", "gemm")
_state: dict[str, Any] = {"memory": "default", **dict.fromkeys(_DEFAULTS_ON, True)}
_MEMORY_PREFERENCES = ("default", "strict", "unrestricted")


def setter(**sources: str | bool) -> Callable[..., None]:
    """Sets each named switch to a constant, or to the argument of that name unless it is None."""

    def set_switches(**arguments: Any) -> None:
        for switch, source in sources.items():
            if (value := arguments[source] if isinstance(source, str) else source) is not None:
                _state[switch] = value

    return set_switches


def getter(*switches: str) -> Callable[[], bool]:
    """Says whether any of the switches is on."""
    return lambda: any(_state.get(switch) for switch in switches)


def is_fused_na_enabled() -> bool:
    return bool(_state.get("fused"))


def set_memory_usage_preference(pref: str) -> None:
    if pref not in _MEMORY_PREFERENCES:
        raise ValueError(f"pref is {pref!r}; use one of {', '.join(map(repr, _MEMORY_PREFERENCES))}")
    _state["memory"] = pref


def get_memory_usage_preference() -> str:
    return _state["memory"]


def prefers(preference: str) -> Callable[[], bool]:
    return lambda: _state["memory"] == preference


def supported(**_: Any) -> bool:
    return True


def has_cuda() -> bool:
    return torch.cuda.is_available()


def get_device_cc(device_index: Any) -> int:
    major, minor = torch.cuda.get_device_capability(device_index) if has_cuda() else (0, 0)
    return 10 * major + minor


def no_configs(*_: Any, **__: Any) -> list[Any]:
    return []
