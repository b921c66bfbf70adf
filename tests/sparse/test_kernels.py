"""The kernels: in Triton's interpreter, compiled for every architecture, and on a GPU."""

import random

import pytest
import torch

pytest.importorskip("triton")

import ninjaless
from ninjaless import sparse
from ninjaless.runtime.device import triton_release
from ninjaless.runtime.nvidia import triton_compiler
from ninjaless.sparse import ops
from ninjaless.sparse.coordinates import bounds_of
from ninjaless.sparse.geometry import stencil_of
from ninjaless.sparse.maps.hash_index import HashIndex
from ninjaless.sparse.maps.sites import Sites
from ninjaless.sparse.maps.tables import Pairs, Table
from tests.compiling import assert_fit_for, each_arch, planned_launches
from tests.sparse.problems import Problem, convolve, line, random_coordinates, summing, weight_gradient
from tests.sparse.test_convolution import cloud, network, results
from tests.test_fit import sparse_layer

HALVES = (torch.float16, torch.bfloat16)
kernel_devices = pytest.mark.parametrize(
    "where", [pytest.param("cpu", marks=pytest.mark.interpreted), pytest.param("cuda", marks=pytest.mark.gpu)]
)


def on_both_paths(function):
    return [ninjaless.force_path(path)(function)() for path in ("triton", "torch")]


@kernel_devices
@pytest.mark.parametrize(("kernel", "stride"), [((3, 3, 3), (1, 1, 1)), ((2, 2, 2), (2, 2, 2)), ((5, 4, 3), (3, 1, 2))])
def test_tables_are_those_of_the_pytorch_path(kernel, stride, where):
    scale = 1 if where == "cpu" else 6
    first, second = (
        random_coordinates((6 * scale,) * 3, 0.3, device=where)
        - torch.tensor([0, 3, 3, 3], dtype=torch.int32, device=where)
        for _ in range(2)
    )
    stencil = stencil_of(kernel, stride, (1, 1, 0))
    for reverse in (False, True):
        ours, expected = on_both_paths(lambda reverse=reverse: Sites(first).index.table_for(second, stencil, reverse))
        torch.testing.assert_close(ours, expected)


