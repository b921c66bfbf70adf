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

from ninjaless.runtime.arguments import swizzle_bytes

TENSOR_MAP_SIZE = 128
# Where a descriptor has this bit, TMA may touch so many bytes from its address on, even for a box out of bounds.
# The driver sets it by the shape, not by the memory that is there. CUTLASS and Triton clear it too.
_IS_LARGE, _LARGE_TENSOR = 1 << 21, 128 * 1024
_EARLY_START = ctypes.create_string_buffer(
    struct.pack("<i4xi60x", cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 1)
)

_UNREADABLE = ("INVALID_IMAGE", "INVALID_SOURCE", "NO_BINARY_FOR_GPU", "CALL_REQUIRES_NEWER_DRIVER")
# A kernel that ends in one of these spoils its context, and every later call returns the same.
_FAULTS = (
    *("ILLEGAL_ADDRESS", "MISALIGNED_ADDRESS", "INVALID_ADDRESS_SPACE", "ILLEGAL_INSTRUCTION", "INVALID_PC"),
    *("ASSERT", "HARDWARE_STACK_ERROR", "LAUNCH_FAILED", "LAUNCH_TIMEOUT", "ECC_UNCORRECTABLE"),
)
_modules: dict[tuple[bytes, int], Any] = {}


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


@functools.cache
def shared_memory_limit(index: int) -> int:
    primary_context(index)
    attribute = cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
    return int(check(cuda.cuDeviceGetAttribute(attribute, check(cuda.cuDeviceGet(index)))))


@functools.cache
def load(image: bytes, symbol: str, index: int) -> Any:
    """Load a kernel on a device for the life of the process, and let it use all the shared memory there is."""
    attributes = cuda.CUfunction_attribute
    with current(index):
        function = _with_memory(cuda.cuModuleGetFunction, module(image, index), symbol.encode())
        static = check(cuda.cuFuncGetAttribute(attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
        dynamic = shared_memory_limit(index) - static
        check(cuda.cuFuncSetAttribute(function, attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic))
    return function


def module(image: bytes, index: int) -> Any:
    """An image's one copy on a device, so that its kernels share their `__device__` and `__constant__` variables."""
    if (image, index) not in _modules:
        with current(index):
            loaded = _with_memory(cuda.cuModuleLoadData, image)
        _modules.setdefault((image, index), loaded)  # of threads that race, all use the first's
    return _modules[image, index]


def _with_memory(call: Any, *arguments: Any) -> Any:
    """Make a call that may need memory which torch's allocator holds unused."""
    if (result := call(*arguments))[0] == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        torch.cuda.empty_cache()
        result = call(*arguments)
    return check(result)


def early_start() -> bytes:
    """The end of a CUlaunchConfig for a programmatic dependent launch, which graphs can hold from CUDA 12.3 on."""
    return struct.pack("<QI", ctypes.addressof(_EARLY_START), check(cuda.cuDriverGetVersion()) >= 12030)


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


@functools.lru_cache(maxsize=4096)
def tensor_map(
    address: int,
    index: int,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    box: tuple[int, ...],
    span: int,
) -> bytes:
    """Encode a TMA descriptor that is swizzled, and reads zeros out of bounds. Axes are outermost first."""
    # Through ctypes, because the result must be 64-byte aligned and cuda-bindings' own object is not.
    room = ctypes.create_string_buffer(2 * TENSOR_MAP_SIZE)
    aligned = ctypes.addressof(room) + -ctypes.addressof(room) % TENSOR_MAP_SIZE
    itemsize, swizzle = dtype.itemsize, swizzle_bytes(dtype, box)
    kind = "FLOAT32" if dtype == torch.float32 else f"UINT{8 * itemsize}"  # it matters only to copies that add
    wide, narrow = ctypes.c_uint64 * len(shape), ctypes.c_uint32 * len(shape)
    with current(index):
        status = library().cuTensorMapEncodeTiled(
            ctypes.c_void_p(aligned),
            int(getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}")),
            len(shape),
            ctypes.c_void_p(address),
            wide(*reversed(shape)),
            wide(*(stride * itemsize for stride in reversed(strides[:-1]))),
            narrow(swizzle // itemsize, *reversed(box[:-1])),  # a wider row takes several copies
            narrow(*[1] * len(shape)),
            int(cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            int(getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}B")),
            int(cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
            int(cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        )
    check((status,))
    if span * itemsize < _LARGE_TENSOR:
        ctypes.c_uint64.from_address(aligned + 8).value &= ~_IS_LARGE
    return ctypes.string_at(aligned, TENSOR_MAP_SIZE)
