"""What a cubin holds of a user's source: its kernels, and the variables that outlive a launch."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator

from ninjaless.jit.advice import without_comments
from ninjaless.jit.sources import Sources

_VARIABLE_SECTIONS = (".nv.global", ".nv.global.init", ".nv.constant3")
_LIBRARIES = {"cuda", "cub", "thrust", "cooperative_groups", "nv", "nvcuda", "std", "ninjaless"}


def has_kernel(image: bytes, symbol: str) -> bool:
    return f".nv.info.{symbol}\0".encode() in image


def variables(image: bytes, sources: Sources) -> list[str]:
    """The names of the source's own `__device__`, `__constant__` and static variables that are not const."""
    paths = [_identifiers(symbol) for symbol, section in _symbols(image) if section in _VARIABLE_SECTIONS]
    names = {path[-1] for path in paths if path and _LIBRARIES.isdisjoint(path[:-1]) and path[-1].isidentifier()}
    text = without_comments("\n".join([sources.text, *sources.headers.values()])) if names else ""
    return sorted(
        name
        for name in names
        if re.search(rf"\b{name}\b", text) and not re.search(rf"\bconst(expr)?\b[^;(){{}}*]*\b{name}\b\s*[=[{{]", text)
    )


def _identifiers(symbol: str) -> list[str]:
    """Those in a mangled name, outermost first. Each is spelled after its length."""
    if not symbol.startswith("_Z"):
        return [symbol]
    found = []
    while length := re.search(r"\d+", symbol):
        end = length.end() + int(length[0])
        found.append(symbol[length.end() : end])
        symbol = symbol[end:]
    return found


def _symbols(image: bytes) -> Iterator[tuple[str, str | None]]:
    """Each ELF symbol, and the name of its section."""

    def string(start: int) -> str:
        return image[start : image.index(0, start)].decode(errors="replace")

    table, entry_size, count, names_index = struct.unpack_from("<Q10xHHH", image, 0x28)
    headers = [struct.unpack_from("<I20xQQ", image, table + index * entry_size) for index in range(count)]
    names = {index: string(headers[names_index][1] + header[0]) for index, header in enumerate(headers)}
    spans = {name: headers[index][1:] for index, name in names.items()}
    (start, size), (strings, _) = spans[".symtab"], spans[".strtab"]
    for name, section in struct.iter_unpack("<I2xH16x", image[start : start + size]):
        yield string(strings + name), names.get(section)
