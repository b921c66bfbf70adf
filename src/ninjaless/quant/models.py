"""Turning a model's layers into quantized ones and back. A layer stays the same object, and keeps its hooks."""

from __future__ import annotations

import difflib
import functools
import warnings
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from ninjaless.quant import encoding
from ninjaless.quant.calibration import calibrate, samples
from ninjaless.quant.formats import Encoded, Format, format_named
from ninjaless.quant.nn import OWN_KEYS, QuantizedConv2d, QuantizedLayer, QuantizedLinear
from ninjaless.quant.progress import with_progress
from ninjaless.runtime.ops import FLOATS

Patterns = str | Iterable[str] | None
QUANTIZED_CLASSES: dict[Any, Any] = {torch.nn.Linear: QuantizedLinear, torch.nn.Conv2d: QuantizedConv2d}
CALIBRATED_SCALES = ("input_scale", "output_scale")


def quantize(
    model: Module,
    weights: str = "int4",
    activations: str | None = None,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    group_size: int | None = None,
    calibration: Iterable[object] | None = None,
) -> None:
    """Quantize every `Linear` and `Conv2d` in place, on whichever device it is. Quantized layers are left as they are.

    weights: "int2", "int4", "int8", "float8_e4m3fn" (or "float8"), "float8_e4m3fnuz" or "float8_e5m2".
    activations: "float8" lets linear layers round inputs of more than 128 rows, each row to its own scale.
    include, exclude: glob patterns for the layers' dotted names. `exclude` wins. One that matches no layer warns.
    group_size: how many inputs share a scale. A layer whose inputs it does not divide warns, and keeps the default.
    calibration: inputs of the model, each a tensor, a tuple or a dict. Weights are then rounded so that their errors
        cancel on such inputs (GPTQ), into the same format. If that fails, the model is unchanged.
    """
    check_model(model)
    format = format_named(weights, "weights")
    if activations not in (None, "float8"):
        raise ValueError(
            f"activations is {activations!r}; use 'float8' or None. Calibrate static scales with optimum-quanto."
        )
    if group_size is not None and (type(group_size) is not int or group_size < 1):
        raise ValueError(f"group_size is {group_size!r}; use a positive int, best a multiple of 32, or None")
    if calibration is not None:
        samples.check(calibration)
    wanted, unwanted = _patterns(["*"] if include is None else include, "include"), _patterns(exclude, "exclude")
    names = _names_of_layers(model)
    layers = {own[0]: layer for layer, own in names.items() if _matches(own, wanted) and not _matches(own, unwanted)}
    if include is not None and not layers:
        raise ValueError(
            f"include is {include!r}, which leaves no Linear or Conv2d; see model.named_modules() for names"
        )
    if not layers:
        warnings.warn("nothing was quantized: the model has no Linear or Conv2d outside `exclude`.", stacklevel=2)
    elif all(isinstance(layer, QuantizedLayer) and layer.format != format.name for layer in layers.values()):
        warnings.warn(
            f"nothing became {format.name}: the layers are quantized already. Start from the float model.", stacklevel=2
        )
    transposed = [name for name, each in model.named_modules() if type(each).__name__ == "Conv1D"]  # as in GPT-2
    if left := [name for name in transposed if _matches([name], wanted) and not _matches([name], unwanted)]:
        warnings.warn(f"{listed(left)} stay float: they are transformers' Conv1D, not Linear.", stacklevel=2)
    every_name = [name for own in names.values() for name in own]
    for argument, patterns in (("include", wanted), ("exclude", unwanted)):
        for pattern in patterns:
            if layers and not _matches(every_name, [pattern]):
                hint = _hint(pattern, every_name)
                warnings.warn(f"{argument} has {pattern!r}, which matches no Linear or Conv2d; {hint}", stacklevel=2)
    layers = {name: layer for name, layer in layers.items() if not isinstance(layer, QuantizedLayer)}
    for name, layer in layers.items():
        if obstacle := obstacle_to_quantizing(layer):
            raise ValueError(f"layer {name!r} {obstacle}, or leave it out with exclude={name!r}")
    groups = {layer: fitting_group(group_size, layer.weight[0].numel()) for layer in layers.values()}
    if group_size and (misfits := [name for name, layer in layers.items() if not groups[layer]]):
        warnings.warn(
            f"group_size is {group_size}, which does not divide the inputs of {listed(misfits)}; they keep the "
            "default groups. Use a size that does, or exclude them.",
            stacklevel=2,
        )
    calibrated = {} if calibration is None or not layers else _calibrated(model, layers, format, groups, calibration)
    for layer in with_progress(layers.values(), "Quantizing"):
        weight = calibrated.pop(layer, None) or encoding.encode(layer.weight.detach(), format, groups[layer])
        convert(layer, encoding.moved(weight, layer.weight.device), format, activations == "float8")


def _calibrated(
    model: Module, layers: dict[str, Any], format: Format, groups: dict[Any, int | None], inputs: Iterable[object]
) -> dict[Any, Encoded]:
    if empty := [name for name, layer in layers.items() if layer.weight.is_meta]:
        raise ValueError(f"calibration runs the model, and the meta device holds {listed(empty)}; load the weights")
    weights = calibrate(model, {layer: name for name, layer in layers.items()}, format, groups, inputs)
    if missed := [name for name, layer in layers.items() if layer not in weights]:
        warnings.warn(f"calibration never called {listed(missed)}; they are rounded to nearest.", stacklevel=3)
    return weights


