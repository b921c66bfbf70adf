"""Binding a launch to a GPU: find its cubin, check that it fits, and pack all arguments but the addresses."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ninjaless.runtime import device as devices
from ninjaless.runtime.arguments import Constant, CudaKernel, Integer, Launch, Pointer, TensorMap
from ninjaless.runtime.device import Gpu, gpu_of
from ninjaless.runtime.nvidia import cuda_compiler
from ninjaless.runtime.nvidia.cubin import Cubin, Shape, parameter_sizes
from ninjaless.runtime.paths import VARIABLE, dry_run

_SCRATCH_POINTERS = 2  # at most; Triton appends one or two, by release
_TENSOR_MEMORY = 512  # columns
_MOST_THREADS = 1024
_OLDEST_THREADED_TRITON = 3, 6
_int32, _int64, _float32 = (struct.Struct(format).pack for format in ("<i", "<q", "<f"))
_cubins: dict[Hashable, Cubin] = {}


class Packed:
    """A launch's arguments, sorted in one pass. A new size costs only this: it finds the cubin of an earlier one."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self._is_triton = launch, not isinstance(launch.kernel, CudaKernel)
        self._compiled_in: list[object] = []
        self._parameters: list[bytes | str] = []  # the bytes of each, or for an address its `struct` format
        self.addressed: list[Pointer | TensorMap] = []
        self._add(launch.arguments)

    def _add(self, tree: tuple[Any, ...]) -> None:
        compiled_in, parameter = self._compiled_in.append, self._parameters.append
        for node in tree:
            kind = type(node)
            if kind is Constant:
                compiled_in(node.value)
                continue
            compiled_in(kind)
            if kind is int or kind is float:
                parameter(_int32(node) if kind is int else _float32(node))
            elif kind is Integer:
                compiled_in((node.multiple_of, node.wide))
                parameter(_int64(node.value) if node.wide else _int32(node.value))
            elif kind is Pointer:
                compiled_in((node.dtype, node.multiple_of))
                parameter("Q")
                self.addressed.append(node)
            elif kind is TensorMap:
                compiled_in((node.dtype, node.box))
                parameter("128s")
                self.addressed.append(node)
                if self._is_triton:
                    self._parameters += [*map(_int32, node.shape), *map(_int64, node.strides)]
            elif node is not None:
                compiled_in(len(node))
                self._add(node)

    def cubin(self, gpu: Gpu) -> Cubin:
        """It needs no GPU. Raises if the card could not run it."""
        launch = self._launch
        key = gpu, launch.kernel if not self._is_triton else id(launch.kernel), *launch.options.items()
        if (cubin := _cubins.get(key := (*key, *self._compiled_in))) is None:
            if self._is_triton:
                from ninjaless.runtime.nvidia.triton_compiler import cubin_for  # imports Triton
            else:
                cubin_for = cuda_compiler.cubin_for
            cubin = _cubins[key] = _fitting(cubin_for(launch, gpu.arch, keep_ptx=bool(devices.AS_ARCH)), gpu)
        return cubin

    def parameters(self, cubin: Cubin) -> list[bytes | str]:
        unfilled = len(parameter_sizes(cubin.image, cubin.symbol)) - len(self._parameters)
        return self._parameters + [bytes(8)] * min(unfilled, _SCRATCH_POINTERS * self._is_triton)


def _fitting(cubin: Cubin, gpu: Gpu) -> Cubin:
    limits = {
        "bytes of shared memory": (cubin.shared_memory, gpu.shared_memory),
        "columns of tensor memory": (cubin.tensor_memory, _TENSOR_MEMORY),
        "threads in a block": (cubin.threads, _MOST_THREADS),
    }
    for resource, (needed, limit) in limits.items():
        if needed > limit:
            raise RuntimeError(f"it needs {needed} {resource} and sm_{gpu.arch} has {limit}. Please report this call.")
    return cubin


def compile_ahead(call: Callable[[], object], device: torch.device) -> None:
    """Start compiling the Triton kernels that a later call will need, by rehearsing it."""
    if device.type != "cuda" or dry_run.get() or devices.triton_release() < _OLDEST_THREADED_TRITON:
        return
    from ninjaless.runtime.nvidia import triton_compiler

    with devices.rehearse(gpu := gpu_of(device)) as launches:
        call()
    for launch in launches:
        triton_compiler.compile_ahead(launch, gpu.arch, keep_ptx=bool(devices.AS_ARCH))


def bind(launch: Launch, device: torch.device) -> Callable[[Sequence[Tensor]], None]:
    """The result takes the call's tensors."""
    from ninjaless.runtime.nvidia.driver import DriverError
    from ninjaless.runtime.nvidia.tensor_maps import tensor_map

    start, shape, addressed = _load(launch, device)
    sources = [
        (
            each.slot,
            isinstance(each, TensorMap) and (device.index, each.dtype, each.shape, each.strides, each.box, each.span),
        )
        for each in addressed
    ]

    def run(tensors: Sequence[Tensor]) -> None:
        try:
            addresses = [
                tensor_map(tensors[slot].data_ptr(), *layout) if layout else tensors[slot].data_ptr()
                for slot, layout in sources
            ]
            start(shape, *addresses)
        except DriverError as error:
            raise _failure(launch, error) from error

    return run


def bind_resizable(launch: Launch, device: torch.device, size_count: int) -> Callable[..., None]:
    """The result takes the number of programs, the addresses, and the sizes that follow them among the arguments."""
    from ninjaless.runtime.nvidia.driver import DriverError

    start, shape, _ = _load(launch, device, size_count)
    rest_of_shape = shape[4:]

    def run(programs: int, addresses: Sequence[int], sizes: Sequence[int]) -> None:
        try:
            start(programs.to_bytes(4, "little") + rest_of_shape, *addresses, *sizes)
        except (DriverError, struct.error) as error:
            raise _failure(launch, error) from error

    return run


def _load(
    launch: Launch, device: torch.device, size_count: int = 0
) -> tuple[Callable[..., None], bytes, list[Pointer | TensorMap]]:
    from ninjaless.runtime.nvidia.launcher import launcher

    gpu = gpu_of(device)
    try:
        cubin = (packed := Packed(launch)).cubin(gpu)
        parameters, first_size = packed.parameters(cubin), len(packed.addressed)
        parameters[first_size : first_size + size_count] = ["i"] * size_count
        starts_early = gpu.arch >= 90 and isinstance(launch.kernel, CudaKernel) and launch.kernel.starts_early
        start = launcher(cubin.image, cubin.symbol, device.index, parameters, starts_early, cubin.ptx.encode())
    except Exception as error:
        raise _failure(launch, error) from error
    return start, Shape((launch.programs, 1, 1), (cubin.threads, 1, 1), cubin.shared_memory).packed(), packed.addressed


def _failure(launch: Launch, error: Exception) -> RuntimeError:
    from ninjaless.runtime.nvidia.driver import EarlierFault

    if isinstance(error, EarlierFault):
        return RuntimeError(str(error))
    name = launch.kernel.source.stem if isinstance(launch.kernel, CudaKernel) else launch.kernel.__name__
    return RuntimeError(
        f"A ninjaless kernel failed ({name}): {error}\n"
        f'To run without kernels, set {VARIABLE}=torch or use ninjaless.force_path("torch").'
    )
