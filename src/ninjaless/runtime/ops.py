"""Declaring an op. Its schema, its quick eager call, its autograd and its behaviour under PyTorch's tools follow."""

from __future__ import annotations

import functools
import itertools
import json
import marshal
import string
import sys
import typing
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from packaging.version import Version
from torch import Tensor
from torch.compiler import is_compiling

from ninjaless.runtime import internals, paths

if Version(torch.__version__).release < (2, 4):
    raise ImportError(f"ninjaless's ops need torch 2.4 or later, not {torch.__version__}; run: pip install -U torch")

Tensors = TypeVar("Tensors", bound=tuple[Any, ...])
Settings = TypeVar("Settings", bound=tuple[Any, ...])
Result = TypeVar("Result")
Gradients = Mapping[str, Tensor | None]  # by the name of the input
SymInt = int | torch.SymInt  # a size that may change without torch.compile starting again

_AUTOCAST_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
FLOATS = (*_AUTOCAST_DTYPES, torch.float64)
_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    torch.dtype: "ScalarType",
    SymInt: "SymInt",
    **{kind: kind.__name__ for kind in (bool, int, float, str)},
    tuple[int, ...]: "int[]",
    tuple[bool, ...]: "bool[]",
}
_PLAIN = (Tensor, torch.nn.Parameter)
_MOST_PREPARED = 4096
_library = torch.library.Library("ninjaless", "DEF")
_flop_formulas: dict[object, Callable[..., int]] = {}


