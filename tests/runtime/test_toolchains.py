"""Cards that are newer than their compilers, broken Tritons, and the places where NVRTC may be."""

import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import ninjaless
from ninjaless import jit, quant
from ninjaless.diagnose import doctor, machine, versions
from ninjaless.runtime import device, internals
from ninjaless.runtime.nvidia import nvrtc, nvrtc_library, triton_support
from tests.processes import run_python

CUDA_12_8 = nvrtc.Toolkit(None, (12, 8), (), (70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 120))
NEWEST_DRIVER = (99, 0)


@pytest.fixture
def card(monkeypatch):
    """Makes the CPU pass for a GPU, as far as the choice of a path goes."""

    def install(arch):
        driver = SimpleNamespace(cuda_version=lambda: NEWEST_DRIVER)
        monkeypatch.setattr(ninjaless.runtime.nvidia, "driver", driver, raising=False)
        monkeypatch.setattr(device, "_launch_obstacle", lambda _: None)
        monkeypatch.setattr(device, "_gpu_of", lambda _: device.KNOWN_GPUS[120]._replace(arch=arch))
        for name in ("cuda_obstacle", "_triton_obstacle"):
            monkeypatch.setattr(device, name, getattr(device, name).__wrapped__)

    return install


@pytest.mark.parametrize(("gpu", "target"), [(86, 86), (87, 87), (101, 101), (103, 100), (107, 100), (121, 120)])
def test_nvrtc_compiles_for_the_nearest_target_that_the_card_runs(gpu, target):
    assert CUDA_12_8.arch_for(gpu) == target


@pytest.mark.parametrize(
    ("gpu", "wanted"), [(88, "CUDA 13.0 or"), (110, "CUDA 13.0 or"), (130, "newer"), (61, "older")]
)
def test_a_card_that_runs_none_of_nvrtcs_targets(gpu, wanted):
    with pytest.raises(RuntimeError, match=f"CUDA 12.8, cannot compile .* sm_{gpu}; install a torch .*{wanted}"):
        CUDA_12_8.arch_for(gpu)


@pytest.mark.parametrize(
    ("built", "capability", "is_served"),
    [
        ("sm_100", "10.3", True),
        ("sm_101", "10.3", False),
        ("sm_100a", "10.3", False),
        ("sm_100f", "10.3", True),
        ("sm_87", "8.9", False),
        ("sm_87", "8.7", True),
        ("sm_86", "8.9", True),
        ("sm_90", "12.0", False),
        ("compute_90", "12.0", True),
        ("compute_90a", "12.0", False),
    ],
)
def test_doctor_has_the_same_rule(built, capability, is_served):
    (check,) = doctor._gpus(machine.Torch("2.9.0", "12.8", [built], [["A card", capability]], 17, 201703, [], ""))
    assert check.code == (None if is_served else "no-kernel-image")


def test_the_first_toolkit_that_takes_gcc_16():
    assert [versions.newest_gcc((13, minor)) for minor in (3, 4)] == [15, 16]


def test_a_card_from_the_future_takes_the_torch_path(card, needs_nvrtc):
    pytest.importorskip("triton")
    card(990)
    quant.quantize(layer := torch.nn.Linear(256, 256).half())
    path, reason = ninjaless.which_path(layer, x := torch.ones(1, 256).half())
    assert path == "torch"
    assert re.fullmatch(r"Triton's ptxas, of CUDA [\d.]+, does not know .* sm_990; upgrade torch.*", reason)
    assert "cannot compile for this GPU, which is sm_990" in device.cuda_obstacle(x.device)
    assert layer(x).isfinite().all()


def test_a_target_that_nvrtc_lacks_is_refused_by_name(needs_nvrtc):
    with pytest.raises(ValueError, match=r"arch is 'sm_990', which NVRTC \d+\.\d lacks; give one of .*sm_90"):
        jit.cuda("__global__ void k() {}", arch="sm_990")


def test_a_blackwell_card_needs_a_driver_as_new_as_tritons_ptxas():
    pytest.importorskip("triton")
    major, _ = versions.release(internals.triton_ptxas(120)[1])
    assert triton_support.assembler_obstacle(120, (major, 0)) is None
    obstacle = triton_support.assembler_obstacle(120, (major - 1, 8))
    assert obstacle.endswith(f"for CUDA {major - 1}.8; update the driver to {versions.OLDEST_DRIVER[major]} or later")


def test_triton_takes_the_ptxas_that_the_remedy_names(tmp_path, monkeypatch):
    pytest.importorskip("triton", "3.5")
    monkeypatch.setenv("NINJALESS_CACHE", str(tmp_path))
    remedy = triton_support._newer_ptxas(110)
    assert '"nvidia-cuda-nvcc==13.0.*"' in remedy
    variable, path = re.search(r'set (\S+) to "(.*)"', remedy).groups()
    Path(path).parent.mkdir(parents=True)
    shutil.copy(internals.triton_ptxas(110)[0], path)
    monkeypatch.setenv(variable, path)
    assert internals.triton_ptxas(110)[0] == path


