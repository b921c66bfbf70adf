"""Spelling paths for NVRTC. On Windows it loses any that is not ASCII, even the name of a text in memory."""

from __future__ import annotations

import os
import re
import string
import sys
from urllib.parse import quote

from ninjaless.runtime.folders import short_name

CODE_PAGE = "mbcs" if sys.platform == "win32" else None
_INCLUDED = re.compile(r'(#[ \t]*include[ \t]*")([^"\n]+)')


class Spelling:
    """For one compile. It keeps what it changed, so that the log can show the user's own paths."""

    def __init__(self, *names: str) -> None:
        """`names` are those of the texts in memory."""
        self._aliases = {name: _alias(name) for name in names if CODE_PAGE and not name.isascii()}
        self._originals = {alias.encode(): name for name, alias in self._aliases.items()}
        self._lost: list[str] = []

    def name(self, name: str) -> bytes:
        return self._aliases.get(name, name).encode()

    def text(self, text: str) -> bytes:
        return _INCLUDED.sub(lambda at: at[1] + self._aliases.get(at[2], at[2]), text).encode()

    def flag(self, flag: str) -> bytes:
        """NVRTC opens the path in one by the system's code page."""
        path = re.sub(r"^(-I=?|-[\w-]+=)", "", flag)
        if not CODE_PAGE or path.isascii() or flag.startswith("-D") or not os.path.exists(path):
            return flag.encode()
        try:
            spelled = short_name(path).encode(CODE_PAGE)
        except UnicodeEncodeError:
            self._lost.append(path)
            return flag.encode()
        self._originals[spelled] = path
        return flag.removesuffix(path).encode() + spelled

    def log(self, log: bytes) -> str:
        for spelled in sorted(self._originals, key=len, reverse=True):
            log = log.replace(spelled, self._originals[spelled].encode())
        text = log.decode(errors="replace").strip()
        if self._lost and "open source file" in text:
            text += (
                f"\nNVRTC cannot read {', '.join(self._lost)}: this drive keeps no short names, and the system's code "
                "page lacks a letter. If the file is there, move that folder to an ASCII path."
            )
        return text


def _alias(name: str) -> str:
    """Its short name if it has one, since a macro may name a header beside it."""
    return quote(short_name(name).replace("\\", "/"), safe=string.punctuation + " ")