@kernel_devices
@pytest.mark.parametrize(("taps", "rows"), [(1, 0), (2, 1), (3, 2500), (27, 70), (130, 4100), (1100, 3)])
def test_pairs_are_those_of_the_pytorch_path(taps, rows, where):
    neighbors = torch.randint(-2 * rows - 1, rows, (taps, rows), dtype=torch.int32, device=where).clamp(min=-1)
    neighbors[taps // 2 :: 3] = -1
    table = Table(torch.randperm(rows, device=where), neighbors, None)
    cell = neighbors.new_zeros(1, 4)
    torch.testing.assert_close(*on_both_paths(lambda: Sites(cell).index.pairs_in(table)))


@kernel_devices
@pytest.mark.parametrize("seed", range(12))
def test_bounds_and_coarser_grids_are_those_of_the_pytorch_path(seed, where):
    pick = random.Random(seed).choice
    kernel, stride, padding = ([pick(each) for _ in range(3)] for each in ((1, 2, 3, 4), (1, 2, 2, 3), (0, 1)))
    cells = random_coordinates((5, 6, 7), 0.1, device=where)
    cells[::2, 1:] += pick((-3, 2**14, 50 - 2**30))  # cell numbers of one word, of two, and of more
    box = pick(((), ((0, -1, 1), (2, 2**14, 3)), ((9, 9, 9), (0, 0, 0))))

    def coarser():
        index = Sites(cells).index
        coarse = index.readers(stencil_of(kernel, stride, padding), *box)
        coarsest = coarse.index.divided_by((2, 2, 2))
        assert list(map(list, coarse.bounds)) == list(map(list, bounds_of(coarse.coordinates)))
        return index.bounds, coarse.coordinates.tolist(), coarsest.coordinates.tolist()

    ours, expected = on_both_paths(coarser)
    assert ours == expected


@pytest.mark.interpreted
def test_repeated_coordinates_are_noticed():
    assert (
        summing(sparse.Conv3d(1, 1, bias=False))(line([0, 1, 0], [1, 100, 10])).features.flatten().tolist() == [101] * 3
    )


@pytest.mark.interpreted
@pytest.mark.parametrize("seed", [0, 1, 2, 3, 5, 8, 10])
def test_interpreted(seed):
    with ninjaless.force_path("triton"):
        Problem.random(seed, (3, 20, 40), longest=3)._replace(density=0.1).check(
            (torch.float16, torch.float32)[seed % 2]
        )


@kernel_devices
@pytest.mark.parametrize(
    ("kind", "kernel", "stride", "bias"),
    [("inverse", 2, 2, False), ("inverse", 2, 3, True), ("regular", (1, 2, 3), 3, True), ("generative", 4, 4, True)],
)
def test_windows_that_do_not_overlap_are_scattered(kind, kernel, stride, bias, where):
    settings = {"kernel_size": kernel, "stride": stride, "padding": 0, "bias": bias}
    side = (3 if kind == "generative" else 7) * (1 if where == "cpu" else 3)
    on_both_paths(lambda: Problem(kind, (side,) * 3, (40, 24), settings).check(torch.float16, where))


@each_arch
def test_every_kernel_compiles(arch, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "unique", lambda numbers: numbers)  # a meta tensor has nothing to sort
    monkeypatch.setattr(torch.Tensor, "tolist", lambda counts: [5000])

    def empty(*shape, dtype=torch.int32):
        return torch.empty(shape, dtype=dtype, device="meta")

    table = Table(empty(999, dtype=torch.int64), empty(27, 999), empty(32))
    pairs = Pairs(empty(5000), empty(5000), empty(28, dtype=torch.int64))

    def layers():
        finder = HashIndex(empty(999, 4))
        for reverse in (False, True):
            stencil = stencil_of((3 - reverse,) * 3, (1, 1, 1), (1, 1, 1))
            found, _ = finder.look_up(empty(999, 4), stencil, reverse)
        finder.arranged(found, table.order)
        finder.pairs(table)
        finder.readers(stencil, ((0, 0, 0, 0), (1, 9, 9, 9)))
        for depth, channels, dtype in [(256, 256, torch.bfloat16), (192, 96, torch.float16), (3, 200, torch.float32)]:
            x, weight = empty(999, depth, dtype=dtype), empty(27, depth, channels, dtype=dtype)
            out = convolve(x, weight, weight[0, 0], table, False, False)
            convolve(out, weight, None, table, True, True)
            convolve(out, weight, weight[0, :, 0], table._replace(onto=empty(2000, 0)), True, False)
            weight_gradient(x, out, pairs, torch.float32)

    launches = planned_launches(arch, layers)
    assert len(launches) == 23
    for launch in launches:
        assert_fit_for(arch, launch, tensor_cores=launch.kernel.__name__.endswith(("matmul", "multiply_splits")))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(36))
def test_on_a_gpu(seed):
    with ninjaless.force_path("triton"):
        Problem.random(seed, (3, 16, 32, 64, 96, 128, 256), longest=14).check(
            (*HALVES, torch.float32)[seed % 3], "cuda"
        )


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["inverse", "regular", "submanifold"])
@pytest.mark.parametrize(("channels", "dtype"), [((512, 512), torch.float16), ((2048, 1024), torch.bfloat16)])
def test_wide_layers(kind, channels, dtype):
    settings = {"kernel_size": 3} if kind == "submanifold" else {"kernel_size": 2, "stride": 2, "padding": 0}
    Problem(kind, (6, 6, 6), channels, settings).check(dtype, "cuda")


@pytest.mark.gpu
def test_a_built_map_needs_no_sync_and_a_new_scan_no_kernel(monkeypatch):
    model, graph = network().cuda(), torch.cuda.CUDAGraph()
    results(model, cloud("cuda"))
    monkeypatch.setattr("ninjaless.runtime.nvidia.binding.Packed.cubin", None)
    with torch.cuda.stream(torch.cuda.Stream()):
        results(model, x := cloud("cuda"))
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        replayed = results(model, x)
    x.features.normal_()
    graph.replay()
    torch.testing.assert_close(replayed, results(model, x), atol=0, rtol=0)


