"""No rule chooses a config that its card cannot hold, at any width up to 2048. `make test-fit` compiles them all."""

import itertools

import pytest
import torch

pytest.importorskip("triton")

from ninjaless.attention.patterns.neighborhood import Axis
from ninjaless.attention.unfused import neighborhood_scores, neighborhood_sums
from ninjaless.quant.backends import decode, hopper
from ninjaless.quant.formats import FORMATS, Layout, group_size
from ninjaless.runtime.arguments import Constant, Pointer, leaves
from ninjaless.runtime.device import KNOWN_GPUS
from ninjaless.runtime.nvidia.triton_compiler import compile_kernel
from ninjaless.sparse.maps.tables import Pairs, Table
from tests.attention.test_cross_compile import decoding, listed, neighborhood, packed
from tests.compiling import planned_launches, training_launches
from tests.quant.problems import Problem
from tests.quant.test_cross_compile import launches_of
from tests.sparse.problems import convolve, weight_gradient

DTYPES = torch.bfloat16, torch.float32
WIDTHS = sorted({*range(16, 129, 16), *range(160, 513, 32), *range(640, 2049, 128)})  # aligned, so pipelined in full
HEAD_DIMS = 16, 32, 64, 128, 192, 256  # any other has the configs of a wider one, or takes the PyTorch path
WINDOWS = [(Axis(40, 3),) * 2, (Axis(48, 9),) * 2, (Axis(48, 21),) * 2, (Axis(48, 32, 16),) * 2, (Axis(5, 3),) * 3]


def attention_launches(arch, dtype):
    for axes, dim, value_dim, plain in itertools.product(WINDOWS, HEAD_DIMS, (*HEAD_DIMS, 2048), (True, False)):
        call = neighborhood(axes, dtype, dim, value_dim, bias=not plain, additional=not plain, batch=1)
        yield from training_launches(arch, *call, path="triton")
        if plain and dim in (64, 128) and dim == value_dim and dtype.itemsize == 2:
            yield from (each for each in training_launches(arch, *call) if not hasattr(each.kernel, "source"))
    for dim, tokens in itertools.product(HEAD_DIMS, (128, 16384)) if dtype.itemsize == 2 else ():
        yield from training_launches(arch, *packed(dim, tokens))
    for axes, dim in itertools.product(WINDOWS, HEAD_DIMS):
        lengths, kernel, *_ = zip(*axes, strict=True)
        rows = torch.empty(1, 1, *lengths, dim, dtype=dtype)
        yield from training_launches(
            arch, lambda x, k=kernel: neighborhood_sums(neighborhood_scores(x, x, k), x, k), rows
        )


def lookup_launches(arch, dtype):
    """Those that find their keys through tables, and so have more stages."""
    for dim, queries, page_size in itertools.product(HEAD_DIMS, (1, 31, 4096), (None, 16)):
        call = decoding(dim, dtype, keys=4096, queries=queries, page_size=page_size)
        yield planned_launches(arch, *call, path="triton")[0]
    for dim, block_size, is_ragged in itertools.product(HEAD_DIMS, (32, 64, 128), (True, False)):
        yield from training_launches(arch, *listed(block_size, is_ragged, dim, dtype), path="triton")


def quant_launches(arch, dtype):
    formats, sizes = ("int2", "int4", "int8", "float8_e4m3fn"), ((2048, 2048), (8192, 2048), (512, 576), (512, 320))
    for format, rows, size in itertools.product(formats, (32, 64, 128, 256), sizes):
        yield from launches_of(arch, "triton", Problem(format, rows, *size, dtype))
    for rows in (256, 8192):
        yield from launches_of(arch, "triton", Problem("float8_e4m3fn", rows, 2048, 2048, dtype, activations="float8"))


