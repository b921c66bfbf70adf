"""Reading a user's source, and all of their own that it includes."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

from ninjaless.jit.parameters import plain

SIZE_LIMIT = 64 * 2**20
_INCLUDE = re.compile(r'^([ \t]*#[ \t]*include[ \t]*)(?:"([^"\n]+)"|<([^>\n]+)>|(\S))', re.MULTILINE)
_PROBE = re.compile(r'__has_include\s*\(\s*["<]([^">\n]+)')

PathLike = str | os.PathLike[str]


class Sources(NamedTuple):
    """A source and its headers as texts, so that what is compiled is exactly what the cache is keyed by."""

    name: str
    text: str
    headers: dict[str, str]
    folders: tuple[Path, ...]
    is_complete: bool  # false if a macro names a header, which only the compiler can follow


def absolute(path: PathLike) -> Path:
    return Path(os.path.expanduser(path)).absolute()


def read_text(path: Path) -> str:
    if not path.is_file():
        raise FileNotFoundError(f"{str(path)!r} is no file")
    if path.stat().st_size > SIZE_LIMIT:
        raise ValueError(f"{str(path)!r} is larger than {SIZE_LIMIT // 2**20} MiB; split the source")
    decoded = charset_normalizer.from_path(path, cp_isolation=["utf_8", "utf_16", "latin_1"], threshold=1.0).best()
    return str(decoded).replace("\r\n", "\n").replace("\r", "\n")


def with_options(
    options: Sequence[str], defines: Mapping[str, object] | None, include_paths: Sequence[PathLike]
) -> tuple[list[str], list[Path]]:
    """A compiler's flags, and the folders to search. Those given as flags count too, or edits there would go unseen."""
    for name, given in (("options", options), ("include_paths", include_paths)):
        if isinstance(given, str | os.PathLike):
            raise ValueError(f"{name} is {given!r}; give a list")
    for path in include_paths:
        if not absolute(path).is_dir():
            raise ValueError(f"include_paths has {str(path)!r}, which is no folder")
    flags, folders, remaining = [], list(include_paths), iter(options)
    for option in remaining:
        if found := re.fullmatch(r"(?:-I|--include-path)=?(.*)", option):
            folders.append(found[1] or next(remaining, "."))
        else:
            flags.append(option)
    for name, value in (defines or {}).items():
        if not (isinstance(name, str) and name.isidentifier()):
            raise ValueError(f"defines has the name {name!r}; give a C identifier")
        value = plain(value)
        flags.append(f"-D{name}" if value is None else f"-D{name}={int(value) if isinstance(value, bool) else value}")
    return flags, [absolute(folder) for folder in folders]


def gather(name: str, text: str, home: Path, include_paths: Sequence[Path]) -> Sources:
    """Read every header found beside its includer or on the paths, and point the directives at what was read."""
    headers: dict[str, str] = {}
    computed = []

    def resolved(text: str, folder: Path) -> str:
        def find(spelling: str) -> str | None:
            path = next((p for each in (folder, *include_paths) if (p := each / spelling).is_file()), None)
            if path is None:
                return None
            if (key := path.resolve().as_posix()) not in headers:
                headers[key] = ""  # headers may include one another
                headers[key] = resolved(read_text(path), path.parent)
            return key

        def redirect(directive: re.Match[str]) -> str:
            if directive[4]:
                computed.append(directive[0])
                return directive[0]
            key = find(directive[2] or directive[3])
            return directive[0] if key is None else f'{directive[1]}"{key}"'

        for spelling in _PROBE.findall(text):
            find(spelling)
        return _INCLUDE.sub(redirect, text)

    return Sources(name, resolved(text, home), headers, (home, *include_paths), not computed)
