"""From tensors to a running kernel.

A plan is a pure function of a GPU's facts and of operands without addresses, which returns a `Launch`. Its result is
bound to a cubin once; a repeated call only writes new addresses. Cross-compiling and the interpreter use it too.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from ninjaless.runtime.arguments import (
    INT32_LIMIT,
    VECTOR_BYTES,
    Constant,
    Integer,
    Operand,
    Pointer,
    TensorMap,
    aligned_pointer,
    facts_of,
    leaves,
    map_leaves,
)
from ninjaless.runtime.cubin import Cubin, Shape, parameter_sizes
from ninjaless.runtime.cuda_compiler import CudaKernel
from ninjaless.runtime.device import Gpu, gpu_of
from ninjaless.runtime.paths import VARIABLE

Run = Callable[[Sequence[Any]], None]
_SCRATCH_POINTERS = 2  # at most; Triton appends one or two, by release


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    def compile(self, arch: int) -> Cubin:
        if isinstance(self.kernel, CudaKernel):
            return self.kernel.compile(self.options, arch)
        from ninjaless.runtime.triton_compiler import cubin_for  # imports Triton

        return cubin_for(self.kernel, self.arguments, self.options, arch)

    def parameters(self, cubin: Cubin) -> list[bytes | str]:
        """The launcher's view of the arguments. Addresses vary; everything else is packed here, once."""
        if isinstance(self.kernel, CudaKernel):  # it takes a tensor map without the sizes that Triton appends
            return [_packed(leaf)[0] for _, leaf in leaves(self.arguments)]
        parameters = [parameter for _, leaf in leaves(self.arguments) for parameter in _packed(leaf)]
        unfilled = len(parameter_sizes(cubin.image, cubin.symbol)) - len(parameters)
        return parameters + [bytes(8)] * min(unfilled, _SCRATCH_POINTERS)


_rehearsal: ContextVar[tuple[Gpu, list[Launch]] | None] = ContextVar("rehearsal", default=None)


@contextmanager
def rehearse(gpu: Gpu) -> Iterator[list[Launch]]:
    """Collect what would be launched on `gpu`, and launch nothing. Tensors may be on the meta device."""
    launches: list[Launch] = []
    token = _rehearsal.set((gpu, launches))
    try:
        yield launches
    finally:
        _rehearsal.reset(token)


def gpu_for(device: torch.device) -> Gpu:
    """The GPU that plans for tensors on this device will be given."""
    rehearsal = _rehearsal.get()
    return rehearsal[0] if rehearsal else gpu_of(device)


class Planned:
    """A kernel, by its `plan(gpu, operands, *settings)`. Call it with `(tensors, *settings)`.

    `tensors` is a tuple, in which all but the first may be None; `operands` is one of the same class. Settings must
    be hashable.
    """

    def __init__(self, plan: Callable[..., Launch]) -> None:
        self._plan = plan
        self._bound = functools.lru_cache(maxsize=4096)(self._bind)

    def __call__(self, tensors: tuple[Any, ...], *settings: Any) -> None:
        self.prepare(tensors, *settings)(tensors)

    def prepare(self, tensors: tuple[Any, ...], *settings: Any) -> Run:
        """The launch for any tensors laid out like these. A meta tensor stands for one that will be allocated."""
        call = type(tensors), tuple([None if tensor is None else facts_of(tensor) for tensor in tensors]), settings
        if rehearsal := _rehearsal.get():
            return lambda _: rehearsal[1].append(self._launch(rehearsal[0], *call))
        assert not tensors[0].is_meta, "the first tensor names the device"
        try:
            return self._bound(tensors[0].device, *call)
        except Exception as error:
            raise _failure(self._plan.__name__, error) from error

    def _launch(self, gpu: Gpu, kind: Any, described: tuple[Any, ...], settings: tuple[Any, ...]) -> Launch:
        operands = (facts and Operand(slot, *facts) for slot, facts in enumerate(described))
        return self._plan(gpu, getattr(kind, "_make", tuple)(operands), *settings)

    def _bind(self, device: torch.device, *call: Any) -> Run:
        launch = self._launch(gpu_of(device), *call)
        if launch.programs >= INT32_LIMIT:
            raise ValueError(f"the input needs {launch.programs} thread blocks, over CUDA's limit; split the batch")
        if not launch.programs:
            return lambda _: None
        return _on_gpu(launch, device) if device.type == "cuda" else functools.partial(_interpret, launch)


