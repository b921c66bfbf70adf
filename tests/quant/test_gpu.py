"""The kernels' numerics."""

import threading

import pytest
import torch

import ninjaless
from ninjaless.quant.formats import FORMATS
from ninjaless.runtime.device import gpu_of
from tests.quant.problems import (
    HALVES,
    Problem,
    assert_right,
    check,
    check_float8,
    exact_weight,
    layer_of,
    random_problem,
    with_other_groups,
)

pytestmark = pytest.mark.gpu


def arch():
    return gpu_of(torch.device("cuda", 0)).arch


def halves():
    return HALVES if arch() >= 80 else HALVES[:1]


@pytest.mark.parametrize("seed", range(36))
def test_decode_kernel(seed):
    problem = random_problem(
        seed, (1, 3, 8, 9, 16, 17, 32), halves(), (256, 1152, 2048, 576, 320, 160, 48, 1040, 4096), (4, 100, 264, 13000)
    )
    with ninjaless.force_path("cuda"), torch.no_grad():
        layer = layer_of(problem, "cuda")
        layer(torch.zeros(problem.rows, problem.depth, dtype=problem.dtype, device="cuda"))
    check(problem, "cuda")


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("seed", range(36))
def test_hopper_kernel(seed):
    depths, channels = (128, 256, 1152, 2048, 576, 320, 160, 2880, 4096), (16, 48, 272, 1024, 13008)
    with ninjaless.force_path("hopper"):
        check(random_problem(seed, (1, 17, 64, 65, 128, 190, 256, 300, 512), HALVES, depths, channels), "cuda")


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("seed", range(12))
def test_hopper_kernel_on_thousands_of_rows(seed, monkeypatch):
    monkeypatch.setattr("ninjaless.quant.backends.hopper._beats_dequantizing", lambda *_: True)
    problem = random_problem(seed, (1025, 1300, 2500, 4608), HALVES, (256, 576, 1152), (48, 3072, 4112))
    with ninjaless.force_path("hopper"):
        check(problem, "cuda")


@pytest.mark.parametrize("seed", range(24))
def test_tiled_kernel(seed):
    if not gpu_of(torch.device("cuda", 0)).has_only_mma_sync:
        pytest.skip("needs an older card, or NINJALESS_AS_ARCH")
    depths, channels = (48, 128, 1152, 2048, 576, 320, 160, 1040, 2880, 4096), (4, 100, 264, 1024, 13000)
    problem = random_problem(seed, (33, 64, 65, 128, 190, 256), halves(), depths, channels)
    layer, x = layer_of(problem, "cuda"), torch.randn(problem.rows, problem.depth, device="cuda").to(problem.dtype)
    assert ninjaless.which_path(layer, x).path == "cuda"
    assert_right(layer, x)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(("path", "rows"), [("cuda", (1, 9, 30)), (None, (24, 33, 130)), ("triton", (5, 70, 300))])
def test_zero_points_act_order_and_8_bits_in_groups(path, rows, seed):
    problem = random_problem(seed, rows, halves(), (256, 1152, 2048, 576, 4096), (48, 272, 1024, 13008))
    problem = with_other_groups(problem, seed)
    layer, x = layer_of(problem, "cuda"), torch.randn(problem.rows, problem.depth, device="cuda").to(problem.dtype)
    with ninjaless.force_path(path):
        assert ninjaless.which_path(layer, x).path != "torch"
        assert torch.equal(layer.dequantized(), exact_weight(layer, problem.dtype))
        assert_right(layer, x)


