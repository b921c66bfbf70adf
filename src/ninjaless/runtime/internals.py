"""Every private name of torch and Triton that the ops use, and what it does where one is gone or has changed.

Most are tried once, at import. Without one, the public route is taken, such as PyTorch's dispatcher or stock
`triton.compile`. That is slower, never wrong.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import inspect
import operator
import sys
import tempfile
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., object])
Made = TypeVar("Made")


def _private(name: str, works: Callable[[Any], object] = callable) -> Any:
    """`torch.<name>`, or None unless it passes a trial."""
    try:
        found = operator.attrgetter(name)(torch)
        return found if works(found) else None
    except Exception:
        return None


def _sample() -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(1, device="cpu")


def _query(name: str) -> Callable[[], int] | None:
    return _private(name, lambda function: isinstance(function(), int))


_in_functorch = _query("_C._are_functorch_transforms_active")
_has_dual_level = _private("autograd.forward_ad", lambda module: isinstance(module._current_level, int))
_dispatch_modes = _query("_C._len_torch_dispatch_stack")
_watchers = (
    (_dispatch_modes, 0),
    (_query("_C._len_torch_function_stack"), 0),
    (_query("_C._is_tracing"), False),
    (_query("_C._autograd._profiler_enabled"), False),
    (_in_functorch, False),
    (_has_dual_level and functools.partial(getattr, forward_ad, "_current_level"), -1),
)
# All that may want to see an op, each as a question and its answer when idle. If one cannot be asked, it never is idle.
WATCHERS = [(ask, idle) if ask else (bool, True) for ask, idle in _watchers]

# Without it, each op asks about its own device.
is_any_autocast_enabled: Callable[[], int] = _query("_C._is_any_autocast_enabled") or (lambda: True)

# A context in which an op skips its own autograd kernel. Without it, `torch.library.register_autograd` does the work.
below_autograd = _private("_C._AutoDispatchBelowAutograd", lambda guard: hasattr(guard, "__enter__"))

_has_function_base = _private("_C._FunctionBase", lambda base: issubclass(torch.autograd.Function, base) and base.apply)

# Called in a backward pass, it has a function run at that pass's end. It serves only to tidy up, so it may do nothing.
after_backward = _private("autograd.Variable._execution_engine.queue_callback") or (lambda function: None)


def apply_outside_functorch(function: Any) -> Callable[..., Any]:
    """An autograd function's `apply`, less the Python in which that looks for torch.func's wrappers."""
    return super(torch.autograd.Function, function).apply if _has_function_base else function.apply


def is_transformed(tensors: Iterable[object]) -> bool:
    """Whether torch.func or forward-mode autograd is at work, which see only plain PyTorch ops."""
    if _in_functorch and _has_dual_level:
        return bool(_in_functorch() or forward_ad._current_level >= 0)
    return any(isinstance(each, Tensor) and _is_wrapped(each) for each in tensors)


def _is_wrapped(tensor: Tensor) -> bool:
    if not torch.compiler.is_compiling() and torch.func.debug_unwrap(tensor, recurse=False) is not tensor:
        return True
    return forward_ad.unpack_dual(tensor).tangent is not None


def teach_flop_counters(formulas: Mapping[object, Callable[..., int]]) -> None:
    """Give any active `FlopCounterMode` our formulas. Registering them at import would import Triton."""
    if _dispatch_modes and not _dispatch_modes():
        return
    with contextlib.suppress(AttributeError):
        for mode in torch.utils._python_dispatch._get_current_dispatch_mode_stack():
            getattr(getattr(mode, "counter", mode), "flop_registry", {}).update(formulas)


def stream_getter(index: int) -> Callable[[int], int]:
    """From a device's index to its current CUDA stream. The public way builds an object each time."""

    def public(index: int) -> int:
        return torch.cuda.current_stream(index).cuda_stream

    return _private("_C._cuda_getCurrentRawStream", lambda quick: quick(index) == public(index)) or public


