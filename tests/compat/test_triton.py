"""The `triton` SPEC. Without a GPU, kernels are compiled for one, and a stand-in for the driver reads each launch."""

import contextlib
import contextvars
import ctypes
import importlib.metadata
import math
import struct
import tempfile
import types

import pytest
import torch

pytest.importorskip("triton", "3.5")

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ninjaless.compat import catalog
from ninjaless.compat.triton import launching, utils
from ninjaless.runtime import folders
from ninjaless.runtime.nvidia import driver
from ninjaless.runtime.nvidia.cubin import parameter_sizes
from tests.compat import triton_programs as programs
from tests.processes import run_python

FUNCTION, STREAM = 0x1000, 0x2000
SCALARS = "*fp64 u1 i8 u16 i32 i64 fp16 bf16 fp32"


def on_gpu(address):
    return types.SimpleNamespace(data_ptr=lambda: address, is_cuda=True)


@pytest.fixture
def launches(monkeypatch):
    """Makes a kernel's launcher. That returns the grid, block and stream, the attributes, and the parameters."""
    seen = []

    def launch_kernel(config, function, arguments, _):
        *shape, stream, table, count = struct.unpack_from("<7I4xQQI", config._obj)
        attributes = [struct.unpack("<i4x3I", ctypes.string_at(table + 72 * at, 20)) for at in range(count)]
        sizes = utils.loaded[FUNCTION]
        seen.append(([*shape[:4], stream], attributes, list(map(ctypes.string_at, arguments._obj, sizes))))

    library = types.SimpleNamespace(cuLaunchKernelEx=launch_kernel, cuPointerGetAttribute=lambda *_: 1)
    monkeypatch.setattr(driver, "library", lambda: library)
    monkeypatch.setattr(driver, "current_of_torch", contextlib.nullcontext)
    monkeypatch.setattr(tempfile, "tempdir", folders.short_name(tempfile.gettempdir()))  # for ptxas on Windows

    def launcher(kernel, kinds, constants=None, arch=90, **options):
        source = ASTSource(kernel, dict(zip(kernel.arg_names, kinds, strict=True)), constants)
        compiled = triton.compile(source, GPUTarget("cuda", arch, 32), options)
        monkeypatch.setitem(utils.loaded, FUNCTION, parameter_sizes(compiled.asm["cubin"], compiled.name))
        launch = launching.launcher(source, compiled.metadata)

        def call(grid, *arguments, hooks=(None, None)):
            launch(*grid, STREAM, FUNCTION, None, "about", *hooks, *arguments)
            return seen.pop() if seen else None

        return call

    return launcher


def test_scalars_have_the_bits_that_c_would_give_them(launches):
    launch = launches(programs.store_scalars, SCALARS.split())

    def values(*arguments):
        return struct.unpack("<Q?bHiqeHfQQ", b"".join(launch((1, 1, 1), *arguments)[2]))

    usual = True, -7, 65535, -(2**31), 2**40, 0.5
    assert values(on_gpu(16), *usual, 1.01171875, 0.25) == (16, *usual, 0x3F81, 0.25, 0, 0)
    assert values(None, False, 255, -1, 2**32 - 2, 3, 1, 1e300, -1e300)[:9] == (
        (0, False, -1, 65535, -2, 3, 1, 0x7F80, -math.inf)
    )
    assert values(48, *usual, 0, 0)[0] == 48
    with pytest.raises(ValueError, match="argument 'usual' is 4294967296, but was compiled with 32 bits"):
        values(48, True, 0, 0, 2**32, 0, 0, 0, 0)
    with pytest.raises(TypeError, match="argument 'wide' is a float, but was compiled as i64"):
        values(48, True, 0, 0, 0, 0.5, 0, 0, 0)
    with pytest.raises(ValueError, match=r"argument 'out' cannot be accessed from Triton \(cpu tensor\?\)"):
        values(torch.ones(8), *usual, 0, 0)


