"""Serving packages from this environment's site-packages, for good: `ninjaless provide`."""

from __future__ import annotations

import importlib.metadata
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from ninjaless.compat import files
from ninjaless.compat.catalog import INSTALLER, Package, Served, is_real, parse
from ninjaless.runtime import folders

_LOCK = ".ninjaless.lock"
_PATIENCE_SECONDS = 20


def site_packages() -> Path:
    return Path(sysconfig.get_path("purelib"))


def provide(chosen: list[Served]) -> None:
    """All of them are installed, or nothing changes."""
    if not chosen:
        return
    with _alone():
        check(chosen)
        texts = {path: text for served in chosen for path, text in files.installed(served).items()}
        shared = [package.module for package, _ in chosen if package.guests]
        _exchange([path for package, _ in chosen for path in _provided(package)], texts, shared)


def check(chosen: list[Served]) -> None:
    for package, _ in chosen:
        if not package.is_patch:
            _refuse_to_overwrite(package)


def provided_as(package: Package) -> Served | None:
    """The stand-in that is here for it, which may be another of its CUDA builds."""
    for path in _provided(package):
        if path.suffix == ".dist-info":
            name, _, version = path.stem.partition("-")
            return Served(parse(name)[0]._replace(is_patch=False), version)
    return None


def undo(package: Package) -> bool:
    """Returns whether there was anything to remove."""
    try:
        folders.check_writable(site_packages())
    except OSError:
        if not _provided(package):
            return False
    with _alone():
        provided = _provided(package)
        _exchange(provided + [path for spec in package.needed for path in _provided(parse(spec)[0])], {})
    return bool(provided)


@contextmanager
def _alone() -> Iterator[None]:
    """One process at a time changes site-packages. This kind of lock leaves no file behind."""
    site = site_packages()
    try:
        folders.check_writable(site)
        with filelock.SoftFileLock(site / _LOCK, timeout=_PATIENCE_SECONDS):
            for abandoned in site.glob(f"{folders.DRAFT_PREFIX}{'?' * 8}"):  # by a process that was killed
                shutil.rmtree(abandoned, ignore_errors=True)
            yield
    except filelock.Timeout:
        raise OSError(f"another `ninjaless provide` is at work; if none is, delete {site / _LOCK}") from None
    except OSError as error:
        raise OSError(
            f"cannot change {site} ({error.strerror}); use a virtual environment, or `ninjaless run`"
        ) from error


def _provided(package: Package) -> list[Path]:
    """What `provide` has put in site-packages for this package."""
    site = site_packages()
    start_up = site / files.patch_file(package)
    records = [path for path in site.glob("*.dist-info") if package.is_named(path.name.partition("-")[0])]
    marks = {
        start_up: (start_up, files.MARK),
        site / package.module: (site / package.module / "__init__.py", files.MARK),
        **{path: (path / "INSTALLER", INSTALLER) for path in records},
    }
    ours = [
        path for path, (file, mark) in marks.items() if file.is_file() and file.read_bytes().startswith(mark.encode())
    ]
    folder = site / package.module
    if folder in ours and any((folder / guest).exists() for guest in package.guests):
        ours.remove(folder)
        ours += [path for path in (folder / "__init__.py", folder / "__pycache__") if path.exists()]
    return ours


def _refuse_to_overwrite(package: Package) -> None:
    for found in importlib.metadata.distributions(name=None if package.has_cuda_builds else package.name):
        if is_real(found) and package.is_named(name := found.metadata["Name"] or ""):
            join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
            raise ValueError(
                f"a real {name} {found.version} is installed. Shadow it with `ninjaless run`, or remove it:\n"
                f"  {join([sys.executable, '-m', 'pip', 'uninstall', name])}"
            )
    folder = site_packages() / package.module
    is_ours = not {folder, folder / "__init__.py"}.isdisjoint(_provided(package))
    if folder.exists() and not is_ours and not _holds_only_guests(folder, package):
        raise ValueError(f"{folder} exists and is not ninjaless's; move it away first")


def _holds_only_guests(folder: Path, package: Package) -> bool:
    return bool(package.guests) and folder.is_dir() and all(path.name in package.guests for path in folder.iterdir())


def _exchange(old: list[Path], texts: dict[str, str], shared: Container[str] = ()) -> None:
    """Swap entries of site-packages by renaming, and swap back if any step fails. `shared` folders are added to."""
    site, done = site_packages(), []
    with folders.drafts(site) as scratch:
        files.write(scratch / "new", texts)
        moves = [(path, scratch / path.name) for path in old]
        for path in scratch.glob("new/*"):
            place = site / path.name
            stays = path.name in shared and place.exists() and place not in old
            moves += [(each, place / each.name) for each in path.iterdir()] if stays else [(path, place)]
        try:
            for source, target in moves:
                source.rename(target)
                done.append((source, target))
        except BaseException:
            for source, target in reversed(done):
                target.rename(source)
            raise