def sparse_layer(inputs, outputs, dtype):
    def empty(*shape, dtype=torch.int32):
        return torch.empty(shape, dtype=dtype, device="meta")

    gather = Table(empty(999, dtype=torch.int64), empty(8, 999), empty(32))
    x, weight = empty(999, inputs, dtype=dtype), empty(8, inputs, outputs, dtype=dtype)
    for table, transposed in itertools.product((gather, gather._replace(onto=empty(2000, 0))), (False, True)):
        out = convolve(x, weight.mT if transposed else weight, None, table, transposed, False)
    weight_gradient(x, out, Pairs(empty(5000), empty(5000), empty(9, dtype=torch.int64)), dtype)


def sparse_launches(arch, dtype):
    for widths in itertools.product(WIDTHS, WIDTHS):
        yield from planned_launches(arch, sparse_layer, *widths, dtype)


def most_demanding(launches):
    """One for each kernel and config; of attention's, those whose heads no other's are wider than."""
    found = {}
    for launch in launches:
        first, flat = launch.arguments[0], [leaf for _, leaf in leaves(launch.arguments)]
        if hasattr(first, "block_m"):
            kind = first.block_m.value, first.block_n.value, repr(getattr(first, "inverse", 0))
            widths = tuple(min(each.shape[-1], 256) for each in launch.tensors[1:3] if each is not None)
        else:
            kind, widths = tuple(each.value for each in flat if isinstance(each, Constant)), ()
        pointers = sum(isinstance(each, Pointer) for each in flat)
        found.setdefault((launch.kernel, kind, pointers, *launch.options.values()), {})[widths] = launch._replace(
            tensors=()
        )
    for by_widths in found.values():
        for widths, launch in by_widths.items():
            if not any(other != widths and all(map(int.__ge__, other, widths)) for other in by_widths):
                yield widths, launch


def memory_needed(launch, arch, monkeypatch):
    """Triton knows it before it generates any code."""

    def stop(backend, source, facts, *_):
        raise GeneratorExit(facts["shared"], facts.get("tmem_size") or 0)

    monkeypatch.setattr("triton.backends.nvidia.compiler.CUDABackend.make_ptx", stop)
    monkeypatch.setattr("triton.backends.nvidia.compiler.llvm.optimize_module", lambda *_, **__: None)
    with pytest.raises(GeneratorExit) as stopped:
        compile_kernel(launch, arch)
    return stopped.value.args


def assert_all_fit(launches, arch, monkeypatch):
    needs = [(*memory_needed(launch, arch, monkeypatch), *rest, launch) for *rest, launch in most_demanding(launches)]
    assert needs
    assert not [
        f"{launch.kernel.__name__} {widths} {launch.options} needs {shared} bytes and {columns} columns"
        for shared, columns, widths, launch in needs
        if shared > KNOWN_GPUS[arch].shared_memory or columns > 512
    ]


@pytest.mark.fit
@pytest.mark.parametrize("arch", KNOWN_GPUS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("family", [sparse_launches, attention_launches, lookup_launches, quant_launches])
def test_every_config_fits(family, dtype, arch, monkeypatch):
    assert_all_fit(family(arch, dtype), arch, monkeypatch)


@pytest.mark.parametrize("arch", [90, 100])
def test_the_widest_sparse_layers_fit(arch, monkeypatch):
    assert_all_fit(planned_launches(arch, sparse_layer, 512, 512, torch.float16), arch, monkeypatch)


@pytest.mark.parametrize("gpu", KNOWN_GPUS.values(), ids=lambda gpu: f"sm_{gpu.arch}")
def test_the_quantized_cuda_kernels_fit(gpu):
    for format, outputs, inputs in itertools.product(list(FORMATS.values())[:3], WIDTHS[::3], WIDTHS[::2]):
        layout = Layout(format, outputs, inputs, group_size(format, inputs), outputs * inputs // format.planes)
        configs = [decode.decode_config(gpu, layout, rows) for rows in (1, 16, 32)]
        configs += [hopper.hopper_config(gpu, layout, rows) for rows in (64, 256, 1024, 2000, 4608) if gpu.arch == 90]
        assert all(each is None or each.shared_memory(layout) <= gpu.shared_memory for each in configs)
