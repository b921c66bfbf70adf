"""What each repair does to a build's flags. Nothing is compiled here."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.utils import cpp_extension

from ninjaless.diagnose import torch_probe, versions
from ninjaless.repairs import absent_gpu, architectures, hooks, language, settings
from ninjaless.repairs.settings import Settings

pytestmark = pytest.mark.skipif(bool(torch.version.hip), reason="ROCm's builds get no repairs")


def _jit_compile(name, sources, extra_cflags, extra_cuda_cflags, extra_include_paths, verbose=False):
    return extra_cflags, extra_cuda_cflags, extra_include_paths


@pytest.fixture
def patched(tmp_path, monkeypatch):
    """Makes a patched likeness of torch's module, as of torch 2.14 with CUDA 13, whose builds return their flags."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(settings, "_said", set())
    monkeypatch.setattr(language, "IS_WINDOWS", False)
    monkeypatch.setattr(torch, "__version__", "2.14.1")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch_probe, "least_cplusplus", lambda _: 202002)
    monkeypatch.setattr(torch_probe, "gpus", lambda _: [["A card", "8.6"]])

    def patch(**changes):
        module = SimpleNamespace(
            CUDA_HOME=None,
            BuildExtension=type("BuildExtension", (), {"build_extensions": lambda _: None, "include_dirs": ()}),
            _jit_compile=_jit_compile,
            _is_cuda_file=cpp_extension._is_cuda_file,
            _get_cuda_arch_flags=cpp_extension._get_cuda_arch_flags,
        )
        usual = Settings("2.14.1", True, {}, {}, "8.9", False, str(tmp_path / "journal"))
        hooks.patch(module, usual._replace(**changes).dumps(), "")
        return module

    return patch


def codes(flags):
    return architectures.described(architectures.split(flags)[0])


@pytest.mark.parametrize(
    ("flags", "arch_list", "is_own", "built"),
    [
        ("-gencode arch=compute_70,code=sm_70 -gencode=arch=compute_75,code=sm_75", "8.9", False, "sm_75, sm_89"),
        ("--generate-code=arch=compute_60,code=[sm_60,compute_60]", "8.9", False, "sm_89"),
        ("-arch sm_52", "8.0+PTX", False, "compute_80, sm_80"),
        ("--gpu-architecture=compute_60 --gpu-code=sm_61,sm_75", "9.0", False, "sm_90"),
        ("-arch=sm_75", "9.0", False, "sm_75, compute_75"),  # its PTX serves
        ("-arch=sm_75", "9.0", True, "sm_90"),
        ("-gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_90,code=sm_90", "8.9", False, "sm_80, sm_90"),
        ("-gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_90,code=sm_90", "8.9", True, "sm_80"),
        ("-gencode=arch=compute_80,code=sm_80", "Hopper", True, "compute_90, sm_90"),
        ("-gencode=arch=compute_87,code=sm_87", "8.9", False, "sm_87, sm_89"),  # a Tegra's serves no other
        ("-gencode=arch=compute_90a,code=sm_90a", "9.0", True, "sm_90a"),
        ("-gencode=arch=compute_90a,code=sm_90a", "12.0", True, "sm_90a"),  # its instructions end with Hopper
        ("-gencode=arch=compute_80,code=sm_80", "7.5", True, "sm_80"),  # its kernels might be empty on Turing
    ],
)
def test_architectures_in_flags(flags, arch_list, is_own, built, patched):
    module = patched(arch_list=arch_list, is_own_list=is_own)
    _, nvcc, _ = module._jit_compile("x", ["k.cu"], None, ["-O3", *flags.split(), "--use_fast_math"], None)
    assert (codes(nvcc), architectures.split(nvcc)[1]) == (built, ["-O3", "--use_fast_math"])
    assert module._get_cuda_arch_flags(nvcc) == []


