"""Reading a command line, requirement files and project folders into one request."""

from __future__ import annotations

import base64
import http.client
import json
import os
import re
import shlex
import urllib.parse
import urllib.request
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ninjaless.install import lines, trees
from ninjaless.install.lines import COMMAND_LINE, Line

LARGEST_FILE = 2**24
_SHORT = {"-r": "--requirement", "-c": "--constraint", "-e": "--editable", "-i": "--index-url", "-f": "--find-links"}
_FLAGS = ("--no-index", "--pre", "--prefer-binary", "--require-hashes")
_SETTINGS = ("--index-url", "--extra-index-url", "--trusted-host", "--no-binary", "--only-binary", "--use-feature")
_OF_A_LINE = ("--hash", "--config-settings", "-C", "--global-option")


@dataclass
class Request:
    lines: list[Line] = field(default_factory=list)
    constraints: list[Line] = field(default_factory=list)
    options: list[str] = field(default_factory=list)  # for all lines, as a requirement file has them
    requires_hashes: bool = False  # of all but folders, which can have none
    _read: set[tuple[str, bool]] = field(default_factory=set)

    @classmethod
    def of(
        cls, requirements: Iterable[str], editables: Iterable[str], files: Iterable[str], constraints: Iterable[str]
    ) -> Request:
        request = cls()
        for text in requirements:
            request.add(text)
        for text in editables:
            request.add(text, is_editable=True)
        for file in files:
            request.read(os.path.expanduser(file))
        for file in constraints:
            request.read(os.path.expanduser(file), are_constraints=True)
        return request

    def add(self, text: str, is_editable: bool = False) -> None:
        """A folder stands for its requirements.txt, and for the project in it if pip can install that."""
        if not (line := lines.parse(text, COMMAND_LINE, Path(), is_editable)):
            return
        if text.strip() == Path(text).name and not line.url and _is_project(Path(text)):
            raise ValueError(
                f"{text!r} is a folder here, and a package's name; write ./{text}, or {text}>=0 for the package"
            )
        if not (line.path and line.path.is_dir()):
            self.lines.append(line)
            return
        if not _is_project(line.path):
            raise ValueError(f"{text!r} has no requirements.txt, pyproject.toml or setup.py; name a file with -r")
        if (listed := line.path / "requirements.txt").is_file():
            self.read(str(listed), base=line.path)
        if trees.is_installable(line.path):
            self.lines.append(line)

    def read(self, file: str, are_constraints: bool = False, base: Path = Path(), origin: str = COMMAND_LINE) -> None:
        """As in pip, a file's own folder is where its -r, -c and -f start, but not its requirements."""
        if (key := (file if _is_remote(file) else os.path.realpath(file), are_constraints)) in self._read:
            return
        self._read.add(key)
        for number, text in _logical_lines(_text_of(file, origin)):
            where = f"{file}, line {number}"
            requirement, *rest = re.split(r"(?:^|\s)(?=-)", text, maxsplit=1)
            own, is_editable = [], False
            for name, value in _options("".join(rest), where):
                if name in _OF_A_LINE:
                    own.append(f"{name}={value}")
                elif name == "--editable":
                    requirement, is_editable = value, True
                elif requirement:  # pip ignores the others beside a requirement
                    continue
                elif name in ("--requirement", "--constraint"):
                    self.read(_beside(file, value), name == "--constraint", base, where)
                elif name == "--require-hashes":
                    self.requires_hashes = True
                elif name == "--find-links":
                    found = [each for each in (Path(_beside(file, value)), base / value) if os.path.exists(each)]
                    self.options.append(f"{name} {found[0].resolve().as_uri() if found else shlex.quote(value)}")
                else:
                    self.options.append(f"{name} {shlex.quote(value)}" if value else name)
            if requirement and (line := lines.parse(requirement, where, base, is_editable)):
                (self.constraints if are_constraints else self.lines).append(line._replace(options=tuple(own)))


def _is_project(folder: Path) -> bool:
    return os.path.isfile(folder / "requirements.txt") or trees.is_installable(folder)


def _is_remote(file: str) -> bool:
    return file.lower().startswith(("http://", "https://"))


def _beside(file: str, other: str) -> str:
    if _is_remote(file):
        return urllib.parse.urljoin(file, other)
    return other if _is_remote(other) else os.path.join(os.path.dirname(file), os.path.expanduser(other))


def _text_of(file: str, origin: str) -> str:
    try:
        with urllib.request.urlopen(_download(file), timeout=60) if _is_remote(file) else open(file, "rb") as stream:
            data = stream.read(LARGEST_FILE + 1)
    except (OSError, http.client.HTTPException) as error:
        cause = getattr(error, "strerror", None) or error
        raise ValueError(f"{origin}: cannot read {file} ({cause}); name a requirement file") from None
    if len(data) > LARGEST_FILE:
        raise ValueError(f"{origin}: {file} is over {LARGEST_FILE >> 20} MiB; name a requirement file")
    return data.decode(json.detect_encoding(data), "replace")


def _download(url: str) -> urllib.request.Request:
    """urllib would take the user and password for a host and a port."""
    parts = urllib.parse.urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    request = urllib.request.Request(parts._replace(netloc=host).geturl())
    if login:
        secret = urllib.parse.unquote_to_bytes(login if ":" in login else f"{login}:")
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(secret).decode()}")
    return request


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Joined at backslashes, without comments, and with each ${VARIABLE} that is set filled in."""
    parts: list[str] = []
    for number, physical in enumerate([*text.splitlines(), ""], 1):
        is_comment = physical.lstrip().startswith("#")
        parts.append("" if is_comment else physical.removesuffix("\\"))
        if is_comment or not physical.endswith("\\"):
            line = re.sub(r"(^|\s)#.*", "", "".join(parts)).strip()
            if line:
                yield number - len(parts) + 1, re.sub(r"\$\{([A-Z0-9_]+)\}", _variable, line)
            parts = []


def _variable(found: re.Match[str]) -> str:
    return os.environ.get(found[1]) or found[0]


def _options(text: str, where: str) -> Iterator[tuple[str, str]]:
    try:
        words = iter(shlex.split(text.replace("\\", "/") if os.sep == "\\" else text))
    except ValueError as error:
        raise ValueError(f"{where}: {text!r} cannot be split into words ({error}); mend its quotes") from None
    for word in words:
        name, _, value = word.partition("=") if word.startswith("--") else (word[:2], "", word[2:])
        known = *_FLAGS, *_SETTINGS, *_OF_A_LINE, *_SHORT.values()
        longer = [each for each in known if each.startswith(name)]  # pip takes any beginning that is unambiguous
        name = _SHORT.get(name, longer[0] if len(longer) == 1 else name)
        if name not in known:
            raise ValueError(f"{where}: {word!r} is no option of a requirement file; remove it")
        if name not in _FLAGS and not (value := value or next(words, "")):
            raise ValueError(f"{where}: {word} has no value; give it one, or remove it")
        yield name, value
