"""`ninjaless install` with the real pip and uv, in an environment of its own, from a folder of made-up packages."""

import hashlib
import importlib.metadata
import io
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest

import ninjaless
from tests.processes import environment

TORCH = importlib.metadata.version("torch")
# A build backend that needs nothing from an index. Its wheel is ready; where that is absent, the build fails.
BACKEND = """
import glob, os, shutil
def prepare_metadata_for_build_wheel(folder, config_settings=None):
    os.mkdir(folder + "/app-2.0.dist-info")
    shutil.copy("PKG-INFO", folder + "/app-2.0.dist-info/METADATA")
    return "app-2.0.dist-info"
def build_wheel(folder, *_, **__):
    if not glob.glob("*.whl"):
        raise OSError("CUDA_HOME environment variable is not set.")
    return os.path.basename(shutil.copy(*glob.glob("*.whl"), folder))
"""
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


def metadata(release, requires):
    name, version = release.split("==")
    return f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n" + "".join(
        f"Requires-Dist: {each}\n" for each in requires
    )


def wheel(folder, release, *requires):
    stem = release.replace("-", "_").replace("==", "-")
    with zipfile.ZipFile(path := folder / f"{stem}-py3-none-any.whl", "w") as archive:
        archive.writestr(f"{stem}.dist-info/METADATA", metadata(release, requires))
        archive.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{stem}.dist-info/RECORD", "")
    return path


def source_distribution(folder, release, setup):
    stem = release.replace("-", "_").replace("==", "-")
    with tarfile.open(folder / f"{stem}.tar.gz", "w:gz") as archive:
        for name, text in {"PKG-INFO": metadata(release, ()), "setup.py": setup}.items():
            (member := tarfile.TarInfo(f"{stem}/{name}")).size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))


def project(folder, release, *requires, builds=True):
    folder.mkdir()
    for name, text in {
        "backend.py": BACKEND,
        "pyproject.toml": PYPROJECT,
        "PKG-INFO": metadata(release, requires),
    }.items():
        (folder / name).write_text(text)
    if builds:
        wheel(folder, release, *requires)


class Place:
    """Its Python sees this one's packages, and installs into a folder of its own."""

    def __init__(self, folder, hidden=()):
        self.folder, self.index = folder, folder / "the index"
        self.index.mkdir()
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "Zoë's venv"], check=True)
        self.python = next(folder.glob("Zoë's venv/*/python.exe"), folder / "Zoë's venv/bin/python")
        self.site, base = next(folder.glob("Zoë's venv/**/site-packages")), Path(sysconfig.get_path("purelib"))
        if hidden:
            (folder / "base").mkdir()
            for each in base.iterdir():
                if each.name.partition("-")[0] not in hidden:
                    (folder / "base" / each.name).symlink_to(each)
            base = folder / "base"
        (self.site / "base.pth").write_text(f"{Path(ninjaless.__file__).parents[1]}\n{base}\n", "utf-8")

    def install(self, *arguments, listed="", **changes):
        (self.folder / "list.txt").write_text(f"--no-index\n-f 'the index'\n{listed}", "utf-16")
        command = [self.python, "-m", "ninjaless", "install", "-r", "list.txt", *arguments]
        variables = environment(NINJALESS_CACHE=self.folder / "cache", PYTHONUTF8=1, **changes)
        done = subprocess.run(command, cwd=self.folder, env=variables, capture_output=True, encoding="utf-8")
        return done.returncode, done.stdout + done.stderr

    @property
    def installed(self):
        found = importlib.metadata.distributions(path=[str(self.site)])
        return {f"{each.name}=={each.version}": each.read_text("INSTALLER").strip() for each in found}


@pytest.fixture
def place(tmp_path):
    return Place(tmp_path)


