"""Asking pip what it would do, and the command that has it do so."""

from __future__ import annotations

import importlib.metadata
import json
import os
import re
import subprocess
import sys
import tempfile
import urllib.parse
from collections.abc import Container, Iterable, Mapping, Sequence
from email.parser import BytesHeaderParser
from pathlib import Path
from typing import Any, NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, canonicalize_version

from ninjaless.diagnose import versions
from ninjaless.diagnose.downloads import Download
from ninjaless.install.lines import Line
from ninjaless.runtime import cache

_FIRST_WITH_REPORTS = (23, 0)
_REFUSED = re.compile(r"DO NOT MATCH THE HASHES|git checkout .* did not run successfully")
ALONE = "--no-deps", "--ignore-installed"
NO_ISOLATION = "--no-build-isolation"
NO_SECOND_TORCH = "--no-binary=torch"  # an isolated build that wants torch then fails at once
# The pretended packages go on pip's own path alone, and not on that of the builds that it starts. A fetched pip is
# taken off it again, or it would count as installed.
_START = """
import json, runpy, sys
home, pretended = json.loads(sys.argv.pop(1))
path = [*filter(None, sys.path)]
sys.path[:] = [*home, *path]
import pip
sys.path[:] = [*pretended, *path]
runpy.run_module("pip", run_name="__main__", alter_sys=True)
"""


class Release(NamedTuple):
    name: str
    version: str
    requires: Sequence[str] = ()
    url: str = ""  # if a requirement gave one, since the index may have other code under this name
    is_source: bool = False

    @property
    def line(self) -> Line:
        """With `==`, pip could take another build, such as 0.26.0+cu128 for 0.26.0."""
        exactly = f"==={canonicalize_version(self.version, strip_trailing_zero=False)}"
        return Line("the plan", self.name, SpecifierSet("" if self.url else exactly), url=self.url)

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
        own = installed().get("pip")
        self._scratch, self._is_recent = scratch, versions.release(own) >= _FIRST_WITH_REPORTS
        self._options = options if own else [*_index_of_uv(), *options]

    def rehearse(
        self,
        lines: Sequence[Line],
        *flags: str,
        constraints: Sequence[Line] = (),
        pretended: Mapping[str, str] | None = None,
        environment: Mapping[str, str] = os.environ,
    ) -> Rehearsal:
        """`pretended` versions count as installed."""
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        for name, version in (pretended or {}).items():
            (record := folder / "site" / f"{name.replace('-', '_')}-{version}.dist-info").mkdir(parents=True)
            (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n", "utf-8")
        listed, limits = self._listed(lines), self._written(line.as_constraint for line in constraints)
        only_asking = "--no-input", "--dry-run", "--no-clean", "--report", folder / "report"
        done = _run(
            [*self._pip(folder / "site"), *flags, "-r", listed, "-c", limits, *only_asking],
            {**environment, "TMPDIR": str(folder)},
        )
        report = None if done.returncode else json.loads((folder / "report").read_bytes())["install"]
        trees = [*folder.glob("pip-install-*/*"), *folder.glob("pip-req-build-*")]

        def in_users_words(found: re.Match[str]) -> str:
            line = lines[int(found[2]) - 1]
            return f"from {line.origin}" if found[1] else str(line)

        output = re.sub(rf"(from )?-r {re.escape(listed)} \(line (\d+)\)", in_users_words, done.stdout)
        for line in lines:
            output = output.replace(f"The user requested {line}\n", f"{line.origin} asks for {line}\n")
        located = {line.name for line in constraints if line.url}
        releases = report and [_release(each, located) for each in report]
        return Rehearsal(releases, sorted(trees, key=os.path.getctime), output)

    def unpack(self, line: Line) -> Path:
        """Its source. An isolated build might download another torch, so pip is asked for none, and may well fail."""
        result = self.rehearse([line._replace(is_editable=False)], *ALONE, NO_ISOLATION, "--no-cache-dir")
        fetched = [each for each in result.unpacked if any(each.iterdir())]
        if not fetched or _REFUSED.search(result.output):
            raise Failure(f"{line.origin}: pip cannot fetch {line}", result.output)
        return fetched[-1]

    def install_aside(self, lines: Sequence[Line]) -> Path:
        """Into a folder for PYTHONPATH, with what they require and this environment lacks."""
        result = self.rehearse([line._replace(options=()) for line in lines], NO_SECOND_TORCH)
        message = f"pip cannot fetch {', '.join(map(str, lines))}, which a build requires"
        if not result.releases:
            raise Failure(message, result.output)
        folder, listed = tempfile.mkdtemp(dir=self._scratch), self._listed(each.line for each in result.releases)
        done = _run([*self._pip(), "--no-input", "--no-deps", "--target", folder, "-r", listed], os.environ)
        if done.returncode:
            raise Failure(message, done.stdout)
        return Path(folder)

    def command(self, lines: Iterable[Line], uses_torch: bool = False) -> list[str]:
        """For exactly these: what they require is in the plan too. A cached wheel may be for another torch."""
        beside_torch = ["--no-cache-dir", NO_ISOLATION] if uses_torch else []
        return [*self._pip(), *beside_torch, "--no-deps", "-r", self._listed(lines)]

    def _pip(self, *pretended: Path) -> list[str]:
        home = []
        if not self._is_recent:  # as in an environment that uv made
            (download := Download("PyPI", ("pip>=23",), 12, cache.folder() / "toolchains")).fetch()
            home.append(str(download.folder))
        quiet = "--disable-pip-version-check", "--no-warn-script-location"
        folders = json.dumps([home, list(map(str, pretended))])
        return [sys.executable, "-c", _START, folders, "install", *quiet]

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


def _release(entry: Mapping[str, Any], located: Container[str]) -> Release:
    """From an entry of pip's report, which may not call it direct where a constraint has `located` it."""
    facts, place = entry["metadata"], entry["download_info"]
    url = f"{vcs['vcs']}+{place['url']}@{vcs['commit_id']}" if (vcs := place.get("vcs_info")) else place["url"]
    url += f"#subdirectory={place['subdirectory']}" if "subdirectory" in place else ""
    name, requires = canonicalize_name(facts["name"]), facts.get("requires_dist", ())
    is_source = not urllib.parse.urlsplit(place["url"]).path.endswith(".whl")
    return Release(name, facts["version"], requires, url if entry["is_direct"] or name in located else "", is_source)


def _run(command: Sequence[str | Path], environment: Mapping[str, str]) -> subprocess.CompletedProcess[str]:
    variables = {**environment, "PYTHONIOENCODING": "utf-8"}
    return subprocess.run(
        command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8", errors="replace"
    )


def _index_of_uv() -> list[str]:
    index = os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL")
    return [f"--index-url {index}"] if index else []