class Op(ABC, Generic[Tensors, Settings, Result]):
    """An op over a NamedTuple of tensors and one of settings, which returns fresh tensors.

    A small kernel runs in less time than Python takes to check and plan it. So when nothing in PyTorch but autograd
    watches, a call skips the dispatcher and reuses what `prepare` made for the last one like it.
    """

    results: ClassVar[int] = 1
    stored_names: ClassVar[Mapping[str, str]] = {}  # of fields that exported programs know by another name
    mutated: ClassVar[tuple[str, ...]] = ()  # the tensors that it writes to
    has_gradients: ClassVar[bool] = False  # if not, autograd sees the PyTorch twin
    saves_results: ClassVar[bool] = False
    sizes_repeat: ClassVar[bool] = (
        True  # if not, `prepare` may depend only on dtypes, device, settings and `fixed_sizes`
    )
    precedes_another: ClassVar[bool] = False  # so `which_path` skips it, to answer for the op that follows
    checked_tensors: ClassVar[int | None] = None  # the first so many; the others are our own, and need no gradient

    def __init__(self, name: str, tensors: type[Tensors], settings: type[Settings]) -> None:
        self.tensors: Any = tensors
        self.settings: Any = settings
        self._prepared: dict[Hashable, tuple[Callable[[Tensors], Result], Settings]] = {}
        self._passed: dict[Hashable, None] = {}
        self._by_address: dict[Hashable, Callable[[Tensors], Result]] = {}

        fields = typing.get_type_hints(tensors) | typing.get_type_hints(settings)
        kinds = {field: _SCHEMA_TYPES[kind] for field, kind in fields.items()}
        kinds |= {
            field: f"Tensor({alias}!)" for alias, field in zip(string.ascii_lowercase, self.mutated, strict=False)
        }
        optional = typing.cast(Any, settings)._field_defaults
        defaults = {
            field: f"={json.dumps(value) if isinstance(value, str) else value}" for field, value in optional.items()
        }
        arguments = (
            f"{kind} {self.stored_names.get(field, field)}{defaults.get(field, '')}" for field, kind in kinds.items()
        )
        schema = f"{name}({', '.join(arguments)}) -> ({', '.join(['Tensor'] * self.results)})"
        _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.registered = getattr(torch.ops.ninjaless, name).default
        _library.impl(name, self._compute, "CompositeExplicitAutograd")
        torch.library.register_fake(self.registered, lambda *flat: self.allocate(*self._named(flat)), lib=_library)
        _flop_formulas[self.registered.overloadpacket] = lambda *flat, **_: self.flops(*self._named(flat))
        if self.has_gradients:
            self._register_autograd(name)

    @abstractmethod
    def allocate(self, tensors: Tensors, settings: Settings) -> Result:
        """The results, unfilled."""

    @abstractmethod
    def in_pytorch(self, tensors: Tensors, settings: Settings) -> Result:
        """The PyTorch twin: the same results from differentiable operations, for torch.func and ONNX."""

    @abstractmethod
    def prepare(self, tensors: Tensors, settings: Settings) -> Callable[[Tensors], Result]:
        """Choose a backend and plan its launches. This may depend on all but the tensors' contents and addresses."""

    def fixed_sizes(self, tensors: Tensors) -> Hashable:
        """Those that `prepare` reads, if the others do not repeat."""
        return ()

    def flops(self, tensors: Tensors, settings: Settings) -> int:
        return 0

    def not_saved(self, tensors: Tensors) -> Iterable[str]:
        """The inputs that `gradients` can do without."""
        return ()

    def gradients(self, tensors: Tensors, settings: Settings, needed: Container[str], *results: Any) -> Gradients:
        """`results` holds the op's results if it saves them, and then their gradients."""
        raise NotImplementedError

    def on_dtensors(self, tensors: Tensors, settings: Settings) -> Result:
        return self.registered(*tensors, *settings)

    def __call__(self, tensors: Tensors, options: Any, check: Callable[..., Settings] | None = None) -> Result:
        """`options` are the settings, or else what a user passed, of which `check(tensors, *options)` makes them."""
        given = tensors[: self.checked_tensors]
        layouts = None if _is_watched() else _layouts(given, self.sizes_repeat)
        if layouts is None or ((is_recorded := _is_recorded(given)) and not self.has_gradients):
            return self._dispatch(tensors, check(tensors, *options) if check else options)
        run, settings = self._find(layouts, tensors, options, check)
        return self._with_autograd(*given, (run, tensors, settings)) if is_recorded else run(tensors)

    def with_weights(self, tensors: Tensors, options: Hashable, check: Callable[..., Settings]) -> Result:
        """A call in which all tensors but the first are a layer's weights. It knows those again by their addresses.

        That takes half as long as reading their layouts, and decoding a token is bound by the host.
        """
        x, *weights = tensors
        if _is_watched() or type(x) is not Tensor or _is_recorded(tensors) or paths.dry_run.get():
            return self(tensors, options, check)
        try:
            address = x.data_ptr()
            facts = options, paths.override, x.dtype, x.device, x.shape, x.stride(), address & 15, not address
            places = [t if t is None else (t.data_ptr(), t.dtype, t.numel(), t.is_contiguous()) for t in weights]
            run = self._by_address.get(key := (facts, x.is_neg(), *places))
        except RuntimeError:  # as in `_layouts`
            return self(tensors, options, check)
        if run:
            return run(tensors)
        result = self(tensors, options, check)
        found = self._prepared.get(_key(_layouts(tensors, True), options, check))
        if found and all(t is None or t.is_contiguous() for t in weights):
            _remember(self._by_address, key, found[0])
        return result

    def check(self, tensors: Tensors, options: Any, check: Callable[..., Settings]) -> None:
        """Only the checks of a call. Like the call, they are skipped if one with the same layouts has passed."""
        layouts = None if _is_watched() else _layouts(tensors[: self.checked_tensors], self.sizes_repeat)
        if (key := _key(layouts, options, check)) is None or key not in self._passed:
            check(tensors, *options)
            if key is not None:
                _remember(self._passed, key, None)

    def _dispatch(self, tensors: Tensors, settings: Settings) -> Result:
        if is_distributed(tensors[0]):
            return self.on_dtensors(tensors, settings)
        if must_decompose(tensors) or (not self.has_gradients and _is_recorded(tensors)):
            return self.in_pytorch(tensors, settings)
        if not is_compiling():
            internals.teach_flop_counters(_flop_formulas)
        return self.registered(*tensors, *settings)

    def _find(
        self, layouts: list[Hashable] | None, tensors: Tensors, options: Any, check: Callable[..., Settings] | None
    ) -> tuple[Callable[[Tensors], Result], Settings]:
        if layouts and not self.sizes_repeat:
            layouts.append(self.fixed_sizes(tensors))
        if found := self._prepared.get(key := _key(layouts, options, check)):
            return found
        settings = check(tensors, *options) if check else options
        if self.precedes_another and paths.dry_run.get() is paths.Answer:
            return lambda tensors: self.allocate(tensors, settings), settings
        found = self.prepare(tensors, settings), settings
        if key is not None:
            _remember(self._prepared, key, found)
        return found

    def _named(self, flat: Sequence[object]) -> tuple[Tensors, Settings]:
        """The dispatcher passes arguments by position, and leaves out trailing ones that have their defaults."""
        count = len(self.tensors._fields)
        settings = [tuple(each) if isinstance(each, list) else each for each in flat[count:]]
        return self.tensors(*flat[:count]), self.settings(*settings)

    def _compute(self, *flat: object) -> object:
        tensors, settings = self._named(flat)
        layouts = _layouts(tensors[: self.checked_tensors], self.sizes_repeat, dispatched=True)
        result: Any = self._find(layouts, tensors, settings, None)[0](tensors)
        if self.results == 1:
            return result
        return tuple([tensors[0].new_empty(0) if each is None else each for each in result])  # a schema has no None

    def _register_autograd(self, name: str) -> None:
        names = self.tensors._fields
        differentiable, places = names[: self.checked_tensors], {name: place for place, name in enumerate(names)}

        def save(ctx: Any, tensors: Tensors, settings: Settings, result: Any) -> None:
            kept = [*tensors, *result] if self.saves_results else list(tensors)
            for name in self.not_saved(tensors):
                kept[places[name]] = None
            ctx.save_for_backward(*kept)
            if self.results > 1:
                ctx.set_materialize_grads(False)
            ctx.settings = settings

        def backward(ctx: Any, *result_grads: Tensor | None) -> tuple[Tensor | None, ...]:
            saved, is_needed = ctx.saved_tensors, ctx.needs_input_grad
            needed = list(itertools.compress(differentiable, is_needed))
            tensors, results = self.tensors._make(saved[: len(names)]), saved[len(names) :]
            grads = self.gradients(tensors, ctx.settings, needed, *results, *result_grads)
            return tuple([grads.get(names[place]) if need is True else None for place, need in enumerate(is_needed)])

        def forward(ctx: Any, *inputs: Any) -> Result:
            run, tensors, settings = inputs[-1]
            save(ctx, tensors, settings, result := run(tensors))
            return result

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(name, (torch.autograd.Function,), methods)
        self._with_autograd = internals.apply_outside_functorch(function)

        def autograd_kernel(*flat: object) -> Result:
            """`torch.library.register_autograd`, less the 20 microseconds that it spends on flattening arguments."""

            def run(_: Tensors) -> Result:
                with internals.below_autograd():
                    return self.registered(*flat)

            tensors, settings = self._named(flat)
            internals.teach_flop_counters(_flop_formulas)  # an exported program comes straight here
            return function.apply(*tensors, (run, tensors, settings)) if _is_recorded(tensors) else run(tensors)

        if internals.below_autograd:
            _library.impl(name, autograd_kernel, "Autograd")
        else:
            torch.library.register_autograd(
                self.registered,
                backward,
                setup_context=lambda ctx, inputs, output: save(ctx, *self._named(inputs), output),
                lib=_library,
            )


