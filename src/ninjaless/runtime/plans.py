"""From tensors to a launch.

A plan is a pure function of a GPU's facts and of tensors without their addresses, which returns a `Launch`. That is
bound to a cubin once; a repeated call only writes new addresses. Cross-compiling and the interpreter use plans too.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ninjaless.runtime import interpreter, paths
from ninjaless.runtime.arguments import Constant, Divisor, Integer, Launch, Pointer, TensorMap
from ninjaless.runtime.device import Gpu, Rehearsal, gpu_of
from ninjaless.runtime.nvidia import binding

VECTOR_BYTES = 16  # the widest load
INT32_LIMIT = 2**31
ONE = Divisor(Constant(1), None, None)

Launcher = Callable[[Sequence[Any]], None]  # takes tensors laid out like those that it was planned for
Resizable = Callable[[int, Sequence[Any], Sequence[int]], None]  # takes programs, tensors and sizes
Fixed = tuple[Sequence[object], Mapping[str, object]]  # a kernel's last arguments, and its compiler's options
Count = TypeVar("Count", int, Tensor)
_Layout = tuple[torch.dtype, tuple[int, ...], tuple[int, ...], int]


class Operand(NamedTuple):
    """A tensor without its address: all that a plan may depend on."""

    slot: int  # its place among the call's tensors
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    misalignment: int  # its address modulo VECTOR_BYTES

    @property
    def live_strides(self) -> list[int]:
        """The strides, with 0 for an axis of length 1, where torch's is arbitrary."""
        return [stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)]

    @property
    def span(self) -> int:
        """Elements from the first to just past the last."""
        return 1 + sum([(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)])

    @property
    def row_alignment(self) -> int:
        """The largest power of two of elements, up to a vector's, that divides the address of every row."""
        itemsize = self.dtype.itemsize
        return math.gcd(VECTOR_BYTES // itemsize, self.misalignment // itemsize, *self.live_strides[:-1])

    def pointer(self, multiple_of: int = 1) -> Pointer:
        return Pointer(self.slot, self.dtype, multiple_of)

    def aligned_pointer(self) -> Pointer:
        """For a contiguous tensor: tells the compiler all the alignment that its address has."""
        return self.pointer(math.gcd(VECTOR_BYTES, self.misalignment) // self.dtype.itemsize)

    def tensor_map(self, shape: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...]) -> TensorMap:
        return TensorMap(self.slot, self.dtype, shape, strides, box, self.span)


def _layout(tensor: Tensor) -> _Layout:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.data_ptr() % VECTOR_BYTES


def has_aligned_rows(tensor: Tensor) -> bool:
    """Whether its last axis can be read a vector at a time."""
    return tensor.stride(-1) == 1 and Operand(0, *_layout(tensor)).row_alignment * tensor.itemsize == VECTOR_BYTES


def need_wide_offsets(operands: Iterable[object]) -> bool:
    return any(isinstance(operand, Operand) and operand.span >= INT32_LIMIT for operand in operands)


def fixed_size(value: int, wide: bool = False) -> Integer:
    """One of a layer's sizes. It is the same in every call, so the compiler may know what divides it."""
    return Integer(value, math.gcd(value, 16), wide)


def constants(*values: object) -> tuple[Constant, ...]:
    return tuple(map(Constant, values))


def divisor(value: int) -> Divisor:
    value = max(value, 1)
    shift = (value - 1).bit_length()
    reciprocal = ceil_div(1 << (31 + shift), value)  # exact for dividends under 2 ** 31
    return Divisor(value, reciprocal - (1 << 32), shift)  # the same 32 bits, as a signed integer


def ceil_div(a: Count, b: int) -> Count:
    return -(-a // b)


def power_of_two_above(n: int) -> int:
    return 1 << (n - 1).bit_length()


class Planned:
    """A kernel, by its `plan(gpu, operands, *settings)`. Call it with `(tensors, *settings)`.

    `tensors` is a tuple, in which all but the first may be None, and the last a tuple of more. `operands` is one of
    the same class. Settings must be hashable.
    """

    def __init__(self, plan: Callable[..., Launch]) -> None:
        self._plan = plan
        self._bound = functools.lru_cache(maxsize=4096)(self._bind)

    def __call__(self, tensors: tuple[Any, ...], *settings: object) -> None:
        self.prepare(tensors, *settings)(tensors)

    def prepare(self, tensors: tuple[Any, ...], *settings: object) -> Launcher:
        """The launch for any tensors laid out like these. A meta tensor stands for one that will be allocated."""
        more = len(tensors[-1]) if isinstance(tensors[-1], tuple) else None
        flat = tensors if more is None else (*tensors[:-1], *tensors[-1])
        call = type(tensors), more, tuple([None if each is None else _layout(each) for each in flat]), settings
        if isinstance(rehearsal := paths.dry_run.get(), Rehearsal):
            launcher: Launcher = functools.partial(rehearsal.add, self._launch(rehearsal.gpu, *call))
        else:
            assert not tensors[0].is_meta, "the first tensor names the device"
            launcher = self._bound(tensors[0].device, *call)
        return (lambda tensors: launcher((*tensors[:-1], *tensors[-1]))) if more else launcher

    def _launch(
        self, gpu: Gpu, kind: type, more: int | None, layouts: Sequence[_Layout | None], settings: Sequence[object]
    ) -> Launch:
        operands: list[object] = [layout and Operand(slot, *layout) for slot, layout in enumerate(layouts)]
        if more is not None:
            operands[len(operands) - more :] = [tuple(operands[len(operands) - more :])]
        return self._plan(gpu, getattr(kind, "_make", tuple)(operands), *settings)

    def _bind(self, device: torch.device, *call: Any) -> Launcher:
        launch = self._launch(gpu_of(device), *call)
        if launch.programs >= INT32_LIMIT:
            raise ValueError(f"the input needs {launch.programs} thread blocks, over CUDA's limit; split the batch")
        if not launch.programs:
            return lambda _: None
        return binding.bind(launch, device) if device.type == "cuda" else functools.partial(interpreter.run, launch)


class Unplanned:
    """A kernel whose sizes change with every call, so that a plan for each would never be used twice.

    Call it with `(programs, tensors, sizes, *settings)`. Its arguments are the tensors, contiguous or None; the sizes,
    of which nothing is assumed; and those that `fixed(*settings)` returns, beside the compiler's options.
    """

    def __init__(self, kernel: object, fixed: Callable[..., Fixed]) -> None:
        self._kernel, self._fixed = kernel, fixed
        self._bound = functools.lru_cache(maxsize=4096)(self._bind)

    def __call__(self, programs: int, tensors: Sequence[Any], sizes: Sequence[int], *settings: object) -> None:
        if not programs:
            return
        addresses = [each.data_ptr() for each in tensors if each is not None]
        kinds = _kinds(tensors, addresses)
        if isinstance(rehearsal := paths.dry_run.get(), Rehearsal):
            rehearsal.add(self._launch(programs, kinds, sizes, settings), tensors)
        elif (index := tensors[0].get_device()) >= 0:
            self._bound(index, kinds, len(sizes), settings)(programs, addresses, sizes)
        else:
            interpreter.run(self._launch(programs, kinds, sizes, settings), tensors)

    def prepare(self, *settings: object) -> Resizable:
        """For calls whose tensors are always on one device and of the same dtypes, which it then reads only once."""
        bound: Callable[..., None] | None = None

        def launch(programs: int, tensors: Sequence[Any], sizes: Sequence[int]) -> None:
            nonlocal bound
            addresses = [each.data_ptr() for each in tensors if each is not None]
            is_usual = programs and math.gcd(VECTOR_BYTES, *addresses) == VECTOR_BYTES
            if is_usual and not bound and tensors[0].is_cuda and not paths.dry_run.get():
                bound = self._bound(tensors[0].get_device(), _kinds(tensors, addresses), len(sizes), settings)
            if is_usual and bound:
                bound(programs, addresses, sizes)
            else:
                self(programs, tensors, sizes, *settings)

        return launch

    def _launch(self, programs: int, kinds: Sequence[Any], sizes: Sequence[int], settings: Sequence[object]) -> Launch:
        (fixed, options), misalignments = self._fixed(*settings), iter(kinds[1])
        operands = [each and Operand(slot, each, (), (), next(misalignments, 0)) for slot, each in enumerate(kinds[0])]
        pointers = [operand and operand.aligned_pointer() for operand in operands]
        return Launch(self._kernel, programs, (*pointers, *sizes, *fixed), options)

    def _bind(self, index: int, kinds: Sequence[Any], sizes: int, settings: Sequence[object]) -> Callable[..., None]:
        return binding.bind_resizable(self._launch(0, kinds, [0] * sizes, settings), torch.device("cuda", index), sizes)


def _kinds(tensors: Sequence[Any], addresses: Sequence[int]) -> Sequence[Any]:
    """Their dtypes, and their misalignments if any has one."""
    is_aligned = math.gcd(VECTOR_BYTES, *addresses) == VECTOR_BYTES
    dtypes = tuple([None if each is None else each.dtype for each in tensors])
    return dtypes, () if is_aligned else tuple([address % VECTOR_BYTES for address in addresses])
