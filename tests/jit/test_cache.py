"""Whatever happens to sources or to the cache, a load gives the code that the sources now describe."""

import importlib.util
import subprocess

import pytest

import ninjaless
from ninjaless import jit
from ninjaless.jit import caching, slang_compiler
from ninjaless.runtime import cache
from ninjaless.runtime.nvidia import nvrtc
from tests.processes import run_python, start_python

LANGUAGES = {
    "cuda": (
        "main.cu",
        '#include "pärt.cuh"\n__global__ void k(Value a, float b) {}\n',
        "pärt.cuh",
        "typedef {} Value;\n",
    ),
    "slang": (
        "main.slang",
        "import part;\n[CudaKernel] void k(Value a, TensorView<float> b) { b[0] = float(a); }\n",
        "part.slang",
        "typedef {} Value;\n",
    ),
}


def first_format(language, main, **options):
    return getattr(jit, language)(main, **options).k.parameters[0][1].format


class Project:
    """A kernel whose first parameter's type comes from another file."""

    def __init__(self, language, folder):
        self.language, self.folder = language, folder
        folder.mkdir()
        self.write("float")

    def write(self, value_type, encoding="utf-8", newline="\n"):
        main, text, part, definition = LANGUAGES[self.language]
        self.main = self.folder / main
        for name, content in ((main, text), (part, definition.format(value_type))):
            (self.folder / name).write_text(content, encoding, newline=newline)

    def loaded(self, **options):
        return first_format(self.language, self.main, **options)


@pytest.fixture(params=LANGUAGES)
def project(request, tmp_path, monkeypatch):
    if request.param == "slang" and not importlib.util.find_spec("slangtorch"):
        pytest.skip("needs the `slang` extra")
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path / "cache"))
    return Project(request.param, tmp_path / "mes noyaux à moi")


def test_an_edited_import_takes_effect_in_the_same_process(project):
    for value_type, code in [("float", "f"), ("double", "d"), ("float", "f")]:
        project.write(value_type)
        assert project.loaded() == code


def test_defines_are_part_of_the_key(project):
    project.write("TYPE")
    assert [project.loaded(defines={"TYPE": name}) for name in ("int", "double")] == ["i", "d"]


def test_an_import_on_an_include_path_until_a_nearer_one_appears(project, tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    project.main = "~/" + project.main.rename(tmp_path / project.main.name).name
    assert project.loaded(include_paths=[f"~/{project.folder.name}"]) == "f"
    (tmp_path / LANGUAGES[project.language][2]).write_text("typedef double Value;")
    assert project.loaded(include_paths=[project.folder]) == "d"


@pytest.mark.parametrize("project", ["slang"], indirect=True)
def test_a_rebuilt_precompiled_module_takes_effect(project):
    slangc, part = slang_compiler.find_library(None).with_name("slangc"), project.folder / "part.slang"
    for value_type, code in [("float", "f"), ("double", "d")]:
        project.write(value_type)
        subprocess.run([slangc, part, "-o", part.with_suffix(".slang-module")], check=True)
        part.unlink()
        assert project.loaded() == code


def test_the_tools_are_part_of_the_key(project, monkeypatch):
    project.loaded()
    compiler = (nvrtc, "compile_source") if project.language == "cuda" else (slang_compiler, "_run_worker")
    monkeypatch.setattr(*compiler, lambda *_: 1 / 0)
    for change in (
        lambda patch: patch.setattr(ninjaless, "__version__", "99"),
        lambda patch: patch.setattr(caching, "stamp", lambda _: "another build of the compiler"),
        lambda patch: [patch.setenv(name, "") for name in ("NVRTC_APPEND_FLAGS", "SLANG_USER_CONFIG")],
        lambda patch: caching.clear(),
    ):
        assert project.loaded() == "f"
        with monkeypatch.context() as patch:
            change(patch)
            with pytest.raises(ZeroDivisionError):
                project.loaded()


@pytest.mark.parametrize("project", ["cuda"], indirect=True)
def test_clearing_and_loading_again_does_not_grow_the_cache(project):
    project.loaded()
    entries = sorted((cache.folder() / "kernels").iterdir())
    caching.clear()
    assert (project.loaded(), sorted((cache.folder() / "kernels").iterdir())) == ("f", entries)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(project, encoding):
    project.write("int", encoding, "\r\n")
    assert project.loaded() == "i"


def test_a_second_load_compiles_nothing_and_no_load_writes_beside_the_source(project, monkeypatch):
    before = set(project.folder.iterdir())
    project.folder.chmod(0o555)
    project.loaded()
    monkeypatch.setattr(nvrtc, "compile_source", None)
    monkeypatch.setattr(slang_compiler, "_run_worker", None)
    assert (project.loaded(), set(project.folder.iterdir())) == ("f", before)
    assert not list(cache.folder().rglob("*.so"))


def test_truncated_entries_are_rebuilt(project):
    project.loaded()
    for entry in (cache.folder() / "kernels").iterdir():
        entry.write_bytes(entry.read_bytes()[:200])
    assert project.loaded() == "f"


def test_eight_processes_at_once(project):
    code = f"""
        import multiprocessing
        from pathlib import Path
        from tests.jit.test_cache import first_format

        with multiprocessing.Pool(8) as pool:
            print(*pool.starmap(first_format, [({project.language!r}, Path({str(project.main)!r}))] * 8, chunksize=1))
    """
    assert run_python(code, PATH="").split() == ["f"] * 8


def test_a_killed_compile_holds_up_nothing(project):
    code = f"""
        import time
        from ninjaless import jit
        from ninjaless.runtime.nvidia import nvrtc

        nvrtc.compile_source = lambda *_: print("compiling", flush=True) or time.sleep(99)
        jit.{project.language}({str(project.main)!r}).k
    """
    with start_python(code, PATH="") as process:
        assert process.stdout.readline() == "compiling\n"
        process.kill()
    assert project.loaded() == "f"


def test_a_header_named_by_a_macro_is_never_stale(tmp_path):
    (tmp_path / "main.cu").write_text("#include HEADER\n__global__ void k(Value a) {}\n")
    for value_type, code in [("float", "f"), ("double", "d")]:
        (tmp_path / "part.h").write_text(f"typedef {value_type} Value;\n")
        assert jit.cuda(tmp_path / "main.cu", defines={"HEADER": '"part.h"'}).k.parameters[0][1].format == code


@pytest.mark.parametrize(("directive", "options"), [("", ["--pre-include=part.h"]), ('#include /**/ "part.h"', [])])
def test_nor_is_one_that_is_named_in_another_odd_way(tmp_path, directive, options):
    (tmp_path / "main.cu").write_text(f"{directive}\n__global__ void k(Value a) {{}}\n")
    for value_type, code in [("float", "f"), ("double", "d")]:
        (tmp_path / "part.h").write_text(f"typedef {value_type} Value;\n")
        assert jit.cuda(tmp_path / "main.cu", options=options).k.parameters[0][1].format == code
