"""Kernels' parameters from a Slang that cannot reflect on functions, as in slangtorch 1.2.1 and 1.2.2.

The CUDA code has their layout. The PyTorch bindings, which are read and never built, have their names and dtypes.
"""

from __future__ import annotations

import re

from ninjaless.jit.slang_compiler import Declared, Reflected

_SPELLINGS = {
    "char": "int8_t",
    "uchar": "uint8_t",
    "short": "int16_t",
    "ushort": "uint16_t",
    "longlong": "int64_t",
    "ulonglong": "uint64_t",
    "__half": "half",
    "kBool": "bool",
    "kFloat16": "half",
    "kFloat32": "float",
    "kFloat64": "double",
    **{f"k{sign}Int{bits}": f"{sign.lower()}int{bits}_t" for sign in ("", "U") for bits in (8, 16, 32, 64)},
}
_GET = re.compile(r"std::get<int\((\d+)\)>\((.*)\)")
_VIEW = re.compile(r'make_tensor_view\(([^,]*), "[^"]*", torch::(\w+), (true|false)\)')

_Place = tuple[str | int, ...]  # in the bindings' nested tuples: a parameter, then an index at each level


def declarations(cuda: str, bindings: str) -> dict[str, Declared]:
    """Those of the `[AutoPyBindCUDA]` kernels, by symbol."""
    structs = {name: _variables(body, ";") for name, body in re.findall(r"^struct (\w+)\s*\{([^{}]*)\};", cuda, re.M)}
    found = {}
    for name, description in re.findall(r"__funcinfo__(\w+)\(\)\s*\{(.*?)\}", bindings, re.S):
        ((outer, body),) = re.findall(rf"^void {name}\(([^\n]*)\)\s*\{{(.*?)^\}}", bindings, re.M | re.S)
        (inner,) = re.findall(rf"__global__ void __kernel__{name}\((.*)\)", cuda)
        labels, views = re.findall(r'"(\w*)"', description)[2:], _views(body)  # after the block and the grid
        found[f"__kernel__{name}"] = [
            (label, _reflected(spelled, (variable,), structs, views))
            for label, (spelled, _), (_, variable) in zip(
                labels, _variables(inner, ","), _variables(outer, ",")[2:], strict=False
            )
        ]
    return found


def _variables(text: str, separator: str) -> list[tuple[str, str]]:
    """The type and the name of each declaration in a list of them."""
    return re.findall(rf"\s*([\w:]+(?:<.*?>)?)\s+(\w+)\s*{separator}", text + separator)


def _views(body: str) -> dict[_Place, str]:
    """The element type of the tensor at each place."""
    aliases = dict(re.findall(r"(\w+) = (std::get<.*);", body))

    def place(expression: str) -> _Place:
        found = _GET.fullmatch(aliases.get(expression, expression))
        return (*place(found[2]), int(found[1])) if found else (expression,)

    return {
        place(expression): f"vector<{_SPELLINGS[dtype]},0>" if is_vector == "true" else _SPELLINGS[dtype]
        for expression, dtype, is_vector in _VIEW.findall(body)
    }


def _reflected(
    spelled: str, place: _Place, structs: dict[str, list[tuple[str, str]]], views: dict[_Place, str]
) -> Reflected:
    """What reflection would have said of a type in the CUDA code."""
    name = re.sub(r"^U_StructStorage_|_\d+$", "", spelled)
    if name == "TensorView":
        return {"name": f"TensorView<{views[place]}>"}
    if name == "DiffTensorView":
        return {"name": f"DiffTensorView<{views[(*place, 0)]}, AtomicAdd>"}
    if array := re.fullmatch(r"FixedArray<(.*), (\d+)>", spelled):
        return {"name": name, "length": int(array[2]), "of": _reflected(array[1].strip(), (*place, 0), structs, views)}
    if name.startswith("_VectorStorage_"):
        return _reflected(structs[spelled][0][0], place, structs, views)
    if matrix := re.match(r"_MatrixStorage_\w+?(\d)x(\d)_", spelled):
        element = _reflected(structs[spelled][0][0], place, structs, views)["of"]["name"]
        return {"name": f"matrix<{element},{matrix[1]},{matrix[2]}>"}
    if spelled != name and spelled in structs:
        fields = [
            (re.sub(r"_\d+$", "", field), _reflected(inner, (*place, index), structs, views))
            for index, (inner, field) in enumerate(structs[spelled])
        ]
        return {"name": name, "fields": fields}
    return {"name": _SPELLINGS.get(spelled, spelled)}
