import importlib.util
import sys

import pytest
import torch

from tests.jit.test_slang import KERNELS
from tests.processes import run_python

pytestmark = [
    pytest.mark.usefixtures("needs_nvrtc"),
    pytest.mark.skipif(not importlib.util.find_spec("slangtorch"), reason="needs slangtorch"),
]
ONE_BLOCK = {"blockSize": (32, 1, 1), "gridSize": (1, 1, 1)}


@pytest.fixture
def module(enable):
    enable("slangtorch")
    import slangtorch

    flags = ["-O3", "--expt-relaxed-constexpr", "-Xcompiler", "-fPIC", "-DUNUSED=1"]
    slangtorch.clearShaderCaches()
    return slangtorch.loadModule(str(KERNELS), defines={"N": 2}, skipNinjaCheck=True, extraCudaFlags=flags)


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
    with pytest.raises(NotImplementedError, match="TorchEntryPoint"):
        module.onTheHost(x)


def test_a_forgotten_launch_is_reported(module, capsys):
    module.squareHalf(values=torch.zeros(4))
    assert "squareHalf was never launched" in capsys.readouterr().out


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