def _key(layouts: list[Hashable] | None, options: Any, check: Callable[..., object] | None) -> Hashable:
    """What tells one kind of call from another, or None if this one must not be remembered."""
    if layouts is None or paths.dry_run.get():
        return None
    if not check:
        return check, paths.override, options, *layouts
    try:  # unlike a hash, marshal takes a user's lists and tells 1 from True
        values = marshal.dumps(options, 2)
    except ValueError:  # it refuses what it cannot look into, such as a tensor
        return None
    return check, paths.override, values, _has_arrays(values) and _array_kinds(options), *layouts


@functools.lru_cache(maxsize=_MOST_PREPARED)
def _has_arrays(values: bytes) -> bool:
    """Of NumPy's numbers and arrays, marshal keeps only the bytes."""

    def has_bytes(value: object) -> bool:
        return any(map(has_bytes, value)) if isinstance(value, (tuple, list)) else isinstance(value, bytes)

    return has_bytes(marshal.loads(values))


def _array_kinds(value: object) -> Hashable:
    if isinstance(value, (tuple, list)):
        return tuple(map(_array_kinds, value))
    return (value.dtype, value.shape) if isinstance(value, (np.ndarray, np.generic)) else None


def _remember(memory: dict[Hashable, Any], key: Hashable, value: object) -> None:
    if len(memory) >= _MOST_PREPARED:
        memory.clear()
    memory[key] = value


def _is_watched() -> bool:
    """Whether anything in PyTorch but autograd wants to see the ops that are called."""
    if is_compiling():
        return True
    for ask, idle in internals.WATCHERS:  # noqa: SIM110  # a generator would take as long as the questions
        if ask() != idle:
            return True
    return False


def _layouts(tensors: Sequence[Any], with_sizes: bool, dispatched: bool = False) -> list[Hashable] | None:
    """All that a plan may depend on. None unless every tensor is ordinary memory that a kernel can read as it is."""
    layouts: list[Hashable] = []
    try:
        for t in tensors:
            if t is None:
                layouts.append(None)
            elif not (type(t) in _PLAIN or dispatched) or t.is_meta or t.is_neg():
                return None
            elif (address := t.data_ptr()) or not t.numel():
                layouts.append((t.dtype, t.device, with_sizes and (t.shape, t.stride(), address & 15)))
            else:
                return None  # autograd's lazy zeros have a null address
    except RuntimeError:  # a batched gradient has no address, and a nested tensor no strides
        return None
    return layouts


def _is_recorded(tensors: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and True in [each is not None and each.requires_grad for each in tensors]


def must_decompose(tensors: Sequence[object]) -> bool:
    """Whether the caller's transform needs plain PyTorch ops: torch.func, forward-mode autograd or ONNX export."""
    return internals.is_transformed(tensors) or ("torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export())


def is_distributed(tensor: Tensor) -> bool:
    """Whether it is a DTensor. Importing that class takes a second, which only those who use it should pay."""
    return type(tensor) is not Tensor and type(tensor).__name__ == "DTensor"


def autocast(*tensors: Any) -> tuple[Any, ...]:
    """Cast tensors as autocast would a matrix product's operands. The first decides which device's setting applies."""
    first = tensors[0]
    kind = "meta" if not isinstance(first, Tensor) else "cuda" if first.is_cuda else first.device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return tensors
    dtype = torch.get_autocast_dtype(kind)
    return tuple(t.to(dtype) if isinstance(t, Tensor) and t.dtype in _AUTOCAST_DTYPES else t for t in tensors)
