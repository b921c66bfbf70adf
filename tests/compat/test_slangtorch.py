import importlib.metadata
import importlib.util
import shutil
import sys

import numpy
import pytest
import torch

from ninjaless import jit
from ninjaless.compat.slangtorch import _for_nvrtc, importing
from ninjaless.jit import slang_compiler
from ninjaless.jit.kernel import Kernel
from ninjaless.runtime.nvidia.cubin import Shape
from tests.jit.test_slang import KERNELS
from tests.processes import run_python

pytestmark = [
    pytest.mark.usefixtures("needs_nvrtc"),
    pytest.mark.skipif(not importlib.util.find_spec("slangtorch"), reason="needs slangtorch"),
]
ONE_BLOCK = {"blockSize": (32, 1, 1), "gridSize": (1, 1, 1)}
HOST = """
[CudaKernel] void scale(TensorView<float> x, TensorView<float> out, float factor)
{
    out[cudaThreadIdx().x] = x[cudaThreadIdx().x] * factor + OFFSET;
}
[TorchEntryPoint] TorchTensor<float> scaled(TorchTensor<float> x, float factor)
{
    var out = TorchTensor<float>.zerosLike(x);
    __dispatch_kernel(scale, uint3(1, 1, 1), uint3(x.size(0), 1, 1))(x, out, factor);
    return out;
}
"""


@pytest.fixture
def slangtorch(enable):
    enable("slangtorch")
    return importlib.import_module("slangtorch")


@pytest.fixture
def module(slangtorch):
    flags = ["-O3", "--expt-relaxed-constexpr", "-Xcompiler", "-fPIC", "-DUNUSED=1"]
    return slangtorch.loadModule(str(KERNELS), defines={"N": 2}, skipNinjaCheck=True, extraCudaFlags=flags)


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ("-O3 -Xptxas -O3", "-Xptxas -O3"),
        ("--ptxas-options -O2 --optimize 3 -DUNUSED", "--ptxas-options -O2 -DUNUSED"),
        ("--generate-code=arch=compute_70,code=sm_70 --gpu-architecture sm_70 -extended-lambda", ""),
    ],
)
def test_nvccs_flags(slangtorch, flags, kept):
    assert _for_nvrtc(flags.split()) == kept.split()
    slangtorch.loadModule(str(KERNELS), extraCudaFlags=flags.split())


def test_loads_with_no_tools_and_no_extension_builder():
    code = f"""
        import sys, ninjaless.compat
        sys.modules["torch.utils.cpp_extension"] = None
        ninjaless.compat.enable("slangtorch")
        import slangtorch
        module = slangtorch.loadModule({str(KERNELS)!r}, None, True, {{}}, [], False, False, False, False, [], [])
        print(module.Settings._fields)
    """
    assert run_python(code, PATH="" if sys.platform == "linux" else None) == "('offset', 'counts', 'enabled', 'tally')"


def test_mistakes_raise_what_slangtorch_raises(module):
    x = torch.zeros(4)
    for mistake in (
        lambda: module.square(x, 1.0, x),
        lambda: module.square(input=x, output=x),
        lambda: module.square(input=x, factor=1.0, output=x, extra=1),
        lambda: module.copyWithin.bwd(both=(x, x)),
        lambda: module.square(input=x, factor=1.0, output=x).launchRaw(blockSize=[1, 1, 1], gridSize=(1, 1, 1)),
    ):
        with pytest.raises(ValueError, match=r"square|copyWithin|blockSize"):
            mistake()
    with pytest.raises(RuntimeError, match=r"input is torch\.int64"):
        module.square(input=x.long(), factor=1.0, output=x).launchRaw(**ONE_BLOCK)
    with pytest.raises(NotImplementedError, match="launchRaw"):
        module.square(input=x, factor=1.0, output=x).autoLaunch((4, 1, 1))


def test_a_forgotten_launch_is_reported(module, capsys):
    module.squareHalf(values=torch.zeros(4))
    assert "('squareHalf') was never launched" in capsys.readouterr().out


def test_slangtorchs_own_classes_stand(slangtorch, module):
    from slangtorch.util.builtin_wrappers import DiffTensorView
    from slangtorch.util.wrapper import WrappedFunction

    assert "torch.utils.cpp_extension" in sys.modules
    assert (type(module.square), type(module.square.bwd_wrapped_fn)) == (WrappedFunction, WrappedFunction)
    assert (module.square.argnames, module.DiffTensorView) == (("input", "factor", "output"), DiffTensorView)
    assert [public for public, _ in module.square.argwrappers] == [DiffTensorView, None, DiffTensorView]
    assert module.echo.argwrappers[1][0] is module.Settings
    assert slangtorch.slangtorch.makeOptionsList({"N": 2}) == ["-DN=2"]


def test_what_a_program_installs_runs(slangtorch, module, monkeypatch):
    seen, x = [], torch.zeros(4)
    monkeypatch.setattr(module.square, "fn_handle", lambda *given: seen.append(given[:2]))
    module.square(input=x, factor=1.0, output=x).launchRaw((32, 1, 1), (2, 1, 1))
    monkeypatch.setattr(type(module.square), "__call__", lambda self, **_: seen.append(self.fn_name))
    module.square.bwd()
    monkeypatch.setattr(slangtorch.slangtorch, "wrapModule", lambda raw: seen.append(raw.__name__))
    slangtorch.loadModule(str(KERNELS), defines={"N": 2})
    assert seen == [((32, 1, 1), (2, 1, 1)), "square_bwd_diff", "kernels"]


