"""What `ninjaless build` tells its hooks, and how they tell the user what they did."""

from __future__ import annotations

import json
import sys
from contextlib import suppress
from typing import NamedTuple

_said: set[str] = set()


class Settings(NamedTuple):
    """A kept toolchain stores these, so a new field needs a default."""

    torch: str  # the version that the toolchain matches
    repairs: bool
    variables: dict[str, str]  # of a kept toolchain
    additions: dict[str, str]  # likewise: what goes in front of lists such as PATH
    arch_list: str = ""  # under `build`
    is_own_list: bool = False  # whether the user chose `arch_list`
    journal: str = ""  # a file that `build` prints from, since pip hides what setup.py prints

    @classmethod
    def loads(cls, text: str) -> Settings:
        return cls(**json.loads(text))

    def dumps(self) -> str:
        return json.dumps(self._asdict())

    def say(self, line: str) -> None:
        if line in _said:
            return
        _said.add(line)
        with suppress(OSError), open(self.journal, "a", encoding="utf-8", errors="replace") as journal:
            journal.write(f"{line}\n")
            return
        if sys.stderr:
            print(f"ninjaless: {line}", file=sys.stderr)
