"""Made-up logs that are not the rules' own samples: their causes, and fixes that fit the versions in them."""

import io
import re

import pytest

from ninjaless.compat import catalog
from ninjaless.diagnose import reading
from ninjaless.diagnose.explanation import explain, explain_text
from ninjaless.diagnose.rules import served

SITE = "/env/lib/python3.11/site-packages"
NO_NVCC = "OSError: CUDA_HOME environment variable is not set."
NO_HEADER = "fatal error: Python.h: No such file or directory"
XFORMERS = "xFormers can't load C++/CUDA extensions. xFormers was built for:\n PyTorch 2.7.0+cu126 with CUDA 1206"
WHEEL = f"ERROR: quick-1.0+cu12torch2.5cxx11abiFALSE{'x' * 40}-cp310-cp310-linux_x86_64.whl is not a supported wheel"
NEW_MSVC = "/include/crt/host_config.h(160): fatal error C1189: unsupported Microsoft Visual Studio version!"
MISMATCH = "The detected CUDA version ({}) mismatches the version that was used to compile\nPyTorch ({})."
CAUSES = {
    "extension-not-built": [
        "ModuleNotFoundError: No module named 'quick_norm_cuda'",
        "ImportError: cannot import name 'nms_ext' from partially initialized module 'boxes.ops'",
        "AttributeError: module 'torch._C' has no attribute 'attend_forward'",
        "UserWarning: Failed to load custom C++ ops.\nNameError: name '_C' is not defined",
    ],
    "package-missing": ["ModuleNotFoundError: No module named 'yaml'", "ModuleNotFoundError: No module named '_lzma'"],
    "torch-abi-mismatch": [
        "ImportError: DLL load failed while importing _kernels: Das angegebene Modul wurde nicht gefunden.",
        f"{XFORMERS} (you have 2.9.0+cu128)",
        "OSError: _version_cuda.so: undefined symbol: _ZN5torch3jit17parseSchemaOrNameERKSs",
    ],
    "cxx11-abi-mismatch": ["a.so: undefined symbol: _ZN3c106detail14torchCheckFailEPKcS2_jRKNSt7__cxx1112basic_string"],
    "torch-without-cuda": [f"{XFORMERS} (you have 2.7.0+cpu)"],
    "cuda-toolkit-not-found": ["gsplat: No CUDA toolkit found.\nAttributeError: 'NoneType' object has no attribute"],
    "wheel-for-another-python": [f"{WHEEL} on this platform."],
    "host-compiler-missing": ["pyconfig.h(59): fatal error C1083: 포함 파일을 열 수 없습니다. 'io.h': No such file"],
    "template-stubs-hidden": [
        "ld: undefined reference to `void paint<true>()'\nld: _C.so: hidden symbol `_Z5paintILb1EEvv' isn't defined"
    ],
    "setup-needs-gpu": ["NotImplementedError: Cuda is not availabel"],
    "torch-broken": [
        r'OSError: [WinError 127] The specified procedure could not be found. Error loading "C:\torch\lib\c10.dll"',
        f"ImportError: {SITE}/torch/lib/libtorch_python.so: undefined symbol: _ZN3c104cuda9SetDeviceEi",
    ],
    "earlier-build-failed": ["in _jit_compile\nImportError: DLL load failed while importing quick: not found"],
    "log-truncated": ["the following exception:\n\nTraceback (most recent call last):"],
    "libstdcxx-too-old": ["_C.so: undefined symbol: _ZSt28__throw_bad_array_new_lengthv"],
    "torch-wrong-release": ["ops.cpp:9:3: error: 'C10_CUDA_KERNEL_LAUNCH_CHECK' was not declared in this scope"],
}


def fix(log):
    return explain_text(log).findings[0].fix


def commands(log):
    return re.findall(r"(?m)^    (.*)", fix(log))


@pytest.mark.parametrize(("code", "log"), [(code, log) for code, logs in CAUSES.items() for log in logs])
def test_each_kind_gets_its_code_alone(code, log):
    assert [each.code for each in explain_text(log).findings] == [code]


@pytest.mark.parametrize(
    "log",
    [
        "torch._dynamo.exc.BackendCompilerFailed: backend='inductor' raised:\nPTXASError",
        "quick.OddError: the kernels are absent",
        f"ERROR: {'long-name' * 20} is broken",
        "Traceback (most recent call last):\n  File 'a.py', line 1",
        "warning: cannot find git\nThe kernels cannot be loaded",
        "ValueError: no kernels\nSuccessfully installed quick-1.0",
        "Ninja is required to load\nSuccessfully installed quick-1.0\nNinja is required to load",
        "Process finished with exit code -1073741819",
    ],
)
def test_a_failure_is_never_called_none(log):
    assert explain_text(log).findings


