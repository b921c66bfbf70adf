"""The one way onto an NVIDIA GPU: run a cubin on torch's current stream."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch

from ninjaless.runtime import driver
from ninjaless.runtime.cubin import parameter_sizes

Shape = tuple[int, ...]  # the grid's three sides, the block's three, and bytes of dynamic shared memory
_CONFIG = "7I4xQ16x"  # those, the stream, and no attributes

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


class _Frame:
    """The memory that the driver reads at a launch: its CUlaunchConfig, the arguments, and a table of pointers to them.

    Varying parameters follow the config and adjoin, so that one `pack_into` writes all that a launch changes.
    """

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        order = sorted(range(len(parameters)), key=lambda index: isinstance(parameters[index], bytes))
        contents = [p if isinstance(p := parameters[index], bytes) else bytes(_size(p)) for index in order]
        self.buffer = ctypes.create_string_buffer(bytes(_size(_CONFIG)) + b"".join(contents))
        starts = accumulate(map(len, contents), initial=ctypes.addressof(self.buffer) + _size(_CONFIG))
        self.table = (ctypes.c_void_p * len(order))(*(start for _, start in sorted(zip(order, starts, strict=False))))


class Launcher:
    """A kernel loaded on one device. Any thread may call it, with the values of the varying parameters."""

    def __init__(self, image: bytes, symbol: str, index: int, parameters: Sequence[Parameter]) -> None:
        check_layout(image, symbol, parameters)
        self._function = ctypes.c_void_p(int(driver.load(image, symbol, index)))
        self._index, self._parameters = index, parameters
        self._pack = struct.Struct("<" + _CONFIG + "".join(p for p in parameters if isinstance(p, str))).pack_into
        # ctypes converts four arguments in less time than cuda-bindings does cuLaunchKernel's eleven.
        self._launch = driver.library().cuLaunchKernelEx
        self._stream = torch._C._cuda_getCurrentRawStream
        self._is_only_device = torch.cuda.device_count() == 1
        # A pool, and no threading.local: autograd's threads lose their Python state after every backward pass.
        self._idle_frames = [_Frame(parameters)]

    def __call__(self, shape: Shape, *values: Any) -> None:
        try:
            frame = self._idle_frames.pop()
        except IndexError:
            frame = _Frame(self._parameters)
        self._pack(frame.buffer, 0, *shape, self._stream(self._index), *values)
        if not self._is_only_device or self._launch(frame.buffer, self._function, frame.table, None):
            with driver.current(self._index):  # the thread may have another device's context, or none yet
                driver.check((self._launch(frame.buffer, self._function, frame.table, None),))
        self._idle_frames.append(frame)
