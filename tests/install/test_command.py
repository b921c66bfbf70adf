"""`ninjaless install` with the real pip, in an environment of its own, from a folder of made-up packages."""

import hashlib
import importlib.metadata
import importlib.util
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
    os.mkdir(folder + "/app.dist-info")
    shutil.copy("PKG-INFO", folder + "/app.dist-info/METADATA")
    return "app.dist-info"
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


def wheel(folder, release, *requires, code=""):
    stem = release.replace("-", "_").replace("==", "-")
    with zipfile.ZipFile(path := folder / f"{stem}-py3-none-any.whl", "w") as archive:
        archive.writestr(f"{stem}.dist-info/METADATA", metadata(release, requires))
        archive.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{stem}.dist-info/RECORD", "")
        if code:
            archive.writestr(f"{stem.partition('-')[0]}.py", code)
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
        folders = [str(Path(ninjaless.__file__).parents[1]), str(base)]
        (self.site / "base.pth").write_text(f"import sys; sys.path += {folders!a}\n")

    def install(self, *arguments, listed="", **changes):
        (self.folder / "list.txt").write_text(f"--no-index\n-f 'the index'\n{listed}", "utf-16")
        command = [self.python, "-m", "ninjaless", "install", "-r", "list.txt", *arguments]
        variables = environment(NINJALESS_CACHE=self.folder / "cache", PYTHONUTF8=1, **changes)
        done = subprocess.run(command, cwd=self.folder, env=variables, capture_output=True, encoding="utf-8")
        return done.returncode, done.stdout + done.stderr

    @property
    def installed(self):
        found = importlib.metadata.distributions(path=[str(self.site)])
        return {f"{each.name}=={each.version}": (each.read_text("INSTALLER") or "").strip() for each in found}


@pytest.fixture
def place(tmp_path):
    return Place(tmp_path)


def test_a_project_gets_its_stand_ins_and_keeps_its_torch(place):
    wheel(place.index, "leaf==1.0", "torch-scatter<2.1.2", "spconv-cu124==2.3.6; extra == 'voxels'")
    wheel(place.index, "spconv-cu124==2.3.6", "pccm")  # the real one, with what only that needs
    wheel(place.index, "pccm==1.0")
    wheel(place.index, "xformers==1.0", f"torch=={TORCH}")
    wheel(place.index, "xformers==2.0", "torch==9.0")
    source_distribution(place.index, "torch-scatter==2.1.1", "import torch")
    url = "flash-attn @ git+https://github.com/Dao-AILab/flash-attention.git@v2.6.3"
    project(place.folder / "the app", "app==2.0", "leaf[voxels]", "natten==0.14.4", "torch==2.1.0", url)
    arguments = "./the app", "natten==0.17.4", "xformers==2.0"

    status, plan = place.install(*arguments, "--dry-run")
    assert (status, place.installed) == (0, {}), plan
    assert "torch-scatter==2.1.1, for leaf" in plan
    assert f"torch stays at {TORCH}, though app asks for torch==2.1.0" in plan
    status, output = place.install(*arguments)
    ours = "flash-attn==2.6.3", "natten==0.17.4", "torch-scatter==2.1.1", "spconv-cu124==2.3.6", "cumm-cu124==0.7.11"
    pips = "app==2.0", "leaf==1.0", "xformers==1.0"
    assert place.installed == dict.fromkeys(ours, "ninjaless") | dict.fromkeys(pips, "pip"), output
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


def test_an_address_further_down_and_the_extras_of_a_folder_are_kept(place):
    fork, pinned = (wheel(place.folder, f"{name}==1.0", code="fork") for name in ("leaf", "twig"))
    sage = wheel(place.folder, "sageattention==2.2.0", code="fork")
    for name in ("leaf", "twig", "extra"):
        wheel(place.index, f"{name}==1.0", code="index")
    wheel(
        place.index, "branch==1.0", f"leaf @ {fork.as_uri()}", "twig", "app[more]", f"sageattention @ {sage.as_uri()}"
    )
    project(place.folder / "app", "app==2.0", "extra; extra == 'more'")
    (place.folder / "pins.txt").write_text(f"twig @ {pinned.as_uri()}\nunused @ git+file://localhost/nowhere")
    status, output = place.install("./app", "branch", "twig", "-c", "pins.txt")
    assert status == 0, output
    codes = [(place.site / f"{name}.py").read_text() for name in ("leaf", "twig", "sageattention", "extra")]
    assert codes == ["fork", "fork", "fork", "index"], output