def test_a_torch_without_cuda_is_left_to_give_its_own_error(patched, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    assert patched()._jit_compile("x", ["k.cu"], None, ["-arch=sm_80"], None)[1] == ["-arch=sm_80"]


@pytest.mark.parametrize("flags", [["-arch=native"], ["-arch=sm_35 --use_fast_math"], ["-O3 -arch sm_35"], ["-arch"]])
def test_flags_that_are_not_understood_stay(flags, patched):
    module = patched()
    assert (module._jit_compile("x", ["k.cu"], None, flags, None)[1], module._get_cuda_arch_flags(flags)) == (flags, [])


@pytest.mark.parametrize(
    ("projects", "is_own", "built"),
    [
        ("3.0 3.7+PTX;7.5", False, "sm_75, sm_89"),
        ("3.7+PTX;8.0", True, "sm_89"),
        ("Pascal", False, "sm_89"),
        ("9.0a", True, "sm_90a"),
        ("", False, "sm_89"),
    ],
)
def test_a_list_that_the_project_sets(projects, is_own, built, patched):
    module = patched(is_own_list=is_own)
    os.environ["TORCH_CUDA_ARCH_LIST"] = projects
    assert (codes(module._get_cuda_arch_flags([])), os.environ["TORCH_CUDA_ARCH_LIST"]) == (built, projects)


def test_a_path_that_torch_takes_for_an_architecture(patched):
    assert codes(patched()._get_cuda_arch_flags(["-I/home/research/glm"])) == "sm_89"


@pytest.mark.parametrize(
    ("cards", "cuda", "expected"),
    [(["12.0", "8.6", "8.6"], (12, 8), "8.6;12.0"), (["12.0"], (12, 4), "9.0+PTX"), (["6.1"], (12, 4), "6.1")],
)
def test_the_list_for_a_machine(cards, cuda, expected):
    assert versions.arch_list(cards, cuda) == expected


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("-std=c++14 -lstdc++11 -DA=c++11", "-std=c++20 -lstdc++11 -DA=c++11"),
        ("-std=gnu++1z /std:c++17", "-std=gnu++20 /std:c++20"),
        ("--std c++11 -Xcompiler=-O2,-std=c++98", "--std c++20 -Xcompiler=-O2,-std=c++20"),
        ("-std=c++23 -std=c11", "-std=c++23 -std=c11"),
    ],
)
def test_the_standard(given, expected, patched):
    assert patched()._jit_compile("x", ["a.cpp"], given.split(), None, None)[0] == expected.split()


@pytest.mark.parametrize(
    ("source", "header", "added"),
    [
        ("float x = FLT_MAX;", "", "-include cfloat"),
        ('// FLT_MAX\nputs("AT_CHECK /*"); MY_FLT_MAX; /* THCCeilDiv */', "", ""),
        ("#include <float.h>\nfloat x = FLT_MAX;", "", ""),
        ('#include "a.h"\nfloat x = FLT_MAX;', "#ifndef FLT_MAX\n#define FLT_MAX 1e9f\n#endif", ""),
        ('#include "a.h"\nfloat x = FLT_MAX;', "const float FLT_MIN = -1e9;", ""),
        ('#include "a.h"\n#include <cstdint>', '#include "a.h"\nuint32_t x;', "-include cstdint"),
        ('#include <torch/extension.h>\n#include "a.h"', "uint32_t x;", ""),
        ("thrust::sort(thrust::device, a, b);", "", "-include thrust/execution_policy.h -include thrust/sort.h"),
        ("#undef __CUDA_NO_HALF_OPERATORS__\nthrust::sort(a, b);", "", ""),
        ("AT_CHECK(x);", "", "-DAT_CHECK=TORCH_CHECK"),
        ('#include "a.h"\nAT_CHECK(x);', "#define AT_CHECK(x) assert(x)", ""),
        ("int THCCeilDiv(int a, int b) { return a / b + 1; }", "", ""),
        ('AT_DISPATCH_ALL_TYPES(x.type(), "f", f);', "", "-include ninjaless/dispatch.h"),
        ("AT_DISPATCH_ALL_TYPES(x.scalar_type(), f(x.device().type()), x.type().is_cuda());", "", ""),
        ("template <int N>\n__global__ void k(float* x) { f(x); }", "", ""),
        ("#define KERNEL __global__\ntemplate <bool B> KERNEL void k();", "", "-static-global-template-stub=false"),
    ],
)
def test_what_the_sources_call_for(source, header, added, patched, tmp_path):
    (tmp_path / "a folder").mkdir()
    (tmp_path / "a folder" / "a.h").write_bytes(header.encode() + b"\n// caf\xe9")
    (tmp_path / "k.cu").write_text(source)
    cxx, nvcc, folders = patched()._jit_compile("x", ["k.cu"], None, ["-Ia folder"], None)
    assert (cxx, nvcc[1:], folders) == (None, added.split(), [str(language.HEADERS)] * ("ninjaless" in added))
    assert len(settings._said) == len([flag for flag in added.split() if flag != "-include"])


