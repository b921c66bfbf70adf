"""What a project's own files say about its build, without running them."""

from __future__ import annotations

import ast
import os
import re
import warnings
from pathlib import Path
from typing import NamedTuple

from ninjaless.install.lines import Line, required_by

_REQUIRES = re.compile(r"""(?ms)^\[build-system\].*?^\s*requires\s*=\s*\[((?:"[^"]*"|'[^']*'|#[^\n]*\n|[^]"'#])*)\]""")
_STRING = re.compile(r""""([^"]*)"|'([^']*)'|#.*""")
_NATIVE_BACKENDS = {"scikit-build", "scikit-build-core", "meson-python", "cmake"}


class Traits(NamedTuple):
    uses_torch: bool  # while it is built
    has_c: bool


def traits(tree: Path) -> Traits:
    setup, tools = _setup_code(tree), {each.name for each in build_requirements(tree, "")}
    imports_torch = re.search(r"(?m)^\s*(from|import( [\w. ]+,)*) torch\b|setup_requires=\[[^]]*'torch\b", setup)
    has_c = re.search(r"ext_modules|cpp_extension", setup) or tools & _NATIVE_BACKENDS
    return Traits(bool(imports_torch) or "torch" in tools, bool(has_c))


def is_installable(tree: Path) -> bool:
    """Some projects' setup.py is a program of their own, and their pyproject.toml only configures tools."""
    is_declared = re.search(r"\[(project|build-system|tool\.poetry)\]", _text(tree / "pyproject.toml"))
    return bool(is_declared or re.search(r"setuptools|distutils|skbuild", _text(tree / "setup.py")))


def build_requirements(tree: Path, origin: str) -> list[Line]:
    """By pattern, since Python 3.10 has no reader of TOML."""
    found = _REQUIRES.search(_text(tree / "pyproject.toml"))
    texts = ["".join(each) for each in _STRING.findall(found[1])] if found else []
    return list(required_by(origin, filter(None, texts), ()))


def _text(file: Path) -> str:
    return file.read_text("utf-8-sig", "replace") if os.path.isfile(file) else ""


def _setup_code(tree: Path) -> str:
    """Without comments, and with each statement on a line of its own. pip will report one that is no Python."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.unparse(ast.parse(_text(tree / "setup.py")))
    except (SyntaxError, ValueError):
        return ""
