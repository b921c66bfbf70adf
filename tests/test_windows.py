"""What differs on Windows. Each test runs on every system, and `make test-windows` runs it under Wine."""

import errno
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ninjaless
from ninjaless import jit, quant
from ninjaless.compat import activation, catalog, installation
from ninjaless.diagnose import downloads, machine, toolchain
from ninjaless.runtime import cache
from ninjaless.runtime.nvidia import nvrtc_paths
from tests.processes import environment

TORCH = machine.Torch("2.9.0", "12.8", ["sm_89"], [["A card", "8.9"]], 17, 201703, [], "")


def quantized():
    quant.quantize(model := torch.nn.Sequential(torch.nn.Linear(128, 8)))
    return model


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr(installation, "site_packages", lambda: tmp_path)
    return tmp_path


@pytest.fixture
def project(tmp_path, needs_nvrtc, monkeypatch):
    """Outside any one code page. Other systems spell the names in memory as Windows does."""
    monkeypatch.setattr(nvrtc_paths, "CODE_PAGE", nvrtc_paths.CODE_PAGE or "utf-8")
    (folder := tmp_path / "Łódź 日本").mkdir()
    (folder / "größe.cuh").write_text("#pragma once\nconstexpr int size = 3;\n")
    return folder


def test_sources_and_headers_in_any_script(project):
    source = '#include "größe.cuh"\n#include <größe.cuh>\n__global__ void k(int* x) { *x = size; }'
    (project / "核.cu").write_text(source, "utf-8")
    assert repr(jit.cuda(project / "核.cu").k) == "<kernel k(x)>"
    (project / "größe.cuh").write_text("\nconstexpr int size = nope;\n")
    with pytest.raises(jit.CompileError, match=re.escape(f"{project.as_posix()}/größe.cuh(2): error")):
        jit.cuda(project / "核.cu")


def test_headers_that_nvrtc_opens_itself(project):
    (project / "first.h").write_text("constexpr int first = 1;")
    (project / "named.h").write_text("constexpr int named = 2;")
    source = '#define NAME "named.h"\n#include NAME\n__global__ void k(int* x) { *x = first + named; }'
    module = jit.cuda(source, include_paths=[project], options=[f"--pre-include={project / 'first.h'}"])
    assert repr(module.k) == "<kernel k(x)>"


def test_a_folder_that_nvrtc_cannot_spell_is_named(project, monkeypatch):
    monkeypatch.setattr(nvrtc_paths, "CODE_PAGE", "cp1252")
    monkeypatch.setattr(nvrtc_paths, "short_name", str)
    with pytest.raises(jit.CompileError, match=r"NVRTC cannot read .*Łódź 日本.* to an ASCII path"):
        jit.cuda('#define NAME "absent.h"\n#include NAME\n', include_paths=[project])


def test_nothing_that_stays_is_drafted_in_a_private_folder(site, monkeypatch):
    """On Windows, a file keeps that folder's access list when it is moved."""
    modes, make = [], os.mkdir
    monkeypatch.setattr(os, "mkdir", lambda path, mode=0o777: (modes.append(mode), make(path, mode)))
    monkeypatch.setattr(Path, "mkdir", lambda path, mode=0o777, **_: path.is_dir() or os.makedirs(path, mode))
    installation.provide([catalog.resolve("natten==0.17.4")])
    quant.save(quantized(), site / "checkpoint")
    assert set(modes) == {0o777}


def test_an_unwritable_folder_is_refused_at_once(site, monkeypatch):
    """As on Windows, `os.access` sees nothing wrong."""
    model, attempts = quantized(), []

    def refuse(path, *_, **__):
        if not os.path.isdir(path):
            attempts.append(path)
            raise PermissionError(errno.EACCES, "Access is denied", str(path))

    monkeypatch.setenv(cache.VARIABLE, str(site))
    (site / "kernels").mkdir()
    served = activation.prepare(natten := [catalog.resolve("natten==0.17.4")])
    for owner in (os, Path):
        monkeypatch.setattr(owner, "mkdir", refuse)
    with pytest.raises(OSError, match=r"cannot change .*Access is denied.*virtual environment"):
        installation.provide(natten)
    with pytest.raises(OSError, match=f"cannot write .*{served.name}.*NINJALESS_CACHE"):
        activation.prepare(natten)
    with pytest.raises(PermissionError, match="Access is denied"):
        quant.save(model, site)
    assert not installation.undo(natten[0].package)
    assert cache.cached("key", lambda: b"built") == b"built"
    assert len(attempts) == 5


