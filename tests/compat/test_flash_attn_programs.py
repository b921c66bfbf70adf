"""Other people's libraries on the stand-in. They take flash-attn only where there is a GPU."""

import importlib.util

import pytest

from tests.processes import run_python


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("library", "program"),
    [("transformers", "llama"), ("transformers", "mistral"), ("transformers", "modernbert"), ("diffusers", "flux")],
)
def test_a_library_matches_its_own_sdpa(enable, library, program):
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")
    enable("flash-attn==2.8.3")
    printed = run_python(f"from tests.compat import flash_programs; flash_programs.{program}('cuda'); print('matched')")
    assert printed.endswith("matched")
