"""Every kernel, compiled for every architecture from the plan that a real call would make."""

import collections
import importlib
import pkgutil
import re

import pytest
import torch

pytest.importorskip("triton")

import triton

from ninjaless.attention import cuda_path, kernel_path, kernels, launches, strips
from ninjaless.attention.geometry import Axis, Neighborhood, SlidingTiles
from ninjaless.attention.problem import Inputs, Outcome
from ninjaless.runtime.device import KNOWN_GPUS, OLDEST_GLUON, triton_release
from tests.compiling import assert_fit_for, assert_loadable_on, planned_launches

HUNYUAN = SlidingTiles((30, 48, 80), (6, 8, 8), ((3, 3, 3), (5, 6, 1)), text_length=256)
IMAGE = Neighborhood((Axis(56, 7), Axis(56, 7)))
VIDEO = Neighborhood((Axis(30, 18, 16), Axis(48, 24, 8), Axis(80, 24, 8)))
EVERYTHING = Neighborhood((Axis(9, 4, 2, 2, causal=True), Axis(20, 5, 1, 3), Axis(33, 8, 3)))
SEQUENCE = Neighborhood((Axis(4096, 1024, causal=True),))

needs_gluon = pytest.mark.skipif(triton_release() < OLDEST_GLUON, reason="Gluon needs Triton 3.6")


def meta_inputs(pattern, dtype, dim, value_dim=None, bias=False, additional=False, batch=2):
    def empty(*shape):
        return torch.empty(shape, dtype=dtype, device="meta")

    value_dim = value_dim or dim
    tiled = isinstance(pattern, SlidingTiles)
    lengths = [pattern.video_length + 256] if tiled else [axis.length for axis in pattern.axes]
    return Inputs(
        *(empty(batch, *lengths, 2, width) for width in (dim, dim, value_dim)),
        empty(2, *(2 * axis.kernel - 1 for axis in pattern.axes)) if bias else None,
        *((empty(batch, 77, 2, dim), empty(batch, 77, 2, value_dim)) if additional else ()),
    )


def training_launches(path, arch, pattern, inputs):
    out = inputs.query.new_empty((*inputs.query.shape[:-1], inputs.value.shape[-1]))
    lse = out[..., 0].float()

    def step():
        kernel_path.prepare_forward(path, pattern, inputs, 0.1, out, lse)((*inputs, out, lse))
        grads = [None if tensor is None else torch.empty_like(tensor) for tensor in inputs]
        outcome = Outcome(out, lse, out, lse)
        kernel_path.prepare_backward(path, pattern, inputs, 0.1, outcome, grads)(inputs, outcome, grads)

    return planned_launches(arch, step)


PORTABLE = {
    "tiles": (HUNYUAN, torch.bfloat16, 128),
    "image": (IMAGE, torch.float16, 32),
    "widest": (SEQUENCE, torch.bfloat16, 256),
    "widest float32": (IMAGE, torch.float32, 256),
    "everything": (EVERYTHING, torch.float32, 12, 40, True, True),
}
HOPPER = {
    "tiles": (HUNYUAN, torch.bfloat16, 128),
    "video": (VIDEO, torch.float16, 64, 64, False, True),
    "sequence": (SEQUENCE, torch.bfloat16, 128),
}


# "everything" has every kernel. For the others' tiles, sm_89 is sm_86: the same memory and the same instructions.
@pytest.mark.parametrize(
    ("case", "arch"), [(case, arch) for case in PORTABLE for arch in KNOWN_GPUS if arch != 89 or case == "everything"]
)
def test_portable_kernels(case, arch):
    pattern, *tensors = PORTABLE[case]
    for launch in training_launches("triton", arch, pattern, meta_inputs(pattern, *tensors)):
        assert_fit_for(arch, launch)


@pytest.mark.parametrize("arch", KNOWN_GPUS)
@pytest.mark.parametrize(("dtype", "dim"), [(torch.bfloat16, 32), (torch.float32, 256)])
def test_unfused_kernels(dtype, dim, arch):
    rows, _, _, bias, _, _ = meta_inputs(IMAGE, dtype, dim, bias=True)
    scores = rows.new_empty((*rows.shape[:-1], 49))

    def step():
        launches.window_scores((rows, rows, bias, scores), IMAGE)
        launches.window_sums((scores, rows, rows), IMAGE, False)
        launches.window_sums((scores, rows, rows), IMAGE, True)

    for launch in planned_launches(arch, step):
        assert_fit_for(arch, launch)


@pytest.mark.parametrize("arch", KNOWN_GPUS)
@pytest.mark.parametrize(
    ("axis", "dim", "bias"), [(Axis(56, 3, dilation=2), 16, True), (Axis(56, 7), 32, True), (Axis(128, 7), 128, False)]
)
def test_small_window_kernel(axis, dim, bias, arch, needs_nvrtc):
    pattern = Neighborhood((axis, axis))
    inputs = meta_inputs(pattern, torch.bfloat16, dim, bias=bias)
    results = torch.empty_like(inputs.query), inputs.query[..., 0].float()
    if strips.strip_tiles(KNOWN_GPUS[arch], pattern, dim) is None:
        assert dim > 16
        assert not KNOWN_GPUS[arch].is_roomy
        pytest.skip("with little shared memory, the portable kernel takes this")
    (launch,) = planned_launches(
        arch, lambda: cuda_path.prepare_forward(pattern, inputs, 0.1, *results)((*inputs, *results))
    )
    assert_loadable_on(arch, launch)


@needs_gluon
@pytest.mark.parametrize("case", HOPPER)
def test_hopper_kernels(case):
    pattern, *tensors = HOPPER[case]
    for launch in training_launches("hopper", 90, pattern, meta_inputs(pattern, *tensors))[:3]:
        ptx = assert_fit_for(90, launch)
        assert "wgmma" in ptx
        assert "cp.async.bulk.tensor.5d" in ptx


def test_loads_are_vectors_only_where_rows_are_aligned():
    def uses_16_byte_copies(inputs):
        ptx = assert_fit_for(80, training_launches("triton", 80, IMAGE, inputs)[0])
        return bool(re.search(r"cp\.async\.cg\.shared\.global.*0x10|ld\.global\.v4\.b32", ptx))

    aligned = meta_inputs(IMAGE, torch.float16, 32)
    shifted = meta_inputs(IMAGE, torch.float16, 40).query[..., 1:33]
    assert uses_16_byte_copies(aligned)
    assert not uses_16_byte_copies(Inputs(shifted, shifted, shifted))


def test_new_sizes_compile_nothing():
    def cubin(batch, height, width):
        pattern = Neighborhood((Axis(height, 7), Axis(width, 7)))
        inputs = meta_inputs(pattern, torch.float16, 32, batch=batch)
        return training_launches("triton", 90, pattern, inputs)[0].compile(90)

    assert cubin(2, 56, 56) is cubin(1, 97, 131) is cubin(16, 640, 33)


@needs_gluon
def test_jit_functions_have_distinct_names():
    """Triton 3.3 tells functions apart by their bare names."""
    modules = [importlib.import_module(f"{kernels.__name__}.{m.name}") for m in pkgutil.iter_modules(kernels.__path__)]
    functions = {f.fn for module in modules for f in vars(module).values() if type(f) is triton.JITFunction}
    assert [name for name, count in collections.Counter(f.__name__ for f in functions).items() if count > 1] == []