def _public_is_lazy_zeros(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not tensor.is_meta and tensor.numel() > 0 and not tensor.data_ptr()


# Autograd's ZeroTensor, which has no memory.
is_lazy_zeros: Callable[[Tensor], bool] = (
    _private("Tensor._is_zerotensor", lambda ask: ask(_sample()) is False) or _public_is_lazy_zeros
)

# What changes when a tensor is edited in place. Without it, every tensor seems to have been.
version_of: Callable[[Tensor], object] = (
    operator.attrgetter("_version")
    if _private("Tensor._version", lambda _: _sample()._version == 0)
    else lambda _: object()
)

# To be called on a tensor that came out of a weak reference, where this torch asks for it.
revive: Callable[[Tensor], None] = _private("Tensor._fix_weakref", lambda fix: fix(_sample()) is None) or (
    lambda _: None
)

# Tensors with no memory of their own. Without them, real tensors stand in.
make_wrapper = _private("Tensor._make_wrapper_subclass")
without_subclasses = _private("_C.DisableTorchFunctionSubclass", lambda guard: hasattr(guard, "__enter__"))
has_wrappers = bool(make_wrapper and without_subclasses and _private("ops.aten.add.out._schema.arguments", list))


def written_arguments(op: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
    """Those that an ATen op changes in place."""
    parameters = op._schema.arguments
    given = dict(zip((each.name for each in parameters), args, strict=False)) | dict(kwargs)
    return [given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]


def register_container(
    kind: type, field: str, flatten: Callable[..., tuple[list[object], object]], unflatten: Callable[..., object]
) -> None:
    """Make a dataclass a pytree whose only leaf is `field`. By the public way, its other field is a leaf as well."""
    name = f"{kind.__module__}.{kind.__qualname__}"

    def with_keys(container: object) -> object:
        (leaf,), context = flatten(container)
        return [(torch.utils._pytree.GetAttrKey(field), leaf)], context

    try:
        register: Any = torch.utils._pytree.register_pytree_node
        register(kind, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=with_keys)
    except (AttributeError, TypeError):
        torch.export.register_dataclass(kind, serialized_type_name=name)


def collate(samples: Sequence[object], kind: type, collate_kind: Callable[..., object]) -> Any:
    """`default_collate`, with a function of our own for one kind of member."""
    try:
        from torch.utils.data._utils.collate import collate, default_collate_fn_map
    except ImportError:
        return _collate_publicly(samples, kind, collate_kind)
    return collate(samples, collate_fn_map={**default_collate_fn_map, kind: collate_kind})


def _collate_publicly(samples: Sequence[Any], kind: type, collate_kind: Callable[..., object]) -> object:
    first, members = samples[0], functools.partial(_collate_publicly, kind=kind, collate_kind=collate_kind)
    if isinstance(first, kind):
        return collate_kind(samples)
    if isinstance(first, Mapping):
        return {key: members([each[key] for each in samples]) for key in first}
    if isinstance(first, tuple | list):
        return getattr(first, "_make", list)(map(members, zip(*samples, strict=True)))
    return torch.utils.data.default_collate(list(samples))


# The DistributedDataParallel whose forward pass is running, if any. Without it, users move sparse inputs themselves.
active_ddp: Callable[[], object] = _private(
    "nn.parallel.DistributedDataParallel._get_active_ddp_module", lambda ask: ask() is None
) or (lambda: None)


def replica_of(module: torch.nn.Module) -> Any:
    """For an override of the method by which nn.DataParallel copies a module. Without the method, nothing calls it."""
    return torch.nn.Module._replicate_for_data_parallel(module)


def outside_functorch(make: Callable[[], Made]) -> Made:
    """Make ordinary tensors while a transform of torch.func is running."""
    if not _in_functorch or not _in_functorch():
        return make()
    with (_private("_functorch.pyfunctorch.temporarily_clear_interpreter_stack") or contextlib.nullcontext)():
        return make()


# `torch.compiler.disable`, except that the compiler, which takes seconds to import, waits for the first call.
never_traced: Callable[[Function], Function] = (
    _private("_disable_dynamo", lambda disable: callable(disable(print))) or torch.compiler.disable
)


def while_tracing(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without importing the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def traced_frame() -> tuple[bool, object]:
    """Whether torch.compile may break its graph here, and the globals of the function that it began with.

    Without an answer it may not, so that sparse layers are traced like any other.
    """
    try:
        tracer = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
        return not tracer.one_graph, tracer.f_globals
    except (AttributeError, KeyError, TypeError):
        return False, None


def _skip_frames(function: Callable[..., object]) -> None:
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def outside_compiler(function: Function) -> Function:
    """Where compiled code calls it eagerly, torch.compile does not start on it. If it does, that only takes time."""
    with contextlib.suppress(AttributeError, TypeError):
        _skip_frames(function)
    return function


def _as_extension_method(function: Callable[..., object]) -> Any:
    """What pybind11 would make of it. Neither it nor what it calls is compiled, though compiled code calls it."""
    _skip_frames(function)
    return ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(("PyInstanceMethod_New", ctypes.pythonapi))(function)


_runs_getters = _private("_C._dynamo.utils.is_instancemethod", lambda ask: ask(_as_extension_method(lambda: None)))


def untraced_property(get: Callable[[Any], object]) -> property:
    """torch.compile does not look into it, but reads and checks its value for each call. Ask `is_left_alone` first."""
    return property(_as_extension_method(get) if _runs_getters else get)


def is_left_alone(unseen: Iterable[object], unchanged: Iterable[object]) -> bool:
    """Whether an untraced property may read these objects in what torch.compile is tracing. Without an answer, no."""
    try:
        tracer = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
        effects = tracer.output.side_effects
        is_changed = any(each in effects and effects.is_modified(effects[each]) for each in unchanged)
        return bool(_runs_getters) and not (tracer.export or is_changed or any(each in effects for each in unseen))
    except (AttributeError, KeyError, TypeError):
        return False


def _aten(name: str, parameters: str) -> Any:
    """An op whose first parameters are still these."""
    names = parameters.split()
    return _private(
        f"ops.aten.{name}.default", lambda op: [a.name for a in op._schema.arguments][: len(names)] == names
    )


# The kernels behind `scaled_dot_product_attention` that give and take an lse. Without them, attention's PyTorch path
# multiplies in float32.
_EFFICIENT = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
efficient_attention = _aten(
    "_efficient_attention_forward",
    f"query key value bias {_EFFICIENT} dropout_p custom_mask_type compute_log_sumexp scale",
)
efficient_attention_backward = _aten(
    "_efficient_attention_backward",
    f"grad_out_ query key value bias out {_EFFICIENT} logsumexp dropout_p philox_seed philox_offset custom_mask_type "
    "bias_requires_grad scale num_splits_key",
)


def gluon_source() -> Any:
    """The class that `triton.compile` takes for a Gluon kernel. Without it, the portable kernels run."""
    try:
        from triton.experimental.gluon._runtime import GluonASTSource
    except ImportError:
        return None
    return GluonASTSource


@functools.cache
def gluon_tma_add() -> Any:
    """Gluon's TMA copy that adds to global memory. Without it, attention's backward pass makes seven products."""
    try:
        from triton.experimental.gluon.language.nvidia.hopper import tma

        if hasattr(tma, "async_atomic_add"):
            return tma.async_atomic_add
        from triton._C.libtriton import gluon_ir, ir  # older releases have the operation, with no name in Python
        from triton.experimental.gluon.language._core import builtin

        create, kind = gluon_ir.GluonOpBuilder.create_async_tma_reduce, ir.DESCRIPTOR_REDUCE_KIND.ADD
    except (ImportError, AttributeError):
        return None

    @builtin
    def async_atomic_add(descriptor: Any, corner: Any, source: Any, _semantic: Any = None) -> None:
        indices = _semantic._convert_to_ir_values(corner, require_i64=False)
        create(_semantic.builder, kind, descriptor.handle, indices, source.handle)

    return async_atomic_add


def triton_ptxas(arch: int) -> tuple[str, str] | None:
    """The path and version of the assembler that Triton takes for a card. Without it, a compile finds out."""
    try:
        from triton.backends.nvidia.compiler import get_ptxas

        found = get_ptxas(*[arch][: len(inspect.signature(get_ptxas).parameters)])
        return found if isinstance(found, tuple) else (found.path, found.version)
    except (ImportError, AttributeError, TypeError):
        return None


def triton_allocator(kind: str) -> Callable[[int, int, int], object]:
    """What gives a kernel its "global" or "profile" scratch memory. There is no public way to ask."""
    import triton
    from triton.runtime import _allocation

    if kind == "profile" and not getattr(_allocation, "has_profile_allocator", lambda: True)():
        return triton.runtime.driver.active.allocate_default_profile_scratch
    holder = _allocation._profile_allocator if kind == "profile" else _allocation._allocator
    return holder.get() if hasattr(holder, "get") else holder


def _with_globals(function: Any, **replaced: object) -> Any:
    """A copy, so that nothing changes for anyone else."""
    return types.FunctionType(function.__code__, function.__globals__ | replaced, argdefs=function.__defaults__)


def type_nested_constants(source: Any, constants: Mapping[tuple[int, ...], object]) -> None:
    """For Triton 3.5. It leaves their values out of the type of a tuple of tuples, and so loses them in a loop."""
    import triton.language as tl
    from triton.compiler import code_generator

    def typed(kind: Any, place: tuple[int, ...]) -> Any:
        if isinstance(kind, tl.tuple_type):
            return tl.tuple_type([typed(each, (*place, at)) for at, each in enumerate(kind.types)], kind.fields)
        return tl.constexpr(constants[place]).type if place in constants else kind

    def prototype(results: object, kinds: list[object], *rest: object) -> object:
        return code_generator.ASTFunction(results, [typed(kind, (at,)) for at, kind in enumerate(kinds)], *rest)

    def make_ir(_: object, options: object, codegen_fns: object, module_map: object, context: object) -> object:
        generate = _with_globals(code_generator.ast_to_ttir, ASTFunction=prototype)
        return generate(source.fn, source, context, options, codegen_fns, module_map)

    source.make_ir = make_ir


def _print_all_but_ptx(*texts: object) -> None:
    if not any(".address_size" in str(text) for text in texts):
        print(*texts)


def after_tracing(source: Any, callback: Callable[[], None]) -> None:
    """Have `triton.compile` call back when it has turned this source into IR. Failing that, it never does."""

    def make_ir(*arguments: object) -> object:
        module = type(source).make_ir(source, *arguments)
        callback()
        return module

    source.make_ir = make_ir


def triton_compile(scratch: str, *arguments: object) -> Any:
    """`triton.compile`, with the folder `scratch` in place of Triton's cache, and for the files that ptxas reads.

    That cache needs a writable home, trusts whatever it finds there, and hashes all of Triton for its first key. On
    Windows ptxas may be unable to spell the usual temporary folder. Where it fails, Triton would print all the PTX.
    """
    import triton

    def make_backend(target: object) -> object:
        backend = triton.compile.__globals__["make_backend"](target)
        in_scratch = vars(tempfile) | {
            "NamedTemporaryFile": functools.partial(tempfile.NamedTemporaryFile, dir=scratch)
        }
        changes = {"tempfile": types.SimpleNamespace(**in_scratch), "print": _print_all_but_ptx}
        backend.make_cubin = types.MethodType(_with_globals(backend.make_cubin.__func__, **changes), backend)
        return backend

    try:
        files = object.__new__(sys.modules["triton.runtime.cache"].FileCacheManager)
        files.cache_dir = files.lock_path = scratch
        replaced = {"get_cache_manager": lambda _: files, "get_cache_key": lambda *_, **__: "", "triton_key": str}
        return _with_globals(triton.compile, make_backend=make_backend, **replaced)(*arguments)
    except (AttributeError, KeyError, TypeError):
        return triton.compile(*arguments)
