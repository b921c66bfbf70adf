"""Running a cubin on torch's current stream."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch

from ninjaless.runtime import internals
from ninjaless.runtime.nvidia import driver
from ninjaless.runtime.nvidia.cubin import parameter_sizes

CONFIG = "28s4xQ16s"  # the shape, the stream, and the attributes' address and count

# A kernel parameter: its bytes if every launch passes the same, or else the `struct` format of its value.
Parameter = bytes | str


def check_layout(image: bytes, symbol: str, parameters: Sequence[Parameter]) -> None:
    """Refuse to launch with parameters that the machine code would misread."""
    packed, expected = [_size(parameter) for parameter in parameters], parameter_sizes(image, symbol)
    if packed != expected:
        raise RuntimeError(f"kernel {symbol} takes parameters of {expected} bytes, but ninjaless packs {packed}")


def _size(parameter: Parameter) -> int:
    return len(parameter) if isinstance(parameter, bytes) else struct.calcsize("<" + parameter)


class Frame:
    """The memory that the driver reads at a launch: its CUlaunchConfig, the arguments, and a table of pointers to them.

    Varying parameters follow the config and adjoin, so that one `pack_into` writes all that a launch changes.
    """

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        order = sorted(range(len(parameters)), key=lambda index: isinstance(parameters[index], bytes))
        contents = [p if isinstance(p := parameters[index], bytes) else bytes(_size(p)) for index in order]
        self.buffer = ctypes.create_string_buffer(bytes(_size(CONFIG)) + b"".join(contents))
        starts = accumulate(map(len, contents), initial=ctypes.addressof(self.buffer) + _size(CONFIG))
        self.table = (ctypes.c_void_p * len(order))(*(start for _, start in sorted(zip(order, starts, strict=False))))
        self.config, self.arguments = ctypes.byref(self.buffer), ctypes.byref(self.table)


def launcher(
    image: bytes, symbol: str, index: int, parameters: Sequence[Parameter], starts_early: bool = False, ptx: bytes = b""
) -> Callable[..., None]:
    """Load a kernel on one device. Any thread may call the result, with a packed `Shape` and the varying values.

    Given the `ptx` of an image for an older GPU, the driver assembles that for this one.
    """
    check_layout(image, symbol, parameters)
    layout = struct.Struct("<" + CONFIG + "".join(p for p in parameters if isinstance(p, str)))
    _, _, _, *values = layout.unpack(bytes(layout.size))
    return _launcher_of(len(values))(
        index=index,
        function=ctypes.c_void_p.from_param(int(driver.load(ptx or image, symbol, index))),
        # ctypes converts four arguments in less time than cuda-bindings does cuLaunchKernel's eleven.
        launch_kernel=driver.library().cuLaunchKernelEx,
        current_stream=internals.stream_getter(index),
        attributes=driver.early_start() if starts_early else b"",
        pack=layout.pack_into,
        new_frame=functools.partial(Frame, parameters),
    )


@functools.cache
def _launcher_of(count: int) -> Callable[..., Callable[..., None]]:
    """Written out for so many values: passing them on as `*values` would cost 4% of a launch."""
    values = ", ".join(f"value{place}" for place in range(count))
    source = f"""
def launcher(index, function, launch_kernel, current_stream, attributes, pack, new_frame):
    is_only_device = torch.cuda.device_count() == 1
    idle_frames = []  # as many as threads have launched at once

    def launch(shape, {values}):
        try:
            frame = idle_frames.pop()
        except IndexError:
            frame = new_frame()
        pack(frame.buffer, 0, shape, current_stream(index), attributes, {values})
        if not is_only_device or launch_kernel(frame.config, function, frame.arguments, None):
            with driver.current(index):  # the thread may have another device's context, or none yet
                driver.check((launch_kernel(frame.config, function, frame.arguments, None),))
        idle_frames.append(frame)

    return launch
"""
    scope: dict[str, Any] = {"torch": torch, "driver": driver}
    exec(source, scope)
    return scope["launcher"]
