"""`enable`, `ninjaless run` and `ninjaless provide`."""

import importlib.metadata
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ninjaless.cli import main, signals
from ninjaless.compat import catalog, files, installation
from tests.compat.packages import FASTVIDEO, KERNELS, REAL_NATTEN
from tests.processes import ROOT, environment, run_python

VERSIONS = "import importlib.metadata, natten; print(natten.__version__, importlib.metadata.version('natten'))"
HUB = "import kernels; print(kernels.get_kernel('shi-labs/natten', version=1).__version__)"
OWNERS = (
    "import fastvideo_kernel as f; "
    "print(*(x.__module__ for x in (f.sliding_tile_attention, f.ops.sliding_tile_attention, f.moba_attn_varlen)))"
)
PATCHED = "ninjaless.compat.fastvideo_kernel.calls ninjaless.compat.fastvideo_kernel.calls fastvideo_kernel"
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


def call(*command, **changes):
    return subprocess.run(
        list(map(str, command)), env=environment(**changes), capture_output=True, text=True, timeout=300
    )


def run(spec, *command, **changes):
    return call(sys.executable, "-m", "ninjaless", "run", "--as", spec, *command, **changes)


def with_path(folder):
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def test_installing_ninjaless_shadows_nothing():
    assert run_python("import importlib.util, ninjaless.compat; print(importlib.util.find_spec('st_attn'))") == "None"


def test_enable_shadows_a_real_package_here_and_in_children(enable, tmp_path, monkeypatch):
    monkeypatch.setenv("NINJALESS_CACHE", str(tmp_path / f"a{os.pathsep}b"))  # which PYTHONPATH cannot hold
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    files.write(tmp_path, REAL_NATTEN | KERNELS)
    monkeypatch.setenv("PYTHONPATH", with_path(tmp_path)["PYTHONPATH"])
    sys.path.insert(0, str(tmp_path))
    enable("natten==0.17.4+torch250cu124")
    import natten

    enable("natten==0.17.4+torch250cu124")
    assert natten.__version__ == importlib.metadata.version("natten") == "0.17.4+torch250cu124"
    assert run_python(f"{HUB}; {VERSIONS}").split() == ["0.21.7", "0.17.4+torch250cu124", "0.17.4+torch250cu124"]
    with pytest.raises(RuntimeError, match="another natten is already imported"):
        enable("natten==0.21.7")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / f"a{os.pathsep}b"))
    with pytest.raises(ValueError, match="set NINJALESS_CACHE to a folder without one"):
        enable("st_attn")


@pytest.mark.parametrize("already_imported", [False, True])
def test_enable_patches(enable, tmp_path, capsys, monkeypatch, already_imported):
    monkeypatch.setenv("CC", "cc" * already_imported)
    files.write(tmp_path, FASTVIDEO)
    sys.path.insert(0, str(tmp_path))
    if already_imported:
        importlib.import_module("fastvideo_kernel")
    enable("fastvideo-kernel")
    exec(OWNERS, {})
    assert capsys.readouterr().out.strip() == PATCHED


@posix_only
def test_run_takes_its_own_python_and_keeps_the_users_sitecustomize(tmp_path):
    name = Path(sys.executable).name
    files.write(tmp_path, KERNELS | {"sitecustomize.py": "print('theirs')", name: "#!/bin/sh\necho another"})
    (tmp_path / name).chmod(0o755)
    program = "import kernels, sys; print(kernels.has_kernel('shi-labs/natten'), sys.prefix)"
    result = run("natten==0.21.7", name, "-c", program, PATH=tmp_path, **with_path(tmp_path))
    assert result.stdout.splitlines()[-2:] == ["theirs", f"True {sys.prefix}"], result.stderr


def test_run_patches_and_passes_on_arguments_and_the_exit_code(tmp_path):
    files.write(tmp_path, FASTVIDEO)
    program, python = f"{OWNERS}; import sys; print(sys.argv[1:]); sys.exit(7)", Path(sys.executable)
    home = dict.fromkeys(("HOME", "USERPROFILE"), python.parent) | {"NINJALESS_CACHE": tmp_path / "cache"}
    arguments = f"~/{python.name}", "-c", program, "--as", "a b", "--help"
    result = run("fastvideo_kernel", *arguments, **home, **with_path(tmp_path))
    assert (result.returncode, result.stdout.splitlines()) == (7, [PATCHED, "['--as', 'a b', '--help']"])
    missing = run("st_attn", "no-such-program")
    assert (missing.returncode, "is no program on PATH" in missing.stderr) == (127, True)


@posix_only
def test_run_passes_on_signals():
    program = "import time; print('ready', flush=True); time.sleep(60)"
    command = [sys.executable, "-m", "ninjaless", "run", "--as", "st_attn", sys.executable, "-c", program]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        process.terminate()
        assert process.wait(30) == -signal.SIGTERM


