"""Compile Slang to CUDA C++ through the compiler's library, and describe the kernels' parameters.

This runs as a script in a process of its own, so that a compiler crash spares the user's. It reads a JSON request on
standard input, and writes JSON to the file that the request names. `slangc` itself reports no parameters for kernels.
"""

import ctypes
import json
import re
import sys
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

_STRUCT, _ARRAY = 1, 2  # of SlangTypeKind
_BLOB_CONTENTS = 3  # in ISlangBlob's table of methods


class Compiler:
    def __init__(self, library: str) -> None:
        self._library = ctypes.CDLL(library)

    def call(self, name: str, *arguments: Any, returns: Any = c_void_p) -> Any:
        function = getattr(self._library, f"sp{name}")
        function.restype = returns
        result = function(*arguments)
        return c_void_p(result) if returns is c_void_p else result

    def text(self, name: str, *arguments: Any) -> str:
        return (self.call(name, *arguments, returns=c_char_p) or b"").decode(errors="replace")

    def compile(self, arguments: list[str]) -> dict[str, Any]:
        request = self.call("CreateCompileRequest", self.call("CreateSession", None))
        argv = (c_char_p * len(arguments))(*(argument.encode() for argument in arguments))
        failed = self.call("ProcessCommandLineArguments", request, argv, len(arguments), returns=c_int) < 0
        if failed or self.call("Compile", request, returns=c_int) < 0:
            return {"error": self.text("GetDiagnosticOutput", request)}
        size = c_size_t()
        code = ctypes.string_at(self.call("GetCompileRequestCode", request, byref(size)), size.value).decode()
        layout = self.call("GetReflection", request)
        names = re.findall(r'^(?:extern "C" )?__global__ void (\w+)\(', code, re.MULTILINE)
        count = self.call("GetDependencyFileCount", request, returns=c_int)
        files = [self.text("GetDependencyFilePath", request, index) for index in range(count)]
        spaces = [name for file in files for name in re.findall(rb"\bnamespace\s+([\w:.]+)", Path(file).read_bytes())]
        scopes = [b"", *(name.replace(b".", b"::") + b"::" for name in spaces)]
        kernels = {name: self._parameters(layout, scopes, name.removeprefix("__kernel__")) for name in names}
        return {"code": code.rstrip("\0"), "files": files, "kernels": kernels}

    def _parameters(self, layout: c_void_p, scopes: list[bytes], name: str) -> list[Any] | None:
        """None for a derivative, which has no declaration of its own."""
        for scope in scopes:
            if found := self.call("Reflection_FindFunctionByName", layout, scope + name.encode()):
                return self._variables(found, "ReflectionFunction_GetParameterCount", "ReflectionFunction_GetParameter")
        return None

    def _variables(self, owner: c_void_p, count: str, item: str) -> list[Any]:
        variables = [self.call(item, owner, index) for index in range(self.call(count, owner, returns=c_int))]
        return [
            [self.text("ReflectionVariable_GetName", each), self._type(self.call("ReflectionVariable_GetType", each))]
            for each in variables
        ]

    def _type(self, handle: c_void_p) -> dict[str, Any]:
        blob = c_void_p()
        self.call("ReflectionType_GetFullName", handle, byref(blob), returns=c_int)
        methods = ctypes.cast(blob, POINTER(POINTER(c_void_p)))[0]
        name = ctypes.CFUNCTYPE(c_char_p, c_void_p)(methods[_BLOB_CONTENTS])(blob).decode()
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