def test_only_the_first_error_is_judged_by_its_header():
    own, torchs = "kernel.cu(7): error: expected a ;", f"{SITE}/torch/include/ATen/ATen.h(9): error: expected a ;"
    found = [explain_text("\n".join(lines)).findings[0].code for lines in ([own, torchs], [torchs, own])]
    assert found == ["unrecognized-error", "nvcc-host-compiler-bug"]


def test_the_words_of_a_good_build_are_no_failure():
    log = """-- Performing Test HAVE_AVX512 - Failed
-- Looking for pthread_create - not found
ops.cpp:9:3: warning: comparison cannot be true
    9 |   TORCH_CHECK(ok, "launch failed")
      AT_ERROR("not supported on the CPU");
copying quick/error.py -> build/lib/quick
c++ -Werror=format-security -Wl,--no-undefined -c error.cpp -o error.o
Process finished with exit code 0"""
    assert explain_text(log).findings == []


@pytest.mark.parametrize(
    ("log", "revealed"),
    [
        (f"{XFORMERS} (you have 2.9.0+cu128)", {"torch": "2.9.0", "torch's CUDA": "12.8"}),
        (f"{XFORMERS} (you have 2.7.1+cpu)", {"torch": "2.7.1"}),
        (WHEEL, {"OS": "Linux"}),
        ("Ignored the following versions that require a different python version: 1.21.2 Requires-Python <3.11", {}),
        ("Downloading quick-1.0+cu118torch2.1.whl", {}),
    ],
)
def test_a_wheels_versions_are_not_the_machines(log, revealed):
    assert explain_text(log).environment == revealed


@pytest.mark.parametrize(("cuda", "toolset"), [("11.3", "14.29"), ("12.1", "14.39"), ("12.8", "14.44")])
def test_the_toolset_is_one_that_the_toolkit_takes(cuda, toolset):
    assert commands(f"C:/CUDA/v{cuda}{NEW_MSVC}") == [f"vcvars64.bat -vcvars_ver={toolset}"]


@pytest.mark.parametrize(
    ("log", "offered"),
    [
        (MISMATCH.format("11.8", "12.4"), True),
        (MISMATCH.format("12.4", "11.8"), False),
        (f"torch.__version__ = 1.13.1\n{NO_NVCC}", False),
        (f"torch.__version__ = 2.4.0+cpu\n{NO_NVCC}", False),
        ("torch==2.7.0+cu128\nUnsupported gpu architecture 'compute_120'", True),
        ("torch==2.7.0+cu126\nUnsupported gpu architecture 'compute_120'", False),
        ("a.cu:1:10: fatal error: THC/THC.h: No such file or directory", True),
        ("torch==1.13.1+cu117\na.cu:1:10: fatal error: THC/THC.h: No such file or directory", False),
        ("a.cpp:9:3: error: 'THFloatBlas_gemv' was not declared in this scope", False),
        ('a.cu(9): error: identifier "FLT_MAX" is undefined', True),
        ("#error C++17 or later compatible compiler is required to use ATen.", True),
        ("NotImplementedError: Cuda is not available", True),
    ],
)
def test_build_is_offered_where_it_can_work(log, offered):
    assert ("ninjaless build pip install ." in commands(log)) == offered


def test_an_extension_that_is_built_at_run_time_keeps_its_toolchain():
    assert commands(f'File "{SITE}/torch/utils/cpp_extension.py", line 2268, in _jit_compile\n{NO_NVCC}')[-1] == (
        "ninjaless build --keep"
    )


def test_a_failed_build_recommends_only_what_it_lacked():
    def fix_after(log, *tried):
        return explain(reading.pieces(io.BytesIO(log.encode()), "log"), given=dict.fromkeys(tried, "yes"))[0][0].fix

    aged = 'a.cu(9): error: identifier "FLT_MAX" is undefined'
    assert "ninjaless build" not in fix_after(MISMATCH.format("11.8", "12.4"), "had_toolchain")
    assert "ninjaless build" not in fix_after(aged, "had_toolchain", "had_repairs")
    assert "ninjaless build" in fix_after(aged, "had_toolchain")


