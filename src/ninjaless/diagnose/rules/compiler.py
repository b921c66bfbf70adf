"""The host compiler."""

from __future__ import annotations

from collections.abc import Mapping

from ninjaless.diagnose.rules.schema import (
    BUILD,
    MSVC_PROMPT,
    REPAIR,
    Either,
    Rule,
    Sign,
    also_if_first_error_is_in,
    known,
    missing_header,
    missing_library,
    not_in_std,
    older,
    says,
    set_variable,
    undefined,
    where,
)

_LIBRARY_20 = "bit_cast|span|source_location|numbers|ranges|same_as|integral|convertible_to|popcount|countr_zero"
_LIBRARY_17 = r"optional|nullopt|variant|string_view|apply|invoke_result_t|\w+_v"
_TORCH_GUARD = "c++{standard} or later compatible compiler is required"
_OLDER_GUARD = "you need c++{standard} to compile"
_OTHER_GCC = ("Linux: Or use g++ {good_gcc}, through both variables:", "Linux: $ sudo apt install g++-{good_gcc}", "Linux: $ export CC=gcc-{good_gcc} CXX=g++-{good_gcc}")
_MSVC_PROMPT = tuple(step.removeprefix("Windows: ") for step in MSVC_PROMPT)


def _toolset(version: str, needs: str) -> tuple[str, ...]:
    return f"{needs}. Upgrade the toolkit and torch, or add the v{version} toolset in the Visual Studio installer and select it:", f"$ vcvars64.bat -vcvars_ver={version}"


def _predates_2022(facts: Mapping[str, str]) -> bool:
    return older("cuda", 11, 6)(facts) or says(r"and 2019")(facts)


def _takes_19_40(facts: Mapping[str, str]) -> bool:
    return "cuda" in facts and not older("cuda", 12, 4)(facts)


def _flag_suffices(facts: Mapping[str, str]) -> bool:
    return facts.get("flagged_standard", "0") >= facts.get("standard", "20")