def test_run_reaches_torchrun_and_data_loader_workers(tmp_path):
    program = """
        import torch

        def version(_):
            import natten
            return natten.__version__

        if __name__ == "__main__":
            print(*torch.utils.data.DataLoader([0], collate_fn=version, num_workers=1, multiprocessing_context="spawn"))
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(program))
    torchrun = (
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    )
    # torch's Windows builds lack the libuv that torchrun needs.
    launcher, ranks = ([sys.executable], 1) if sys.platform == "win32" else (torchrun, 2)
    result = run("natten==0.17.4", *launcher, tmp_path / "train.py")
    assert result.stdout.count("0.17.4") == ranks, result.stderr


def test_transformers_dinat_learns(device):
    if pytest.importorskip("transformers").__version__ != "4.53.3":
        pytest.skip("DiNAT is broken in later releases of transformers")
    result = run("natten==0.17.4", sys.executable, ROOT / "examples" / "dinat.py", "--device", device)
    assert result.returncode == 0, result.stderr
    figures = dict(line.rsplit(": ", 1) for line in result.stdout.splitlines())
    assert float(figures["largest difference from the CPU"]) < 1e-4
    assert float(figures["accuracy on new images"]) > 0.9


@pytest.fixture
def sandbox(tmp_path):
    """A virtual environment of its own, that can import all that this one can."""
    builder = venv.EnvBuilder()
    builder.create(folder := tmp_path / "an environment")
    python = builder.ensure_directories(folder).env_exe
    site = next(folder.rglob("site-packages"))
    outer = [str(ROOT / "src"), *filter(None, sys.path)]
    (site / "_outer.pth").write_text(f"import sys; sys.path += {outer!a}")  # Windows reads it in a legacy code page
    return python, site


def test_provide_satisfies_pip_and_undo_leaves_no_trace(sandbox):
    python, site = sandbox
    files.write(site, FASTVIDEO | KERNELS)
    before = set(site.iterdir())
    assert call(python, "-m", "ninjaless", "provide", "natten==0.21.7").returncode == 0
    result = call(python, "-m", "ninjaless", "provide", "natten==0.17.4+torch250cu124", "fastvideo-kernel")
    assert "uv sync --inexact" in result.stdout
    assert "git or URL requirement" in result.stdout
    for requirement in ("natten==0.17.4", "natten==0.17.4+torch250cu124"):
        # pip prints the folder, which a Windows pipe may be unable to spell.
        answer = call(python, "-m", "pip", "install", "--no-index", requirement, PYTHONIOENCODING="ascii:replace")
        assert "already satisfied" in answer.stdout
    # -I ignores PYTHONPATH, as an embedded Python does.
    printed = call(python, "-I", "-c", f"{HUB}; {VERSIONS}; {OWNERS}").stdout.splitlines()
    assert printed == ["0.21.7", "0.17.4+torch250cu124 0.17.4+torch250cu124", PATCHED]
    assert call(python, "-m", "ninjaless", "provide", "--undo", "natten", "fastvideo-kernel").returncode == 0
    assert set(site.iterdir()) == before


def test_provide_never_touches_a_real_installation(sandbox):
    python, site = sandbox
    files.write(site, REAL_NATTEN)
    before = set(site.rglob("*"))
    refused = call(python, "-m", "ninjaless", "provide", "st_attn", "natten==0.17.4")
    assert (refused.returncode, "-m pip uninstall natten" in refused.stderr) == (2, True)
    assert "was not provided" in call(python, "-m", "ninjaless", "provide", "--undo", "natten").stdout
    assert set(site.rglob("*")) == before


def test_a_failed_provide_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(installation, "site_packages", lambda: tmp_path)
    installation.provide([catalog.resolve("natten==0.17.4")])
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    files.write(tmp_path, {"natten-0.21.7.dist-info/in the way": ""})
    with pytest.raises(OSError, match="cannot change"):
        installation.provide([catalog.resolve("natten==0.21.7")])
    assert {path: path.read_bytes() for path in before} == before


def listed(folder):
    return {
        path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file() or path.name.startswith(".")
    }


def test_concurrent_provides_take_turns(tmp_path, monkeypatch):
    monkeypatch.setattr(installation, "site_packages", lambda: tmp_path)
    files.write(tmp_path, {".ninjaless-k1ll3d_x/new/natten/__init__.py": ""})
    chosen = [catalog.resolve(f"natten=={release}") for release in catalog.NATTEN.releases[-8:]]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(installation.provide, [[each] for each in chosen]))
    assert listed(tmp_path) in [set(files.installed(each)) for each in chosen]


def test_pip_would_remove_all_that_is_provided():
    texts = files.installed(catalog.resolve("natten==0.21.7"))
    assert {line.split(",")[0] for line in texts["natten-0.21.7.dist-info/RECORD"].splitlines()} == set(texts)


@posix_only
def test_a_signal_lets_provide_finish(tmp_path, monkeypatch):
    write = files.write
    monkeypatch.setattr(installation, "site_packages", lambda: tmp_path)
    monkeypatch.setattr(files, "write", lambda *given: (write(*given), signal.raise_signal(signal.SIGTERM)))
    monkeypatch.setattr(sys, "argv", ["ninjaless", "provide", "st_attn"])
    with pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)), signals.unwinding():
        main()
    assert listed(tmp_path) == set(files.installed(catalog.resolve("st_attn")))
