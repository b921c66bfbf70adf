"""quanto's map, which says how each layer is stored. We add to an entry only what quanto ignores or refuses."""

from __future__ import annotations

from typing import Any

from ninjaless.quant.checkpoints import native, quanto
from ninjaless.quant.checkpoints.stored import Entry
from ninjaless.quant.formats import format_named
from ninjaless.quant.nn import QuantizedLayer

DYNAMIC = "dynamic_activations"
_OURS = "ninjaless format version 2"  # as the name of a format, it stops readers that know no versions


def spelled(layer: QuantizedLayer | None, calibration: str | None) -> dict[str, Any]:
    entry: dict[str, Any] = {"weights": "none", "activations": f"q{calibration}" if calibration else "none"}
    if layer is None:
        return entry
    if quanto.can_hold(layer):
        entry["weights"] = f"q{layer.format}"
    else:
        entry |= {"weights": _OURS, "version": native.VERSION}
    return entry | ({DYNAMIC: "float8"} if layer.rounds_to_float8 else {})


def entries(layers: dict[str, Any]) -> dict[str, Entry]:
    for given in layers.values():
        native.check_version(given.get("version", 1) if isinstance(given, dict) else 1)
    return {name: _entry(name, given) for name, given in layers.items()}


def _entry(name: str, given: object) -> Entry:
    if not isinstance(given, dict) or not {"weights", "activations"} <= given.keys():
        raise ValueError(f"the map has {given!r:.80} for layer {name!r}; it must have 'weights' and 'activations'")
    format, calibration = (
        None if given[key] in ("none", _OURS) else format_named(given[key], f"{key!r} of layer {name!r} in the map")
        for key in ("weights", "activations")
    )
    if calibration and calibration.is_affine:
        raise ValueError(f"the map has {calibration.name} activations for layer {name!r}; they must have 8 bits")
    reader = native.weight if given["weights"] == _OURS else format and quanto.reader(format)
    return Entry(reader, calibration, given.get(DYNAMIC) == "float8")
