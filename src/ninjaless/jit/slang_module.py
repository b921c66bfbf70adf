"""Loading Slang."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from ninjaless.jit import as_ops, slang_bindings, slang_compiler, sources
from ninjaless.jit.advice import without_comments
from ninjaless.jit.compiler import Compiler
from ninjaless.jit.kernel import Kernel
from ninjaless.jit.launching import Launchable
from ninjaless.jit.parameters import DiffView, Kind, Opaque, Scalar, Struct, View, array
from ninjaless.jit.slang_compiler import Declared, Reflected, Translation
from ninjaless.jit.sources import PathLike
from ninjaless.runtime.nvidia.cubin import parameter_sizes

_SCALARS = {
    "bool": torch.bool,
    "int": torch.int32,
    "uint": torch.uint32,
    "half": torch.float16,
    "float": torch.float32,
    "double": torch.float64,
    "BFloat16": torch.bfloat16,
    "FloatE4M3": torch.float8_e4m3fn,
    "FloatE5M2": torch.float8_e5m2,
    **{f"{sign}int{bits}_t": getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
# Slang's prelude includes a type's header only under its macro.
_MACRO_OF_TYPE = {"__half": "HALF", "__nv_bfloat16": "BF16", "__nv_fp8": "FP8"}
_Kernel = TypeVar("_Kernel", bound=Kernel)


def slang(
    path: PathLike,
    *,
    defines: Mapping[str, object] | None = None,
    include_paths: Sequence[PathLike] = (),
    options: Sequence[str] = (),
    slang_options: Sequence[str] = (),
    arch: str | None = None,
    compiler: PathLike | None = None,
) -> SlangModule:
    """Compile a Slang file's `[CudaKernel]` functions.

    Args:
        defines: Slang macros, by name.
        include_paths: folders to search for imports, after the file's own.
        options: more of NVRTC's flags, such as "--use_fast_math".
        slang_options: more of slangc's flags.
        arch: a target such as "sm_90", to compile with no GPU; the current GPU's by default.
        compiler: the path of a slangc. By default, that in SLANGC_PATH or else in the slangtorch package.

    Returns:
        A module whose attributes are the kernels, and a named tuple for each struct that they take.
    """
    path = sources.absolute(path)
    sources.read_text(path)
    flags, folders = sources.with_options(slang_options, defines, include_paths)
    flags += [flag for folder in folders for flag in ("-I", str(folder))]
    translate = functools.partial(slang_compiler.translate, path, flags, slang_compiler.find_library(compiler))
    translation = translate("cuda")
    code, kernels = translation["code"], translation["kernels"]
    if kernels and all(declared is None for declared in kernels.values()):
        kernels |= slang_bindings.declarations(code, translate("torch-binding")["code"])
    own_code = code[code.index("struct TensorView") :]
    macros = {f"SLANG_CUDA_ENABLE_{macro}": 1 for name, macro in _MACRO_OF_TYPE.items() if name in own_code}
    flags, more_folders = sources.with_options(options, macros, ())
    gathered = sources.gather(f"{path.as_posix()}.cu", code, path.parent, [*folders, *more_folders])
    return SlangModule(translation, Compiler(gathered, flags, arch), translate)


class SlangKernel(Kernel):
    """If it is `[Differentiable]`, `fwd` and `bwd` are its derivatives, which take (tensor, gradient) pairs."""

    derivatives: dict[str, Kernel]

    @property
    def fwd(self) -> Kernel:
        return self._derivative("fwd")

    @property
    def bwd(self) -> Kernel:
        return self._derivative("bwd")

    def autograd(self, *outputs: str) -> Launchable:
        """The kernel as a differentiable PyTorch op, which returns the parameters named here.

        The tensors passed for those give the results' shapes and first contents, and stay unchanged. The kernel must
        write to no others.
        """
        if not outputs:
            raise ValueError(f"outputs is empty; name the parameters that {self.name} writes to")
        return as_ops.Differentiated(self, self.bwd, outputs)

    def _derivative(self, mode: str) -> Kernel:
        if mode not in self.derivatives:
            raise ValueError(f"{self.name} has no {mode} derivative; mark it [Differentiable] and [AutoPyBindCUDA]")
        return self.derivatives[mode]


class SlangModule:
    """All kernels run from one image. `translate` gives the same file for another of Slang's targets."""

    def __init__(self, translation: Translation, compiler: Compiler, translate: Callable[[str], Translation]) -> None:
        self._compiler, self._symbols, self._translate = compiler, translation["kernels"], translate
        self._for_arch = functools.cache(functools.partial(compiler, list(self._symbols)))
        self._for_arch(compiler.arch)
        # Reflection lists no attributes, and no enum's underlying type.
        text = "\n".join(without_comments(sources.read_text(Path(file))) for file in translation["files"])
        exports = re.findall(r'PyExport\s*\(\s*"(\w+)"\s*\)[^{};]*?\bstruct\s+(\w+)', text)
        self._exported = {struct: name for name, struct in exports}
        self._enums = dict(re.findall(r"\benum\s+(?:class\s+)?(\w+)\s*(?::\s*(\w+))?", text))
        self._host_functions = re.findall(r"\bTorchEntryPoint\b[^{};]*?(\w+)\s*\([^{};]*\{", text)
        self._members: dict[str, object] = {}
        for symbol, declared in self._symbols.items():
            if declared is not None:
                kernel = self._kernel(SlangKernel, symbol, declared, is_derivative=False)
                kernel.derivatives = {
                    mode: self._kernel(Kernel, f"{symbol}_{mode}_diff", declared, is_derivative=True)
                    for mode in ("fwd", "bwd")
                    if f"{symbol}_{mode}_diff" in self._symbols
                }
                self._members[kernel.name] = kernel
        self._members |= {name: functools.partial(self._refuse_host_function, name) for name in self._host_functions}
        vars(self).update(self._members)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"{name!r} is no kernel or struct; the module has: {', '.join(vars(self).get('_members', ())) or 'none'}"
        )

    def _kernel(self, kernel_class: type[_Kernel], symbol: str, declared: Declared, is_derivative: bool) -> _Kernel:
        parameters = [(name, self._kind(reflected, is_derivative)) for name, reflected in declared]
        binary = functools.partial(self._binary, symbol)
        return kernel_class(symbol.removeprefix("__kernel__"), parameters, self._compiler, binary)

    def _taking_bytes(self, symbol: str) -> Kernel:
        """The kernel for a caller that has laid out the arguments itself."""
        sizes = parameter_sizes(*self._binary(symbol, self._compiler.arch))
        parameters = [(f"argument_{index}", Opaque(size, 1)) for index, size in enumerate(sizes)]
        return Kernel(symbol, parameters, self._compiler, functools.partial(self._binary, symbol))

    def _binary(self, symbol: str, arch: str) -> tuple[bytes, str]:
        return self._for_arch(arch).image, self._for_arch(arch).symbols[symbol]

    def _kind(self, reflected: Reflected, is_derivative: bool) -> Kind:
        """Vectors and matrices are plain arrays in a kernel's parameters: unaligned, and row after row."""
        name = reflected["name"]
        if "of" in reflected:
            return array(self._kind(reflected["of"], is_derivative), reflected["length"])
        if "fields" in reflected:
            bare = re.sub(r"<.*", "", name).rpartition(".")[2]
            public, fields = self._exported.get(bare, bare), [field for field, _ in reflected["fields"]]
            self._members.setdefault(public, collections.namedtuple(public, fields, rename=True))
            return Struct(public, [(field, self._kind(inner, is_derivative)) for field, inner in reflected["fields"]])
        match re.split(r"[<>, ]+", name.rstrip(">")):
            case ["DiffTensorView", element, "AtomicAdd"] if element in _SCALARS:
                return DiffView(_SCALARS[element], is_derivative)
            case ["TensorView", element] if element in _SCALARS:
                return View(_SCALARS[element])
            case ["TensorView", "vector", element, lanes]:
                return View(_SCALARS[element], int(lanes))
            case ["vector", element, lanes]:
                return array(Scalar(_SCALARS[element]), int(lanes))
            case ["matrix", element, rows, columns, *_]:
                return array(array(Scalar(_SCALARS[element]), int(columns)), int(rows))
            case [element] if element in _SCALARS:
                return Scalar(_SCALARS[element])
            case [element] if element.rpartition(".")[2] in self._enums:
                return Scalar(_SCALARS.get(self._enums[element.rpartition(".")[2]], torch.int32))
        raise TypeError(
            f"a kernel takes {name}, which has no Python value; use scalars, vectors, structs and tensor views"
        )

    def _refuse_host_function(self, name: str, *_: object, **__: object) -> None:
        lines = [
            f"    module.{kernel.name}[grid, block]({', '.join(f'{p}=...' for p, _ in kernel.parameters)})"
            for kernel in self._members.values()
            if isinstance(kernel, Kernel)
        ]
        raise NotImplementedError(
            f"{name} is a [TorchEntryPoint], which is host code and would need a C++ compiler. Write it in Python: "
            "allocate with torch.zeros, then launch in place of each __dispatch_kernel:\n" + "\n".join(lines)
        )
