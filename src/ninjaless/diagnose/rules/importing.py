"""Importing an extension that has been built."""

from __future__ import annotations

from ninjaless.diagnose.rules.schema import REBUILD, Rule, Sign, missing_shared_object, where

_SYMBOL = "<undefined symbol:|symbol not found:|symbol not found in flat namespace> '{symbol}"
_OF_TORCH = r"_*Z\w{0,4}?(2at|3c10|5torch|6caffe2)\w*"
_HAS_A_STRING = r"\w*(cxx11\w*|Ss)"

RULES = (
    Rule(
        "cxx11-abi-mismatch",
        ("The extension and torch use different C++ string ABIs, or it was built for another torch.",),
        ("Take the wheel whose cxx11abi tag and torch version match these:", '$ python -c "import torch; print(torch.__version__, torch._C._GLIBCXX_USE_CXX11_ABI)"', *REBUILD),
        (Sign(_SYMBOL, "ImportError: ops.so: undefined symbol: _ZN3c105ErrorC2ENS_14SourceLocationESs"),),
        where(symbol=f"(?={_OF_TORCH}){_HAS_A_STRING}"),
        explains=("torch-abi-mismatch",),
    ),
    Rule(
        "torch-abi-mismatch",
        ("The extension was built for another version of torch than the installed one.",),
        REBUILD,
        (
            Sign(_SYMBOL, "ImportError: ops.so: undefined symbol: _ZN3c104cuda9SetDeviceEi"),
            missing_shared_object("torch_cuda_cu.so"),
            Sign("dll load failed while importing *<specified procedure could not be found|找不到指定的程序>", "ImportError: DLL load failed while importing _C: The specified procedure could not be found.", "medium"),
        ),
        where(symbol=_OF_TORCH, library=r"(torch_cuda\w*|c10_cuda)\.so"),
    ),
    Rule(
        "cuda-runtime-mismatch",
        ("The extension needs lib{library}, of another CUDA version than torch brings.",),
        ("Install its wheel for the CUDA version that this prints, or build it here. LD_LIBRARY_PATH is rarely the answer.", '$ python -c "import torch; print(torch.version.cuda)"'),
        (missing_shared_object("cudart.so.11.0"),),
        where(library=r"(cu(dart|blas|blasLt|sparse|solver|fft|rand|dnn)|nvrtc)\.so[\d.]+"),
    ),
    Rule(
        "torch-not-imported-first",
        ("The extension was imported before torch, whose libraries it needs.",),
        ("Put `import torch` above the extension's import. If it is there already, the extension is for another torch: rebuild it.",),
        (missing_shared_object("c10.so"),),
        where(library=r"(c10|torch|torch_cpu|torch_python)\.so"),
    ),
    Rule(
        "libstdcxx-too-old",
        ("The libstdc++ that Python loads is older than the compiler that built the extension.",),
        ("Update the copy that the line above names. If it is conda's:", "$ conda install -c conda-forge libstdcxx-ng"),
        (Sign("version '<glibcxx|cxxabi>_{glibcxx}' not found", "ImportError: /opt/conda/lib/libstdc++.so.6: version `GLIBCXX_3.4.30' not found (required by ops.so)"),),
    ),
    Rule(
        "glibc-too-old",
        ("The wheel needs glibc {glibc}, which is newer than this system's.",),
        ("Do not upgrade glibc. Use an older release of the wheel, or build from source here.", "$ ninjaless build pip install ."),
        (Sign("glibc_{glibc}' not found", "ImportError: /lib/x86_64-linux-gnu/libc.so.6: version `GLIBC_2.32' not found (required by ops.so)"),),
    ),
)
