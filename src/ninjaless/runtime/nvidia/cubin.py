"""A compiled kernel, and the parameter table that its ELF image carries."""

from __future__ import annotations

import functools
import json
import struct
from collections.abc import Iterator
from typing import NamedTuple

_SIZED_RECORD = 4
_PARAMETER_INFO = 0x17


class Cubin(NamedTuple):
    image: bytes
    symbol: str
    threads: int
    shared_memory: int
    tensor_memory: int = 0  # columns, on Blackwell
    ptx: str = ""  # kept only to run an older card's code on a newer one

    def to_bytes(self) -> bytes:
        return json.dumps(self[1:]).encode() + b"\n" + self.image

    @classmethod
    def from_bytes(cls, stored: bytes) -> Cubin:
        header, image = stored.split(b"\n", 1)
        return cls(image, *json.loads(header))


class Shape(NamedTuple):
    """How a kernel is launched."""

    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_memory: int

    def packed(self) -> bytes:
        return struct.pack("<7I", *self.grid, *self.block, self.shared_memory)

    @classmethod
    def unpacked(cls, packed: bytes) -> Shape:
        numbers = struct.unpack("<7I", packed)
        return cls(numbers[:3], numbers[3:6], numbers[6])


@functools.lru_cache(maxsize=1024)
def parameter_sizes(image: bytes, symbol: str) -> list[int]:
    return [size for _, size in parameter_table(image, symbol)]


def parameter_table(image: bytes, symbol: str) -> list[tuple[int, int]]:
    """The offset and size in bytes of each of a kernel's parameters, as its machine code expects them."""
    places = {}
    for attribute, payload in _records(_section(image, f".nv.info.{symbol}")):
        if attribute == _PARAMETER_INFO:
            _, ordinal, offset, flags = struct.unpack("<IHHI", payload)
            places[ordinal] = offset, flags >> 18
    return [places[ordinal] for ordinal in range(len(places))]


def _section(image: bytes, name: str) -> bytes:
    table, entry_size, count, names_index = struct.unpack_from("<Q10xHHH", image, 0x28)
    headers = [struct.unpack_from("<I20xQQ", image, table + index * entry_size) for index in range(count)]
    _, names, _ = headers[names_index]
    for name_offset, start, size in headers:
        if image.startswith(name.encode() + b"\0", names + name_offset):
            return image[start : start + size]
    raise LookupError(f"the cubin has no section {name}")


def _records(section: bytes) -> Iterator[tuple[int, bytes]]:
    position = 0
    while position < len(section):
        form, attribute, size = struct.unpack_from("<BBH", section, position)
        position += 4
        if form == _SIZED_RECORD:
            yield attribute, section[position : position + size]
            position += size
