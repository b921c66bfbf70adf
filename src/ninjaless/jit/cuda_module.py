"""Loading CUDA C++."""

from __future__ import annotations

import contextlib
import functools
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ninjaless.jit import cuda_signature, sources, symbols
from ninjaless.jit.advice import without_comments
from ninjaless.jit.compiler import Compiler
from ninjaless.jit.kernel import Kernel
from ninjaless.jit.sources import PathLike
from ninjaless.runtime.nvidia.nvrtc import Binary, CompileError


def cuda(
    source: PathLike,
    *,
    defines: Mapping[str, object] | None = None,
    include_paths: Sequence[PathLike] = (),
    options: Sequence[str] = (),
    arch: str | None = None,
) -> CudaModule:
    """Compile CUDA C++, given as text or as a file's path.

    Args:
        defines: macros, by name.
        include_paths: folders to search for headers, after the source's own.
        options: more of NVRTC's flags, such as "--use_fast_math".
        arch: a target such as "sm_90", to compile with no GPU; the current GPU's by default.

    Returns:
        A module whose kernels are `module.name`, or `module["space::name<float, 4>"]`.
    """
    flags, folders = sources.with_options(options, defines, include_paths)
    if isinstance(source, str) and re.search(r"[\n{;]", source):
        gathered = sources.gather("<source>", source, Path.cwd(), folders)
    else:
        path = sources.absolute(source)
        gathered = sources.gather(path.as_posix(), sources.read_text(path), path.parent, folders)
    return CudaModule(Compiler(gathered, flags, arch, cuda_signature.EPILOGUE))


class CudaModule:
    """Kernels run from the first image that was compiled if it has them, and so share the source's variables."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self._kernels: dict[str, Kernel] = {}
        self._first: Callable[[str], Binary] | None = None
        self._declared: dict[str, tuple[bool, list[str]]] = {}
        for text in (*compiler.sources.headers.values(), compiler.sources.text):
            if "__global__" in text:
                self._declared |= cuda_signature.declarations(without_comments(text))
        with contextlib.suppress(CompileError):
            self._load([name for name, (is_template, _) in self._declared.items() if not is_template])
            return
        self._load([])  # a name was wrong, such as one under `#if 0`; or else the source is, and this raises

    def __getitem__(self, name: str) -> Kernel:
        """A template is compiled when it is first named."""
        if name not in self._kernels:
            is_template, _ = self._declared.get(name, (False, None))
            if is_template:
                raise KeyError(f'{name} is a template; give its arguments, as in module["{name}<float>"]')
            try:
                self._load([name])
            except CompileError as error:
                if "<" in name or name in self._declared:
                    raise
                known = ", ".join(self._declared) or "none"
                raise KeyError(f"{name!r} is no kernel; the source has: {known}") from error
            self._warn_if_apart(self._kernels[name])
        return self._kernels[name]

    def __getattr__(self, name: str) -> Kernel:
        if name.startswith("__") or "_declared" not in vars(self):
            raise AttributeError(name)
        in_namespaces = [full for full in self._declared if full.endswith(f"::{name}")]
        try:
            kernel = self[in_namespaces[0] if len(in_namespaces) == 1 and name not in self._declared else name]
        except KeyError as error:
            raise AttributeError(error.args[0]) from None
        setattr(self, name, kernel)
        return kernel

    def _warn_if_apart(self, kernel: Kernel) -> None:
        is_apart = self._first and kernel.image() != self._first(self._compiler.arch).image
        if is_apart and (variables := kernel.variables()):
            warnings.warn(
                f"{kernel.name} is compiled apart from the source's other kernels, so it has its own copy of "
                f"{', '.join(variables)}. To share them, instantiate it in the source: "
                f"template __global__ void {kernel.name}(its parameters);",
                stacklevel=3,
            )

    def _load(self, names: list[str]) -> None:
        expressions = [*names, *map(cuda_signature.description_of, names)]
        for_arch = functools.cache(functools.partial(self._compiler, expressions))
        mangled = for_arch(self._compiler.arch).symbols
        first = self._first = self._first or for_arch

        def binary(name: str, arch: str) -> tuple[bytes, str]:
            image, symbol = first(arch).image, for_arch(arch).symbols[name]
            return image if symbols.has_kernel(image, symbol) else for_arch(arch).image, symbol

        for name in names:
            kinds = cuda_signature.kinds_in(mangled[cuda_signature.description_of(name)])
            _, labels = self._declared.get(name.partition("<")[0], (False, []))
            if len(set(labels)) != len(kinds):
                labels = [f"argument_{index}" for index in range(len(kinds))]
            parameters = list(zip(labels, kinds, strict=False))
            self._kernels[name] = Kernel(name, parameters, self._compiler, functools.partial(binary, name))