def test_a_failure_of_ptxas_prints_no_ptx(capsys):
    pytest.importorskip("triton", "3.5")
    from ninjaless.runtime.nvidia import triton_compiler
    from tests.runtime.test_launcher import planned

    launch = planned()
    with pytest.raises(Exception, match="no-such-flag") as caught:
        triton_compiler.compile_kernel(launch._replace(options={"ptx_options": "--no-such-flag"}), 80)
    assert (capsys.readouterr().out, len(str(caught.value).splitlines()) < 10) == ("", True)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"_C/stale.pyc": ""}, r"triton is only a left-over folder; delete it, and"),
        ({"__init__.py": "raise ImportError('DLL load failed')"}, r"not import \(ImportError: DLL load failed\)"),
        ({"__init__.py": "raise OSError('bad ELF\\nmore')"}, r"does not import \(OSError: bad ELF\)"),
        ({"__init__.py": "import setuptoolz"}, r"does not import \(ModuleNotFoundError.*setuptoolz"),
        ({"__init__.py": "__version__ = '3.2.0'"}, r"3\.3 or later and this is 3\.2\.0"),
        ({}, "Triton, which is not installed"),
    ],
)
def test_a_broken_triton_is_reported_as_what_it_is(files, message, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / "triton" / name).parent.mkdir(parents=True)
        (tmp_path / "triton" / name).write_text(text)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setitem(sys.modules, "triton", None)  # so that the real one, or none, comes back
    del sys.modules["triton"]
    assert re.search(message, triton_support.installed.__wrapped__().obstacle)


def test_ops_run_beside_a_left_over_triton():
    code = """
        import sys, types
        sys.modules["triton"] = types.ModuleType("triton")
        sys.modules["triton"].__path__ = ["site-packages/triton"]
        import torch, ninjaless
        from ninjaless.attention import neighborhood_attention
        from ninjaless.runtime import device
        device._launch_obstacle = lambda _: None
        q = torch.ones(1, 64, 2, 16, requires_grad=True)
        neighborhood_attention(q, q, q, 3).sum().backward()
        print(round(q.grad.mean().item(), 4), *ninjaless.which_path(neighborhood_attention, q, q, q, 3))
    """
    assert re.match(r"1\.0 torch kernels need Triton, and .* left-over folder", run_python(code))


@pytest.mark.parametrize(
    ("cuda", "platform", "file"),
    [
        ("12.8", "win32", "site/torch/lib/nvrtc64_120_0.dll"),
        ("11.8", "win32", "site/torch/lib/nvrtc64_112_0.dll"),
        (None, "win32", "site/nvidia/cu13/bin/x86_64/nvrtc64_130_0.dll"),
        (None, "win32", "site/nvidia/cuda_nvrtc/bin/nvrtc64_120_0.dll"),
        ("12.8", "win32", "conda/Library/bin/nvrtc64_120_0.dll"),
        ("13.0", "win32", "toolkit/bin/x64/nvrtc64_130_0.dll"),
        ("12.8", "win32", "on path/nvrtc64_120_0.dll"),
        ("13.0", "linux", "site/nvidia/cu13/lib/libnvrtc.so.13"),
        ("11.8", "linux", "site/nvidia/cuda_nvrtc/lib/libnvrtc.so.11.2"),
        (None, "linux", "site/nvidia/cuda_nvrtc/lib/libnvrtc.so.12"),
    ],
)
def test_nvrtc_is_found(cuda, platform, file, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "site/torch/__init__.py"))
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "conda"))
    monkeypatch.setenv("CUDA_PATH", str(tmp_path / "toolkit"))
    monkeypatch.setenv("PATH", str(tmp_path / "on path"))
    (path := tmp_path / file).parent.mkdir(parents=True)
    for each in (path, path.with_name(path.name.replace(".", ".alt.", 1))):
        each.touch()
    assert nvrtc_library.locate(cuda, platform) == str(path)
    assert nvrtc_library.locate("14.0", platform) == (None if platform == "win32" else "libnvrtc.so.14")


def test_an_nvrtc_that_does_not_load_is_named(tmp_path, monkeypatch):
    (tmp_path / "nvrtc.dll").write_text("half a download")
    monkeypatch.setattr(nvrtc_library, "locate", lambda *_: str(tmp_path / "nvrtc.dll"))
    with pytest.raises(RuntimeError, match=r"nvrtc\.dll does not load .*; install its package again"):
        nvrtc_library.load()