@pytest.mark.parametrize("rows", [1, 30, 64])
def test_an_early_start_reads_nothing_stale(rows):
    """Each layer reads the last one's result, and codes that the kernel just before it wrote."""
    layers = [layer_of(Problem("int8", 0, 2048, 2048), "cuda").requires_grad_(False) for _ in range(2)]
    x, graph = torch.randn(rows, 2048, dtype=torch.bfloat16, device="cuda"), torch.cuda.CUDAGraph()

    def chain(wait):
        y = x
        for _ in range(6):
            layers[0].codes.bitwise_not_()
            for layer in layers * 2:
                wait()
                y = layer(y)
            y = y / y.std()
        return y

    expected = chain(torch.cuda.synchronize)
    with torch.cuda.graph(graph):
        replayed = chain(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(replayed, expected)


@pytest.mark.parametrize("seed", range(36))
def test_triton_kernels(seed):
    problem = random_problem(seed, (1, 17, 33, 128, 200, 600), (*HALVES, torch.float32))
    with ninjaless.force_path("triton"):
        layer = layer_of(problem, "cuda")
        assert torch.equal(layer.dequantized(), exact_weight(layer, problem.dtype))
        check(problem, "cuda")


@pytest.mark.parametrize("format", ["int2", "int4", "int8", "float8_e4m3fn"])
def test_real_sizes_give_the_same_bits_on_every_run_and_stream(format):
    layer = layer_of(Problem(format, 0, 8192, 8192, halves()[-1]), "cuda")
    middle = {90: "hopper", 100: "triton"}.get(arch(), "cuda")
    for rows, path in (
        (1, "cuda"),
        (16, "cuda"),
        (27, "cuda"),
        (64, middle),
        (128, middle),
        (256, middle),
        (1300, "triton"),
        (4096, "hopper" if middle == "hopper" else "triton"),
    ):
        x = torch.randn(rows, 8192, dtype=halves()[-1], device="cuda")
        assert ninjaless.which_path(layer, x).path == path
        assert_right(layer, x)
        results = [layer(x)]
        torch.cuda.synchronize()

        def again(x=x, results=results):
            with torch.cuda.stream(torch.cuda.Stream()):
                results.extend(layer(x) for _ in range(10))

        threads = [threading.Thread(target=again) for _ in range(2)]
        for step in ("start", "join"):
            for thread in threads:
                getattr(thread, step)()
        torch.cuda.synchronize()
        assert [torch.equal(results[0], result) for result in results] == [True] * 21


@pytest.mark.parametrize(
    "problem",
    [
        Problem("float8_e4m3fn", 2100, 3072, 8192),
        Problem("float8_e4m3fn", 130, 100, 131, torch.float32, bias=False),
        Problem("float8_e5m2", 300, 264, 1040, torch.float16),
        Problem("int4", 300, 264, 576),
        Problem("int8", 300, 264, 256),
        Problem("int4", 300, 264, 256, group=32, zero_points=True, act_order=True),
        Problem("float8_e4m3fn", 300, 264, 512, group=128),
    ],
    ids=str,
)
def test_float8_activations(problem):
    if arch() < 89:
        pytest.skip("needs float8 tensor cores")
    check_float8(problem, "cuda")


@pytest.mark.parametrize("format", [name for name, format in FORMATS.items() if format.bits == 8])
@pytest.mark.parametrize("dtype", HALVES)
def test_every_byte(format, dtype):
    layer = layer_of(Problem(format, 0, 16, 16, dtype, bias=False), "cuda")
    codes = torch.arange(256, dtype=torch.uint8, device="cuda").view(16, 16)
    layer.codes.copy_(codes * codes.view(FORMATS[format].dtype).float().isfinite())
    layer.scale.fill_(1)
    for path in ("cuda", "triton", *["hopper"] * (arch() == 90)):
        with ninjaless.force_path(path):
            assert torch.equal(layer(torch.eye(16, dtype=dtype, device="cuda")).T, exact_weight(layer, dtype))


@pytest.mark.parametrize("rows", [2, 40, 400])
def test_misaligned_tensors(rows):
    layer = layer_of(Problem("int4", 0, 64, 256), "cuda")

    def moved(tensor):
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)

    x = moved(torch.randn(rows, 256, dtype=torch.bfloat16, device="cuda"))
    for parameter in (layer.bias, layer.scale, layer.shift, layer.codes):
        parameter.data = moved(parameter.data)
        assert_right(layer, x)


@pytest.mark.whole_gpu
def test_more_than_two_billion_weights():
    layer = layer_of(Problem("int8", 0, 2**18 + 64, 8192, bias=False), "meta").to_empty(device="cuda")
    layer.codes.random_(256)
    layer.scale.fill_(2**-10)
    last = layer.codes[-64:].view(torch.int8).double() / 2**10
    for rows, float8 in ((1, False), (40, False), (300, False), (300, True)):
        x, layer.rounds_to_float8 = torch.randn(rows, 8192, dtype=torch.bfloat16, device="cuda"), float8
        exact = x.double() @ last.T
        assert torch.dist(layer(x)[:, -64:].double(), exact) < (0.05 if float8 else 0.004) * exact.norm()


@pytest.mark.parametrize("rows", [1, 64, 600])
def test_cuda_graphs_and_memory(rows):
    layer = layer_of(Problem("int4", 0, 4096, 4096, activations="float8"), "cuda").requires_grad_(False)
    x, graph = torch.zeros(rows, 4096, dtype=torch.bfloat16, device="cuda"), torch.cuda.CUDAGraph()
    before = torch.cuda.memory_allocated()
    layer(x)
    assert torch.cuda.memory_allocated() == before
    with torch.cuda.graph(graph):
        out = layer(x)
    x.normal_()
    graph.replay()
    assert torch.equal(out, layer(x))
