"""The CUDA driver calls that ninjaless needs. All exist in driver 525."""

from __future__ import annotations

import ctypes
import functools
import os
import struct
import sys
from typing import Any

import torch
from cuda.bindings import driver as cuda

_UNREADABLE = ("INVALID_IMAGE", "INVALID_SOURCE", "NO_BINARY_FOR_GPU", "CALL_REQUIRES_NEWER_DRIVER")
# A kernel that ends in one of these spoils its context, and every later call returns the same.
_FAULTS = (
    *("ILLEGAL_ADDRESS", "MISALIGNED_ADDRESS", "INVALID_ADDRESS_SPACE", "ILLEGAL_INSTRUCTION", "INVALID_PC"),
    *("ASSERT", "HARDWARE_STACK_ERROR", "LAUNCH_FAILED", "LAUNCH_TIMEOUT", "ECC_UNCORRECTABLE"),
)
_modules: dict[tuple[bytes, int], Any] = {}
_attribute_tables: dict[bytes, Any] = {}  # launches hold their addresses


class DriverError(RuntimeError):
    """The CUDA driver refused a call."""


class EarlierFault(DriverError):
    """The driver reports the fault of a kernel that ran before this call, which may be anyone's."""


def check(result: tuple[Any, ...]) -> Any:
    """Unwrap cuda-bindings' (status, value), or raise."""
    if result[0]:
        status = cuda.CUresult(result[0])
        message = f"{status.name}: {cuda.cuGetErrorString(status)[1].decode()}."
        # Only a blocking launch can return its own kernel's fault.
        if status.name.removeprefix("CUDA_ERROR_") in _FAULTS and os.environ.get("CUDA_LAUNCH_BLOCKING") != "1":
            raise EarlierFault(
                f"An earlier kernel on this GPU faulted, and CUDA reports that at every later call: {message} "
                "To find the kernel, run again with CUDA_LAUNCH_BLOCKING=1."
            )
        raise DriverError(message + _advice(status))
    return result[-1]


def _advice(status: Any) -> str:
    if status == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:  # tools that shrink a batch look for torch's words
        return " CUDA out of memory. The driver needs some MiB that torch has not reserved; free a tensor."
    if status.name.removeprefix("CUDA_ERROR_") in _UNREADABLE:
        major, minor = cuda_version()
        return (
            f" The NVIDIA driver, which is for CUDA {major}.{minor}, is probably older than this kernel's compiler; "
            f"update it, or install a torch built for CUDA {major}.{minor} or earlier."
        )
    return ""


def cuda_version() -> tuple[int, int]:
    """The newest CUDA that the driver knows."""
    return divmod(cuda.cuDriverGetVersion()[1] // 10, 100)


@functools.cache
def primary_context(index: int) -> Any:
    """The context that torch uses on a device."""
    check(cuda.cuInit(0))
    return check(cuda.cuDevicePrimaryCtxRetain(check(cuda.cuDeviceGet(index))))


class current:
    """Make a device current for this thread, then restore the one that was, if any."""

    def __init__(self, index: int) -> None:
        self._context = primary_context(index)

    def __enter__(self) -> None:
        self._previous = check(cuda.cuCtxGetCurrent())
        self._switches = int(self._previous) != int(self._context)
        if self._switches:
            check(cuda.cuCtxSetCurrent(self._context))

    def __exit__(self, *_: object) -> None:
        if self._switches and int(self._previous):
            cuda.cuCtxSetCurrent(self._previous)


def current_of_torch() -> current:
    return current(torch.cuda.current_device())


@functools.cache  # asking for a clock takes a millisecond
def attribute(name: str, index: int) -> int:
    check(cuda.cuInit(0))
    wanted = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(check(cuda.cuDeviceGetAttribute(wanted, check(cuda.cuDeviceGet(index)))))


def shared_memory_limit(index: int) -> int:
    return attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN", index)


@functools.cache
def load(image: bytes, symbol: str, index: int) -> Any:
    """Load a kernel on a device for the life of the process."""
    return function_in(module(image, index), symbol, index)


def function_in(module: Any, symbol: str, index: int) -> Any:
    """It may use all the shared memory there is."""
    attributes = cuda.CUfunction_attribute
    with current(index):
        function = _with_memory(cuda.cuModuleGetFunction, module, symbol.encode())
        static = check(cuda.cuFuncGetAttribute(attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
        dynamic = shared_memory_limit(index) - static
        check(cuda.cuFuncSetAttribute(function, attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic))
    return function


def module(image: bytes, index: int) -> Any:
    """An image's one copy on a device, so that its kernels share their `__device__` and `__constant__` variables."""
    if (image, index) not in _modules:
        _modules.setdefault((image, index), new_module(image, index))  # of threads that race, all use the first's
    return _modules[image, index]


def new_module(image: bytes, index: int) -> Any:
    with current(index):
        return _with_memory(cuda.cuModuleLoadData, image)


def _with_memory(call: Any, *arguments: Any) -> Any:
    """Make a call that may need memory which torch's allocator holds unused."""
    if (result := call(*arguments))[0] == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        torch.cuda.empty_cache()
        result = call(*arguments)
    return check(result)


def early_start() -> bytes:
    """For a programmatic dependent launch, which graphs can hold from CUDA 12.3 on."""
    return launch_attributes(("PROGRAMMATIC_STREAM_SERIALIZATION", (1,))) if cuda_version() >= (12, 3) else b""


def launch_attributes(*attributes: tuple[str, tuple[int, ...]]) -> bytes:
    """The end of a CUlaunchConfig, from the name and the numbers of each attribute."""
    names = cuda.CUlaunchAttributeID
    rows = b"".join(
        struct.pack("<i4x64s", getattr(names, f"CU_LAUNCH_ATTRIBUTE_{name}"), struct.pack(f"<{len(value)}I", *value))
        for name, value in attributes
    )
    table = _attribute_tables.setdefault(rows, ctypes.create_string_buffer(rows))
    return struct.pack("<QI", ctypes.addressof(table), len(attributes))


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