def test_a_checkpoint_can_replace_the_one_that_it_was_loaded_from(tmp_path):
    """Windows replaces no file that is still mapped."""
    quant.save(original := quantized(), tmp_path)
    quant.load(loaded := torch.nn.Sequential(torch.nn.Linear(128, 8, device="meta")), tmp_path)
    quant.save(other := quantized(), tmp_path)
    quant.load(again := quantized(), tmp_path)
    x = torch.ones(128)
    assert (torch.equal(loaded(x), original(x)), torch.equal(again(x), other(x))) == (True, True)


def test_a_checkpoint_that_is_held_open_stays_whole(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EACCES, "Access is denied")

    quant.save(quantized(), tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    if sys.platform != "win32":
        monkeypatch.setattr(Path, "replace", refuse)
    with (tmp_path / "model.safetensors").open("rb"), pytest.raises(PermissionError, match=r"nothing was saved.*free"):
        quant.save(quantized(), tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_report_survives_a_path_outside_the_code_page():
    code = "from ninjaless.cli import app, main, output; app.command('say')(lambda: output.out.print('Łódź')); main()"
    settings = environment(PYTHONIOENCODING="cp1252")
    assert subprocess.check_output([sys.executable, "-c", code, "say"], env=settings).strip() == b"?\xf3d?"


def plan(tmp_path, monkeypatch, toolset, cuda):
    monkeypatch.setattr(toolchain, "IS_WINDOWS", True)
    monkeypatch.setattr(
        toolchain.shutil, "which", lambda _: rf"C:\VC\Tools\MSVC\{toolset}.35207\bin\Hostx64\x64\cl.exe"
    )
    return toolchain.Toolchain(TORCH._replace(cuda=cuda), tmp_path)


def test_build_points_msvc_at_condas_libraries(tmp_path, monkeypatch):
    monkeypatch.setenv("LIB", "the SDK's")
    variables = plan(tmp_path, monkeypatch, "14.44", "12.8").variables
    home = Path(variables["CUDA_HOME"])
    assert variables["LIB"].split(os.pathsep) == [str(home / "lib"), "the SDK's"]
    assert (home.name, variables["INCLUDE"].split(os.pathsep)[0]) == ("Library", str(home / "include"))


@pytest.mark.parametrize(
    ("toolset", "too_old", "first", "older"), [("14.50", "13.0", "13.2", "14.44"), ("14.40", "12.1", "12.4", "14.39")]
)
def test_build_refuses_an_msvc_that_nvcc_would(toolset, too_old, first, older, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=f"MSVC {toolset} needs CUDA {first} or later.*-vcvars_ver={older}"):
        plan(tmp_path, monkeypatch, toolset, too_old)
    assert plan(tmp_path, monkeypatch, toolset, first).settings["DISTUTILS_USE_SDK"] == "1"


def test_the_conda_solver_runs_in_a_python_that_ignores_pythonpath(tmp_path, monkeypatch):
    (solver := downloads.conda_solver(tmp_path).folder).mkdir()
    (solver / ".complete").touch()
    (solver / "rattler.py").write_text(
        "import os, types\n"
        "Gateway, VirtualPackage = dict, types.SimpleNamespace(detect=list)\n"
        "async def solve(channels, specs, **_): return specs\n"
        "async def install(specs, prefix, cache_dir, **_):\n"
        "    for folder in (cache_dir, os.path.join(prefix, *specs)): os.makedirs(folder)\n"
    )
    run = subprocess.run
    monkeypatch.setattr(
        subprocess, "run", lambda command, **options: run([sys.executable, "-I", *command[1:]], **options)
    )
    (download := downloads.Download("conda-forge", ("nvcc",), 1, tmp_path)).fetch()
    assert sorted(os.listdir(download.folder)) == [".complete", "nvcc"]


def test_no_op_needs_torchs_flash_attention():
    """Its Windows builds have none. Benchmarks skip a peer that fails."""
    source = Path(ninjaless.__file__).parent
    texts = {path: path.read_text("utf-8") for path in source.rglob("*.py") if path.parent.name != "bench"}
    pattern = r"aten\._\w*flash_attention|torch\._\w*flash_attention|\.FLASH_ATTENTION|attention\.varlen"
    assert len(texts) > 100
    assert not [path for path, text in texts.items() if re.search(pattern, text)]
