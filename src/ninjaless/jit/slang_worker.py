"""Compile Slang to C++ through the compiler's library, and describe the kernels' parameters.

This runs as a script in a process of its own, so that a compiler crash spares the user's. It reads a JSON request on
standard input, and writes JSON to the file that the request names. `slangc` itself reports no parameters for kernels.
"""

import ctypes
import hashlib
import json
import os
import re
import struct
import sys
import uuid
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

_STRUCT, _ARRAY = 1, 2  # of SlangTypeKind
_BLOB_CONTENTS = 3  # in ISlangBlob's table of methods
_OK, _NOT_FOUND, _NO_INTERFACE, _NOT_IMPLEMENTED = 0, 0x82000005, 0x80004002, 0x80004001  # of SlangResult
_FILE_SYSTEM = uuid.UUID("5fb632d2-979d-4481-9fee-663c3f1449e1").bytes_le  # ISlangFileSystemExt
_BLOB = uuid.UUID("8ba5fb08-5195-40e2-ac58-0d989c3a0102").bytes_le  # ISlangBlob
_SESSION_WITH_GLSL = struct.pack("<3I?3x64x", 80, 0, 2025, True)  # a SlangGlobalSessionDesc
_Out = POINTER(c_void_p)
_immortal: list[object] = []


def method(function: Callable[..., object], *parameters: Any, returns: Any = c_int) -> object:
    return CFUNCTYPE(returns, c_void_p, *parameters)(lambda _, *arguments: function(*arguments))


def implement(*methods: object, interface: bytes) -> int:
    """The address of a COM object that has these methods after IUnknown's, and lasts as long as the process."""

    def query(wanted: int, out: Any) -> int:
        is_ours = ctypes.string_at(wanted, 16) == interface
        out[0] = ctypes.addressof(instance) if is_ours else None
        return _OK if is_ours else _NO_INTERFACE

    methods = method(query, c_void_p, _Out), method(lambda: 1), method(lambda: 1), *methods
    table = (c_void_p * len(methods))(*(ctypes.cast(each, c_void_p) for each in methods))  # type: ignore[arg-type]
    instance = ctypes.pointer(table)
    _immortal.append((methods, instance))
    return ctypes.addressof(instance)


def answer(out: Any, content: bytes) -> int:
    """Hand back an ISlangBlob."""
    buffer = ctypes.create_string_buffer(content)
    address = method(lambda: ctypes.addressof(buffer), returns=c_void_p)
    out[0] = implement(address, method(lambda: len(content), returns=c_size_t), interface=_BLOB)
    return _OK


class Files:
    """The disk as the compiler sees it, with a digest of every file that it asks for, or None if there is none.

    The compiler's own list of dependencies lacks precompiled modules, and the places where it looked in vain: a file
    that appears in one of those changes what an import means.
    """

    def __init__(self) -> None:
        self.contents: dict[str, bytes | None] = {}
        self.address = implement(
            method(lambda _: None, c_void_p, returns=c_void_p),  # castAs
            method(self._load, c_char_p, _Out),
            method(self._identify, c_char_p, _Out),
            method(self._combine, c_int, c_char_p, c_char_p, _Out),
            method(self._classify, c_char_p, POINTER(c_int)),
            method(self._respell, c_int, c_char_p, _Out),
            method(lambda: None, returns=None),  # clearCache
            method(lambda: _NOT_IMPLEMENTED),  # enumeratePathContents
            method(lambda: 1),  # getOSPathKind: these paths are the system's own
            interface=_FILE_SYSTEM,
        )

    def digests(self) -> dict[str, str | None]:
        return {name: None if it is None else hashlib.sha256(it).hexdigest() for name, it in self.contents.items()}

    def sources(self) -> dict[str, bytes]:
        return {name: it for name, it in self.contents.items() if it and not name.endswith(".slang-module")}

    def _read(self, path: bytes) -> bytes | None:
        if (name := os.fsdecode(path)) not in self.contents:
            try:
                self.contents[name] = Path(name).read_bytes()
            except OSError:
                self.contents[name] = None
        return self.contents[name]

    def _load(self, path: bytes, out: Any) -> int:
        return _NOT_FOUND if (content := self._read(path)) is None else answer(out, content)

    def _identify(self, path: bytes, out: Any) -> int:
        return _NOT_FOUND if self._read(path) is None else answer(out, os.path.realpath(path))

    def _combine(self, is_from_file: int, start: bytes, path: bytes, out: Any) -> int:
        return answer(out, os.path.join(os.path.dirname(start) if is_from_file else start, path))

    def _classify(self, path: bytes, is_file: Any) -> int:
        is_file[0] = self._read(path) is not None
        return _OK if is_file[0] or os.path.isdir(path) else _NOT_FOUND

    def _respell(self, kind: int, path: bytes, out: Any) -> int:
        return answer(out, os.path.realpath(path) if kind else os.path.normpath(path))


