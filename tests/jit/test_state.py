"""The kernels of one source share its variables, or the user is told."""

import importlib.util

import pytest
import torch

from ninjaless import jit

pytestmark = pytest.mark.filterwarnings("error:.*(compiled apart|has the variables)")

SOURCE = """
__device__ float gain;
__constant__ float table[2] = {1, 2};
const __device__ float fixed[2] = {3, 4};

__global__ void set_gain(float value) { gain = value; }
__global__ void apply(float* x) { x[threadIdx.x] *= gain; }
__global__ void locate(long long* where) { where[0] = (long long)table, where[1] = (long long)fixed; }

#define KERNEL(name) __global__ void name(long long* where) { where[0] = (long long)table, where[1] = gain; }
KERNEL(generated)
namespace { __global__ void hidden(float* x) { *x = gain; } }

template <class T> __global__ void fetch(T* x) { *x = gain; }
template __global__ void fetch<int>(int*);
"""
MISLEADING = "#if 0\n__global__ void absent() {}\n#endif\n"  # has each kernel described by a compile of its own
SLANG = """
void setGain(float value) { __requirePrelude("__device__ float gain;"); __intrinsic_asm "gain = $0"; }
float getGain() { __requirePrelude("__device__ float gain;"); __intrinsic_asm "(gain)"; }
[AutoPyBindCUDA] [CUDAKernel] void set_gain(float value) { setGain(value); }
[AutoPyBindCUDA] [CUDAKernel] void apply(TensorView<float> x) { x[cudaThreadIdx().x] *= getGain(); }
"""


@pytest.fixture(params=["", MISLEADING], ids=["plain", "misleading"])
def module(request):
    return jit.cuda(SOURCE + request.param)


@pytest.fixture
def slang_module(tmp_path):
    if not importlib.util.find_spec("slangtorch"):
        pytest.skip("needs the `slang` extra")
    (tmp_path / "gain.slang").write_text(SLANG)
    return jit.slang(tmp_path / "gain.slang")


def test_kernels_come_from_one_image(module):
    assert len({module[name].image() for name in ("set_gain", "apply", "generated", "hidden", "fetch<int>")}) == 1


def test_slangs_kernels_come_from_one_image(slang_module):
    assert slang_module.set_gain.image() == slang_module.apply.image()
    assert slang_module.apply.variables() == ["gain"]


def test_a_template_that_is_compiled_apart_warns():
    with pytest.warns(UserWarning, match=r"own copy of gain, table\..*template __global__ void fetch<float>") as caught:
        jit.cuda(SOURCE)["fetch<float>"]
    assert caught[0].filename == __file__


def test_constants_and_strings_are_no_state():
    module = jit.cuda("""
        constexpr int count = 2;
        const __device__ float fixed[count] = {3, 4};
        template <class T> __global__ void show(T* x, int i) { __shared__ T y; printf("%f", y = sinf(fixed[i])); }
    """)
    module["show<float>"].as_op()


def test_an_op_warns_of_state_that_torch_cannot_see():
    with pytest.warns(UserWarning, match=r"has the variables gain, table\. torch.compile") as caught:
        jit.cuda(SOURCE).set_gain.as_op()
    assert caught[0].filename == __file__


@pytest.mark.gpu
def test_kernels_share_variables(module):
    x, whole, places = torch.ones(4, device="cuda"), torch.zeros(1).int().cuda(), torch.zeros(2, 2).long().cuda()
    module.set_gain[1, 1](3.0)
    module.apply[1, 4](x)
    assert x.tolist() == [3] * 4
    module.hidden[1, 1](x.zero_())
    module["fetch<int>"][1, 1](whole)
    module.locate[1, 1](places[0])
    module.generated[1, 1](places[1])
    assert (x[0].item(), whole.item(), places[1].tolist()) == (3, 3, [places[0, 0].item(), 3])


@pytest.mark.gpu
def test_slangs_kernels_share_variables(slang_module):
    slang_module.set_gain[1, 1](3.0)
    slang_module.apply[1, 4](x := torch.ones(4, device="cuda"))
    assert x.tolist() == [3] * 4