@pytest.mark.parametrize(
    ("log", "offered"),
    [
        ("RuntimeError: Failed to find C compiler. Please specify via CC environment variable.", True),
        (f"/tmp/a/cuda_utils.c:6:10: {NO_HEADER}", True),
        (f'/usr/bin/ld: cannot find -lcuda\nFile "{SITE}/triton/runtime/build.py", line 51', True),
        (r"C:\Temp\a\__triton_launcher.c:3: error: include file 'Python.h' not found", True),
        ("AssertionError: libcuda.so cannot found!", True),
        (f"torch==2.5.1+cu124\n/tmp/a/cuda_utils.c:6:10: {NO_HEADER}", False),
        (f'/tmp/a/hip_utils.c:4:10: {NO_HEADER}\nFile "{SITE}/triton/runtime/build.py", line 51', False),
        (f"ops.cpp:6:10: {NO_HEADER}", False),
    ],
)
def test_triton_is_provided_where_its_launcher_did_not_build(log, offered):
    assert (commands(log)[:1] == ["ninjaless provide triton"]) == offered


def test_a_pin_comes_with_what_makes_it_count():
    pin, missing = 'pip install "setuptools<70" wheel', "ModuleNotFoundError: No module named 'pkg_resources'"
    assert commands(missing) == [pin]
    assert commands(f"/tmp/pip-build-env-a/build_meta.py\n{missing}") == [pin, "pip install --no-build-isolation ."]


@pytest.mark.parametrize(
    ("log", "steps"),
    [
        (f"Downloading torch_scatter-2.1.1.tar.gz\nsetup.py egg_info did not run successfully\n{NO_NVCC}", "2.1.1"),
        (f"Collecting torch-scatter==2.0.5\n{NO_NVCC}\nFailed building wheel for torch-scatter\n", ""),
        ("ModuleNotFoundError: No module named 'torch_scatter'", ""),
    ],
)
def test_torch_scatter_is_provided(log, steps):
    assert commands(log)[-1] == f"ninjaless provide torch-scatter{steps and '=='}{steps}"


@pytest.mark.parametrize(
    ("log", "spec"),
    [
        ("ERROR: No matching distribution found for spconv-cu124==2.3.8", "spconv-cu124==2.3.8"),
        (f'File "{SITE}/spconv/build.py", line 9\n{NO_NVCC}', "spconv"),
        ("ERROR: No matching distribution found for spconv-cu111==2.1.25", None),
        (f'File "{SITE}/spconv/__init__.py", line 9\nOSError: libspconv.so: undefined symbol: _ZN3c104goneEi', None),
        (f"{SITE}/spconv/ops.py:47: FutureWarning: custom_fwd is deprecated\n{NO_NVCC}", None),
        (f'File "{SITE}/spconv/ops.py", line 9\nlib/libtorch_cpu.so: undefined symbol: iJIT_NotifyEvent', None),
        (f"Collecting natten==0.16.0\nbuilding natten\n{NO_NVCC}", "natten"),
    ],
)
def test_provide_is_offered_where_it_can_work(log, spec):
    assert re.findall(r"ninjaless provide (.*)", fix(log)) == [spec] * bool(spec)


def test_a_real_installation_makes_way_for_its_stand_in():
    log = f"ImportError: {SITE}/flash_attn_2_cuda.cpython-311-x86_64-linux-gnu.so: undefined symbol: _ZN3c104goneEi"
    assert commands(log)[-2:] == ["pip uninstall -y flash-attn", "ninjaless provide flash-attn"]


@pytest.mark.parametrize(("failed", "specs"), [("torch-scatter", ["torch-scatter"]), ("simple-knn", [])])
def test_a_package_that_built_is_not_blamed_for_the_next(failed, specs):
    built = "Building wheel for flash-attn (setup.py) ... done\nCreated wheel for flash-attn: filename=a.whl"
    log = f"{built}\n{NO_NVCC}\nFailed building wheel for {failed}\n"
    assert re.findall(r"ninjaless provide (.*)", fix(log)) == specs


def test_the_packages_are_the_catalogs():
    packages = {each.name: each for each in catalog.PACKAGES if each.name not in ("cumm", "triton")}
    assert {each.name for each in served.PACKAGES} == set(packages)
    versions = [f"{major}.{minor}.{patch}" for major in range(4) for minor in range(25) for patch in range(12)]
    for each in served.PACKAGES:
        package = packages[each.name]
        with_stand_ins = package.releases if package.also_stands_in or not package.is_patch else []
        assert [version for version in versions if re.fullmatch(each.releases, version)] == with_stand_ins
        assert each.newest_will_do == (package.newest_will_do or len(package.generations) == 1)
        assert each.is_patch == package.is_patch
