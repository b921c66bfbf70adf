"""Reading an extension's own C++ and CUDA files, as far as is needed to see what they lack."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.S)
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*[<"]([^>"\n]+)', re.M)
_WORD = re.compile(r"\b(?:std::|thrust::)?[A-Za-z_]\w*")
_CLAIM = re.compile(
    r"#[ \t]*(?:define|undef|ifn?def)[ \t]+(\w+)|\bdefined[ \t(]+(\w+)"
    r"|\b(?:float|double|int|long|unsigned|auto|void|u?int\d+_t|size_t|T)\s+(\w+)\s*[=({]"
)


class File(NamedTuple):
    path: Path
    code: str  # without comments and strings
    includes: tuple[str, ...]
    words: str  # each name once, for quick searches
    claims: frozenset[str]  # names that it defines, or tests for


class Unit(NamedTuple):
    """A source and the project's headers that it reads, each with the outside headers included up to its last line."""

    source: Path
    files: list[tuple[File, frozenset[str]]]

    @property
    def outside_headers(self) -> frozenset[str]:
        return self.files[-1][1]


def units(sources: Iterable[str], folders: Iterable[str]) -> list[Unit]:
    """Headers are looked for beside the file that names them, then in `folders`. No `#if` is evaluated."""
    read, searched = functools.cache(_read), [Path(folder) for folder in folders]

    @functools.cache
    def find(name: str, beside: Path) -> Path | None:
        found = next(filter(os.path.isfile, (folder / name for folder in (beside, *searched))), None)
        return found and found.resolve()

    def walk(path: Path, seen: set[Path], included: set[str]) -> Iterator[tuple[File, frozenset[str]]]:
        seen.add(path)
        for name in read(path).includes:
            if not (header := find(name, path.parent)):
                included.add(name)
            elif header not in seen:
                yield from walk(header, seen, included)
        yield read(path), frozenset(included)

    return [Unit(path, list(walk(path, set(), set()))) for path in map(Path, sources)]


def _read(path: Path) -> File:
    try:
        text = path.read_text("utf-8-sig", "replace")
    except OSError:  # the compiler will say so, unless the build makes it first
        text = ""
    uncommented = _COMMENT_OR_STRING.sub(lambda found: found[0] if found[0][0] == '"' else " ", text)
    code = _COMMENT_OR_STRING.sub(" ", uncommented)
    words, claims = " ".join(dict.fromkeys(_WORD.findall(code))), frozenset(map("".join, _CLAIM.findall(code)))
    return File(path, code, tuple(_INCLUDE.findall(uncommented)), words, claims)
