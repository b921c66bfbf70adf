"""Saving and loading whole models in optimum-quanto's format."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from ninjaless.quant import encoding, models
from ninjaless.quant.checkpoints import configs, folders, quanto
from ninjaless.quant.formats import FORMATS, Encoded, Format, format_named
from ninjaless.quant.models import CALIBRATED_SCALES
from ninjaless.quant.nn import OWN_KEYS, QuantizedLayer
from ninjaless.quant.progress import with_progress
from ninjaless.runtime.ops import FLOATS, is_distributed

_DYNAMIC = "dynamic_activations"  # our one addition to a map's entry, which quanto ignores
_REMEDY = "build the model with the configuration that the checkpoint was saved from"


class Entry(NamedTuple):
    """What the map says of one layer."""

    format: Format | None
    calibration: Format | None = None
    rounds_to_float8: bool = False


def save(model: Module, folder: str | os.PathLike[str], *, max_shard_bytes: int | None = None) -> None:
    """Write a checkpoint that optimum-quanto loads too. An earlier one in the folder stays whole until it is replaced.

    A transformers or diffusers model also gets its `config.json`, as from quanto's wrapper classes. A folder
    with weights that `save` did not write is refused.
    """
    models.check_model(model)
    path = _path_of(folder)
    if max_shard_bytes is not None and not (isinstance(max_shard_bytes, Integral) and max_shard_bytes > 0):
        raise ValueError(f"max_shard_bytes is {max_shard_bytes!r}; give a positive integer, or None for one file")
    tensors, entries = dict(model.state_dict()), {}
    for key, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or tensor.is_meta or is_distributed(tensor):
            raise ValueError(f"{key!r} is not a whole tensor in memory; save before offloading or sharding the model")
    for name, layer in model.named_modules(remove_duplicate=False):
        calibration = getattr(layer, "calibrated_format", None) if hasattr(layer, "input_scale") else None
        if isinstance(layer, QuantizedLayer):
            for field in OWN_KEYS:
                tensors.pop(_key(name, field), None)
            own = {} if calibration else {key: layer.scale.new_ones(()) for key in CALIBRATED_SCALES}
            own |= quanto.to_stored(layer.encoded, FORMATS[layer.format], layer.weight_shape)
            tensors |= {_key(name, key): tensor for key, tensor in own.items()}
            entries[name] = _spelled(layer.format, calibration) | (
                {_DYNAMIC: "float8"} if layer.rounds_to_float8 else {}
            )
        elif isinstance(calibration, str) and calibration in FORMATS:
            entries[name] = _spelled(None, calibration)
    if not entries:
        raise ValueError("model has no quantized layer; call ninjaless.quant.quantize(model) first")
    folders.write(path, _stem_of(model), tensors, entries, configs.texts_of(model), max_shard_bytes or math.inf)


def _path_of(folder: object) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"folder is {folder!r:.80}; give a path")
    return Path(os.path.expanduser(folder))  # before `Path`, which would turn "./~" into "~"


def _stem_of(model: Module) -> str:
    return folders.DIFFUSERS_STEM if configs.is_from_diffusers(model) else folders.TRANSFORMERS_STEM


def _spelled(weights: str | None, activations: str | None) -> dict[str, str]:
    return {key: f"q{name}" if name else "none" for key, name in (("weights", weights), ("activations", activations))}


def load(model: Module, folder: str | os.PathLike[str], *, device: torch.device | str | None = None) -> None:
    """Quantize the layers that the checkpoint names, and fill the whole model. All is checked before anything changes.

    Tensors keep their dtype and device. Those on the meta device take the checkpoint's dtype and go to the CPU.
    `device` puts all of them there instead.
    """
    models.check_model(model)
    source = folders.Folder(_path_of(folder), _stem_of(model))
    target = None if device is None else torch.empty(0, device=device).device
    loader = _Loader(model, source.tensors, target)
    try:
        steps = loader.plan(_entries(source))
    except ValueError as error:
        raise ValueError(f"cannot load {source.path}: {error}") from None
    with torch.no_grad():
        for step in with_progress(steps, "Loading"):
            step()
    configs.forget_quantization(model)
    if target is not None:
        for module in model.modules():  # for buffers that no checkpoint holds
            module._buffers |= {
                key: b.to(target) for key, b in module._buffers.items() if b is not None and not b.is_meta
            }
    if unfilled := [name for name, buffer in model.named_buffers() if buffer.is_meta]:
        warnings.warn(
            f"{', '.join(unfilled[:3])} stayed on the meta device, since no checkpoint holds them. "
            "Build the model under accelerate.init_empty_weights(), which computes buffers.",
            stacklevel=2,
        )


def _entries(source: folders.Folder) -> dict[str, Entry]:
    if (layers := source.quantization_map()) is not None:
        return {name: _entry(name, given) for name, given in layers.items()}
    if any(key.rpartition(".")[2] == "codes" for key in source.tensors):
        raise ValueError(
            "it holds a quantized model's state dict, as from save_pretrained. Quantize the model in the same way and "
            "use load_state_dict; to get a checkpoint, call ninjaless.quant.save"
        )
    settings = source.config().get("quantization_config")
    if not isinstance(settings, dict) or settings.get("quant_method") != "quanto":
        raise ValueError(
            f"it has neither {' nor '.join(folders.MAP_NAMES)}; save quanto's quantization_map(model) there"
        )
    format = format_named(settings.get("weights_dtype"), "weights_dtype in config.json")
    return {
        key.rpartition("weight._scale")[0][:-1]: Entry(format)
        for key in source.tensors
        if key.endswith("weight._scale")
    }


def _entry(name: str, given: object) -> Entry:
    if not isinstance(given, dict) or not {"weights", "activations"} <= given.keys():
        raise ValueError(f"the map has {given!r:.80} for layer {name!r}; it must have 'weights' and 'activations'")
    format, calibration = (
        None if given[key] == "none" else format_named(given[key], f"{key!r} of layer {name!r} in the map")
        for key in ("weights", "activations")
    )
    if calibration and calibration.is_affine:
        raise ValueError(f"the map has {calibration.name} activations for layer {name!r}; they must have 8 bits")
    return Entry(format, calibration, given.get(_DYNAMIC) == "float8")


def _key(layer: str, field: str) -> str:
    return f"{layer}.{field}" if layer else field


class _Loader:
    """Pairs a checkpoint's tensors with a model's. `plan` refuses or returns steps, and changes nothing."""

    def __init__(self, model: Module, tensors: dict[str, Tensor], device: torch.device | None) -> None:
        self._model, self._unused, self._device = model, dict(tensors), device
        self._modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
        self._unfilled: dict[str, Tensor] = dict(model.state_dict(keep_vars=True))

    def plan(self, entries: dict[str, Entry]) -> list[Callable[[], None]]:
        steps = []
        for name, entry in entries.items():
            if name not in self._modules:
                raise ValueError(f"the map names layer {name!r}, which the model lacks; {_REMEDY}")
            steps += [self._plan_weight(name, entry.format, entry.rounds_to_float8)] if entry.format else []
            steps += self._plan_calibration(name, entry.calibration)
        steps += self._plan_floats()
        if self._unused:
            raise ValueError(f"it has {_listed(self._unused)}, which the model has no place for; {_REMEDY}")
        return steps

    def _take(self, key: str) -> Tensor:
        if key not in self._unused:
            raise ValueError(f"it lacks {key!r}; {_REMEDY}")
        return self._unused.pop(key)

    def _placed(self, tensor: Tensor, like: Tensor) -> Tensor:
        """A copy, so that the model does not depend on a mapped file, which Windows would also keep locked."""
        dtype = like.dtype if tensor.is_floating_point() and not like.is_meta else tensor.dtype
        return tensor.to(self._device_for(like), dtype, copy=True)

    def _device_for(self, like: Tensor) -> torch.device | str:
        return self._device or ("cpu" if like.is_meta else like.device)

    def _plan_weight(self, name: str, format: Format, rounds_to_float8: bool) -> Callable[[], None]:
        layer = self._modules[name]
        if not isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
            raise ValueError(
                f"the map names layer {name!r}, a {type(layer).__name__}, not a Linear or Conv2d; {_REMEDY}"
            )
        if not isinstance(layer, QuantizedLayer) and (obstacle := models.obstacle_to_quantizing(layer)):
            raise ValueError(f"layer {name!r} {obstacle}")
        shape, like = tuple(layer.weight.shape), torch.empty(0, dtype=layer.weight.dtype, device=layer.weight.device)
        for field in ("weight", *OWN_KEYS):
            self._unfilled.pop(_key(name, field), None)

        if _key(name, "weight") in self._unused:  # saved before quanto's `freeze`
            unfrozen = self._take_like(_key(name, "weight"), shape, like.dtype)
            return lambda: models.convert(
                layer, encoding.encode(self._placed(unfrozen, like), format), format, rounds_to_float8
            )
        tensors = {key: self._take(_key(name, key)) for key in quanto.keys_of(format)}
        try:
            weight = quanto.from_stored(tensors, format, shape)
        except ValueError as error:
            raise ValueError(f"layer {name!r} {error}; {_REMEDY}") from None

        def step() -> None:
            narrows = like.dtype == torch.float16 != weight.scale.dtype and not like.is_meta
            fitted = encoding.fit_for_float16(weight, format) if narrows else weight
            placed = Encoded._make(None if tensor is None else self._placed(tensor, like) for tensor in fitted)
            models.convert(layer, placed, format, rounds_to_float8)

        return step

    def _plan_calibration(self, name: str, format: Format | None) -> list[Callable[[], None]]:
        layer, keys = self._modules[name], [_key(name, key) for key in CALIBRATED_SCALES]
        scales = [self._take_like(key, (), torch.float32) for key in keys if format or key in self._unused]
        for key in keys:
            self._unfilled.pop(key, None)

        def step() -> None:
            layer.calibrated_format = format and format.name
            like = next(layer.parameters(), scales[0])
            for key, scale in zip(CALIBRATED_SCALES, scales, strict=True):
                layer.register_buffer(key, scale.to(self._device_for(like), copy=True))

        return [step] if format else [partial(layer._buffers.pop, key, None) for key in CALIBRATED_SCALES]

    def _take_like(self, key: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = self._take(key)
        if tensor.shape != shape:
            raise ValueError(f"{key!r} has shape {tuple(tensor.shape)} there and {shape} in the model; {_REMEDY}")
        if dtype in FLOATS and not tensor.is_floating_point():
            raise ValueError(f"{key!r} is {tensor.dtype} there and {dtype} in the model; {_REMEDY}")
        return tensor

    def _plan_floats(self) -> list[Callable[[], None]]:
        """Tied tensors stay tied, and may be stored under any of their names."""
        names: dict[int, list[str]] = {}
        for key in self._unfilled:
            names.setdefault(id(self._tied_to(key)), []).append(key)
        steps: list[Callable[[], None]] = []
        for keys in names.values():
            old, present = self._unfilled[keys[0]], [key for key in keys if key in self._unused]
            found = [self._take_like(key, tuple(old.shape), old.dtype) for key in present or keys]
            if not all(torch.equal(found[0], other) for other in found[1:]):
                raise ValueError(f"{_listed(keys)} are tied in the model and differ there; {_REMEDY}")
            steps.append(partial(self._fill, keys, found[0]))
        return steps

    def _tied_to(self, key: str) -> Tensor:
        """accelerate's empty models lose the tie between a transformers model's head and its embedding."""
        model: Any = self._model
        tensor = self._unfilled[key]
        ties = tensor.is_meta and getattr(getattr(model, "config", None), "tie_word_embeddings", False)
        if ties and getattr(model.get_output_embeddings(), "weight", None) is tensor:
            return model.get_input_embeddings().weight
        return tensor

    def _fill(self, keys: list[str], tensor: Tensor) -> None:
        old = self._unfilled[keys[0]]
        new = self._placed(tensor, old)
        if not old.is_meta and new.device == old.device:
            new = old.copy_(new)
        elif isinstance(old, Parameter):
            new = Parameter(new, old.requires_grad)
        for key in keys:
            module, _, field = key.rpartition(".")
            setattr(self._modules[module], field, new)


def _listed(keys: Any) -> str:
    return ", ".join(map(repr, list(keys)[:3])) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")
