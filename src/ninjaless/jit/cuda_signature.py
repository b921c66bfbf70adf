"""Which kernels a CUDA C++ source has, and what each takes."""

from __future__ import annotations

import re
from pathlib import Path

import torch

from ninjaless.jit.parameters import Kind, Opaque, Pointer, Scalar, array

EPILOGUE = '\n#line 1 "ninjaless/describe.cuh"\n' + Path(__file__).with_name("describe.cuh").read_text("utf-8")

_BY_VALUE, _, _BY_CONST_POINTER = range(3)
# By describe.cuh's Family, then by size. Kernels often take torch's signed integers as unsigned.
_FAMILIES: list[dict[int, tuple[torch.dtype, ...]]] = [
    {},
    {1: (torch.bool,)},
    {1: (torch.int8,), 2: (torch.int16,), 4: (torch.int32,), 8: (torch.int64,)},
    {
        1: (torch.uint8, torch.bool),
        2: (torch.uint16, torch.int16),
        4: (torch.uint32, torch.int32),
        8: (torch.uint64, torch.int64),
    },
    {1: (torch.int8, torch.uint8)},
    {2: (torch.float16,), 4: (torch.float32,), 8: (torch.float64,)},
    {2: (torch.bfloat16,)},
    {1: (torch.float8_e4m3fn,)},
    {1: (torch.float8_e5m2,)},
]
_ATTRIBUTE = r"(?:\s+|void\b|static\b|inline\b|__\w+__\s*\((?:[^()]|\([^()]*\))*\)|__\w+__\b)"
_TOKEN = re.compile(
    rf"(?P<template>\btemplate\s*<)|\bnamespace\s+(?P<namespace>[\w:]+)\s*{{|[{{}};]"
    rf"|\b__global__\b{_ATTRIBUTE}*?(?P<kernel>(?!__\w+__\b)\b\w+)\s*\((?P<parameters>(?:[^()]|\([^()]*\))*)\)"
)


def description_of(kernel: str) -> str:
    """The C++ expression whose mangled name describes a kernel."""
    return f"ninjaless::describe<ninjaless::joined<decltype(ninjaless::parameters_of(&{kernel}))>::type>"


def kinds_in(description: str) -> list[Kind]:
    numbers = [int(number) for number in re.findall(r"Li(\d+)E", description)]
    return [_kind(*numbers[first : first + 5]) for first in range(0, len(numbers), 5)]


def _kind(passing: int, family: int, lanes: int, size: int, alignment: int) -> Kind:
    dtypes = _FAMILIES[family].get(size // lanes, ())
    if passing != _BY_VALUE:
        return Pointer(dtypes, size, alignment, is_const=passing == _BY_CONST_POINTER)
    if not dtypes:
        return Opaque(size, alignment)
    return Scalar(dtypes[0]) if lanes == 1 else array(Scalar(dtypes[0]), lanes, alignment)


def declarations(text: str) -> dict[str, tuple[bool, list[str]]]:
    """Each kernel that a text with no comments seems to declare: whether it is a template, and its parameters' names.

    Macros can fool this. It only saves a compile and gives names: the types always come from the compiler.
    """
    scopes: list[str | None] = []
    found, is_template = {}, False
    for token in _TOKEN.finditer(re.sub(r"^[ \t]*#(?:.*\\\n)*.*", "", text, flags=re.MULTILINE)):
        if token["kernel"]:
            found["::".join([*filter(None, scopes), token["kernel"]])] = is_template, _names(token["parameters"])
        elif token[0].endswith("{"):
            scopes.append(token["namespace"])
        elif token[0] == "}" and scopes:
            scopes.pop()
        is_template = bool(token["template"])
    return found


def _names(parameters: str) -> list[str]:
    while (simpler := re.sub(r"<[^<>]*>|\[[^\]]*\]|\([^()]*\)", "", parameters)) != parameters:
        parameters = simpler
    return [words[-1] for part in parameters.split(",") if len(words := re.findall(r"\w+", part.partition("=")[0])) > 1]
