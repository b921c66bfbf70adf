"""The project's own source."""

from __future__ import annotations

from ninjaless.diagnose.rules.schema import Rule, Sign, missing_header, missing_library, not_in_std, undefined, where

_STANDARD_HEADERS = {r"u?int(8|16|32|64|ptr)_t": "cstdint", r"(FLT|DBL)_(MAX|MIN|EPSILON)": "cfloat"}
# Debian's package, with the headers and libraries that it holds.
_SYSTEM_PACKAGES = {
    "libsparsehash-dev": ("google/dense_hash_map", r"(google|sparsehash)/.*", ""),
    "libegl1-mesa-dev libgl1-mesa-dev": ("EGL/egl.h", r"(EGL|GL|GLES\d?|KHR)/.*", "E?GL"),
    "libopenblas-dev": ("cblas.h", r"cblas\.h|lapacke\.h", r"(open|c)?blas|lapack"),
    "libmkl-dev": ("mkl.h", r"mkl\w*\.h", r"mkl\w*"),
    "libaio-dev": ("libaio.h", r"libaio\.h", "aio"),
    "libboost-dev": ("boost/geometry.hpp", r"boost/.*", ""),
    "libeigen3-dev": ("Eigen/Core", r"Eigen/.*", ""),
    "libopenmpi-dev": ("mpi.h", r"mpi\.h", "mpi"),
    "libcrypt-dev": ("crypt.h", r"crypt\.h", ""),
}
_OLD_API = "The project uses {}, which torch has removed."

RULES = (
    Rule(
        "torch-api-removed",
        (_OLD_API.format("{header}"), _OLD_API.format("{name}")),
        ("Use a newer release of the project, or port it. THC left in torch 1.11: use ATen/cuda/CUDAContext.h, C10_CUDA_CHECK and at::ceil_div. AT_CHECK left in 1.5: use TORCH_CHECK.",),
        (*missing_header("THC/THC.h"), *undefined("AT_CHECK")),
        where(header="THC?/.*", name=r"AT_CHECK|THC\w+"),
    ),
    Rule(
        "torch-api-removed",
        ("The project passes tensor.type() where torch 2.6 and later need tensor.scalar_type().",),
        ("In each AT_DISPATCH call, change .type() to .scalar_type(). Or use torch 2.5 or earlier.",),
        (
            Sign("error*deprecatedtypeproperties' to 'c10::scalartype", 'kernel.cu(69): error: no suitable conversion function from "const at::DeprecatedTypeProperties" to "c10::ScalarType" exists'),
            Sign("c2664*deprecatedtypeproperties", "ops.cpp(40): error C2664: 'c10::ScalarType detail::scalar_type(c10::ScalarType)': cannot convert argument 1 from 'const at::DeprecatedTypeProperties'"),
        ),
    ),
    *(
        Rule(
            "missing-include",
            (f"The source uses {{name}} without including <{header}>, which newer compilers no longer bring along.",),
            (f"Add `#include <{header}>` at the top of the file in the line above.",),
            (*undefined(sample), *not_in_std(sample)),
            where(name=names),
        )
        for (names, header), sample in zip(_STANDARD_HEADERS.items(), ("uint32_t", "FLT_MAX"), strict=True)
    ),
    Rule(
        "missing-include",
        ("The source uses thrust::{name} without including its header, which newer toolkits no longer bring along.",),
        ("Include the header that declares it, such as <thrust/execution_policy.h> for `device`, <thrust/sort.h> or <thrust/unique.h>.",),
        (Sign("namespace 'thrust' has no member '{name}'", 'spmm.cu(38): error: namespace "thrust" has no member "device"'),),
    ),
    Rule(
        "submodule-missing",
        ("{header} belongs to a git submodule that was not fetched. A ZIP download never has them.",),
        ("In a git clone of the project:", "$ git submodule update --init --recursive"),
        missing_header("cutlass/numeric_types.h"),
        where(header=r"(cutlass|cute|glm|fmt|json|pybind11|nanobind|tiny-cuda-nn|flashinfer|ck|ck_tile|pcg32|third_party)/.*|kittens\.cuh"),
    ),
    Rule(
        "submodule-missing",
        ("A git submodule of the project was not fetched. A ZIP download never has them.",),
        ("In a git clone of the project:", "$ git submodule update --init --recursive"),
        (
            Sign("error: *submodule not found", "RuntimeError: CUTLASS submodule not found at third_party/cutlass/include. Did you forget to run `git submodule update --init --recursive` ?"),
            Sign("does not contain a cmakelists.txt file", "  does not contain a CMakeLists.txt file.", "medium"),
        ),
    ),
    *(
        Rule(
            "system-dependency-missing",
            ("{header} comes from a system package that is not installed.", "The {library} library comes from a system package that is not installed."),
            (*["If the project has it as a submodule, run `git submodule update --init --recursive`. Otherwise:"] * ("eigen" in package), f"Linux: $ sudo apt install {package}", "Windows: Get that library's headers, and add their folder to the INCLUDE variable."),
            (*missing_header(sample), *(missing_library("mkl") if "mkl" in package else missing_library("aio") if "aio" in package else ())),
            where(header=headers, library=libraries),
        )
        for package, (sample, headers, libraries) in _SYSTEM_PACKAGES.items()
    ),
    Rule(
        "source-not-msvc-portable",
        ("The source uses a spelling that only gcc and clang know, such as __asm__.",),
        ("Change `__asm__ __volatile__` to `asm volatile`, `uint` and `ushort` to `unsigned` and `unsigned short`, and add -D_USE_MATH_DEFINES for M_PI and its kin. Or build under WSL.",),
        undefined("__asm__"),
        lambda facts: where(name=r"_*(asm|volatile|attribute)_*" + r"|uint|ushort|ulong|ssize_t|M_(PI|LOG2E|SQRT\w+)|and|or|not" * (facts.get("system") == "Windows"))(facts),
    ),
    Rule(
        "source-not-msvc-portable",
        ("The source asks for a tensor's data as `long`, which has 32 bits on Windows.",),
        ("Change `long` to `int64_t` in data_ptr<long> and its kin. Or build under WSL.",),
        (Sign("lnk20<01|19>*long *data_ptr", "ops.obj : error LNK2001: unresolved external symbol \"public: long * __cdecl at::TensorBase::data_ptr<long>(void)const \""),),
    ),
    Rule(
        "source-not-msvc-portable",
        ("The project uses gcc's flags or POSIX headers, which MSVC lacks.",),
        ("Remove them for Windows, or build under WSL.",),
        (
            Sign("d8021*/w", "cl : Command line error D8021 : invalid numeric argument '/Wno-cpp'"),
            *missing_header("unistd.h"),
        ),
        where(header=r"(unistd|dlfcn|pthread|sys/\w+)\.h"),
    ),
    Rule(
        "torch-header-msvc-bug",
        ("A header of this torch release does not compile under MSVC unless USE_CUDA is defined.",),
        ("Add -DUSE_CUDA to the project's flags, or:", '$ set "NVCC_APPEND_FLAGS=-DUSE_CUDA"'),
        (Sign("compiled_autograd.h*c2872", "compiled_autograd.h(1134): error C2872: 'std': ambiguous symbol"),),
    ),
)
