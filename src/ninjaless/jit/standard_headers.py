"""The standard headers that kernels commonly include. NVRTC has none, though most of what they declare is built in."""

from __future__ import annotations

_INTEGERS = """#pragma once
typedef signed char int8_t; typedef short int16_t; typedef int int32_t; typedef long long int64_t;
typedef unsigned char uint8_t; typedef unsigned short uint16_t; typedef unsigned uint32_t;
typedef unsigned long long uint64_t; typedef long long intptr_t; typedef unsigned long long uintptr_t;
namespace std {
using ::int8_t; using ::int16_t; using ::int32_t; using ::int64_t; using ::intptr_t;
using ::uint8_t; using ::uint16_t; using ::uint32_t; using ::uint64_t; using ::uintptr_t;
}
"""


def _macros(**values: object) -> str:
    return "".join(f"#ifndef {name}\n#define {name} ({value})\n#endif\n" for name, value in values.items())


def _ranges(**bits: int) -> str:
    limits: dict[str, object] = {}
    for name, width in bits.items():
        suffix = "LL" if width == 64 else ""
        limits[f"{name}_MAX"] = f"{2 ** (width - 1) - 1}{suffix}"
        limits[f"{name}_MIN"] = f"-{name}_MAX - 1"
        limits[f"U{name}_MAX"] = f"{2**width - 1}{'U' if width >= 32 else ''}{suffix}"
    return _macros(**limits)


def _in_std(names: str) -> str:
    return "namespace std { " + " ".join(f"using ::{name};" for name in names.split()) + " }\n"


_MATH = _macros(
    INFINITY="__int_as_float(0x7f800000)",
    NAN="__int_as_float(0x7fc00000)",
    M_PI=3.141592653589793,
    M_PI_2=1.5707963267948966,
    M_E=2.718281828459045,
    M_LN2=0.6931471805599453,
    M_LOG2E=1.4426950408889634,
    M_SQRT2=1.4142135623730951,
    M_SQRT1_2=0.7071067811865476,
    M_2_SQRTPI=1.1283791670955126,
) + _in_std(
    "abs fabs fmin fmax fma fmod sqrt cbrt hypot pow exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan "
    "atan2 sinh cosh tanh erf erfc floor ceil round trunc rint copysign isnan isinf isfinite"
)
_FLOATS = _macros(
    FLT_MAX="3.402823466e+38f",
    FLT_MIN="1.175494351e-38f",
    FLT_EPSILON="1.192092896e-07f",
    DBL_MAX=1.7976931348623157e308,
    DBL_MIN=2.2250738585072014e-308,
    DBL_EPSILON=2.220446049250313e-16,
)
_C_HEADERS = {
    "stdint": _INTEGERS + _ranges(INT8=8, INT16=16, INT32=32, INT64=64),
    "limits": _ranges(SHRT=16, INT=32, LLONG=64) + _macros(CHAR_BIT=8),
    "float": _FLOATS,
    "math": _MATH,
    "stddef": _in_std("size_t ptrdiff_t"),
    "stdio": _in_std("printf"),
    "string": _in_std("memcpy memset"),
    "stdlib": "",
    "assert": "",
}
# These come from libcu++, in the nvidia-cuda-cccl wheel.
_FROM_LIBCUDACXX = ("array", "bit", "complex", "functional", "limits", "tuple", "type_traits", "utility")
_CUB = {
    "block": "adjacent_difference discontinuity exchange histogram load merge_sort radix_sort reduce scan shuffle "
    "store",
    "warp": "exchange load merge_sort reduce scan store",
}

HEADERS = {
    **{f"{name}.h": text for name, text in _C_HEADERS.items()},
    **{f"c{name}": f"#include <{name}.h>\n" for name in _C_HEADERS},
    **{
        name: f"#include <cuda/std/{name}>\nnamespace std {{ using namespace ::cuda::std; }}\n"
        for name in _FROM_LIBCUDACXX
    },
    "algorithm": """#pragma once
namespace std {
template <class T> constexpr const T& min(const T& a, const T& b) { return b < a ? b : a; }
template <class T> constexpr const T& max(const T& a, const T& b) { return a < b ? b : a; }
template <class T> constexpr const T& clamp(const T& x, const T& low, const T& high) { return min(max(x, low), high); }
}
""",
    # The real one also brings cub's device-wide algorithms, which are host code.
    "cub/cub.cuh": "".join(
        f"#include <cub/{level}/{level}_{name}.cuh>\n" for level, names in _CUB.items() for name in names.split()
    ),
    "cuda.h": "",  # the driver's, of no use in a kernel
}
