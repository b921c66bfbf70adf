"""The one way onto an NVIDIA GPU: run a cubin on torch's current stream."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from cuda.bindings import driver as cuda

from ninjaless.runtime import driver
from ninjaless.runtime.cubin import parameter_sizes

Extent = tuple[int, int, int]

# A kernel parameter: its bytes if every launch passes the same, or else the `struct` format of its value.
Parameter = bytes | str

_expected_sizes = functools.lru_cache(maxsize=1024)(parameter_sizes)


def check_layout(image: bytes, symbol: str, parameters: Sequence[Parameter]) -> None:
    """Refuse to launch with parameters that the machine code would misread."""
    packed, expected = [_size(parameter) for parameter in parameters], _expected_sizes(image, symbol)
    if packed != expected:
        raise RuntimeError(f"kernel {symbol} takes parameters of {expected} bytes, but ninjaless packs {packed}")


def _size(parameter: Parameter) -> int:
    return len(parameter) if isinstance(parameter, bytes) else struct.calcsize("<" + parameter)


class _Frame(threading.local):
    """A thread's own copy of the arguments, and the table of pointers into it that the driver reads.

    Varying parameters come first and adjoin, so that one `pack_into` writes all that a launch changes.
    """

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        order = sorted(range(len(parameters)), key=lambda index: isinstance(parameters[index], bytes))
        contents = [p if isinstance(p := parameters[index], bytes) else bytes(_size(p)) for index in order]
        self.buffer = ctypes.create_string_buffer(b"".join(contents))
        starts = accumulate(map(len, contents), initial=ctypes.addressof(self.buffer))
        self.table = (ctypes.c_void_p * len(order))(*(start for _, start in sorted(zip(order, starts, strict=False))))
        self.address = ctypes.addressof(self.table)


class Launcher:
    """A kernel loaded on one device. Any thread may call it, with the values of the varying parameters."""

    def __init__(self, image: bytes, symbol: str, index: int, parameters: Sequence[Parameter]) -> None:
        check_layout(image, symbol, parameters)
        self._function = driver.load(image, symbol, index)
        self._index = index
        self._context = int(driver.primary_context(index))
        self._pack = struct.Struct("<" + "".join(p for p in parameters if isinstance(p, str))).pack_into
        self._frame = _Frame(parameters)

    def __call__(self, grid: Extent, block: Extent, shared_memory: int, values: Sequence[Any]) -> None:
        if int(cuda.cuCtxGetCurrent()[1]) != self._context:  # a new thread, or another device is current
            with driver.current(self._index):
                return self(grid, block, shared_memory, values)
        frame = self._frame
        self._pack(frame.buffer, 0, *values)
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        result = cuda.cuLaunchKernel(self._function, *grid, *block, shared_memory, stream, frame.address, 0)
        if result[0]:
            driver.check(result)
        return None
