import ctypes
import re
import sys

import numpy
import pytest
import torch

from ninjaless import jit
from ninjaless.runtime.nvidia import nvrtc
from tests.jit.layouts import ARCHES, assert_layout_is_the_cubins
from tests.processes import ROOT, run_python

SOURCE = """
#include <cstdint>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

struct Pair { short first; double second; };
enum class Mode : uint8_t { off, on };
typedef float real;

extern "C" __global__ void saxpy(const real* __restrict__ x, real* y, real a, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}
namespace outer { namespace inner {
__global__ void __launch_bounds__(32) echo(
    double* out, bool flag, int8_t tiny, __half half, __nv_bfloat16 brain, __nv_fp8_e4m3 eight, uint64_t big,
    float4 vector, Pair pair, Mode mode, const void* anything, const float2* pairs
) {
    double values[] = {double(flag), double(tiny), float(half), float(brain), float(eight), double(big >> 60), vector.w,
                       pair.first + pair.second, double(mode), double(anything == nullptr), pairs[1].y};
    for (int i = 0; i < 11; i++) out[i] = values[i];
}
} }
template <class T, int N> __global__ void fill(T* out, T value) { out[threadIdx.x] = value * T(N); }
__global__ void reverse(int* values, int n) {
    extern __shared__ int staged[];
    for (int i = threadIdx.x; i < n; i += blockDim.x) staged[n - 1 - i] = values[i];
    __syncthreads();
    for (int i = threadIdx.x; i < n; i += blockDim.x) values[i] = staged[i];
}
#if 0
__global__ void absent(float* x) {}
#endif
#define KERNEL(name) __global__ void name(float* x) { *x = 7; }
KERNEL(generated)
"""
LIBRARIES = """
#include <algorithm>
#include <cfloat>
#include <climits>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <limits>
#include <type_traits>
#include <cooperative_groups.h>
#include <cub/cub.cuh>
#include <cuda.h>
#include <cuda_runtime.h>
#include <mma.h>

__global__ void sum_of_product(const half* a, const half* b, float* out) {
    using namespace nvcuda;
    static_assert(std::is_same_v<std::uint8_t, unsigned char> && INT_MAX == std::numeric_limits<int32_t>::max());
    __shared__ float product[256];
    wmma::fragment<wmma::matrix_a, 16, 16, 16, half, wmma::row_major> left;
    wmma::fragment<wmma::matrix_b, 16, 16, 16, half, wmma::row_major> right;
    wmma::fragment<wmma::accumulator, 16, 16, 16, float> result;
    wmma::load_matrix_sync(left, a, 16);
    wmma::load_matrix_sync(right, b, 16);
    wmma::fill_fragment(result, 0);
    wmma::mma_sync(result, left, right, result);
    if (threadIdx.x < 32) wmma::store_matrix_sync(product, result, 16, wmma::mem_row_major);
    cooperative_groups::this_thread_block().sync();
    __shared__ cub::BlockReduce<float, 256>::TempStorage storage;
    float sum = cub::BlockReduce<float, 256>(storage).Sum(std::min(std::fabs(product[threadIdx.x]), FLT_MAX));
    if (threadIdx.x == 0) *out = sum;
}
"""
EXTENSION = """#include <torch/extension.h>

template <class T> __global__ void square(const T* x, T* y, int n) {}

torch::Tensor square_forward(torch::Tensor x) {
    auto y = torch::empty_like(x);
    AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), "square", [&] {
        square<scalar_t><<<blocks, 256, 0, stream>>>(
            x.data_ptr<scalar_t>(), y.data_ptr<scalar_t>(), x.numel());
    });
    return y;
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("square", &square_forward); }
"""


class Pair(ctypes.Structure):
    _fields_ = (("first", ctypes.c_short), ("second", ctypes.c_double))


@pytest.fixture
def module():
    return jit.cuda(SOURCE)


@pytest.fixture
def libraries():
    if not any((path / "cub").is_dir() for path in nvrtc.toolkit().include_paths):
        pytest.skip("needs the nvidia-cuda-cccl wheel")
    return jit.cuda(LIBRARIES)


