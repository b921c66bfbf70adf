"""Every kernel, from real plans, for every architecture."""

import itertools

import pytest
import torch

pytest.importorskip("triton")

from ninjaless.quant.backends.portable import OLDEST_FLOAT8_ARCH
from ninjaless.quant.backends.tiled import tiled_config
from ninjaless.quant.formats import FORMATS, Layout
from tests.compiling import GPUS, assert_fit_for, each_arch, loadable_cubin, planned_launches
from tests.quant.problems import HALVES, Problem, layer_of, random_problem


def launches_of(arch, path, problem):
    layer = layer_of(problem, "meta").to_empty(device="cpu")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.nn.functional, "linear", lambda x, *_: x)  # cuBLAS's part would take the CPU seconds
        return planned_launches(arch, layer, torch.empty(problem.rows, problem.depth, dtype=problem.dtype), path=path)


@each_arch
def test_decode(arch, needs_nvrtc):
    for index, format in enumerate(FORMATS):
        depth = (8192, 576, 14336)[(index + arch) % 3]
        (launch,) = launches_of(
            arch,
            "cuda",
            Problem(format, (1, 16, 32)[(index // 2 + index) % 3], 8192, depth, HALVES[(index + arch // 2) % 2]),
        )
        loadable_cubin(arch, launch)


@pytest.mark.parametrize(
    ("arch", "problem", "symbols"),
    [
        (75, Problem("int4", 16, 8192, 8192, torch.float16), ["decode"]),
        (75, Problem("float8_e4m3fn", 4096, 4096, 4096, torch.float16), ["dequantize"]),
        (75, Problem("int4", 256, 14336, 4096, torch.float16), ["tiled_matmul"]),
        (75, Problem("int4", 3, 512, 512, torch.float32), ["dequantize"]),
        (80, Problem("int8", 256, 14336, 576), ["tiled_matmul"]),
        (86, Problem("int4", 1, 4096, 4096, group=128, zero_points=True), ["decode"]),
        (86, Problem("int8", 256, 14336, 512, group=128, zero_points=True), ["tiled_matmul"]),
        (90, Problem("float8_e4m3fn", 64, 4096, 4096, group=128), ["hopper_matmul"]),
        (90, Problem("int8", 4608, 3072, 3072), ["hopper_matmul"]),
        (90, Problem("int4", 1500, 4096, 4096), ["dequantize"]),
        (89, Problem("int4", 33, 8192, 8192), ["tiled_matmul", "finish_splits"]),
    ],
    ids=str,
)
def test_the_kernels_that_calls_take(arch, problem, symbols, needs_nvrtc):
    assert [loadable_cubin(arch, launch).symbol for launch in launches_of(arch, None, problem)] == symbols


@pytest.mark.parametrize("format", FORMATS)
def test_two_tiled_blocks_fit_every_sm(format):
    layer = layer_of(Problem(format, 0, 512, 512), "meta")
    layout = Layout.of(layer.encoded, *layer.matrix)
    for gpu, rows in itertools.product(GPUS.values(), range(33, 300, 7)):
        assert 2 * (tiled_config(gpu, layout, rows).shared_memory(layout) + 1024) <= gpu.shared_memory + 1024


@pytest.mark.parametrize("seed", range(6))
def test_hopper_kernel(seed, needs_nvrtc):
    problem = random_problem(seed, (17, 128, 190, 512), HALVES, (128, 2880, 14336), (64, 4096, 12288))
    (launch,) = launches_of(90, "hopper", problem)
    loadable_cubin(90, launch)


@each_arch
@pytest.mark.parametrize(
    "problem",
    [
        Problem("int4", 128, 8192, 8192),
        Problem("float8_e4m3fn", 128, 4096, 4096),
        Problem("int8", 256, 4096, 4096),
        Problem("int8", 64, 4096, 4096, group=128, zero_points=True),
        Problem("int2", 64, 576, 576, torch.float16),
        Problem("int8", 64, 1000, 1000, torch.float32),
        Problem("float8_e5m2", 4096, 3072, 3072, torch.float16),
    ],
    ids=str,
)
def test_triton_kernels(arch, problem):
    launches = launches_of(arch, "triton", problem)
    assert launches
    for launch in launches:
        assert_fit_for(arch, launch, tensor_cores="matmul" in launch.kernel.__name__)


@each_arch
def test_float8_activations(arch):
    launches = launches_of(arch, "triton", Problem("int4", 4096, 3072, 3072, activations="float8"))
    assert len(launches) == (3 if arch >= OLDEST_FLOAT8_ARCH else 1)
    for launch in launches:
        assert_fit_for(arch, launch, tensor_cores="matmul" in launch.kernel.__name__)


def test_row_counts_share_a_few_variants(needs_nvrtc):
    images = set()
    for rows in (1, 2, 7, 8, 9, 16):
        images |= {
            loadable_cubin(90, launch).image for launch in launches_of(90, "cuda", Problem("int4", rows, 512, 512))
        }
    for rows in (65, 96, 127, 128, 300, 5000):
        launches = launches_of(90, "triton", Problem("int4", rows, 512, 512))
        images |= {loadable_cubin(90, launch).image for launch in launches}
    assert len(images) == 4
