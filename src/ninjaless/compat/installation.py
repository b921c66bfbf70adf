"""Serving packages from this environment's site-packages, for good: `ninjaless provide`."""

from __future__ import annotations

import importlib.metadata
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from ninjaless.compat import files
from ninjaless.compat.catalog import Package, Served


def site_packages() -> Path:
    return Path(sysconfig.get_path("purelib"))


def provide(chosen: list[Served]) -> None:
    """All of them are installed, or nothing changes."""
    texts: dict[str, str] = {}
    for served in chosen:
        if served.package.is_patch:
            texts[_patch_file(served.package).name] = f"{files.MARK}\n{files.patch_line(served.package)}"
        else:
            _refuse_to_overwrite(served.package)
            texts |= files.stand_in(served)
    _exchange([path for package, _ in chosen for path in _provided(package)], texts)


def undo(package: Package) -> bool:
    """Returns whether there was anything to remove."""
    if provided := _provided(package):
        _exchange(provided, {})
    return bool(provided)


def _patch_file(package: Package) -> Path:
    return site_packages() / f"ninjaless_patch_{package.module}.pth"


def _provided(package: Package) -> list[Path]:
    """What `provide` has put in site-packages for this package."""
    site = site_packages()
    marks = {
        _patch_file(package): (_patch_file(package), files.MARK),
        site / package.module: (site / package.module / "__init__.py", files.MARK),
        **{path: (path / "INSTALLER", files.INSTALLER) for path in site.glob(f"{package.module}-*.dist-info")},
    }
    return [
        path for path, (file, mark) in marks.items() if file.is_file() and file.read_bytes().startswith(mark.encode())
    ]


def _refuse_to_overwrite(package: Package) -> None:
    for found in importlib.metadata.distributions(name=package.name):
        if (found.read_text("INSTALLER") or "").strip() != files.INSTALLER:
            join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
            raise ValueError(
                f"a real {package.name} {found.version} is installed. Shadow it with `ninjaless run`, or remove it:\n"
                f"  {join([sys.executable, '-m', 'pip', 'uninstall', package.name])}"
            )
    folder = site_packages() / package.module
    if folder.exists() and folder not in _provided(package):
        raise ValueError(f"{folder} exists and is not ninjaless's; move it away first")


def _exchange(old: list[Path], texts: dict[str, str]) -> None:
    """Swap entries of site-packages by renaming, and swap back if any step fails."""
    site, done = site_packages(), []
    try:
        with tempfile.TemporaryDirectory(prefix=".ninjaless-", dir=site) as scratch:
            files.write(Path(scratch, "new"), texts)
            moves = [(path, Path(scratch, path.name)) for path in old]
            moves += [(path, site / path.name) for path in Path(scratch).glob("new/*")]
            try:
                for source, target in moves:
                    source.rename(target)
                    done.append((source, target))
            except BaseException:
                for source, target in reversed(done):
                    target.rename(source)
                raise
    except OSError as error:
        raise OSError(
            f"cannot change {site} ({error.strerror}); use a virtual environment, or `ninjaless run`"
        ) from error
