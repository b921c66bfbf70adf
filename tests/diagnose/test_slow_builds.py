"""Real builds, which download toolchains and take minutes each: `make test-builds`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ninjaless.diagnose import machine
from ninjaless.diagnose.downloads import Download
from ninjaless.diagnose.explanation import explain_text
from ninjaless.diagnose.toolchain import Toolchain
from ninjaless.runtime import cache
from tests.processes import environment, run_python

pytestmark = [pytest.mark.builds, pytest.mark.skipif(sys.platform != "linux", reason="they use Linux's tools")]
TOOLCHAINS = cache.folder() / "toolchains"
CHECK = "import torch, doubling; print(doubling.doubled(torch.ones(2)).tolist())"


def pip(target, *what, prefix=(), **variables):
    command = [
        *prefix,
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-cache-dir",
        "--target",
        target,
        *what,
    ]
    result = subprocess.run(
        command, env=environment(**variables), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    return result.returncode, result.stdout


def assert_only_ninjaless_builds_it(tmp_path, code, **variables):
    source = shutil.copytree(Path(__file__).with_name("extension"), tmp_path / "source")
    status, log = pip(tmp_path / "site", "--no-build-isolation", source, TORCH_CUDA_ARCH_LIST="9.0", **variables)
    assert (status, explain_text(log).findings[0].code) == (1, code), log
    status, log = pip(tmp_path / "site", source, prefix=(sys.executable, "-m", "ninjaless", "build"), **variables)
    assert (status, explain_text(log).findings) == (0, []), log
    assert run_python(CHECK, PYTHONPATH=tmp_path / "site") == "[2.0, 2.0]"
    return log


def test_with_no_nvcc(tmp_path):
    assert_only_ninjaless_builds_it(tmp_path, "cuda-home-wrong", PATH="/usr/bin:/bin", CUDA_HOME=tmp_path / "nothing")


def test_where_the_only_compiler_is_gcc_10(tmp_path):
    old, toolchain = (
        Download("conda-forge", ("gxx_linux-64 10.*",), 800, TOOLCHAINS),
        Toolchain(machine.torch(), TOOLCHAINS),
    )
    old.fetch()
    toolchain.fetch()
    tools = tmp_path / "bin"
    tools.mkdir()
    for program in Path("/usr/bin").iterdir():
        if not any(name in program.name for name in ("gcc", "g++", "c++", "clang")):
            (tools / program.name).symlink_to(program)
    for name in ("gcc", "g++", "c++"):
        (tools / name).symlink_to(old.folder / "bin" / f"x86_64-conda-linux-gnu-{name}")
    working = {name: toolchain.variables[name] for name in ("CUDA_HOME", "CPATH")}
    path = os.pathsep.join([str(tools), toolchain.additions["PATH"]])
    log = assert_only_ninjaless_builds_it(tmp_path, "cxx-standard-too-low", PATH=path, CC="gcc", CXX="g++", **working)
    assert "gxx_linux-64 11" in log


def test_an_extension_from_pypi(tmp_path):
    status, log = pip(
        tmp_path,
        "torch-discounted-cumsum==1.1.0",
        prefix=(sys.executable, "-m", "ninjaless", "build"),
        PATH="/usr/bin:/bin",
    )
    assert status == 0, log
    code = """
        import torch, torch_discounted_cumsum_cuda, torch_discounted_cumsum
        print(torch_discounted_cumsum.discounted_cumsum_right(torch.ones(1, 3), 0.5).tolist())
    """
    assert run_python(code, PYTHONPATH=tmp_path) == "[[1.75, 1.5, 1.0]]"


def test_the_toolkit_for_cuda_12(tmp_path):
    toolchain = Toolchain(machine.torch()._replace(cuda="12.8"), TOOLCHAINS)
    toolchain.fetch()
    (tmp_path / "k.cu").write_text(
        "#include <thrust/complex.h>\n__global__ void k() {}\nvoid run() { k<<<1, 1>>>(); }\n"
    )
    settings = toolchain.settings
    for command in (
        [settings["CUDACXX"], "-ccbin", settings["CC"], "-arch=sm_120", "-Xcompiler", "-fPIC", "-c", "k.cu"],
        [settings["CXX"], "-shared", "k.o", f"-L{settings['CUDA_HOME']}/lib", "-lcudart", "-lcuda", "-o", "k.so"],
    ):
        subprocess.run(command, cwd=tmp_path, env=toolchain.variables, check=True)
    assert b"libcudart.so.12" in (tmp_path / "k.so").read_bytes()
