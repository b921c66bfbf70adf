"""The package as a stranger gets it."""

import email
import subprocess
import sys
import textwrap
import venv
import zipfile

import pytest
from packaging.requirements import Requirement

from tests.processes import ROOT, environment

USER_PROGRAM = """
    import torch, natten, torchsparse
    from ninjaless import quant

    natten.NeighborhoodAttention2D(16, 2, 3)(torch.randn(1, 8, 8, 16)).sum().backward()
    x = torchsparse.SparseTensor(torch.randn(27, 4), torch.ones(1, 3, 3, 3).nonzero().int())
    torchsparse.nn.Conv3d(4, 4, 3)(x).feats.sum().backward()
    quant.quantize(saved := torch.nn.Linear(256, 8))
    quant.save(saved, "a checkpoint")
    quant.load(loaded := torch.nn.Linear(256, 8, device="meta"), "a checkpoint")
    print(torch.equal(saved(torch.eye(256)), loaded(torch.eye(256))), "site-packages" in quant.__file__)
"""


def call(*command, cwd=ROOT):
    result = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment(PYTHONPATH=None), capture_output=True, text=True, timeout=1800
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution, so that one is tested too."""
    pytest.importorskip("build")
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder := tmp_path_factory.mktemp("dist"))
    return next(folder.glob("*.whl"))


def test_the_wheel_is_pure_and_whole_and_leaves_torch_alone(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        metadata = email.message_from_bytes(archive.read(next(name for name in names if name.endswith("/METADATA"))))
    sources = [path for path in (ROOT / "src" / "ninjaless").rglob("*.*") if "__pycache__" not in path.parts]
    assert wheel.name.endswith("-py3-none-any.whl")
    assert {name for name in names if ".dist-info/" not in name} == {
        path.relative_to(ROOT / "src").as_posix() for path in sources
    }
    assert {path.suffix for path in sources} == {".py", ".cu", ".cuh", ".h", ".typed"}
    assert any(name.endswith("/licenses/LICENSE") for name in names)
    always = [Requirement(line) for line in metadata.get_all("Requires-Dist") if "extra ==" not in line]
    assert [str(each) for each in always if "torch" in each.name or "triton" in each.name] == ["torch"]


@pytest.mark.parametrize(
    ("platform", "python", "launches"), [("windows", "3.10", True), ("windows", "3.13", True), ("macos", "3.12", False)]
)
def test_all_that_it_needs_comes_as_wheels_elsewhere(platform, python, launches):
    pytest.importorskip("uv")
    target = "--python-platform", platform, "--python-version", python, "--only-binary", ":all:"
    pins = call(sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", "--extra", "slang", *target)
    names = {line.partition("==")[0] for line in pins.splitlines()}
    assert {"torch", "safetensors"} <= names
    assert ("cuda-bindings" in names, "slangtorch" in names, "triton" in names) == (launches, launches, False)


@pytest.mark.installs
@pytest.mark.parametrize(
    ("torch", "source"),
    [("torch==2.4.*", "wheel"), ("torch==2.7.*", "git"), ("torch==2.13.0", "git"), ("torch", "wheel")],
)
def test_in_a_fresh_environment(torch, source, wheel, tmp_path):
    venv.create(home := tmp_path / "an environment", with_pip=True)
    python = home / ("Scripts" if sys.platform == "win32" else "bin") / "python"
    call(python, "-m", "pip", "install", torch)
    before = set(call(python, "-m", "pip", "freeze").splitlines())
    call(python, "-m", "pip", "install", wheel if source == "wheel" else f"git+{ROOT.as_uri()}")
    assert before <= set(call(python, "-m", "pip", "freeze").splitlines())

    def ninjaless(*arguments):
        return call(python.with_name("ninjaless"), *arguments, cwd=tmp_path)

    assert "sparse convolution" in ninjaless("demo")
    stand_ins = "--as", "natten==0.17.4", "--as", "torchsparse==2.1.0"
    assert ninjaless("run", *stand_ins, python, "-c", textwrap.dedent(USER_PROGRAM)).split() == ["True", "True"]
    assert "cuda-torch-mismatch" in ninjaless("explain", ROOT / "tests/data/builds/cuda-torch-mismatch--12.log")