def test_numpys_numbers_and_slangtorchs_raw_arguments_arrive(module, monkeypatch):
    launches, (x, gradient) = [], torch.zeros(2, 1)
    monkeypatch.setattr(Kernel, "run", lambda _, shape, leaves: launches.append((shape, leaves)))
    launch = module.square.bwd(input=(x, gradient), factor=torch.tensor(2.0), output=(x, gradient))
    launch.launchRaw(blockSize=(numpy.int32(32), 1, 1), gridSize=(torch.tensor(2), 1, 1))
    module.square.bwd_wrapped_fn.fn_handle((32, 1, 1), (2, 1, 1), (x, (gradient,)), 2.0, (x, (gradient,)))
    assert launches == [(Shape((2, 1, 1), (32, 1, 1), 0), [x, gradient, 2.0, x, gradient])] * 2


def test_clearing_has_a_module_compiled_again(slangtorch, tmp_path, monkeypatch):
    monkeypatch.setenv("NINJALESS_CACHE", str(tmp_path))
    (tmp_path / "k.slang").write_text("[CudaKernel] void k(int n) {}")
    slangtorch.loadModule(tmp_path / "k.slang")
    monkeypatch.setattr(slang_compiler, "_run_worker", lambda *_: 1 / 0)
    slangtorch.loadModule(tmp_path / "k.slang")
    slangtorch.clearShaderCaches()  # which calls the other two
    with pytest.raises(ZeroDivisionError):
        slangtorch.loadModule(tmp_path / "k.slang")


def test_an_old_release_imports_without_pkg_resources(enable, tmp_path, monkeypatch):
    (package := tmp_path / "slangtorch").mkdir()
    for name in ("__init__", "util"):
        (package / f"{name}.py").touch()
    (package / "slangtorch.py").write_text(
        "import pkg_resources as p\nfound = p.resource_filename(__name__, ''), p.get_distribution('slangtorch').version"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "pkg_resources", None)
    assert importing.implementation().found == (str(package), importlib.metadata.version("slangtorch"))
    assert not sys.modules.get("pkg_resources")


@pytest.mark.parametrize(("release", "is_fast"), [("1.2.7", False), ("1.2.8", True)])
def test_math_is_as_fast_as_the_release_had_it(slangtorch, enable, release, is_fast, monkeypatch):
    monkeypatch.setattr(slangtorch.slangtorch, "versionCode", release)
    monkeypatch.setattr(jit, "slang", lambda *_, options, **__: sys.exit("--use_fast_math" in options))
    enable("slangtorch")
    with pytest.raises(SystemExit, match=str(is_fast)):
        slangtorch.loadModule(KERNELS)


def test_host_code_with_no_toolchain_gives_the_command(slangtorch, tmp_path, monkeypatch):
    (tmp_path / "host.slang").write_text(HOST)
    monkeypatch.setenv("NINJALESS_CACHE", str(tmp_path))
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(sys, "orig_argv", ["python", "train.py", "--fast"])
    scaled = slangtorch.loadModule(tmp_path / "host.slang", defines={"OFFSET": 0}).scaled
    with pytest.raises(RuntimeError, match=r"\n  ninjaless build ninjaless run --as slangtorch .+ train.py --fast$"):
        scaled(torch.zeros(4), 2.0)
    with pytest.raises(ValueError, match="an argument of scaled is a lazily negated view"):
        scaled(torch.tensor([1j]).conj().imag, 2.0)


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("ninja") or not shutil.which("c++"), reason="needs ninja and a C++ compiler")
def test_host_code_launches_the_kernels_that_were_loaded_with_it(slangtorch, tmp_path, monkeypatch):
    (path := tmp_path / "host.slang").write_text(HOST)
    first, second = (slangtorch.loadModule(path, defines={"OFFSET": offset}) for offset in (10, 20))
    path.unlink()
    x = torch.arange(3.0, device="cuda")
    assert first.scaled(x, 2.0).tolist() == [10, 12, 14]
    monkeypatch.setenv("PATH", "")  # it is built now
    assert second.scaled(x, 3.0).tolist() == [20, 23, 26]


@pytest.mark.gpu
def test_launches_and_derivatives(module):
    x, out, x_grad, out_grad = torch.arange(4.0, device="cuda"), *torch.zeros(3, 4, device="cuda")
    module.square(input=x, factor=1, output=(out,)).launchRaw(**ONE_BLOCK)
    assert out.tolist() == [0, 1, 4, 9]
    module.square.fwd(input=(x, torch.ones_like(x)), factor=1, output=(out, out_grad)).launchRaw(**ONE_BLOCK)
    assert out_grad.tolist() == [0, 2, 4, 6]
    module.square.bwd(input=module.DiffTensorView(x, x_grad), factor=1, output=(out, out_grad)).launchRaw(**ONE_BLOCK)
    assert (x_grad.tolist(), out_grad.tolist()) == ([0, 4, 16, 36], [0] * 4)
    module.square.bwd(input=x, factor=1, output=(out, out_grad.fill_(1))).launchRaw(**ONE_BLOCK)
    assert (x.tolist(), out_grad.tolist()) == ([0, 1, 2, 3], [0] * 4)
    module.square.bwd(
        input=(x, x_grad.zero_()), factor=1, output=(out, torch._efficientzerotensor(4, device="cuda"))
    ).launchRaw(**ONE_BLOCK)
    assert x_grad.tolist() == [0] * 4
