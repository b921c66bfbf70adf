"""Every kernel, from real plans, for every architecture."""

import functools

import pytest
import torch

pytest.importorskip("triton")

from ninjaless.quant import cuda_path, kernel_path, tiling
from ninjaless.quant.formats import FORMATS, Layout
from ninjaless.runtime.device import KNOWN_GPUS
from tests.compiling import assert_fit_for, assert_loadable_on, planned_launches
from tests.quant.problems import HALVES, Problem, layer_of, random_problem

decode, hopper = (functools.partial(cuda_path.prepare, path) for path in ("cuda", "hopper"))


def launches_of(arch, prepare, problem, *more):
    layer, x = layer_of(problem, "meta"), torch.empty(problem.rows, problem.depth, dtype=problem.dtype, device="meta")
    arguments = x, layer.encoded, layer.bias, Layout.of(layer.encoded, *layer.matrix), problem.rows, *more
    return planned_launches(arch, lambda: prepare(*arguments)(x, *layer.encoded, layer.bias))


@pytest.mark.parametrize("arch", KNOWN_GPUS)
def test_decode(arch, needs_nvrtc):
    for index, format in enumerate(FORMATS):
        depth = (8192, 576, 14336)[(index + arch) % 3]
        (launch,) = launches_of(
            arch,
            decode,
            Problem(format, (1, 16, 32)[(index // 2 + index) % 3], 8192, depth, HALVES[(index + arch // 2) % 2]),
        )
        assert_loadable_on(arch, launch)


@pytest.mark.parametrize("seed", range(6))
def test_hopper_kernel(seed, needs_nvrtc):
    problem = random_problem(seed, (17, 128, 190, 512), HALVES, (128, 2880, 14336), (64, 4096, 12288))
    (launch,) = launches_of(90, hopper, problem)
    assert_loadable_on(90, launch)


@pytest.mark.parametrize("arch", KNOWN_GPUS)
@pytest.mark.parametrize(
    "problem",
    [
        Problem("int4", 128, 8192, 8192),
        Problem("float8_e4m3fn", 128, 4096, 4096),
        Problem("int8", 256, 4096, 4096),
        Problem("int2", 64, 576, 576, torch.float16),
        Problem("int8", 64, 1000, 1000, torch.float32),
        Problem("float8_e5m2", 4096, 3072, 3072, torch.float16),
    ],
    ids=str,
)
def test_triton_kernels(arch, problem):
    launches = launches_of(arch, kernel_path.prepare_linear, problem, False)
    assert launches
    for launch in launches:
        assert_fit_for(arch, launch, tensor_cores="matmul" in launch.kernel.__name__)


@pytest.mark.parametrize("arch", KNOWN_GPUS)
def test_float8_activations(arch):
    launches = launches_of(arch, kernel_path.prepare_linear, Problem("int4", 4096, 3072, 3072), True)
    assert len(launches) == (3 if arch >= tiling.OLDEST_FLOAT8_ARCH else 1)
    for launch in launches:
        assert_fit_for(arch, launch, tensor_cores="matmul" in launch.kernel.__name__)


def test_row_counts_share_a_few_variants(needs_nvrtc):
    images = set()
    for rows in (1, 2, 7, 8, 9, 16):
        images |= {launch.compile(90).image for launch in launches_of(90, decode, Problem("int4", rows, 512, 512))}
    for rows in (65, 96, 127, 128, 300, 5000):
        launches = launches_of(90, kernel_path.prepare_linear, Problem("int4", rows, 512, 512), False)
        images |= {launch.compile(90).image for launch in launches}
    assert len(images) == 4
