"""A launcher for one compiled Triton kernel: a Python function, written out for its signature."""

from __future__ import annotations

import ctypes
import functools
import inspect
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

from triton import knobs
from triton.backends.nvidia import driver as stock

from ninjaless.compat.triton import utils
from ninjaless.compat.triton.signatures import Signature, address, bfloat16
from ninjaless.runtime import internals
from ninjaless.runtime.device import triton_release
from ninjaless.runtime.nvidia import driver
from ninjaless.runtime.nvidia.launcher import CONFIG, Frame

_LARGEST_PORTABLE_CLUSTER = 8
_SPREAD = 1  # a cluster's blocks over the SMs

# An empty chain of hooks is not called: that would take a tenth of the launch.
_LAUNCH = """
def launch(x, y, z, stream, function, _, about, on_entry, on_exit, {arguments}):
    {descriptors}
    if on_entry is not None and (type(on_entry) is not Chain or on_entry.calls):
        on_entry(about)
    if x > 0 and y > 0 and z > 0:
        {scratch}
        try:
            frame = idle_frames.pop()
        except IndexError:
            frame = new_frame()
        try:
            pack(frame.buffer, 0, {grid}, block, stream, attributes, {quickly})
        except (AttributeError, OverflowError, struct.error):
            pack(frame.buffer, 0, {grid}, block, stream, attributes, *carefully({values}), {scratch_addresses})
        handle = handles.get(function) or first_launch(function)
        if launch_kernel(frame.config, handle, frame.arguments, None):
            with driver.current_of_torch():  # this thread may have no context yet
                driver.check((launch_kernel(frame.config, handle, frame.arguments, None),))
        idle_frames.append(frame)
    if on_exit is not None and (type(on_exit) is not Chain or on_exit.calls):
        on_exit(about)
"""


@internals.outside_compiler
def launcher(source: Any, metadata: Any) -> Callable[..., None]:
    """It takes what Triton's `CudaLauncher` does. Any thread may call it."""
    maps = getattr(metadata, "tensordesc_meta", None)
    signature = Signature(source.signature, bool(maps))
    parameters, cluster, scratch = signature.parameters, _cluster(metadata), _scratch(metadata)
    formats = [*(each.format for each in parameters), *"Q" * len(scratch)]
    handles: dict[int, object] = {}

    def first_launch(function: int) -> object:
        packed = [struct.calcsize(each) for each in formats]
        expected = utils.loaded.get(function, packed)
        if packed[: max(len(expected), len(parameters))] != expected:  # hand-written PTX may lack the scratch pointers
            raise RuntimeError(
                f"kernel {metadata.name} takes parameters of {expected} bytes, but ninjaless packs {packed}. Please "
                "report this with Triton's version, and meanwhile run: ninjaless provide --undo triton"
            )
        if math.prod(cluster) > _LARGEST_PORTABLE_CLUSTER:
            utils.allow_large_clusters(function)
        return handles.setdefault(function, ctypes.c_void_p.from_param(function))

    scratch_addresses = [f"address(s{place})" if each else "0" for place, each in enumerate(scratch)]
    text = _LAUNCH.format(
        arguments=", ".join(signature.arguments),
        descriptors="; ".join(f"d{at} = members[{at}]({value})" for at, value in enumerate(signature.descriptors)),
        scratch="; ".join(f"s{at} = scratch[{at}](x * y * z, stream)" for at, each in enumerate(scratch) if each),
        grid=", ".join(axis if size == 1 else f"{axis} * {size}" for axis, size in zip("xyz", cluster, strict=True)),
        quickly=", ".join([*(each.quickly for each in parameters), *scratch_addresses]),
        values=", ".join(each.value for each in parameters),
        scratch_addresses=", ".join(scratch_addresses),
    )
    scope: dict[str, Any] = {
        "members": [_members(each) for each in maps or [None] * len(signature.descriptors)],
        "scratch": scratch,
        "idle_frames": [],  # as many as threads have launched at once
        "new_frame": functools.partial(Frame, formats),
        "pack": struct.Struct("<" + CONFIG.replace("28s", "3I16s") + "".join(formats)).pack_into,
        "block": struct.pack("<4I", 32 * metadata.num_warps, 1, 1, metadata.shared),
        "attributes": _attributes(metadata, cluster),
        "carefully": lambda *values: [each.carefully(value) for each, value in zip(parameters, values, strict=True)],
        "Chain": getattr(knobs, "HookChain", None),
        "handles": handles,
        "first_launch": first_launch,
        "launch_kernel": driver.library().cuLaunchKernelEx,
        "address": address,
        "bfloat16": bfloat16,
        "driver": driver,
        "struct": struct,
    }
    exec(compile(text, "<ninjaless's launcher for Triton>", "exec"), scope)
    return internals.outside_compiler(scope.pop("launch"))


def _cluster(metadata: Any) -> Sequence[int]:
    return metadata.cluster_dims if triton_release() < (3, 6) and metadata.num_ctas > 1 else (metadata.num_ctas, 1, 1)


def _attributes(metadata: Any, cluster: Sequence[int]) -> bytes:
    wanted = [
        (metadata.launch_pdl, "PROGRAMMATIC_STREAM_SERIALIZATION", (1,)),
        (metadata.launch_cooperative_grid, "COOPERATIVE", (1,)),
        (metadata.num_ctas > 1, "CLUSTER_DIMENSION", tuple(cluster)),
        (metadata.num_ctas > 1, "CLUSTER_SCHEDULING_POLICY_PREFERENCE", (_SPREAD,)),
    ]
    return driver.launch_attributes(*[(name, value) for is_wanted, name, value in wanted if is_wanted])


def _scratch(metadata: Any) -> list[Callable[[int, int], object] | None]:
    """For each pointer that Triton appends, what allocates for so many programs on a stream, if it needs memory."""

    def allocator(kind: str) -> Callable[[int, int], object] | None:
        size, alignment = (getattr(metadata, f"{kind}_scratch_{fact}") for fact in ("size", "align"))
        each = size * metadata.num_ctas
        return size and (lambda programs, stream: internals.triton_allocator(kind)(programs * each, alignment, stream))

    return [allocator(kind) or None for kind in ("global", "profile") if hasattr(metadata, f"{kind}_scratch_size")]


def _members(layout: object) -> Callable[[object], Sequence[object]]:
    """Triton's own function takes a descriptor apart, and has `Utils` encode it. From 3.8 it ignores a third input."""
    expand = stock.make_tensordesc_arg
    if len(inspect.signature(expand).parameters) == 2:
        return lambda descriptor: expand(descriptor, layout)
    return lambda descriptor: expand(descriptor, layout, None)
