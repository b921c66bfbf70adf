"""Packages fetched into a folder of their own, from PyPI or conda-forge, without root."""

from __future__ import annotations

import hashlib
import importlib.util
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import filelock

# py-rattler is a conda solver and installer as a wheel. It is fetched, and run in a subprocess, to be no dependency.
_CONDA_INSTALLER = """
import asyncio, os, sys
sys.path.insert(0, sys.argv.pop(1))  # an embedded Python, such as ComfyUI's, ignores PYTHONPATH
import rattler
async def main(prefix, cache, *specs):
    gateway = rattler.Gateway(cache_dir=cache)
    system = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], specs, gateway=gateway, virtual_packages=system)
    await rattler.install(records, prefix, cache_dir=cache, show_progress=sys.stderr.isatty())
asyncio.run(main(*sys.argv[1:]))
os._exit(0)  # its threads can crash an interpreter that is shutting down
"""


class Download(NamedTuple):
    source: str  # "PyPI" or "conda-forge"
    packages: tuple[str, ...]
    megabytes: int  # on disk, roughly
    root: Path

    @property
    def folder(self) -> Path:
        key = repr((self.source, self.packages, sys.platform, platform.machine()))
        return self.root / hashlib.sha256(key.encode()).hexdigest()[:10]

    @property
    def is_complete(self) -> bool:
        return (self.folder / ".complete").exists()

    def __str__(self) -> str:
        return f"{' '.join(self.packages)} from {self.source}, about {self.megabytes} MB"

    def fetch(self) -> None:
        """conda's files cannot be moved once installed, so it works in place and marks the folder when done."""
        self.root.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self.folder.with_suffix(".lock")):
            if self.is_complete:
                return
            shutil.rmtree(self.folder, ignore_errors=True)
            try:
                self._install()
                (self.folder / ".complete").touch()
            except subprocess.CalledProcessError:
                raise OSError(f"could not fetch {self}; check the network, then run the command again") from None
            finally:
                if not self.is_complete:
                    shutil.rmtree(self.folder, ignore_errors=True)

    def _install(self) -> None:
        if self.source == "PyPI":
            has_pip = importlib.util.find_spec("pip") or not shutil.which("uv")
            installer = (
                [sys.executable, "-m", "pip", "install", "--no-warn-conflicts"]  # this environment is untouched
                if has_pip
                else ["uv", "pip", "install", "-p", sys.executable]
            )
            command = [*installer, "-q", "--only-binary", ":all:", "--target", str(self.folder), *self.packages]
            subprocess.run(command, check=True)
            return
        solver = conda_solver(self.root)
        solver.fetch()
        # Not a temporary folder: on Windows, files that are linked from one would be closed to other accounts.
        cache = self.folder / ".packages"
        command = [sys.executable, "-c", _CONDA_INSTALLER, *map(str, (solver.folder, self.folder, cache))]
        subprocess.run([*command, *self.packages], check=True)
        shutil.rmtree(cache, ignore_errors=True)


def conda_solver(root: Path) -> Download:
    return Download("PyPI", ("py-rattler>=0.22,<0.31",), 90, root)