@pytest.mark.parametrize("arch", ARCHES)
def test_layouts_are_the_cubins_own(arch):
    module = jit.cuda(SOURCE.replace("#if 0", "#if 1"), arch=arch)
    for kernel in (module.saxpy, module.echo, module["fill<__half, 3>"]):
        assert_layout_is_the_cubins(kernel)


def test_finds_kernels_however_they_are_declared(module):
    assert module.echo is module["outer::inner::echo"]
    assert repr(module.saxpy) == "<kernel saxpy(x, y, a, n)>"
    assert repr(module.generated) == "<kernel generated(argument_0)>"
    with pytest.raises(AttributeError, match=r'fill is a template; .* module\["fill<float>"\]'):
        _ = module.fill
    with pytest.raises(AttributeError, match="'saxpi' is no kernel; the source has: saxpy"):
        _ = module.saxpi


def test_libraries_compile(libraries):
    assert_layout_is_the_cubins(libraries.sum_of_product)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: (x, x, 2.0), r"saxpy takes \(x, y, a, n\), but was given 3"),
        (lambda x: (x.double(), x, 2.0, 4), "x is torch.float64, but the kernel takes torch.float32"),
        (lambda x: (x, x[::2], 2.0, 4), r"y has strides \(2,\)"),
        (lambda x: ([1.0], x, 2.0, 4), "give a dense tensor"),
        (lambda x: (x, x, "2", 4), "a is '2', but the kernel takes float32"),
        (lambda x: (x, x, x, 4), r"a is .* of shape \[4\].* takes one number"),
        (lambda x: (x, x, 1e39, 4), "a is 1e.39, outside float32's range"),
        (lambda x: (x, x, 2.0, 4.0), "n is 4.0, but the kernel takes int32"),
        (lambda x: (x, x, 2.0, 2**31), "n is 2147483648, outside int32's range"),
    ],
)
def test_arguments_are_checked(module, device, change, message):
    x = torch.zeros(4, device=device)
    if device == "cuda":
        module.saxpy[1, 4](x, x, 2.0, 4)  # from here on the quick checks come first
    with pytest.raises(TypeError, match=message):
        module.saxpy[1, 4](*change(x))


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        (4, "is no launch"),
        ((1, 2048), "block is"),
        ((1, (32, 33)), "1056 threads"),
        ((1.5, 1), "grid is"),
        ((1, 1, -1), "shared"),
    ],
)
def test_launch_shapes_are_checked(module, shape, message):
    with pytest.raises(ValueError, match=message):
        module.saxpy[shape]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_launching_with_no_gpu_says_so(module):
    with pytest.raises(RuntimeError, match="launching it needs an NVIDIA GPU"):
        module.saxpy[1, 4](torch.zeros(4), torch.zeros(4), 2.0, 4)


def test_an_error_is_the_users_file_line_and_message(tmp_path):
    (tmp_path / "part.cuh").write_text("\n\n__device__ int f() { return nope; } // \x1b[2J\n")
    (tmp_path / "main.cu").write_text('#include "part.cuh"\n__global__ void k(float* x) {}\n')
    with pytest.raises(jit.CompileError) as caught:
        jit.cuda(tmp_path / "main.cu")
    first, quoted, caret = str(caught.value).splitlines()
    assert first == f'{(tmp_path / "part.cuh").as_posix()}(3): error: identifier "nope" is undefined'
    assert ("return nope" in quoted, "\x1b" in quoted, caret.strip()) == (True, False, "^")
    assert caught.value.__suppress_context__


def test_an_extension_is_told_what_to_move():
    with pytest.raises(jit.CompileError) as caught:
        jit.cuda(EXTENSION)
    steps = dict(re.findall(r"<source>\((\d+)\): (.*)", str(caught.value)))
    assert list(steps) == ["1", "5", "7", "8", "13"]
    assert steps["8"] == 'launch from Python: module["square<scalar_t>"][blocks, 256, 0](x, y, x.numel())'


