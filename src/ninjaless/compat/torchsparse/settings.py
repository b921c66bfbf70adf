"""TorchSparse 2.1's global switches. Only `kmap_mode`, `downsample_mode` and negative coordinates change a result."""

from __future__ import annotations

import enum
from typing import Any


class Dataflow(enum.Enum):
    ImplicitGEMM, GatherScatter, FetchOnDemand, CodedCSR = range(4)


class ConvMode(enum.Enum):
    mode0, mode1, mode2 = range(3)


class TensorCacheMode(enum.Enum):
    SEPARATE_TENSOR_CACHE, GLOBAL_TENSOR_CACHE = range(2)


class TensorCache:
    def __init__(self) -> None:
        self.cmaps: dict[Any, Any] = {}
        self.kmaps: dict[Any, Any] = {}
        self.hashmaps: dict[Any, Any] = {}


class AttributeDict(dict[str, Any]):
    __setattr__ = dict.__setitem__  # type: ignore[assignment]

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def copy(self) -> AttributeDict:
        return AttributeDict(self)


CHOICES = {"kmap_mode": ("hashmap_on_the_fly", "hashmap"), "downsample_mode": ("spconv", "minkowski")}
state: Any = AttributeDict()


def reset() -> None:
    speed = {"ifsort": False, "split_mask_num": 1, "split_mask_num_bwd": 3, "epsilon": 0.0, "mm_thresh": 0}
    defaults = {name: choices[0] for name, choices in CHOICES.items()}
    state.default_config = AttributeDict(dataflow=Dataflow.ImplicitGEMM, FOD_fusion=True, **speed, **defaults)
    state.update(global_conv_config=None, global_tensor_cache=None, allow_negative_coordinates=False)
    state.update(conv_mode=ConvMode.mode0, tensor_cache_mode=TensorCacheMode.SEPARATE_TENSOR_CACHE)


def get_default_conv_config(conv_mode: Any = ConvMode.mode0, training: bool = False) -> AttributeDict:
    return state.default_config


def geometry_mode(name: str, config: Any = None) -> str:
    """From a layer's own config, or else the global one, or else the default."""
    return _checked(
        name, (config or state.global_conv_config or state.default_config).get(name, state.default_config[name])
    )


def set_geometry_mode(name: str, value: str) -> None:
    for config in (state.default_config, state.global_conv_config or {}):
        config[name] = _checked(name, value)


def _checked(name: str, value: str) -> str:
    if value not in CHOICES[name]:
        raise ValueError(f"{name} is {value!r}; use one of {CHOICES[name]}")
    return value


def new_cache() -> TensorCache:
    if state.tensor_cache_mode != TensorCacheMode.GLOBAL_TENSOR_CACHE:
        return TensorCache()
    state.global_tensor_cache = state.global_tensor_cache or TensorCache()
    return state.global_tensor_cache


reset()