def test_tuples_are_flattened_and_options_become_attributes(launches):
    kinds = "*fp32", programs.Pair("*fp32", "fp32"), "constexpr", "i32", "constexpr"
    options = {"num_warps": 2, "num_ctas": 2, "launch_pdl": True}
    launch = launches(programs.scale, kinds, {"nothing": None, "BLOCK": 128}, **options)
    arguments, heard = (on_gpu(16), programs.Pair(on_gpu(32), 2.0), None, 9, 128), []
    shape, attributes, parameters = launch((3, 4, 5), *arguments, hooks=(heard.append, heard.append))
    assert (shape, heard) == ([6, 4, 5, 64, STREAM], ["about", "about"])
    assert attributes == [(6, 1, 0, 0), (4, 2, 1, 1), (5, 1, 0, 0)]
    assert b"".join(parameters) == struct.pack("<QQfiQQ", 16, 32, 2, 9, 0, 0)
    assert launch((3, 0, 5), *arguments) is None

    for sizes in ([8, 8, 4, 4, 8, 8, 8], [8, 8, 4], [8, 8, 4, 8, 8, 8], [8, 8, 4, 4]):
        launch = launches(programs.scale, kinds, {"nothing": None, "BLOCK": 128}, **options)
        utils.loaded[FUNCTION] = sizes
        refused = pytest.raises(RuntimeError, match=r"takes parameters of .* provide --undo triton")
        with contextlib.nullcontext() if sizes == [8, 8, 4, 4] else refused:  # PTX of its own, with no scratch
            launch((1, 1, 1), *arguments)


def test_a_descriptor_is_taken_apart_where_there_is_no_tma(launches):
    launch = launches(programs.copy_box, ["tensordesc<fp32[64, 64]>"] * 2, arch=80)
    box = types.SimpleNamespace(base=on_gpu(16), shape=[7, 9], strides=[12, 1], padding="nan", round_f32_to_tf32=False)
    numbers = [int.from_bytes(each, "little") for each in launch((1, 1, 1), box, box)[2][:-2]]
    assert numbers[:6] + numbers[-4:] == [16, 7, 9, 12, 1, True, 7, 9, 12, 1]


def test_scratch_comes_from_the_programs_allocator(launches):
    launch, asked = launches(programs.copy_own_box, ["*fp32"] * 2), []

    def launched():
        triton.set_allocator(lambda *request: asked.append(request) or on_gpu(4096))
        return launch((2, 3, 1), on_gpu(16), on_gpu(32))[2]

    assert b"".join(contextvars.copy_context().run(launched)) == struct.pack("<4Q", 16, 32, 4096, 0)
    assert asked == [(6 * 256, 128, STREAM)]


@pytest.mark.parametrize(("name", "version"), [("triton-windows", "3.6.0.post25"), ("pytorch-triton", "4.1.0+git5a")])
def test_any_build_of_a_recent_triton_is_served(name, version, monkeypatch):
    found = {name: [types.SimpleNamespace(version=version)]}
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: found.get(name, []))
    assert str(catalog.resolve("triton")) == str(catalog.resolve(name)) == f"triton=={version}"
    found[name][0].version = "3.3.1"
    with pytest.raises(ValueError, match=r"triton 3\.3\.1 is installed; it comes with torch 2\.8"):
        catalog.resolve("triton")


def with_no_compiler(code, folder, **more):
    caches = {"TRITON_CACHE_DIR": folder / "triton", "TORCHINDUCTOR_CACHE_DIR": folder / "inductor"}
    return run_python(code, PATH="", CC=None, CXX=None, **caches, **more)


def test_the_driver_starts_with_no_compiler_and_importing_triton_stays_light(enable, tmp_path, monkeypatch):
    monkeypatch.setattr("ninjaless.compat.patching.watch", lambda _: None)  # only the child is to be patched
    enable("triton")
    code = """
        import sys, triton
        print("torch" in sys.modules)
        print(type(triton.backends.backends["nvidia"].driver().utils).__module__)
    """
    assert with_no_compiler(code, tmp_path).split() == ["False", "ninjaless.compat.triton.utils"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("program", "static_launcher"), [("main()", 1), ("train_compiled()", 1), ("train_compiled(dynamic=True)", 0)]
)
def test_programs_run_with_no_compiler(program, static_launcher, tmp_path):
    code = f"""
        import ninjaless.compat
        ninjaless.compat.enable("triton")
        from tests.compat import triton_programs
        triton_programs.{program}
    """
    with_no_compiler(code, tmp_path, TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER=static_launcher)
    assert not [*tmp_path.rglob("*.so")]
