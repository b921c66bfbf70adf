"""Triton and Gluon source to a cubin, with no GPU, driver or C compiler."""

from __future__ import annotations

import os
import tempfile
import threading
import types
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.cache import FileCacheManager

from ninjaless.runtime import cache
from ninjaless.runtime.arguments import Constant, Integer, Pointer, TensorMap, leaves, map_leaves
from ninjaless.runtime.cubin import Cubin

_TYPE_NAMES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.uint8: "u8",
    torch.int32: "i32",
    torch.int64: "i64",
}
_compiled: dict[str, Cubin] = {}
_compiling = threading.Lock()  # Triton fills its per-function caches without one


def _after_fork() -> None:
    global _compiling
    _compiling = threading.Lock()  # whichever thread held it is not in the child


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def cubin_for(kernel: Any, arguments: tuple[Any, ...], options: dict[str, Any], arch: int) -> Cubin:
    """The compiled variant of `kernel` that serves these arguments: from memory, from disk, or new."""
    with _compiling:
        key = repr((triton.__version__, arch, kernel.cache_key, _specialization(arguments), options))
        if key not in _compiled:
            stored = cache.cached(key, lambda: to_cubin(compile_kernel(kernel, arguments, options, arch)).to_bytes())
            _compiled[key] = Cubin.from_bytes(stored)
        return _compiled[key]


def compile_kernel(kernel: Any, arguments: tuple[Any, ...], options: dict[str, Any], arch: int) -> Any:
    """Triton's own result, with its intermediate forms."""
    names, constants, hints = _specialization(arguments)
    _check_nesting(arguments, constants)
    source_class = ASTSource
    if type(kernel).__name__ == "GluonJITFunction":
        from triton.experimental.gluon._runtime import GluonASTSource

        source_class = GluonASTSource
    source = source_class(kernel, dict(zip(kernel.arg_names, names, strict=True)), constants, hints)
    with tempfile.TemporaryDirectory(prefix="ninjaless-", ignore_cleanup_errors=True) as scratch:
        return _compiling_in(scratch)(source, GPUTarget("cuda", arch, 32), {"enable_fp_fusion": True, **options})


def _compiling_in(scratch: str) -> Any:
    """A private copy of `triton.compile`, with a folder of our own in place of Triton's cache.

    That cache needs a writable home, trusts whatever it finds there, and hashes all of Triton for its first key.
    """
    files = object.__new__(FileCacheManager)
    files.cache_dir = files.lock_path = scratch
    stock = triton.compiler.compiler.compile
    replaced = {"get_cache_manager": lambda _: files, "get_cache_key": lambda *_, **__: "", "triton_key": str}
    return types.FunctionType(stock.__code__, stock.__globals__ | replaced, argdefs=stock.__defaults__)


def to_cubin(compiled: Any) -> Cubin:
    facts = compiled.metadata
    if facts.global_scratch_size or getattr(facts, "profile_scratch_size", 0):
        raise RuntimeError(f"kernel {facts.name} was compiled to use scratch memory; turn off Triton's instrumentation")
    return Cubin(compiled.asm["cubin"], facts.name, 32 * facts.num_warps, facts.shared)


def _specialization(arguments: tuple[Any, ...]) -> tuple[tuple[Any, ...], dict[Any, Any], dict[Any, Any]]:
    """What Triton's launcher would infer: types, constants and divisibility."""
    constants: dict[Any, Any] = {}
    hints = {}
    for path, leaf in leaves(arguments):
        if leaf is None or isinstance(leaf, Constant):
            constants[path] = leaf and leaf.value
        elif isinstance(leaf, Pointer | Integer) and leaf.multiple_of > 1:
            unit = leaf.operand.dtype.itemsize if isinstance(leaf, Pointer) else 1
            hints[path] = [["tt.divisibility", leaf.multiple_of * unit]]
    # Triton 3.6 retypes a tuple whenever it sets one of its own leaves, and misses later changes further down.
    constants = dict(sorted(constants.items(), key=lambda item: -len(item[0])))
    return map_leaves(_type_name, arguments), constants, hints


def _check_nesting(arguments: tuple[Any, ...], constants: dict[Any, Any]) -> None:
    """For the same reason, a tuple with leaves of its own and constants further down needs a constant of its own."""
    with_leaves = {path[:-1] for path, _ in leaves(arguments) if len(path) > 1}
    above_constants = {path[:depth] for path in constants for depth in range(len(path))}
    if stale := (with_leaves & above_constants) - {path[:-1] for path in constants}:
        raise TypeError(f"the argument tuples at {sorted(stale)} need a constant field, or Triton 3.6 mistypes them")


def _type_name(leaf: Any) -> str:
    match leaf:
        case None | Constant():
            return "constexpr"
        case Pointer(operand):
            return "*" + _TYPE_NAMES[operand.dtype]
        case TensorMap(operand, _, _, box):
            from triton.experimental.gluon.language import NVMMASharedLayout

            layout = NVMMASharedLayout(128, 8 * operand.dtype.itemsize, rank=len(box))
            return f"tensordesc<{_TYPE_NAMES[operand.dtype]}{list(box)},{layout!r}>"
        case Integer(wide=True):
            return "i64"
        case Integer() | int():
            return "i32"
        case float():
            return "fp32"
    raise TypeError(f"{leaf!r} is no kernel argument")