class Compiler:
    def __init__(self, library: str) -> None:
        self._library, self._home = ctypes.CDLL(library), Path(library).parent

    def call(self, name: str, *arguments: object, returns: Any = c_void_p) -> Any:
        function = getattr(self._library, f"sp{name}")
        function.restype = returns
        result = function(*arguments)
        return c_void_p(result) if returns is c_void_p else result

    def text(self, name: str, *arguments: object) -> str:
        return (self.call(name, *arguments, returns=c_char_p) or b"").decode(errors="replace")

    def compile(self, arguments: list[str]) -> dict[str, object]:
        result = self._compile(self.call("CreateSession", None), arguments)
        # Loading the GLSL module costs more than most compiles. Older compilers have it in every session.
        if "error" in result and "glsl" in f"{result} {arguments}".lower():
            for module in self._home.glob("slang-glsl-module*.dll"):  # on Windows it is looked for by bare name
                ctypes.CDLL(str(module))
            create = getattr(self._library, "slang_createGlobalSession2", None)
            if create and create(_SESSION_WITH_GLSL, byref(session := c_void_p())) == _OK:
                return self._compile(session, arguments)
        return result

    def _compile(self, session: c_void_p, arguments: list[str]) -> dict[str, object]:
        request, files = self.call("CreateCompileRequest", session), Files()
        self.call("SetFileSystem", request, c_void_p(files.address))
        argv = (c_char_p * len(arguments))(*map(os.fsencode, arguments))
        failed = self.call("ProcessCommandLineArguments", request, argv, len(arguments), returns=c_int) < 0
        if failed or self.call("Compile", request, returns=c_int) < 0:
            return {"error": self.text("GetDiagnosticOutput", request)}
        size = c_size_t()
        code = ctypes.string_at(self.call("GetCompileRequestCode", request, byref(size)), size.value).decode()
        layout, sources = self.call("GetReflection", request), files.sources()
        names = re.findall(r'^(?:extern "C" )?__global__ void (\w+)\(', code, re.MULTILINE)
        spaces = [name for source in sources.values() for name in re.findall(rb"\bnamespace\s+([\w:.]+)", source)]
        scopes = [b"", *(name.replace(b".", b"::") + b"::" for name in spaces)]
        if not hasattr(self._library, "spReflection_FindFunctionByName"):  # see slang_bindings.py
            scopes = []
        kernels = {name: self._parameters(layout, scopes, name.removeprefix("__kernel__")) for name in names}
        return {"code": code.rstrip("\0"), "files": list(sources), "digests": files.digests(), "kernels": kernels}

    def _parameters(self, layout: c_void_p, scopes: list[bytes], name: str) -> list[object] | None:
        """None for a derivative, which has no declaration of its own."""
        for scope in scopes:
            if found := self.call("Reflection_FindFunctionByName", layout, scope + name.encode()):
                return self._variables(found, "ReflectionFunction_GetParameterCount", "ReflectionFunction_GetParameter")
        return None

    def _variables(self, owner: c_void_p, count: str, item: str) -> list[object]:
        variables = [self.call(item, owner, index) for index in range(self.call(count, owner, returns=c_int))]
        return [
            [self.text("ReflectionVariable_GetName", each), self._type(self.call("ReflectionVariable_GetType", each))]
            for each in variables
        ]

    def _type(self, handle: c_void_p) -> dict[str, object]:
        blob = c_void_p()
        self.call("ReflectionType_GetFullName", handle, byref(blob), returns=c_int)
        methods = ctypes.cast(blob, POINTER(POINTER(c_void_p)))[0]
        name = CFUNCTYPE(c_char_p, c_void_p)(methods[_BLOB_CONTENTS])(blob).decode()
        kind = self.call("ReflectionType_GetKind", handle, returns=c_int)
        if kind == _ARRAY:
            length = self.call("ReflectionType_GetElementCount", handle, returns=c_size_t)
            return {
                "name": name,
                "length": length,
                "of": self._type(self.call("ReflectionType_GetElementType", handle)),
            }
        if kind == _STRUCT and not re.match(r"(Diff)?TensorView<", name):
            fields = self._variables(handle, "ReflectionType_GetFieldCount", "ReflectionType_GetFieldByIndex")
            return {"name": name, "fields": fields}
        return {"name": name}


if __name__ == "__main__":
    job = json.load(sys.stdin)
    Path(job["result"]).write_text(json.dumps(Compiler(job["library"]).compile(job["arguments"])))
