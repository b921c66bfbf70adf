import importlib.util
import re
from pathlib import Path

import pytest
import torch

from ninjaless import jit
from tests.jit.layouts import ARCHES, assert_layout_is_the_cubins
from tests.processes import ROOT, run_python

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("slangtorch"), reason="needs the `slang` extra")
KERNELS = Path(__file__).with_name("kernels.slang")


@pytest.fixture
def module():
    return jit.slang(KERNELS)


@pytest.mark.parametrize("arch", ARCHES)
def test_layouts_are_the_cubins_own(arch):
    module = jit.slang(KERNELS, arch=arch)
    for kernel in (module.square, module.square.fwd, module.square.bwd, module.squareHalf, module.copyWithin):
        assert_layout_is_the_cubins(kernel)
    assert assert_layout_is_the_cubins(module.echo)[:6] == [(0, 1), (8, 80), (88, 12), (100, 24), (128, 8), (136, 56)]


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        (lambda m, x: m.square.bwd[1, 4]((x, x), 1.0, x), "output.grad is missing"),
        (lambda m, x: m.square.fwd[1, 4]((x, x[:1]), 1.0, (x, x)), r"input.grad is .* give a tensor of shape \[4\]"),
        (lambda m, x: m.squareDouble.bwd[1, 4](*[(x.double(), x.double())] * 2), "gradients are always float32"),
        (lambda m, x: m.square[1, 4](x[0].expand(4), 1.0, x), "input is a broadcast view"),
        (lambda m, x: m.square[1, 4](x.view(1, 1, 1, 1, 1, 4), 1.0, x), "input has 6 dimensions"),
        (lambda m, x: m.square[1, 4](torch.empty(2**30, device="meta"), 1.0, x), "must be under 4 GiB"),
        (lambda m, x: m.square[1, 4](torch.empty(2, 2**30, device="meta")[:, 0], 1.0, x), "must be under 4 GiB"),
        (lambda m, x: m.copyWithin[1, 4]({"input": x}), r"both has the keys \['input'\]"),
        (lambda m, x: m.square.autograd("result"), "outputs names 'result', which is no tensor of square"),
        (lambda m, x: m.echo.autograd("out"), r"mark it \[Differentiable\]"),
    ],
)
def test_what_would_corrupt_memory_is_refused(module, launch, message):
    with pytest.raises(ValueError, match=message):
        launch(module, torch.zeros(4))


def test_a_host_function_shows_the_python_to_write(module):
    with pytest.raises(
        NotImplementedError, match=r"(?s)\[TorchEntryPoint\].*module.squareHalf\[grid, block\]\(values=...\)"
    ):
        module.onTheHost(torch.zeros(4))


def test_an_error_is_the_users_file_line_and_message(tmp_path):
    (tmp_path / "bad.slang").write_text("\n[CudaKernel]\nvoid k(TensorView<float> x) { x[0] = nope; }\n")
    with pytest.raises(jit.CompileError, match=r"(?s)undefined identifier.*bad.slang[:(]3|bad.slang\(3\)") as caught:
        jit.slang(tmp_path / "bad.slang")
    assert "ninjaless" not in str(caught.value)


def test_an_error_comes_before_warnings(tmp_path):
    (tmp_path / "bad.slang").write_text("int f(float x) { int y = x; return y; }\nint g() { return nope; }\n")
    with pytest.raises(jit.CompileError, match=r"(?s)^[^\n]*error.*return nope.*warning.*int y = x"):
        jit.slang(tmp_path / "bad.slang")


def test_glsl_can_be_imported(tmp_path):
    (tmp_path / "k.slang").write_text("import glsl; [CudaKernel] void k(vec3 v, TensorView<float> x) { x[0] = v.x; }")
    assert assert_layout_is_the_cubins(jit.slang(tmp_path / "k.slang").k)[0] == (0, 12)


def test_a_prelude_header_may_use_tensor_cores_and_its_errors_are_shown(tmp_path):
    (tmp_path / "k.slang").write_text("""
        float one() { __requirePrelude("#include \\"mine.cuh\\""); __intrinsic_asm "mine()"; }
        [CudaKernel] void k(TensorView<float> x) { x[0] = one(); }
    """)
    (tmp_path / "mine.cuh").write_text("#include <cuda.h>\n#include <mma.h>\n__device__ float mine() { return 1; }\n")
    assert_layout_is_the_cubins(jit.slang(tmp_path / "k.slang").k)
    (tmp_path / "mine.cuh").write_text("\n__device__ float mine() { return nope; }\n")
    with pytest.raises(jit.CompileError, match=r'mine.cuh\(2\): error: identifier "nope"'):
        jit.slang(tmp_path / "k.slang")