def test_a_missing_header_names_its_wheel():
    with pytest.raises(jit.CompileError, match=r'pip install "nvidia-cuda-cccl.*==\d+\.\d+\.\*"'):
        jit.cuda("#include <cub/not_there.cuh>\n")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arch": "90"}, "arch is '90'"),
        ({"defines": {"a b": 1}}, "C identifier"),
        ({"include_paths": "x"}, "give a list"),
    ],
)
def test_options_are_checked(options, message):
    with pytest.raises(ValueError, match=message):
        jit.cuda(SOURCE, **options)


@pytest.mark.gpu
def test_every_kind_of_argument_arrives(module):
    out, pairs = torch.empty(11, dtype=torch.float64, device="cuda"), torch.arange(4.0, device="cuda")
    numbers = True, numpy.int64(-5), 1.5, 2.5, 0.75, 2**63, (0, 0, 0, 9), Pair(3, 0.25), 1
    module.echo[1, 1](out, *numbers, pairs=pairs, anything=None)
    assert out.tolist() == [1, -5, 1.5, 2.5, 0.75, 8, 9, 3.25, 1, 1, 3]


@pytest.mark.gpu
def test_launches(module):
    x, y = torch.ones(2, 1000, device="cuda")
    for launch in (module.saxpy[4, 256], module.saxpy[[4], (256, 1)], module.saxpy.over(1000), module.saxpy[0, 256]):
        launch(x, y, 2.0, 1000)
    assert y.unique().tolist() == [7]
    module["fill<float, 3>"][1, 1000](y, 2)
    assert y.unique().tolist() == [6]
    with pytest.raises(ValueError, match=r"x is on cpu; move it with .to\('cuda:0'\)"):
        module.saxpy[4, 256](x.cpu(), y, 2.0, 1000)


@pytest.mark.gpu
def test_dynamic_shared_memory_past_48_kb(module):
    values = torch.arange(20_000, dtype=torch.int32, device="cuda")
    module.reverse[1, 256, values.nbytes](values, len(values))
    assert values.tolist() == list(reversed(range(20_000)))
    with pytest.raises(ValueError, match="this GPU gives a block at most"):
        module.reverse[1, 256, 2**20](values, len(values))


@pytest.mark.gpu
def test_libraries_run(libraries):
    (a, b), out = torch.randn(2, 16, 16, dtype=torch.float16, device="cuda"), torch.empty((), device="cuda")
    libraries.sum_of_product[1, 256](a, b, out)
    torch.testing.assert_close(out, (a.float() @ b.float()).abs().sum())


@pytest.mark.gpu
def test_as_an_op_it_compiles_and_replays(module):
    saxpy = module.saxpy.as_op()

    def program(x):
        y = x.sin()
        saxpy.over(len(x))(x, y, 2.0, len(x))
        return y + 1

    compiled = torch.compile(program, fullgraph=True, dynamic=True, backend="aot_eager")
    for x in (torch.randn(length, device="cuda") for length in (100, 700)):
        torch.testing.assert_close(compiled(x), x.sin() + 2 * x + 1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = program(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(replayed, x.sin() + 2 * x + 1)


def test_as_an_op_it_declares_what_it_writes(module):
    saxpy, x = module.saxpy.as_op("tests::saxpy"), torch.empty(300, device="meta")
    assert [a.is_write for a in torch.ops.tests.saxpy.default._schema.arguments[3:]] == [False, True, False, False]
    torch.compile(lambda x, y: saxpy.over(len(x))(x, y, 2.0, len(x)), fullgraph=True, backend="aot_eager")(x, x + 1)


@pytest.mark.gpu
def test_the_example_matches_pytorch():
    code = f"import runpy; runpy.run_path({str(ROOT / 'examples' / 'rms_norm.py')!r}, run_name='__main__')"
    assert run_python(code, PATH="" if sys.platform == "linux" else None).count("matches PyTorch") == 3