def test_a_project_gets_its_stand_ins_and_keeps_its_torch(place):
    wheel(place.index, "leaf==1.0", "torch-scatter<2.1.2", "spconv-cu124==2.3.6; extra == 'voxels'")
    wheel(place.index, "spconv-cu124==2.3.6", "pccm")  # the real one, with what only that needs
    wheel(place.index, "pccm==1.0")
    source_distribution(place.index, "torch-scatter==2.1.1", "import torch")
    url = "flash-attn @ git+https://github.com/Dao-AILab/flash-attention.git@v2.6.3"
    project(place.folder / "the app", "app==2.0", "leaf[voxels]", "natten==0.14.4", "torch==2.1.0", url)
    arguments = "./the app", "natten==0.17.4"

    status, plan = place.install(*arguments, "--dry-run")
    assert (status, place.installed) == (0, {}), plan
    assert "torch-scatter==2.1.1, for leaf" in plan
    assert f"torch stays at {TORCH}, though app asks for torch==2.1.0" in plan
    status, output = place.install(*arguments)
    ours = "flash-attn==2.6.3", "natten==0.17.4", "torch-scatter==2.1.1", "spconv-cu124==2.3.6", "cumm-cu124==0.7.11"
    assert place.installed == dict.fromkeys(ours, "ninjaless") | {"app==2.0": "pip", "leaf==1.0": "pip"}, output
    assert status == 0


def test_a_generation_is_asked_for_and_a_conflict_changes_nothing(place):
    wheel(place.index, "leaf==1.0", "natten>=0.14")
    wheel(place.index, "strict==1.0", "torch==2.1.0")
    status, output = place.install(listed="leaf\nflash-attn")
    assert (status, "leaf asks for natten>=0.14" in output, "natten==0.17.4" in output) == (2, True, True), output
    status, output = place.install(listed="strict\nflash-attn")
    assert (status, "--change-torch" in output, place.installed) == (1, True, {}), output


def test_a_failure_takes_the_stand_ins_back_and_lists_what_pip_did(place):
    wheel(place.index, "leaf==1.0")
    project(place.folder / "app", "app==2.0", "leaf", "flash-attn", builds=False)
    subprocess.run([place.python, "-m", "ninjaless", "provide", "natten==0.21.7"], check=True)
    status, output = place.install(listed="./app\nnatten==0.17.4")
    assert (status, place.installed) == (1, {"natten==0.21.7": "ninjaless", "leaf==1.0": "pip"}), output
    assert "leaf: absent -> 1.0" in output
    assert "cuda-toolkit-not-found" in output


def test_hashes_are_checked_and_a_fork_is_not_served(place):
    fork, leaf = wheel(place.folder, "sageattention==2.2.0"), wheel(place.index, "leaf==1.0", "sageattention")
    one, other = (hashlib.sha256(each.read_bytes()).hexdigest() for each in (fork, leaf))
    listed = f"{fork.name} --hash=sha256:{one}\nnatten==0.17.4 --hash=sha256:{one}\nleaf==1.0 --hash=sha256:"
    status, output = place.install(listed=listed + one)
    assert (status, "DO NOT MATCH" in output, place.installed) == (1, True, {}), output
    status, output = place.install(listed=listed + other)
    assert place.installed == {"sageattention==2.2.0": "pip", "natten==0.17.4": "ninjaless", "leaf==1.0": "pip"}, output
    assert "is not sageattention's own address" in output


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the toolchain needs MSVC or Xcode")
def test_only_an_extension_brings_the_toolchain(place):
    wheel(place.index, "leaf==1.0", "boxes")
    wheel(place.index, "plain==1.0")
    setup = "setuptools.setup(name='boxes', version='3.0', install_requires=['plain', 'vsa'])"
    source_distribution(place.index, "boxes==3.0", f"import setuptools, torch.utils.cpp_extension\n{setup}")
    assert "toolchains" not in place.install("--dry-run", listed="plain")[1]
    status, plan = place.install("--dry-run", listed="leaf")
    assert "must be compiled, as by `ninjaless build`:\n  boxes==3.0\n" in plan, plan
    assert all(each in plan for each in ("to download: ", "plain==1.0", "vsa==0.0.4, for boxes")), plan
    assert (status, [*place.folder.glob("cache/toolchains/*")]) == (0, [])


@pytest.mark.installs
def test_uv_installs_where_there_is_no_pip(tmp_path):
    place, uv = Place(tmp_path, hidden=["pip"]), shutil.which("uv", path=sysconfig.get_path("scripts"))
    wheel(place.index, "leaf==1.0", "flash-attn")
    project(place.folder / "app", "app==2.0", "leaf")
    status, output = place.install("./app", PATH=Path(uv).parent)
    assert (status, place.installed) == (0, {"flash-attn==2.8.3": "ninjaless", "app==2.0": "uv", "leaf==1.0": "uv"}), (
        output
    )
