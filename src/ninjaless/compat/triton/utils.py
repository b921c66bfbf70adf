"""What Triton asks of `driver.active.utils`, under its names. Inductor's workers make one, so that starts no CUDA."""

from __future__ import annotations

import ctypes
import functools
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from cuda.bindings import driver as cuda

from ninjaless.runtime import internals
from ninjaless.runtime.device import triton_release
from ninjaless.runtime.nvidia import driver, tensor_maps
from ninjaless.runtime.nvidia.cubin import Shape, parameter_sizes
from ninjaless.runtime.nvidia.launcher import CONFIG

_PROPERTIES = {
    "max_shared_mem": "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
    "max_num_regs": "MAX_REGISTERS_PER_BLOCK",
    "multiprocessor_count": "MULTIPROCESSOR_COUNT",
    "warpSize": "WARP_SIZE",
    "sm_clock_rate": "CLOCK_RATE",
    "mem_clock_rate": "MEMORY_CLOCK_RATE",
    "mem_bus_width": "GLOBAL_MEMORY_BUS_WIDTH",
}
_USUAL_SHARED_MEMORY = 48 * 1024
_FUNCTION = cuda.CUfunction_attribute

loaded: dict[int, list[int]] = {}  # the sizes of each function's parameters, as its machine code expects them


class Utils:
    def get_device_properties(self, index: int) -> dict[str, int]:
        return {key: driver.attribute(name, index) for key, name in _PROPERTIES.items()}

    @internals.outside_compiler
    def load_binary(self, name: str, image: bytes, shared_memory: int, index: int) -> tuple[int, ...]:
        module = driver.new_module(image, index)
        function = driver.function_in(module, name, index)
        wanted = "NUM_REGS", "LOCAL_SIZE_BYTES", "MAX_THREADS_PER_BLOCK"
        with driver.current(index):
            registers, spilled, threads = (
                driver.check(cuda.cuFuncGetAttribute(getattr(_FUNCTION, f"CU_FUNC_ATTRIBUTE_{each}"), function))
                for each in wanted
            )
            if shared_memory > _USUAL_SHARED_MEMORY:
                driver.check(cuda.cuFuncSetCacheConfig(function, cuda.CUfunc_cache.CU_FUNC_CACHE_PREFER_SHARED))
        loaded[int(function)] = parameter_sizes.__wrapped__(image, name)  # its cache would keep the image
        return int(module), int(function), registers, spilled // 4, threads

    def unload_module(self, module: int, is_ending: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_ending():  # by then this module's names may be gone
            cuda.cuModuleUnload(module)

    def set_printf_fifo_size(self, size: int) -> None:
        limit = cuda.CUlimit.CU_LIMIT_PRINTF_FIFO_SIZE
        with driver.current_of_torch():
            if driver.check(cuda.cuCtxGetLimit(limit)) != size:  # once a kernel has printed, setting it fails
                driver.check(cuda.cuCtxSetLimit(limit, size))

    def cuOccupancyMaxActiveClusters(self, function: int, shared_memory: int, blocks: int) -> int:
        allow_large_clusters(function)
        attributes, count = driver.launch_attributes(("CLUSTER_DIMENSION", (blocks, 1, 1))), ctypes.c_int()
        config = struct.pack("<" + CONFIG, Shape((blocks, 1, 1), (128, 1, 1), shared_memory).packed(), 0, attributes)
        ask = driver.library().cuOccupancyMaxActiveClusters
        driver.check((ask(ctypes.byref(count), ctypes.c_void_p(function), config),))
        return count.value

    def fill_tma_descriptor_tiled(
        self,
        address: int,
        swizzle: int,
        itemsize: int,
        kind: int,
        box: Sequence[int],
        shape: Sequence[int],
        strides: Sequence[int],
        pads_with_nan: int = 0,
        *window: Sequence[int],
    ) -> tensor_maps.Descriptor:
        layout = kind, itemsize, tuple(shape), tuple(strides), tuple(box), swizzle, pads_with_nan
        return _descriptor(address, layout, tuple(map(tuple, window)) if window else None)

    fill_tma_descriptor_im2col = fill_tma_descriptor = fill_tma_descriptor_tiled

    if triton_release() == (3, 4):

        def fill_tma_descriptor(self, into: int, *arguments: Any) -> None:  # type: ignore[misc,no-redef]
            ctypes.memmove(into, self.fill_tma_descriptor_tiled(*arguments).encoded, tensor_maps.SIZE)


def allow_large_clusters(function: int) -> None:
    allowed = _FUNCTION.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
    with driver.current_of_torch():
        driver.check(cuda.cuFuncSetAttribute(function, allowed, 1))


@functools.lru_cache(maxsize=4096)
def _descriptor(address: int, layout: Any, window: Any) -> tensor_maps.Descriptor:
    return tensor_maps.encode(address, torch.cuda.current_device(), tensor_maps.Layout(*layout), window)