def test_a_compiler_can_be_given(tmp_path):
    slangc = Path(importlib.util.find_spec("slangtorch").origin).with_name("bin") / "slangc"
    assert_layout_is_the_cubins(jit.slang(KERNELS, compiler=slangc).square)
    with pytest.raises(ValueError, match="give a Slang release's slangc"):
        jit.slang(KERNELS, compiler=tmp_path)


def test_the_autograd_op_traces_with_its_backward(module):
    square, x = module.square.autograd("output"), torch.empty(300, device="meta", requires_grad=True)
    program = torch.compile(
        lambda x: square.over(len(x))(x, 3.0, torch.empty_like(x)), fullgraph=True, backend="aot_eager"
    )
    assert torch.autograd.grad(program(x).sum(), x)[0].shape == (300,)
    out, batch = square.over(300)(x, 3.0, torch.empty_like(x)), torch.empty(7, 300, device="meta")
    assert torch.autograd.grad(out, x, batch, is_grads_batched=True)[0].shape == (7, 300)


@pytest.mark.gpu
def test_every_kind_of_argument_arrives(module):
    tally, out = torch.zeros(1, dtype=torch.int32, device="cuda").view(torch.uint32), torch.empty(2, 3, device="cuda")
    options = module.Settings(offset=(10, 20), counts=[5, 6], enabled=True, tally=tally)
    for given in (options, tuple(options), options._asdict()):
        module.echo[1, 1](True, given, (1, 2, 3), ((1, 2, 3), (4, 5, 6)), 0.5, out.zero_(), mode=1)
        assert (out.tolist(), tally.view(torch.int32).item()) == ([[11, 22, 3.5], [4, 5, 6]], 7)


@pytest.mark.gpu
def test_halves_strides_and_empty_tensors(module):
    values = torch.arange(12, dtype=torch.float16, device="cuda")
    module.squareHalf.over(6)(values[::2])
    assert values.tolist() == [n if n % 2 else n * n for n in range(12)]
    for shape in [(0,), (0, 0), (10, 0)]:
        module.squareHalf.over(0)(values.new_empty(shape))
    module.copyWithin[1, 4]((torch.ones(4, device="cuda"), out := torch.zeros(4, device="cuda")))
    assert out.tolist() == [1] * 4


@pytest.mark.gpu
def test_forward_derivative(module):
    x, tangent, out, out_tangent = torch.randn(4, 300, device="cuda")
    module.square.fwd.over(300)((x, tangent), 3.0, (out, out_tangent))
    torch.testing.assert_close((out, out_tangent), (3 * x * x, 6 * x * tangent))


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_autograd(module, compiled):
    op, x = module.square.autograd("output"), torch.randn(300, device="cuda", requires_grad=True)

    def square(x):
        return op.over(len(x))(x, 3.0, output=torch.empty_like(x))

    out, upstream = (
        (torch.compile(square, fullgraph=True, backend="aot_eager") if compiled else square)(x),
        x.detach() + 1,
    )
    torch.testing.assert_close(torch.autograd.grad(out, x, upstream, retain_graph=not compiled)[0], 6 * x * (x + 1))
    torch.testing.assert_close((out, upstream), (3 * x * x, x + 1))  # neither was overwritten
    torch.testing.assert_close(torch.autograd.grad(square(x).sum(), x)[0], 6 * x)  # a gradient with a stride of 0


@pytest.mark.gpu
def test_autograd_in_float64_and_in_a_cuda_graph(module):
    op, x = module.squareDouble.autograd("output"), torch.randn(300, dtype=torch.float64, device="cuda")

    def gradient():
        leaf = x.detach().requires_grad_()
        return torch.autograd.grad(op.over(300)(leaf, torch.empty_like(x)).sum(), leaf)[0]

    gradient()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = gradient()
    x.normal_()
    graph.replay()
    torch.testing.assert_close(replayed, 2 * x, rtol=1e-6, atol=1e-6)


@pytest.mark.gpu
def test_the_example_fits_its_picture(tmp_path):
    script, picture = str(ROOT / "examples" / "rasterizer.py"), tmp_path / "fitted.png"
    printed = run_python(f"import runpy; runpy.run_path({script!r})['main']({str(picture)!r})", PATH="")
    before, after = map(float, re.findall(r"\d\.\de-\d+", printed))
    assert after < before / 100
    assert picture.read_bytes().startswith(b"\x89PNG")