def test_what_torch_requires_stays_and_pip_installs_the_very_release_it_chose(place):
    wheel(place.index, "sympy==1.0")
    wheel(place.index, "opt-einsum==9.0")
    wheel(place.index, "leaf==1.0", "spconv-cu120==2.3.6")
    for release in ("leaf==2.0", "leaf==1.0+cu128"):
        wheel(place.index, release, "sympy==1.0")
    status, output = place.install(listed="torch[opt-einsum]\nsympy==1.0\nleaf --config-settings=a=b")
    expected = {"leaf==1.0", "spconv-cu120==2.3.6", "cumm-cu120==0.7.11"}
    extra = set() if importlib.util.find_spec("opt_einsum") else {"opt-einsum==9.0"}
    assert (status, set(place.installed)) == (0, expected | extra), output
    assert "sympy==1.0 is left out, since the installed torch requires sympy>=" in output


def test_a_stand_in_makes_way_for_a_fork_and_comes_back_if_that_fails(place):
    subprocess.run([place.python, "-m", "ninjaless", "provide", "sageattention==2.2.0"], check=True)
    project(place.folder / "fork", "sageattention==2.2.0", builds=False)
    status, output = place.install("./fork")
    assert (status, place.installed) == (1, {"sageattention==2.2.0": "ninjaless"}), output
    status, output = place.install(wheel(place.folder, "sageattention==2.2.0").name)
    assert (status, place.installed) == (0, {"sageattention==2.2.0": "pip"}), output
    assert not (place.site / "sageattention").exists()


def test_one_stand_in_serves_all_cuda_builds_and_a_commit_needs_a_version(place):
    status, output = place.install(listed="git+https://github.com/traveller59/spconv.git@abf0acf")
    assert (status, "tells no version" in output, "spconv==2.3.8" in output) == (2, True, True), output
    for _ in range(2):
        status, output = place.install(listed="spconv-cu118\nspconv-cu124==2.3.6")
        assert (status, set(place.installed)) == (0, {"spconv-cu118==2.3.6", "cumm-cu118==0.7.11"}), output


def test_conflicts_with_folders_and_installed_packages_are_told(place):
    for name in ("app", "copy"):
        project(place.folder / name, "app==2.0")
    project(place.folder / "torch", "torch==9.0")
    (place.folder / "pins.txt").write_text("app<2")
    for arguments, message in ((["./copy"], "app is asked for twice"), (["-c", "pins.txt"], "line 1 asks for app<2")):
        status, output = place.install("./app", *arguments)
        assert (status, message in output) == (2, True), output
    zipfile.ZipFile(wheel(place.folder, "old==1.0", "leaf<2")).extractall(place.site)
    wheel(place.index, "leaf==2.0")
    status, plan = place.install("leaf", "./torch", "--dry-run")
    assert all(each in plan for each in ("old requires leaf<2, and will get 2.0", f"torch stays at {TORCH}")), plan
    assert "torch==9.0" not in plan


def test_a_folder_may_stand_beside_hashes(place):
    digest = hashlib.sha256(wheel(place.index, "leaf==1.0").read_bytes()).hexdigest()
    project(place.folder / "app", "app==2.0", "leaf>=1")
    status, output = place.install("./app", listed=f"--require-hashes\nleaf==1.0 --hash=sha256:{digest}")
    assert (status, set(place.installed)) == (0, {"app==2.0", "leaf==1.0"}), output


def test_a_build_that_only_imports_torch_gets_its_tools_and_no_toolchain(place):
    wheel(place.index, "tool==2.0", code="NEW = 1")
    zipfile.ZipFile(wheel(place.folder, "tool==1.0", code="OLD = 1")).extractall(place.site)
    wheel(place.index, "torch==9.0")
    project(app := place.folder / "app", "app==2.0")
    (app / "pyproject.toml").write_text(PYPROJECT.replace("[]", '["torch==9.0", "tool>=2"]'))
    (app / "backend.py").write_text(f"from tool import NEW\n{BACKEND}")
    status, output = place.install("./app")
    assert (status, set(place.installed), "toolchains" in output) == (0, {"app==2.0", "tool==1.0"}, False), output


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
    source_distribution(place.index, "renamed==3.0", f"import setuptools, torch\n{setup}")
    status, output = place.install("--dry-run", listed="renamed")
    assert (status, "cannot resolve" in output) == (1, True), output


@pytest.mark.installs
def test_an_environment_may_have_uv_and_no_pip(tmp_path):
    place, uv = Place(tmp_path, hidden=["pip"]), shutil.which("uv", path=sysconfig.get_path("scripts"))
    wheel(place.index, "leaf==1.0", "flash-attn")
    project(place.folder / "app", "app==2.0", "leaf")
    status, output = place.install("./app", PATH=Path(uv).parent)
    assert (status, place.installed) == (
        0,
        {"flash-attn==2.8.3": "ninjaless", "app==2.0": "pip", "leaf==1.0": "pip"},
    ), output