def test_setup_py_with_one_list_for_both_compilers(patched, tmp_path, monkeypatch):
    monkeypatch.setattr(language, "IS_WINDOWS", True)
    (tmp_path / ".gitmodules").write_text("path = glm")
    for name in ("a.cpp", "k.cu"):
        (tmp_path / name).write_text("#include <THC/THC.h>\nAT_CHECK(x < FLT_MAX);")
    command, shared = patched().BuildExtension(), ["-O2"]
    extension = cpp_extension.setuptools.Extension("x", ["a.cpp", "k.cu"], define_macros=[("AT_CHECK", "mine")])
    command.extensions, extension.extra_compile_args = [extension], shared
    command.build_extensions()
    assert extension.extra_compile_args == {"cxx": ["-O2", "/FIcfloat"], "nvcc": ["-O2", "-include", "cfloat"]}
    assert (shared, extension.include_dirs) == (["-O2"], [str(language.HEADERS)])
    first, *repairs = (tmp_path / "journal").read_text("utf-8").splitlines()
    assert (first.startswith(f"the submodule {tmp_path / 'glm'} is empty"), len(repairs)) == (True, 3)


def test_repairs_can_be_off(patched):
    assert patched(repairs=False)._jit_compile is _jit_compile


@pytest.mark.parametrize(("file", "told"), [("setup.py", True), ("train.py", False)])
def test_only_setup_py_is_told_of_a_gpu(file, told, tmp_path):
    names = "is_available device_count current_device get_device_capability get_device_properties get_device_name"
    cuda = SimpleNamespace(**dict.fromkeys(names.split(), lambda *_: False))
    given = Settings("", True, {}, {}, "9.0;8.6+PTX", journal=str(tmp_path / "journal")).dumps()
    script = {"__name__": "__main__", "__file__": file, "cuda": cuda, "patch": lambda: absent_gpu.patch(cuda, given)}
    exec("patch(); seen = cuda.is_available(), cuda.device_count(), cuda.get_device_capability(1)", script)
    assert (script["seen"], cuda.is_available()) == ((True, 2, (9, 0)) if told else (False,) * 3, False)


def test_a_kept_toolchain(patched, tmp_path):
    os.environ["PATH"] = "theirs"
    kept = {"journal": "", "variables": {"CUDA_HOME": "kit"}, "additions": {"PATH": str(tmp_path)}}
    with pytest.warns(UserWarning, match="it is for torch 2.9.0, and this is 2.14.1; run `ninjaless build --keep`"):
        assert patched(**kept, torch="2.9.0").CUDA_HOME is None
    with pytest.warns(UserWarning, match="deleted is gone"):
        assert patched(**kept | {"additions": {"PATH": "deleted"}}).CUDA_HOME is None
    assert (os.environ["PATH"], "CUDA_HOME" in os.environ) == ("theirs", False)
    patched(**kept)
    module = patched(**kept)  # as in a child
    assert (module.CUDA_HOME, os.environ["PATH"]) == ("kit", f"{tmp_path}{os.pathsep}theirs")
    assert codes(module._get_cuda_arch_flags()) == "sm_86"


def test_starting_imports_nothing_heavy():
    code = "import sys, ninjaless.repairs as r; r.start('{}'); print({'torch', 'json', 'psutil'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