RULES = (
    Rule(
        "host-compiler-missing",
        ("The build cannot run a C++ compiler.",),
        ("Linux: nvcc needs the g++ that goes with the gcc it calls; drop any -ccbin that names another.", "Linux: $ sudo apt install g++", BUILD, *MSVC_PROMPT),
        (
            Sign("<cannot execute|trying to exec> 'cc1plus", "gcc: fatal error: cannot execute 'cc1plus': execvp: No such file or directory"),
            Sign("failed to preprocess host compiler properties", "nvcc fatal   : Failed to preprocess host compiler properties."),
            Sign("<c++|g++|gcc>: <not found|command not found>", "/bin/sh: 1: c++: not found"),
            Sign("<c++|g++|gcc>' failed: no such file", "error: command 'g++' failed: No such file or directory"),
            Sign("no such file or directory: '<c++|g++|gcc>'$", "FileNotFoundError: [Errno 2] No such file or directory: 'c++'"),
            Sign("['which', '*']' returned non-zero", "CalledProcessError: Command '['which', 'c++']' returned non-zero exit status 1."),
            Sign("no cmake_<c|cxx>_compiler could be found", "No CMAKE_CXX_COMPILER could be found."),
            Sign("no working c++ compiler found", "InvalidCxxCompiler: No working C++ compiler found in torch._inductor.config.cpp.cxx: (None, 'g++')"),
        ),
        explains=("cuda-toolkit-not-found",),
    ),
    Rule(
        "host-compiler-missing",
        ("MSVC is not installed, or this prompt does not have it set up.",),
        _MSVC_PROMPT,
        (
            Sign("['where', 'cl']' returned non-zero", "CalledProcessError: Command '['where', 'cl']' returned non-zero exit status 1."),
            Sign("cannot find compiler 'cl.exe", "nvcc fatal   : Cannot find compiler 'cl.exe' in PATH"),
            Sign("visual c++ 14.0 <or greater |>is required", "error: Microsoft Visual C++ 14.0 or greater is required. Get it with \"Microsoft C++ Build Tools\""),
            Sign("DISTUTILS_USE_SDK is not set", "UserWarning: It seems that the VC environment is activated but DISTUTILS_USE_SDK is not set."),
            Sign("could not <find msvc|locate a supported microsoft visual c++>", "RuntimeError: Could not find MSVC/GCC/CLANG installation on this computer."),
            Sign("command 'cl.exe' failed: <none|no such>", "error: command 'cl.exe' failed: None"),
            Sign("<'cl'|'cl.exe'> is not recognized as", "'cl' is not recognized as an internal or external command,"),
            Sign("<unable to find vcvarsall|unable to find a compatible visual studio|could not find any instance of visual studio>", "error: Unable to find vcvarsall.bat", "medium"),
            Sign("compiler: cl is not found", "RuntimeError: Compiler: cl is not found."),
            Sign("error checking compiler version for cl: [winerror 2]", "UserWarning: Error checking compiler version for cl: [WinError 2] The system cannot find the file specified", "low"),
        ),
    ),
    Rule(
        "host-compiler-missing",
        ("Windows could not start the compiler: cl.exe is not on PATH.",),
        _MSVC_PROMPT,
        (Sign("createprocess failed", "FAILED: ops.o\nCreateProcess failed: The system cannot find the file specified.", "medium"),),
        lambda facts: facts.get("failed_step") != "nvcc",
    ),
    Rule(
        "host-compiler-missing",
        ("The compiler cannot find {header}, one of its own standard headers.",),
        ("Linux: $ sudo apt install build-essential", "Windows: Add the Windows SDK in the Visual Studio installer.", *MSVC_PROMPT),
        missing_header("corecrt.h"),
        where(header=r"(corecrt\w*|crtdefs|crtdbg|vcruntime|basetsd|io|assert|stdio|stdlib|stddef|stdint|string|math|float|limits|windows)\.h|c(stddef|stdint|stdlib|stdio|math|assert)|algorithm|string|vector|array|memory|iostream|new|type_traits"),
    ),
    Rule(
        "host-compiler-missing",
        ("The Windows SDK is not installed, or this prompt does not have it set up.",),
        ("Add the Windows SDK in the Visual Studio installer.", *_MSVC_PROMPT),
        (missing_library("kernel32")[1], Sign("lnk1158", "LINK : fatal error LNK1158: cannot run 'rc.exe'")),
        where(library=r"kernel32|(lib)?ucrt|msvcp?rt|libcp?mt|uuid"),
    ),
    Rule(
        "host-compiler-32-bit",
        ("The build runs the 32-bit MSVC, and CUDA and torch need the 64-bit one.",),
        _MSVC_PROMPT,
        (
            Sign("'cudafe++' died with status 0xc0000005", "nvcc error   : 'cudafe++' died with status 0xC0000005 (ACCESS_VIOLATION)", "medium"),
            Sign("error lnk1112", "ops.obj : fatal error LNK1112: module machine type 'x86' conflicts with target machine type 'x64'"),
            Sign("asm operand type size(8) does not match type/size implied by constraint 'r'", "error: asm operand type size(8) does not match type/size implied by constraint 'r'", "medium"),
            Sign("first parameter of allocation function must be of type", 'vcruntime_new.h(48): error: first parameter of allocation function must be of type "size_t"', "medium"),
        ),
    ),
    Rule(
        "host-compiler-missing",
        ("Triton found no C compiler for its launcher. torch.compile needs that too.",),
        ("Linux: $ sudo apt install gcc python3-dev", "Windows: Use the triton-windows that matches torch; from 3.2.0.post13 it brings a compiler."),
        (Sign("failed to find c compiler", "RuntimeError: Failed to find C compiler. Please specify via CC environment variable."),),
    ),
    Rule(
        "host-compiler-too-new",
        ("This nvcc takes gcc up to {max_gcc}, and the build's is newer.", "The host compiler is newer than this nvcc supports."),
        ("-allow-unsupported-compiler only hides the check.", BUILD, *_OTHER_GCC),
        (
            Sign("unsupported gnu version! gcc versions later than {max_gcc}", "#error -- unsupported GNU version! gcc versions later than 12 are not supported!"),
            Sign("unsupported <gnu|clang> version", "#error -- unsupported clang version! clang version must be less than 16 and greater than 3.2 ."),
            Sign("greater than the maximum required version", "RuntimeError: The current installed version of g++ (13.2.0) is greater than the maximum required version by CUDA 12.1."),
            Sign("intrin.h({number}): error", '/usr/lib/gcc/x86_64-linux-gnu/13/include/amxtileintrin.h(42): error: identifier "__builtin_ia32_ldtilecfg" is undefined', "medium"),
            Sign("error: identifier '_float<32|64|128><|x>' is undefined", '/usr/include/stdlib.h(141): error: identifier "_Float32" is undefined', "medium"),
        ),
        explains=("nvcc-host-compiler-bug", "missing-include"),
    ),
    Rule(
        "host-compiler-too-old",
        ("The host compiler is too old: std::{name} needs gcc 11 or later, even with -std=c++20.", "The host compiler is too old for this source or for torch's headers."),
        (BUILD, "Linux: Or use g++ 11, through both variables:", "Linux: $ sudo apt install g++-11", "Linux: $ export CC=gcc-11 CXX=g++-11", "Windows: Update Visual Studio's Build Tools."),
        (
            *not_in_std("bit_cast"),
            Sign("we need gcc {min_gcc} or later", "#error \"You're trying to build PyTorch with a too old version of GCC. We need GCC 9 or later.\""),
            Sign("unrecognized command<-| >line option '-std=c++{standard}", "c++: error: unrecognized command line option '-std=c++20'; did you mean '-std=c++2a'?"),
            Sign("less than the minimum required version", "RuntimeError: The current installed version of c++ (4.8.5) is less than the minimum required version by CUDA 11.6 (6.0.0)."),
            Sign("fatal error: <filesystem|optional|string_view|variant|span|concepts|bit>: no such", "ops.cpp:1:10: fatal error: filesystem: No such file or directory", "medium"),
        ),
        lambda facts: "name" not in facts or (where(name=_LIBRARY_20)(facts) and facts.get("flagged_standard", "20") >= "20"),
        explains=("cxx-standard-too-low", "missing-include"),
    ),
    Rule(
        "host-compiler-too-old",
        ("gcc {gcc} is too old for the C++{standard} that torch needs.",),
        (BUILD, "Linux: Or use a newer g++, through both variables:", "Linux: $ export CC=gcc-11 CXX=g++-11"),
        tuple(
            Sign(pattern, f"In file included from /usr/include/c++/4.8.2/mutex:35:0,\n{sample}")
            for pattern, sample in ((_TORCH_GUARD, "#error C++17 or later compatible compiler is required to use ATen."), (_OLDER_GUARD, "#error You need C++14 to compile PyTorch"))
        ),
        lambda facts: int(facts.get("gcc", 99)) < 7,
        explains=("cxx-standard-too-low",),
    ),
    Rule(
        "host-compiler-too-old",
        ("The compiler does not even do C++11 as nvcc runs it, which means gcc 5 or earlier.",),
        (BUILD, "Linux: Or use a newer g++, through both variables:", "Linux: $ export CC=gcc-11 CXX=g++-11"),
        (Sign("#error *requires <c++11 support|compiler and library support for the iso c++ 2011>", 'variant.h:243:2: error: #error "MPark.Variant requires C++11 support."', "medium"),),
        explains=("cxx-standard-too-low",),
    ),
    Rule(
        "msvc-too-new",
        ("MSVC 19.{msvc} is newer than this CUDA toolkit supports.", "MSVC is newer than CUDA {cuda} supports.", "MSVC is newer than this CUDA toolkit supports, even if the message says that 2022 is fine."),
        (
            Either(
                _predates_2022,
                _toolset("14.29", "Visual Studio 2022's compiler needs CUDA 11.6"),
                (Either(_takes_19_40, _toolset("14.44", "Visual Studio 2026's compiler needs CUDA 13.2"), _toolset("14.39", "MSVC 19.40 and later need CUDA 12.4, and 19.50 needs 13.2")),),
            ),
        ),
        (
            Sign("unsupported microsoft visual studio version", "fatal error C1189: #error:  -- unsupported Microsoft Visual Studio version! Only the versions between 2017 and 2022 (inclusive) are supported!"),
            Sign("stl1002", 'yvals_core.h(902): error: static assertion failed with "error STL1002: Unexpected compiler version, expected CUDA 12.4 or newer."'),
        ),
    ),
    *also_if_first_error_is_in(r"torch/(lib/)?include|include/c\+\+|MSVC", "/env/torch/include/c10/util/Optional.h", Rule(
        "nvcc-host-compiler-bug",
        ("This nvcc mishandles the compiler's or torch's own headers, even if the pair is officially supported.",),
        ("Linux: Use a newer toolkit, or a gcc one version older: 10 with CUDA 11.5, and 11 with CUDA 12.0 or 12.1. Set both CC and CXX.", "Windows: Use a newer toolkit and torch, or an older MSVC toolset.", BUILD),
        (
            Sign("std_function.h*parameter packs not expanded", "/usr/include/c++/11/bits/std_function.h:435:145: error: parameter packs not expanded with '...':"),
            Sign("/tuple:*error: <body of constexpr function|mismatched argument pack>", "/usr/include/c++/6/tuple:502:1: error: body of constexpr function 'static constexpr bool std::_TC' not a return-statement", "medium"),
            Sign("cast.h*expected template-name", "pybind11/cast.h:45:120: error: expected template-name before '<' token"),
        ),
    )),
    Rule(
        "glibc-too-new-for-cuda",
        ("The system's glibc has headers that this toolkit's nvcc cannot compile.",),
        ("Compile against an older glibc, or use a newer toolkit.", Either(says("object_size"), ("Or turn off the checks that need this builtin:", *set_variable("NVCC_APPEND_FLAGS", "-U_FORTIFY_SOURCE -D_FORTIFY_SOURCE=0"))), BUILD),
        (
            Sign("mathcalls.h*exception specification is incompatible", '/usr/include/x86_64-linux-gnu/bits/mathcalls.h(79): error: exception specification is incompatible with that of previous function "cospi"'),
            undefined("__builtin_dynamic_object_size")[0],
            Sign("error: attribute '__malloc__' does not take arguments", '/usr/include/stdio.h(189): error: attribute "__malloc__" does not take arguments'),
        ),
        where(name=r"_*builtin_?dynamic_?object_?size|_*(Float32x4|Float64x2|SV\w+)_?t"),
    ),
    Rule(
        "cxx-standard-too-low",
        ("torch needs C++{standard}, and though the flag is given, the compiler is too old to honour it.",),
        (BUILD, "Linux: Or use g++ 11 or later, through both variables:", "Linux: $ export CC=gcc-11 CXX=g++-11", "Windows: Update Visual Studio's Build Tools, and add /Zc:__cplusplus."),
        (Sign(_TORCH_GUARD, "c++ -std=c++20 -c ops.cpp\nATen.h:5:2: error: #error C++20 or later compatible compiler is required to use ATen."),),
        _flag_suffices,
    ),
    Rule(
        "cxx-standard-too-low",
        ("torch needs C++{standard}, and the project asks for an older standard.", "The source needs a newer C++ standard than the project asks for."),
        (Either(known("standard"), (REPAIR,)), "By hand, remove the -std= flags from setup.py or CMakeLists.txt, or raise them.", "The flag must be -std=c++{standard}. If it is already, the compiler is too old."),
        (
            Sign(_TORCH_GUARD, "ATen.h:4:2: error: #error C++17 or later compatible compiler is required to use ATen."),
            Sign(_OLDER_GUARD, "C++17.h:27:2: error: #error You need C++17 to compile PyTorch"),
            *(sign._replace(sample=f"c++ -std=c++14 -c ops.cpp\n{sign.sample}", confidence="medium") for sign in not_in_std("optional")),
        ),
        lambda facts: not _flag_suffices(facts) and ("name" not in facts or (where(name=_LIBRARY_17 + f"|{_LIBRARY_20}" * ("flagged_standard" in facts))(facts))),
        explains=("missing-include", "torch-api-removed"),
    ),
    Rule(
        "compiler-output-undecodable",
        ("torch cannot decode what the compiler prints in this language, which hides any real error.",),
        ("Add the English language pack in the Visual Studio installer, and build again after:", "$ set VSLANG=1033", "$ chcp 65001"),
        (
            Sign(".decode(*)* <|* >unicodedecodeerror", "match = re.search(r'(\\d+)', compiler_info.decode(*SUBPROCESS_DECODE_ARGS).strip())\nUnicodeDecodeError: 'cp1' codec can't decode bytes", "medium"),
            Sign("error checking compiler version for cl: *codec can", "UserWarning: Error checking compiler version for cl: 'utf-8' codec can't decode byte 0xd3", "low"),
        ),
    ),
    Rule(
        "conda-linker",
        ("conda's own linker, in compiler_compat, does not go with this system's compiler or libraries.",),
        ("Set it aside, so that the system's is used:", '$ mv "$CONDA_PREFIX/compiler_compat/ld" "$CONDA_PREFIX/compiler_compat/ld.off"'),
        (Sign("compiler_compat/ld: *<file format not recognized|unable to initialize decompress|cannot find /lib|cannot find /usr/lib|unknown type [0x13]>", "/env/compiler_compat/ld: cannot find /lib64/libpthread.so.0", "medium"),),
    ),
    Rule(
        "openmp-missing",
        ("The project needs OpenMP, which this compiler lacks, as Apple's does.",),
        ("Install a compiler that has it, such as Homebrew's llvm with libomp, and name it in CC and CXX.",),
        (Sign("<unsupported option '-fopenmp|'omp.h' file not found>", "clang: error: unsupported option '-fopenmp'"),),
    ),
)
