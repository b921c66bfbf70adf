"""Encoding TMA descriptors. Axes are outermost first, as in PyTorch."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from cuda.bindings import driver as cuda

from ninjaless.runtime.arguments import swizzle_bytes
from ninjaless.runtime.nvidia import driver

SIZE = 128
# With this bit set, TMA may touch the first 128 KiB from the descriptor's address, even for a box out of bounds.
# The driver sets it by the shape, not by the memory that is there. CUTLASS and Triton clear it too.
_IS_LARGE, _LARGE_TENSOR = 1 << 21, 128 * 1024
_NOT_INTERLEAVED = int(cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE)
_PROMOTION = int(cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B)


class Layout(NamedTuple):
    kind: int  # a CUtensorMapDataType
    itemsize: int
    shape: Sequence[int]
    strides: Sequence[int]
    box: Sequence[int]  # for im2col: pixels, and channels
    swizzle: int  # a CUtensorMapSwizzle
    pads_with_nan: int = 0


class Descriptor:
    """Through ctypes, because it must be 64-byte aligned and cuda-bindings' own object is not."""

    encoded: bytes

    def __init__(self) -> None:
        self._room = ctypes.create_string_buffer(2 * SIZE)

    def tma_desc_cpu_ptr(self) -> int:
        """Triton and Inductor ask for its address by this name."""
        return ctypes.addressof(self._room) + -ctypes.addressof(self._room) % SIZE


def encode(
    address: int, index: int, layout: Layout, window: Sequence[Sequence[int]] | None = None, span: int | None = None
) -> Descriptor:
    """An im2col descriptor has a `window`: its lower and upper corners, and its steps.

    `span` is the elements that there really are, if the shape claims more.
    """
    kind, itemsize, shape, strides, box, swizzle, pads_with_nan = layout
    wide, narrow = ctypes.c_uint64 * len(shape), ctypes.c_int32 * len(shape)
    if window:
        lower, upper, steps = (narrow(*reversed(each)) for each in window)
        function, walk = driver.library().cuTensorMapEncodeIm2col, (lower, upper, *reversed(box), steps)
    else:
        function, walk = driver.library().cuTensorMapEncodeTiled, (narrow(*reversed(box)), narrow(*[1] * len(shape)))
    aligned = (descriptor := Descriptor()).tma_desc_cpu_ptr()
    sizes = wide(*reversed(shape)), wide(*(stride * itemsize for stride in reversed(strides[:-1])))
    tensor = ctypes.c_void_p(aligned), kind, len(shape), ctypes.c_void_p(address), *sizes
    with driver.current(index):
        status = function(*tensor, *walk, _NOT_INTERLEAVED, swizzle, _PROMOTION, pads_with_nan)
    if status == cuda.CUresult.CUDA_ERROR_INVALID_VALUE:
        raise driver.DriverError(f"TMA cannot read {layout} at {address:#x}")
    driver.check((status,))
    if span is None:
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if span * itemsize < _LARGE_TENSOR and not window:
        ctypes.c_uint64.from_address(aligned + 8).value &= ~_IS_LARGE
    descriptor.encoded = ctypes.string_at(aligned, SIZE)
    return descriptor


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
    """For our own kernels: it is swizzled, and reads zeros out of bounds."""
    itemsize, swizzle = dtype.itemsize, swizzle_bytes(dtype, box)
    kind = "FLOAT32" if dtype == torch.float32 else f"UINT{8 * itemsize}"  # it matters only to copies that add
    layout = Layout(
        int(getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}")),
        itemsize,
        shape,
        strides,
        (*box[:-1], swizzle // itemsize),  # a wider row takes several copies
        int(getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}B")),
    )
    return encode(address, index, layout, span=span).encoded