@kernel_devices
@pytest.mark.parametrize(("kernel", "stride", "dtype"), [(3, 1, torch.float32), (2, 2, torch.float16)])
def test_a_weight_may_have_any_layout(kernel, stride, dtype, where):
    cells = random_coordinates((4, 4, 4), 0.2, device=where)
    x = sparse.SparseTensor(torch.randn(len(cells), 24, dtype=dtype, device=where).requires_grad_(), cells)
    layer = sparse.Conv3d(24, 40, kernel, stride).to(where)

    def passes(weight, outputs_first=False):
        out = ops.convolve(x.features, weight.requires_grad_(), layer.bias, map, outputs_first=outputs_first)
        x_grad, weight_grad = torch.autograd.grad(out, [x.features, weight], out_grad)
        return out, x_grad, weight_grad.movedim(0, -1) if outputs_first else weight_grad

    with ninjaless.force_path("triton"):
        weight, coarse = layer.weight.detach(), layer(x)
        map, out_grad = x.level.sites.map_to(coarse.level.sites, layer._stencil), torch.randn_like(coarse.features)
        expected = passes(weight)
        torch.testing.assert_close(passes(weight.movedim(-1, 0).contiguous(), outputs_first=True), expected)
        torch.testing.assert_close(passes(weight.mT.contiguous().mT), expected)  # which is copied


@kernel_devices
def test_a_layer_takes_rows_that_are_no_longer_aligned(where):
    layer, x = sparse.Conv3d(8, 8).to(where, torch.float16), line(range(9), device=where)
    memory = torch.randn(9 * 8 + 1, dtype=torch.float16, device=where)
    for features in (memory[:-1], memory[1:], memory[:-1]):
        given = x.with_features(features.view(9, 8))
        torch.testing.assert_close(*on_both_paths(lambda given=given: layer(given).features))


@pytest.mark.gpu
@pytest.mark.whole_gpu
def test_more_than_2_to_the_31_elements():
    rows = 2**23 + 2
    cells = torch.zeros(rows, 4, dtype=torch.int32, device="cuda")
    cells[:, 1] = torch.arange(rows)
    features = torch.zeros(rows, 256, dtype=torch.float16, device="cuda")
    features[-20:].normal_()
    layer = sparse.Conv3d(256, 256, (3, 1, 1), bias=False).cuda()

    def ends(count):
        x = features[-count:].requires_grad_()
        out = layer(sparse.SparseTensor(x, cells[-count:])).features
        x_grad, weight_grad = torch.autograd.grad(out, [x, layer.weight], out.detach())
        return out[-30:].clone(), x_grad[-30:].clone(), weight_grad

    torch.testing.assert_close(ends(rows), ends(40), atol=2e-3, rtol=2e-3)


def test_turing_multiplies_without_tensor_cores():
    for launch in planned_launches(75, sparse_layer, 96, 32, torch.float16)[::2]:
        assert_fit_for(75, launch, tensor_cores=False)


@pytest.mark.gpu
@pytest.mark.skipif(triton_release() < (3, 6), reason="older compilers stay on one thread")
def test_the_forward_pass_compiles_the_backward_passes_kernels_ahead(monkeypatch):
    keys = {"ahead": set(), "needed": set()}

    def recording(kind, function):
        return lambda launch, arch, keep_ptx: (
            keys[kind].add(triton_compiler._key(launch, arch, keep_ptx)) or function(launch, arch, keep_ptx)
        )

    monkeypatch.setattr(triton_compiler, "compile_ahead", recording("ahead", triton_compiler.compile_ahead))
    x = sparse.SparseTensor(torch.randn(8, 17, device="cuda").requires_grad_(), torch.ones(1, 2, 2, 2).nonzero().cuda())
    out = sparse.Conv3d(17, 19).cuda()(x).features
    monkeypatch.setattr("ninjaless.runtime.nvidia.binding._cubins", {})
    monkeypatch.setattr(triton_compiler, "cubin_for", recording("needed", triton_compiler.cubin_for))
    out.backward(torch.ones_like(out))
    assert (len(keys["ahead"]), keys["ahead"]) == (3, keys["needed"])
