"""Triton and Gluon source to a cubin, with no GPU, driver or C compiler."""

from __future__ import annotations

import functools
import os
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ninjaless.runtime import cache, folders, internals
from ninjaless.runtime.arguments import (
    Constant,
    Integer,
    Launch,
    Leaf,
    Place,
    Pointer,
    TensorMap,
    leaves,
    map_leaves,
    swizzle_bytes,
)
from ninjaless.runtime.nvidia.cubin import Cubin

_TYPE_NAMES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int32: "i32",
    torch.int64: "i64",
}
# The variables that change what Triton or its ptxas makes, and those among them that only say where files go.
_SWITCHES = ("TRITON_", "MLIR_", "LLVM_", "NVPTX_", "PTXAS_", "DISABLE_", "USE_IR_LOC", "USE_TTGIR_LOC", "ALLOW_LHS_")
_FOLDERS = ("TRITON_CACHE_DIR", "TRITON_HOME")
_compiling = threading.Lock()  # Triton fills its per-function caches without one
_started: set[str] = set()  # the keys of what was compiled ahead


def _after_fork() -> None:
    global _compiling
    _compiling = threading.Lock()  # whichever thread held it is not in the child


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def cubin_for(launch: Launch, arch: int, keep_ptx: bool = False) -> Cubin:
    """The compiled variant of a kernel that serves this launch, from the cache or new."""
    with _compiling:
        return Cubin.from_bytes(cache.cached(_key(launch, arch, keep_ptx), lambda: _build(launch, arch, keep_ptx)))


def compile_ahead(launch: Launch, arch: int, keep_ptx: bool = False) -> None:
    """Fill the cache on another thread. `cubin_for` will wait at the entry's lock, or meet any error for itself.

    This returns once Triton has traced the kernel, which needs the GIL and changes the process's warning filters.
    """
    traced = threading.Event()

    def fill() -> None:
        with suppress(Exception):
            cache.cached(key, lambda: _build(launch, arch, keep_ptx, traced.set))
        traced.set()

    with _compiling:
        if (key := _key(launch, arch, keep_ptx)) not in _started:
            _started.add(key)
            with suppress(RuntimeError):  # the process may start no more threads
                threading.Thread(target=fill, name="ninjaless compiler").start()
                traced.wait()


def _key(launch: Launch, arch: int, keep_ptx: bool) -> str:
    specialization = _, constants, _ = _specialization(launch.arguments)
    sources = [each.cache_key for each in (launch.kernel, *constants.values()) if hasattr(each, "cache_key")]
    return repr((_toolchain(), arch, keep_ptx, sources, specialization, launch.options))


def _build(launch: Launch, arch: int, keep_ptx: bool, when_traced: Callable[[], None] | None = None) -> bytes:
    compiled = compile_kernel(launch, arch, when_traced)
    return to_cubin(compiled)._replace(ptx=compiled.asm["ptx"] if keep_ptx else "").to_bytes()


def _toolchain() -> object:
    """All that decides the machine code, besides the kernel."""
    switches = {name: text for name, text in os.environ.items() if name.startswith(_SWITCHES) and name not in _FOLDERS}
    chosen = [Path(text) for name, text in switches.items() if name.startswith("TRITON_PTXAS")]
    sizes = [path.stat().st_size for path in (*_bundled_programs(), *chosen) if path.is_file()]
    return triton.__version__, sorted(switches.items()), sizes


@functools.cache
def _bundled_programs() -> list[Path]:
    """Builds from source share a version, so their compiler and assemblers tell them apart."""
    home = Path(triton.__file__).parent
    return sorted([*home.glob("_C/libtriton.*"), *home.glob("backends/nvidia/bin/ptxas*")])


def compile_kernel(launch: Launch, arch: int, when_traced: Callable[[], None] | None = None) -> Any:
    """Triton's own result, with its intermediate forms."""
    names, constants, hints = _specialization(launch.arguments)
    _check_nesting(launch.arguments, constants)
    source_class = internals.gluon_source() if type(launch.kernel).__name__ == "GluonJITFunction" else ASTSource
    source = source_class(launch.kernel, dict(zip(launch.kernel.arg_names, names, strict=True)), constants, hints)
    if triton.__version__.startswith("3.5."):
        internals.type_nested_constants(source, constants)
    if when_traced:
        internals.after_tracing(source, when_traced)
    options = {"enable_fp_fusion": True, **launch.options}
    with tempfile.TemporaryDirectory(prefix="ninjaless-", ignore_cleanup_errors=True) as scratch:
        return internals.triton_compile(folders.short_name(scratch), source, GPUTarget("cuda", arch, 32), options)


def to_cubin(compiled: Any) -> Cubin:
    facts = compiled.metadata
    if facts.global_scratch_size or getattr(facts, "profile_scratch_size", 0):
        raise RuntimeError(f"kernel {facts.name} was compiled to use scratch memory; turn off Triton's instrumentation")
    tensor_memory = getattr(facts, "tmem_size", None) or 0
    return Cubin(compiled.asm["cubin"], facts.name, 32 * facts.num_warps, facts.shared, tensor_memory)


def _specialization(arguments: tuple[object, ...]) -> tuple[tuple[object, ...], dict[Place, Any], dict[Place, object]]:
    """What Triton's launcher would infer: types, constants and divisibility."""
    constants: dict[Place, object] = {}
    hints: dict[Place, object] = {}
    for path, leaf in leaves(arguments):
        if leaf is None or isinstance(leaf, Constant):
            constants[path] = leaf and leaf.value
        elif isinstance(leaf, Pointer | Integer) and leaf.multiple_of > 1:
            unit = leaf.dtype.itemsize if isinstance(leaf, Pointer) else 1
            hints[path] = [["tt.divisibility", leaf.multiple_of * unit]]
    # Triton 3.6 retypes a tuple whenever it sets one of its own leaves, and misses later changes further down.
    constants = dict(sorted(constants.items(), key=lambda item: -len(item[0])))
    return map_leaves(_type_name, arguments), constants, hints


def _check_nesting(arguments: tuple[object, ...], constants: dict[Place, object]) -> None:
    """A tuple with leaves of its own and constants further down needs a constant of its own, or it is never retyped.

    In a call Triton sets the constants in field order, so that one must follow any field that mixes values with them.
    """
    with_values = {path[:-1] for path, _ in leaves(arguments) if path not in constants}
    with_constants = {path[:-1] for path in constants}
    with_leaves = (with_values | with_constants) - {()}
    stale = (with_leaves & {path[:depth] for path in constants for depth in range(len(path))}) - with_constants
    for mixed in with_values & with_constants:
        if mixed[:-1] in with_leaves and not any(path[:-1] == mixed[:-1] and path > mixed for path in constants):
            stale.add(mixed[:-1])
    if stale:
        raise TypeError(
            f"the argument tuples at {sorted(stale)} need a last constant field, or Triton 3.6 mistypes them"
        )


def _type_name(leaf: Leaf) -> str:
    match leaf:
        case None | Constant():
            return "constexpr"
        case Pointer(_, dtype):
            return "*" + _TYPE_NAMES[dtype]
        case TensorMap(_, dtype, _, _, box):
            from triton.experimental.gluon.language import NVMMASharedLayout

            layout = NVMMASharedLayout(swizzle_bytes(dtype, box), 8 * dtype.itemsize, rank=len(box))
            return f"tensordesc<{_TYPE_NAMES[dtype]}{list(box)},{layout!r}>"
        case Integer(wide=True):
            return "i64"
        case Integer() | int():
            return "i32"
        case float():
            return "fp32"
    raise TypeError(f"{leaf!r} is no kernel argument")
