"""Real optimum-quanto. The patch cannot be undone, so each program here has a process of its own, with no PATH."""

import importlib.metadata
import types

import pytest

import ninjaless.compat
from tests.processes import run_python

try:
    importlib.metadata.version("optimum-quanto")
except importlib.metadata.PackageNotFoundError:
    pytest.skip("needs optimum-quanto", allow_module_level=True)


def run(call, patched=True):
    enable = "import ninjaless.compat; ninjaless.compat.enable('optimum-quanto')\n" * patched
    imports = "from tests.compat.quanto_programs import *\nfrom tests.compat.quanto_compiled import *\n"
    code = f"{enable}{imports}{call}\nprint('done')"
    assert run_python(code, PATH="", CC=None, CXX=None).endswith("done")


def test_layers_under_the_patch(device):
    programs = "golden_cases layers training replaced_functions unusual_tensors assignments awq_and_marlin_layouts"
    programs += " compiled_layers scales_changed_by_compiled_code unaligned_int8_weights"
    only_on_a_gpu = ["data_parallel", "awq_and_marlin_tensors"] * (device == "cuda")
    run("\n".join(f"{program}({device!r})" for program in programs.split() + only_on_a_gpu))


def test_transformers_under_the_patch(device):
    run(f"t5({device!r}); llama_with_a_quantized_cache({device!r}); compiled_by_transformers()")


def test_diffusers_under_the_patch(device, tmp_path):
    pytest.importorskip("diffusers")
    given = f"({device!r}, {str(tmp_path)!r})"
    run(f"flux{given}; wan_with_float32_modules{given}" + "; group_offloading('cuda')" * (device == "cuda"))


def test_unpatched_quanto_and_ninjaless_read_each_others_checkpoints(tmp_path):
    pytest.importorskip("diffusers")
    run(
        f"without_its_extension(); exchange_layers({str(tmp_path)!r}); exchange_wrappers({str(tmp_path)!r})",
        patched=False,
    )


def test_another_version_is_refused(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: [types.SimpleNamespace(version="0.2.3")])
    with pytest.raises(ValueError, match=r"0\.2\.3 is installed; run: pip install optimum-quanto==0\.2\.7"):
        ninjaless.compat.enable("optimum-quanto")