def dequantize(model: Module) -> None:
    """Turn every quantized layer back into a float one, in place, with the weights that its codes stand for.

    The new weights require gradients, like those of any new layer.
    """
    check_model(model)
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, QuantizedLayer)}
    if offloaded := [name for name, layer in layers.items() if layer.codes.is_meta and hasattr(layer, "_hf_hook")]:
        raise ValueError(f"the model has offloaded {listed(offloaded)}; load it without offloading to dequantize it")
    untie_head(model, getattr(model, "config", None))
    _untie_heads_bias(model)
    for layer in with_progress(layers.values(), "Dequantizing"):
        is_wrapped = vars(layer).get("_old_forward") == MethodType(type(layer).forward, layer)  # by accelerate
        weight, layer.__class__ = layer.dequantized(), layer.float_class  # type: ignore[assignment]
        if is_wrapped:
            vars(layer)["_old_forward"] = MethodType(type(layer).forward, layer)
        for name in (*OWN_KEYS, *CALIBRATED_SCALES, *QuantizedLayer.__annotations__):
            if hasattr(layer, name):
                delattr(layer, name)
        layer.weight = Parameter(weight)  # type: ignore[misc]
        if "bias" in layer._parameters:  # an optimizer's state goes by the parameters' order
            layer._parameters["bias"] = layer._parameters.pop("bias")


def untie_head(model: Any, config: Any) -> None:
    """A quantized head no longer shares a transformers model's embedding, and must not be tied to it again.

    In encoder-decoders such as T5 that flag also scales the logits, so there it stays.
    """
    is_tied = hasattr(model, "get_output_embeddings") and getattr(config, "tie_word_embeddings", False)
    if is_tied and isinstance(model.get_output_embeddings(), QuantizedLayer):
        config.tie_word_embeddings = getattr(config, "is_encoder_decoder", False)


def _untie_heads_bias(model: Any) -> None:
    """BERT's has two names. `save_pretrained` would store one, and transformers 5 ties none in an untied model."""
    if getattr(getattr(model, "config", None), "tie_word_embeddings", True):
        return
    head = getattr(model, "get_output_embeddings", lambda: None)()
    if isinstance(head, QuantizedLinear):
        owners = [module for module in model.modules() if any(each is head.bias for each in module.parameters(False))]
        if len(owners) > 1:
            head.bias = Parameter(head.bias.detach().clone(), head.bias.requires_grad)


def check_model(model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model is a {type(model).__name__}; pass a torch.nn.Module, such as a pipeline's .transformer")


def obstacle_to_quantizing(layer: Module) -> str | None:
    weight = layer._parameters.get("weight")
    if weight is None:
        return "computes its weight, as under weight_norm; remove that parametrization"
    if type(weight) is not Parameter:
        return f"has a weight of class {type(weight).__name__}; quantize before sharding or other conversions"
    if weight.dtype not in FLOATS or not weight.numel():
        return f"has a weight of {weight.dtype} and shape {tuple(weight.shape)}; give it float weights"
    if weight.is_meta and hasattr(layer, "_hf_hook"):
        return "is offloaded; quantize before offloading"
    return None


def fitting_group(size: int | None, in_features: int) -> int | None:
    """`size`, or all of a shorter row. None, which stands for the default, if that does not divide the row."""
    return min(size, in_features) if size and (size > in_features or in_features % size == 0) else None


def convert(layer: Any, weight: Encoded, format: Format, rounds_to_float8: bool, order: Tensor | None = None) -> None:
    """Make a layer, float or quantized, hold this weight. Only a linear one may have an `input_order`, in int32."""
    if not isinstance(layer, QuantizedLayer):
        layer.weight_shape, layer.float_class = tuple(layer.weight.shape), type(layer)
        del layer.weight
        layer.__class__ = _quantized_class(layer.float_class)
    layer.format, layer.calibrated_format = format.name, None
    layer.rounds_to_float8 = rounds_to_float8 and isinstance(layer, QuantizedLinear)
    for name, tensor in weight._asdict().items():
        layer.register_parameter(name, None if tensor is None else Parameter(tensor, requires_grad=False))
    layer._parameters.pop("order", None)
    if order is not None:
        layer.order = Parameter(order, requires_grad=False)


@functools.cache
def _quantized_class(float_class: Any) -> Any:
    base, quantized = next(pair for pair in QUANTIZED_CLASSES.items() if issubclass(float_class, pair[0]))
    if float_class.__module__.startswith("torch.") and float_class.forward is base.forward:
        return quantized
    methods = {"__reduce_ex__": lambda self, _: (_blank, (float_class,), self.__getstate__())}  # pickle cannot name it
    return type(f"Quantized{float_class.__name__}", (float_class, quantized), methods)  # its own forward still runs


def _blank(float_class: Any) -> Any:
    return object.__new__(_quantized_class(float_class))


def _names_of_layers(model: Module) -> dict[Any, list[str]]:
    """A layer that is used in several places has a name for each."""
    names: dict[Any, list[str]] = {}
    for name, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, tuple(QUANTIZED_CLASSES)):
            names.setdefault(layer, []).append(name)
    return names


def _patterns(given: Patterns, argument: str) -> list[str]:
    patterns = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if given is not None and not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"{argument} is {given!r}; give a glob pattern such as '*.attn.*', or a list of them")
    return [pattern for pattern in patterns if pattern is not None]


def _matches(names: list[str], patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)


def listed(names: Collection[str]) -> str:
    return ", ".join(map(repr, list(names)[:3])) + f" and {len(names) - 3} more" * (len(names) > 3)


def _hint(pattern: str, names: list[str]) -> str:
    """A pattern must match a whole name, which those who know other libraries may not expect."""
    wider = [each for each in (f"{pattern}.*", f"*.{pattern}", f"*.{pattern}.*") if _matches(names, [each])]
    guesses = wider or difflib.get_close_matches(pattern, names, n=1)
    return f"did you mean {guesses[0]!r}?" if guesses else "see model.named_modules() for names."
