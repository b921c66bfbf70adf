"""`enable`, `ninjaless run` and `ninjaless provide`."""

import importlib.metadata
import os
import signal
import subprocess
import sys
import textwrap
import venv
from pathlib import Path

import pytest

from ninjaless.compat import catalog, files, installation
from tests.processes import ROOT, environment, run_python

REAL_NATTEN = {
    "natten/__init__.py": "__version__ = 'real'",
    "natten-0.21.7.dist-info/METADATA": "Metadata-Version: 2.1\nName: natten\nVersion: 0.21.7\n",
}
FASTVIDEO = {
    "fastvideo_kernel/__init__.py": "from .ops import sliding_tile_attention, video_sparse_attn",
    "fastvideo_kernel/ops.py": "def sliding_tile_attention(): pass\ndef video_sparse_attn(): pass",
    "fastvideo_kernel-0.3.2.dist-info/METADATA": "Metadata-Version: 2.1\nName: fastvideo-kernel\nVersion: 0.3.2\n",
}
VERSIONS = "import importlib.metadata, natten; print(natten.__version__, importlib.metadata.version('natten'))"
OWNERS = (
    "import fastvideo_kernel as f; "
    "print(*(x.__module__ for x in (f.sliding_tile_attention, f.ops.sliding_tile_attention, f.video_sparse_attn)))"
)
PATCHED = "ninjaless.compat.fastvideo_kernel ninjaless.compat.fastvideo_kernel fastvideo_kernel.ops"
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


def test_enable_shadows_a_real_package_here_and_in_children(enable, tmp_path):
    files.write(tmp_path, REAL_NATTEN)
    sys.path.insert(0, str(tmp_path))
    enable("natten==0.17.4+torch250cu124")
    import natten

    enable("natten==0.17.4+torch250cu124")
    assert natten.__version__ == importlib.metadata.version("natten") == "0.17.4+torch250cu124"
    assert run_python(VERSIONS) == "0.17.4+torch250cu124 0.17.4+torch250cu124"
    with pytest.raises(RuntimeError, match="another natten is already imported"):
        enable("natten==0.21.7")


@pytest.mark.parametrize("already_imported", [False, True])
def test_enable_patches(enable, tmp_path, capsys, already_imported):
    files.write(tmp_path, FASTVIDEO)
    sys.path.insert(0, str(tmp_path))
    if already_imported:
        importlib.import_module("fastvideo_kernel")
    enable("fastvideo-kernel")
    exec(OWNERS, {})
    assert capsys.readouterr().out.strip() == PATCHED


def test_run_patches_and_keeps_the_users_sitecustomize(tmp_path):
    files.write(tmp_path, FASTVIDEO | {"sitecustomize.py": "print('theirs')"})
    result = run("fastvideo_kernel", sys.executable, "-c", OWNERS, **with_path(tmp_path))
    assert result.stdout.splitlines()[-2:] == ["theirs", PATCHED], result.stderr


def test_run_passes_on_arguments_and_the_exit_code():
    result = run(
        "st_attn", sys.executable, "-c", "import sys; print(sys.argv[1:]); sys.exit(7)", "--as", "a b", "--help"
    )
    assert (result.returncode, result.stdout.strip()) == (7, "['--as', 'a b', '--help']")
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
    result = run("natten==0.17.4", *torchrun, tmp_path / "train.py")
    assert result.stdout.count("0.17.4") == 2, result.stderr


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
    builder.create(tmp_path / "an environment")
    python = builder.ensure_directories(tmp_path / "an environment").env_exe
    site = Path(call(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").stdout.strip())
    (site / "_outer.pth").write_text("\n".join([str(ROOT / "src"), *filter(None, sys.path)]))
    return python, site


def test_provide_satisfies_pip_and_undo_leaves_no_trace(sandbox):
    python, site = sandbox
    files.write(site, FASTVIDEO)
    before = set(site.iterdir())
    assert call(python, "-m", "ninjaless", "provide", "natten==0.21.7").returncode == 0
    result = call(python, "-m", "ninjaless", "provide", "natten==0.17.4+torch250cu124", "fastvideo-kernel")
    assert "uv sync --inexact" in result.stdout
    assert "git or URL requirement" in result.stdout
    for requirement in ("natten==0.17.4", "natten==0.17.4+torch250cu124"):
        assert "already satisfied" in call(python, "-m", "pip", "install", "--no-index", requirement).stdout
    # -I ignores PYTHONPATH, as an embedded Python does.
    printed = call(python, "-I", "-c", f"{VERSIONS}; {OWNERS}").stdout.splitlines()
    assert printed == ["0.17.4+torch250cu124 0.17.4+torch250cu124", PATCHED]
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