class Resizable:
    """A kernel whose sizes change with every call, so that a plan for each would never be used twice.

    Call it with `(programs, tensors, sizes, *settings)`. Its arguments are the tensors, contiguous or None; the sizes,
    of which nothing is assumed; and those that `plan(gpu, *settings)` returns, beside the compiler's options.
    """

    def __init__(self, kernel: Any, plan: Callable[..., tuple[tuple[Any, ...], dict[str, Any]]]) -> None:
        self._kernel, self._plan = kernel, plan
        self._bound = functools.lru_cache(maxsize=4096)(self._bind)

    def __call__(self, programs: int, tensors: Sequence[Any], sizes: Sequence[int], *settings: Any) -> None:
        if not programs:
            return
        kinds = tuple([None if each is None else (each.dtype, each.data_ptr() % VECTOR_BYTES) for each in tensors])
        if rehearsal := _rehearsal.get():
            rehearsal[1].append(self._launch(rehearsal[0], programs, kinds, sizes, settings))
        elif not tensors[0].is_cuda:
            _interpret(self._launch(gpu_of(tensors[0].device), programs, kinds, sizes, settings), tensors)
        else:
            try:
                start, rest_of_shape = self._bound(tensors[0].get_device(), kinds, len(sizes), settings)
                addresses = [each.data_ptr() for each in tensors if each is not None]
                start(programs.to_bytes(4, "little") + rest_of_shape, *addresses, *sizes)
            except Exception as error:
                raise _failure(self._kernel.__name__, error) from error

    def _launch(self, gpu: Gpu, programs: int, kinds: Sequence[Any], sizes: Sequence[int], settings: Any) -> Launch:
        fixed, options = self._plan(gpu, *settings)
        pointers = (
            kind and aligned_pointer(Operand(slot, kind[0], (), (), kind[1])) for slot, kind in enumerate(kinds)
        )
        return Launch(self._kernel, programs, (*pointers, *sizes, *fixed), options)

    def _bind(self, index: int, kinds: Sequence[Any], size_count: int, settings: Any) -> tuple[Any, bytes]:
        from ninjaless.runtime.launcher import launcher

        gpu = gpu_of(torch.device("cuda", index))
        launch = self._launch(gpu, 0, kinds, [0] * size_count, settings)
        cubin = launch.compile(gpu.arch)
        varying = ["Q" for kind in kinds if kind] + ["i"] * size_count
        start = launcher(cubin.image, cubin.symbol, index, varying + launch.parameters(cubin)[len(varying) :])
        return start, Shape((0, 1, 1), (cubin.threads, 1, 1), cubin.shared_memory).packed()[4:]


def _failure(kernel: str, error: Exception) -> RuntimeError:
    if type(error).__name__ == "EarlierFault":
        return RuntimeError(str(error))
    return RuntimeError(
        f"A ninjaless kernel failed ({kernel}): {error}\n"
        f'To run without kernels, set {VARIABLE}=torch or use ninjaless.force_path("torch").'
    )


def _packed(leaf: Any) -> list[bytes | str]:
    match leaf:
        case None | Constant():
            return []
        case Pointer():
            return ["Q"]
        case TensorMap(_, shape, strides):
            return ["128s", *(struct.pack("<i", n) for n in shape), *(struct.pack("<q", n) for n in strides)]
        case Integer(value, _, wide):
            return [struct.pack("<q" if wide else "<i", value)]
    return [struct.pack("<f" if isinstance(leaf, float) else "<i", leaf)]


def _on_gpu(launch: Launch, device: torch.device) -> Run:
    from ninjaless.runtime.driver import DriverError, tensor_map
    from ninjaless.runtime.launcher import launcher

    cubin = launch.compile(arch := gpu_of(device).arch)
    starts_early = arch >= 90 and isinstance(launch.kernel, CudaKernel) and launch.kernel.starts_early
    start = launcher(cubin.image, cubin.symbol, device.index, launch.parameters(cubin), starts_early)
    shape = Shape((launch.programs, 1, 1), (cubin.threads, 1, 1), cubin.shared_memory).packed()
    sources: list[tuple[int, tuple[Any, ...] | None]] = []
    for _, leaf in leaves(launch.arguments):
        if isinstance(leaf, Pointer):
            sources.append((leaf.operand.slot, None))
        elif isinstance(leaf, TensorMap):
            layout = device.index, leaf.operand.dtype.itemsize, leaf.shape, leaf.strides, leaf.box
            sources.append((leaf.operand.slot, layout))

    def run(tensors: Sequence[Any]) -> None:
        try:
            addresses = [
                tensor_map(tensors[slot].data_ptr(), *layout) if layout else tensors[slot].data_ptr()
                for slot, layout in sources
            ]
            start(shape, *addresses)
        except DriverError as error:
            raise _failure(cubin.symbol, error) from error

    return run


def _interpret(launch: Launch, tensors: Sequence[Any]) -> None:
    import triton.language as tl

    def argument(leaf: Any) -> Any:
        match leaf:
            case Constant(value):
                return tl.constexpr(value)
            case Pointer(operand):
                return tensors[operand.slot].detach()
            case Integer(value):
                return value
        return leaf

    launch.kernel[(launch.programs,)](*map_leaves(argument, launch.arguments))
