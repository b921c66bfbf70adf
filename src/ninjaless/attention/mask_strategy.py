"""FastVideo's mask-strategy file: a window for each denoising step, layer and head."""

from __future__ import annotations

import gzip
import itertools
import json
import math
import os
import re
import zlib
from pathlib import Path

from ninjaless.attention.patterns import Extents

SIZE_LIMIT = 64 * 2**20  # bytes of JSON; HunyuanVideo's is under 4 MiB
_KEY = re.compile(r"([0-9]{1,9})_([0-9]{1,9})_([0-9]{1,9})")
_FORM = 'it must be one JSON object of "<step>_<layer>_<head>": [t, h, w]'


def read_mask_strategy(path: str | os.PathLike[str]) -> list[list[list[Extents]]]:
    """Read a .json or .json.gz file. `result[step][layer]` is the `window` of `sliding_tile_attention`."""
    path = Path(path).expanduser()
    try:
        return _nested(_windows(_entries(path)))
    except (ValueError, EOFError, RecursionError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{str(path)!r} is no mask strategy: {error}") from None


def _entries(path: Path) -> object:
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        content = file.read(SIZE_LIMIT + 1)
    if len(content) > SIZE_LIMIT:
        raise ValueError(f"it is larger than {SIZE_LIMIT // 2**20} MiB")
    try:
        return json.loads(content, object_pairs_hook=tuple)  # pairs, so that a repeated key is seen
    except ValueError as error:
        raise ValueError(f"{error}; {_FORM}") from None


def _windows(entries: object) -> dict[tuple[int, ...], Extents]:
    if not isinstance(entries, tuple) or not entries:
        raise ValueError(_FORM)
    windows: dict[tuple[int, ...], Extents] = {}
    for key, window in entries:
        if not (match := _KEY.fullmatch(key)):
            raise ValueError(f"it has the key {key[:40]!r}; {_FORM}")
        if not (isinstance(window, list) and len(window) == 3 and all(type(n) is int and n > 0 for n in window)):
            raise ValueError(f"{key!r} is {window!r:.40}; a window is three positive integers, in tiles")
        if (index := tuple(map(int, match.groups()))) in windows:
            raise ValueError(f"{key!r} appears twice; keep one")
        windows[index] = window[0], window[1], window[2]
    return windows


def _nested(windows: dict[tuple[int, ...], Extents]) -> list[list[list[Extents]]]:
    steps, layers, heads = sizes = [max(indices) + 1 for indices in zip(*windows, strict=True)]
    if len(windows) < math.prod(sizes):
        in_order = ((n // (layers * heads), n // heads % layers, n % heads) for n in itertools.count())
        missing = "_".join(map(str, next(index for index in in_order if index not in windows)))
        raise ValueError(
            f"{missing!r} is missing; give a window for all {steps} steps, {layers} layers and {heads} heads"
        )
    return [[[windows[step, layer, head] for head in range(heads)] for layer in range(layers)] for step in range(steps)]
