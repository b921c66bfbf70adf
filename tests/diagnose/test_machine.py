"""`doctor` and `build`, on machines made of small scripts."""

import json
import os
import signal
import sys

import pytest
from typer.testing import CliRunner

from ninjaless import repairs
from ninjaless.cli import app
from ninjaless.compat import installation, patching
from ninjaless.diagnose import doctor, machine, toolchain
from ninjaless.diagnose.downloads import Download

TORCH = machine.Torch("2.14.1", "13.0", ["sm_80", "sm_90"], [["A card", "8.9"]], 20, 202002, [], "/nowhere")


@pytest.fixture
def tool(tmp_path, monkeypatch):
    """Puts a script on a PATH that has nothing else."""
    if sys.platform != "linux":
        pytest.skip("the tools here are shell scripts, for Linux's plan")
    (tmp_path / "bin").mkdir()
    for name in ("CC", "CXX", "CUDA_HOME", "CUDA_PATH", "TORCH_CUDA_ARCH_LIST", "MAX_JOBS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("NINJALESS_CACHE", str(tmp_path / "the cache"))
    monkeypatch.setattr(machine.glob, "glob", lambda _: [])
    monkeypatch.setattr(machine, "torch", lambda: TORCH)
    monkeypatch.setattr(doctor, "_ops", lambda _: iter(()))
    monkeypatch.setattr(toolchain, "_glibc", lambda: (2, 36))

    def write(name, script):
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    return write


def gcc(tool, major, suffix=""):
    for name in ("gcc", "g++", "c++"):
        tool(name + suffix, f"echo '#define __GNUC__ {major}'")


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def problems(*arguments):
    result = invoke("doctor", "--json", *arguments)
    broken = [
        check["code"] or check["detail"] for check in json.loads(result.output)["checks"] if check["status"] == "broken"
    ]
    assert result.exit_code == bool(broken)
    return broken


def test_doctor_on_this_machine_starts_with_the_ops_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("NINJALESS_CACHE", str(tmp_path / "cache"))
    checks = json.loads(invoke("doctor", "--json").output)["checks"]
    assert checks[0]["name"] == "attention, small windows"
    assert not [check for check in checks if "the check failed" in check["detail"]]
    assert not (tmp_path / "cache").exists()


def test_a_bare_machine(tool):
    assert problems() == [
        "cuda-toolkit-not-found",
        "host-compiler-missing",
        "python-dev-files-missing",
        "ninja-missing",
    ]


def test_doctor_offers_the_triton_spec_until_it_is_there(tool, monkeypatch):
    pytest.importorskip("triton")
    (check,) = doctor._triton(TORCH)
    assert "without a C compiler and Python.h, torch.compile" in check.detail
    assert check.fix.endswith("ninjaless provide triton")
    monkeypatch.setattr(sys, "meta_path", [patching._Finder("triton", None), *sys.meta_path])
    assert [each.status for each in doctor._triton(TORCH)] == [doctor.OK]


def test_a_sound_machine_and_each_way_to_break_it(tool, tmp_path, monkeypatch):
    (tmp_path / "Python.h").touch()
    torch = TORCH._replace(python_include=str(tmp_path))
    monkeypatch.setattr(machine, "torch", lambda: torch)
    gcc(tool, 12)
    tool("ninja", "echo 1.11.1")
    tool("nvidia-smi", "echo 580.65.06")
    tool("nvcc", "echo 'release 13.0, compute_75 compute_89'")
    assert problems() == []
    torch = torch._replace(gpus=[["A new card", "12.0"]])
    assert problems() == ["no-kernel-image", "arch-too-new-for-nvcc"]
    torch = torch._replace(gpus=TORCH.gpus)
    tool("nvidia-smi", "echo 535.54.03")
    tool(
        "nvcc",
        'case "$1" in --*) echo "release 12.1 compute_89";; *) echo "error: unsupported GNU version!"; exit 1;; esac',
    )
    assert problems() == ["535.54.03 is too old for torch's CUDA 13.0", "cuda-torch-mismatch", "host-compiler-too-new"]


def test_a_check_that_hangs_or_crashes_is_a_finding(tool, monkeypatch):
    monkeypatch.setattr(machine, "PATIENCE_SECONDS", 0.3)
    tool("ninja", "/bin/sleep 100")
    tool("nvidia-smi", "printf '\\033[2Jgone' >&2; kill -SEGV $$")
    found = problems()
    assert "the check failed: ninja did not answer within 0.3 s" in found
    assert "the check failed: nvidia-smi ended with status -11: [2Jgone" in found


def test_doctor_keeps_secrets(tool):
    tool("nvidia-smi", f"echo {'x' * 280} https://ann:hunter2hunter2@example.org >&2; exit 1")
    tool("ninja", "echo 1.11 --token hunter2")
    report = invoke("doctor").output
    assert ("https://example" in report, "--token REMOVED" in report, "hunter" in report) == (True, True, False)


def test_a_cache_that_path_cannot_hold(tool, tmp_path, monkeypatch):
    monkeypatch.setenv("NINJALESS_CACHE", str(tmp_path / "a:b"))
    result = invoke("build", "--dry-run", "true")
    assert (result.exit_code, "set NINJALESS_CACHE to a folder without one" in result.output) == (1, True)


def test_a_terminated_build_ends_its_command(tool, tmp_path, monkeypatch):
    gcc(tool, 12)
    monkeypatch.setattr(toolchain.Toolchain, "fetch", lambda _: None)
    trap = f"trap 'echo ended > \"{tmp_path}/mark\"; exit' TERM"
    # More than a pipe holds, so that the signal comes once its output is being read.
    tool("make", f"{trap}; printf '%200000s'; kill $PPID; while :; do /bin/sleep 0.05; done")
    assert invoke("build", "make").exit_code == 128 + signal.SIGTERM
    assert (tmp_path / "mark").read_text() == "ended\n"


def test_a_torch_that_crashes(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("import os; os.abort()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert any(problem.startswith("it does not import") for problem in problems())
    assert "install torch first" in invoke("build", "--dry-run", "true").output


def test_empty_submodules(tool, tmp_path):
    (tmp_path / "third party" / "cutlass").mkdir(parents=True)
    (tmp_path / ".gitmodules").write_text('[submodule "a"]\n\tpath = third party/cutlass\n', newline="\r\n")
    assert "submodule-missing" in problems(tmp_path)
    (tmp_path / "third party" / "cutlass" / "README").touch()
    assert "submodule-missing" not in problems(tmp_path)


@pytest.mark.parametrize(
    ("cuda", "system_gcc", "glibc", "toolkit", "fetches_gcc"),
    [
        ("13.0", 12, (2, 36), "cuda-toolkit[", False),
        ("13.0", 10, (2, 31), "cuda-toolkit[", True),
        ("12.8", 14, (2, 39), "cuda-version 12.8.*", False),
        ("12.4", 14, (2, 39), "cuda-version 12.4.*", True),
        ("12.8", 14, (2, 41), "cuda-version 12.8.*", True),
    ],
)
def test_the_plan(cuda, system_gcc, glibc, toolkit, fetches_gcc, tool, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "torch", lambda: TORCH._replace(cuda=cuda))
    monkeypatch.setattr(machine, "memory", lambda: 7 * 2**30)
    monkeypatch.setattr(toolchain, "_glibc", lambda: glibc)
    gcc(tool, system_gcc)
    plan = invoke("build", "--dry-run", "pip", "install", "-v", ".").output
    assert (f"to download: {toolkit}" in plan, "to download: gxx_linux" in plan) == (True, fetches_gcc)
    assert {"  TORCH_CUDA_ARCH_LIST=8.9", "  MAX_JOBS=1"} <= set(plan.splitlines())
    assert not (tmp_path / "the cache").exists()


def test_another_installed_gcc_is_preferred_to_a_download(tool, tmp_path):
    gcc(tool, 10)
    gcc(tool, 12, "-12")
    assert f"  CC={tmp_path}/bin/gcc-12" in invoke("build", "--dry-run", "true").output.splitlines()


def test_what_cannot_be_fetched_is_named(tool, monkeypatch):
    monkeypatch.setattr(machine, "torch", lambda: TORCH._replace(cuda="11.8"))
    assert "CUDA 12 or later" in invoke("build", "true").output
    monkeypatch.setattr(toolchain, "IS_WINDOWS", True)
    result = invoke("build", "true")
    assert (result.exit_code, "x64 Native Tools Command Prompt" in result.output) == (1, True)


def test_a_failed_build_keeps_its_status_and_log_and_is_explained(tool, tmp_path, monkeypatch):
    monkeypatch.setattr(toolchain.Toolchain, "fetch", lambda _: None)
    tool("make", 'echo "$1 $MAX_JOBS"; echo "k.cu:1:10: fatal error: cute/tensor.hpp: No such file" >&2; exit 7')
    monkeypatch.setenv("MAX_JOBS", "3")
    result = invoke("build", "make", "--dry-run")
    assert (result.exit_code, "git submodule update" in result.output) == (7, True)
    (log,) = (tmp_path / "the cache" / "builds").iterdir()
    assert log.read_text().startswith("--dry-run 3\n")


def test_submodules_and_repairs_are_printed_though_the_command_hides_them(tool, tmp_path, monkeypatch):
    monkeypatch.setattr(toolchain.Toolchain, "fetch", lambda _: None)
    (tmp_path / ".gitmodules").write_text("path = glm")
    setup = (
        "import os, ninjaless.repairs.settings as s; s.Settings.loads(os.environ['_NINJALESS_BUILD']).say('repair: é')"
    )
    tool("make", f'for _ in 1 2; do "{sys.executable}" -c "{setup}" 2>/dev/null; done; echo compiled; exit 1')
    output = invoke("build", "make", "-C", tmp_path).output
    assert output.index(f"the submodule {tmp_path}/glm is empty") < output.index("compiled\n")
    assert (output.count("ninjaless: repair: é\n"), "--no-repairs" in output) == (1, True)


def test_keeping_a_toolchain_and_undoing_that(tool, tmp_path, monkeypatch):
    (site := tmp_path / "site").mkdir()
    monkeypatch.setattr(toolchain.Toolchain, "fetch", lambda _: None)
    monkeypatch.setattr(installation, "site_packages", lambda: site)
    monkeypatch.setenv("NINJALESS_CACHE", str(tmp_path / 'Zoë\'s "cache"\n'))
    monkeypatch.setattr(repairs, "start", (started := []).append)
    assert (invoke("build", "--keep", "--dry-run").exit_code, list(site.iterdir())) == (0, [])
    assert invoke("build", "--keep", "--no-repairs").exit_code == 0
    _, line = (site / "ninjaless_toolchain.pth").read_text("ascii").splitlines()
    exec(line)
    kept = json.loads(*started)
    assert kept["variables"]["CUDA_HOME"].startswith(os.environ["NINJALESS_CACHE"])
    assert (kept["repairs"], "TORCH_CUDA_ARCH_LIST" in kept["variables"]) == (False, False)
    assert (invoke("build", "--undo", "true").exit_code, invoke("build").exit_code) == (2, 2)
    assert ("Removed" in invoke("build", "--undo").output, list(site.iterdir())) == (True, [])
    assert invoke("build", "--undo").output == "No toolchain was kept here.\n"


def test_an_interrupted_download_leaves_nothing_broken(tmp_path, monkeypatch):
    download, attempts = Download("PyPI", ("something",), 1, tmp_path), []

    def install(self):
        self.folder.mkdir()
        attempts.append(os.listdir(self.folder))
        if len(attempts) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(Download, "_install", install)
    with pytest.raises(KeyboardInterrupt):
        download.fetch()
    assert not download.folder.exists()
    (download.folder / "left by a killed process").mkdir(parents=True)
    download.fetch()
    download.fetch()
    assert (attempts, download.is_complete) == ([[], []], True)
