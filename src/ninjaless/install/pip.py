"""Asking pip what it would do, and the command that has pip or uv do it."""

from __future__ import annotations

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from email.parser import BytesHeaderParser
from pathlib import Path
from typing import Any, NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from ninjaless.diagnose import versions
from ninjaless.diagnose.downloads import Download
from ninjaless.install.lines import Line
from ninjaless.runtime import cache

_FIRST_WITH_REPORTS = (23, 0)
# The folders go on pip's own path alone, and not on that of the builds that it starts.
_START = """
import json, runpy, sys
sys.path[:] = [*json.loads(sys.argv.pop(1)), *filter(None, sys.path)]
runpy.run_module("pip", run_name="__main__", alter_sys=True)
"""


class Release(NamedTuple):
    name: str
    version: str
    requires: Sequence[str] = ()
    url: str = ""  # if a requirement gave one, since the index may have other code under this name

    @property
    def line(self) -> Line:
        return Line("the plan", self.name, SpecifierSet("" if self.url else f"=={self.version}"), url=self.url)

    def __str__(self) -> str:
        return f"{self.name}=={self.version}"


class Failure(Exception):
    """A step of planning that pip could not do."""

    def __init__(self, message: str, output: str) -> None:
        super().__init__(message)
        self.output = output


class Rehearsal(NamedTuple):
    releases: list[Release] | None  # that pip would install, or None if it failed
    unpacked: list[Path]  # the source trees that it fetched, the latest last
    output: str


class Pip:
    """`options` are a requirement file's, such as its indexes. All that this writes is in `scratch`."""

    def __init__(self, scratch: Path, options: Sequence[str]) -> None:
        self._scratch, self._options = scratch, options
        own = installed().get("pip")
        self._is_recent = versions.release(own) >= _FIRST_WITH_REPORTS
        self.uv = None if own else shutil.which("uv")

    def rehearse(
        self,
        lines: Sequence[Line],
        *flags: str,
        constraints: Iterable[Line] = (),
        pretended: Mapping[str, str] | None = None,
        environment: Mapping[str, str] = os.environ,
    ) -> Rehearsal:
        """`pretended` versions count as installed."""
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        for name, version in (pretended or {}).items():
            (record := folder / "site" / f"{name.replace('-', '_')}-{version}.dist-info").mkdir(parents=True)
            (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n", "utf-8")
        wanted = "-r", (listed := self._listed(lines)), "-c", self._written(line.for_pip for line in constraints)
        done = _run(
            [*self._pip(folder / "site"), *flags, *wanted, "--dry-run", "--no-clean", "--report", folder / "report"],
            {**environment, "TMPDIR": str(folder)},
        )
        report = None if done.returncode else json.loads((folder / "report").read_bytes())["install"]
        trees = [*folder.glob("pip-install-*/*"), *folder.glob("pip-req-build-*")]
        origins = {str(number): line.origin for number, line in enumerate(lines, 1)}
        output = re.sub(rf"-r {re.escape(listed)} \(line (\d+)\)", lambda found: origins[found[1]], done.stdout)
        return Rehearsal(report and list(map(_release, report)), sorted(trees, key=os.path.getctime), output)

    def install_aside(self, lines: Sequence[Line]) -> Path:
        """Into a folder for PYTHONPATH, with what they require and this environment lacks."""
        result = self.rehearse([line._replace(options=()) for line in lines], "--no-binary=torch")
        message = f"pip cannot fetch {', '.join(map(str, lines))}, which a setup.py imports"
        if not result.releases:
            raise Failure(message, result.output)
        folder, listed = tempfile.mkdtemp(dir=self._scratch), self._listed(each.line for each in result.releases)
        if (done := _run([*self._pip(), "--no-deps", "--target", folder, "-r", listed], os.environ)).returncode:
            raise Failure(message, done.stdout)
        return Path(folder)

    def command(self, lines: Iterable[Line], uses_torch: bool = False) -> list[str]:
        """For exactly these: what they require is in the plan too. A cached wheel may be for another torch."""
        start = [self.uv, "pip", "install", "--no-sources", "--python", sys.executable] if self.uv else self._pip()
        beside_torch = ["--no-cache-dir", "--no-build-isolation"] if uses_torch else []
        return [*start, *beside_torch, "--no-deps", "-r", self._listed(lines)]

    def _pip(self, *folders: Path) -> list[str]:
        if not self._is_recent:  # as in an environment that uv made
            (download := Download("PyPI", ("pip>=23",), 12, cache.folder() / "toolchains")).fetch()
            folders += (download.folder,)
        quiet = "--disable-pip-version-check", "--no-warn-script-location"
        return [sys.executable, "-c", _START, json.dumps(list(map(str, folders))), "install", *quiet]

    def _listed(self, lines: Iterable[Line]) -> str:
        return self._written([*(line.for_pip for line in lines), *self._options])

    def _written(self, texts: Iterable[str]) -> str:
        with tempfile.NamedTemporaryFile(
            "w", encoding="utf-8-sig", suffix=".txt", dir=self._scratch, delete=False
        ) as file:
            file.writelines(f"{text}\n" for text in texts)
        return file.name


def installed() -> dict[str, str]:
    """The version that an import would find, by name."""
    importlib.invalidate_caches()
    facts = [each.metadata for each in importlib.metadata.distributions()]
    return {canonicalize_name(each["Name"]): each["Version"] for each in reversed(facts) if each and "Name" in each}


def release_in(tree: Path) -> Release | None:
    """Of a source distribution, which states it without being built."""
    if not (tree / "PKG-INFO").is_file():
        return None
    facts = BytesHeaderParser().parsebytes((tree / "PKG-INFO").read_bytes())
    return Release(canonicalize_name(facts["Name"]), facts["Version"])


def _release(entry: Mapping[str, Any]) -> Release:
    """From an entry of pip's report."""
    facts, place = entry["metadata"], entry["download_info"]
    url = f"{vcs['vcs']}+{place['url']}@{vcs['commit_id']}" if (vcs := place.get("vcs_info")) else place["url"]
    url += f"#subdirectory={place['subdirectory']}" if "subdirectory" in place else ""
    name, requires = canonicalize_name(facts["name"]), facts.get("requires_dist", ())
    return Release(name, facts["version"], requires, url if entry["is_direct"] else "")


def _run(command: Sequence[str | Path], environment: Mapping[str, str]) -> subprocess.CompletedProcess[str]:
    variables = {**_index_of_uv(), **environment, "PYTHONIOENCODING": "utf-8"}
    return subprocess.run(
        command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8", errors="replace"
    )


def _index_of_uv() -> dict[str, str]:
    index = os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL")
    return {"PIP_INDEX_URL": index} if index and "pip" not in installed() else {}
