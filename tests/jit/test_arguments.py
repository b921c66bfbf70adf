"""Numbers that are not Python's, and tensors whose memory is not what it seems."""

import importlib.util

import numpy
import pytest
import torch

from ninjaless import jit
from ninjaless.jit import kernel as kernels
from ninjaless.runtime.nvidia.cubin import Shape
from tests.jit.test_slang import KERNELS
from tests.processes import run_python

SOURCE = """
__global__ void add(const float* x, float* y, float a, int n, bool is_on) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n && is_on) y[i] += a * x[i];
}
__global__ void anything(void* x, float3 point) {}
"""


@pytest.fixture
def module():
    return jit.cuda(SOURCE)


@pytest.fixture
def slang_module():
    if not importlib.util.find_spec("slangtorch"):
        pytest.skip("needs the `slang` extra")
    return jit.slang(KERNELS)


@pytest.fixture
def launches(monkeypatch):
    """The shape and the leaves of each launch, which does not happen."""
    made = []
    monkeypatch.setattr(kernels.Kernel, "run", lambda _, shape, leaves: made.append((shape, leaves)))
    return made


def negated(device):
    """[-2.], in memory that holds 2."""
    return torch.tensor([1 + 2j], device=device).conj().imag


def zero_tensor(device):
    return torch._efficientzerotensor(1, device=device)


def misaligned(device):
    if device == "cpu":
        return torch.from_dlpack(torch.frombuffer(bytearray(8), dtype=torch.float32, offset=2, count=1))
    memory = torch.zeros(2, device=device)
    interface = {**memory[:1].__cuda_array_interface__, "data": (memory.data_ptr() + 2, False)}
    return torch.from_dlpack(torch.as_tensor(type("Odd", (), {"__cuda_array_interface__": interface, "of": memory})()))


def freed(device):
    tensor = torch.zeros(2, device=device)[1:]
    tensor.untyped_storage().resize_(0)
    return tensor


UNUSABLE = [
    (negated, r"is a lazily negated view.*resolve_neg"),
    (zero_tensor, r"is a ZeroTensor.*clone"),
    (misaligned, r"is at 0x\w+, but must be aligned to 4 bytes"),
    (freed, "is a Tensor with no memory of its own"),
]


@pytest.mark.parametrize("number", [numpy.array, torch.tensor, lambda value: numpy.array(value)[()]])
def test_numpys_and_torchs_numbers_are_pythons(module, launches, number):
    module.add[number(2), (number(4), 1), number(8)](None, None, number(0.5), number(3), number(True))
    module.add.over(number(5), number(4), number(8))(None, None, 0.5, 3, True)
    assert repr(launches) == repr([(Shape((2, 1, 1), (4, 1, 1), 8), [None, None, 0.5, 3, True])] * 2)


@pytest.mark.parametrize("array", [numpy.array, torch.tensor])
def test_arrays_are_sequences(module, launches, array):
    module.anything.over(array([17, 1]))(None, array([1.0, 2.0, 3.0]))
    assert launches == [(Shape((2, 1, 1), (16, 16, 1), 0), [None, 1, 2, 3])]


def test_a_narrow_integer_does_not_wrap_and_a_tensor_is_read_at_every_launch(module, launches):
    module.anything.over(numpy.uint8(250), 100)(None, (0, 0, 0))
    blocks = torch.tensor(3)
    for _ in range(2):
        module.anything[blocks.add_(1), 1](None, (0, 0, 0))
    assert [shape.grid[0] for shape, _ in launches] == [3, 4, 5]


@pytest.mark.parametrize(
    ("extents", "message"), [((-5,), "threads is -5"), (("9",), "threads is '9'"), ((4, 0), "block is 0")]
)
def test_thread_counts_are_checked(module, extents, message):
    with pytest.raises(ValueError, match=message):
        module.add.over(*extents)


@pytest.mark.parametrize(("make", "message"), UNUSABLE)
def test_a_pointer_needs_ordinary_memory(module, device, make, message):
    x = torch.zeros(1, device=device)
    if device == "cuda":
        module.add[1, 1](x, x, 1.0, 1, True)  # from here on the quick checks come first
    with pytest.raises(ValueError, match=f"y {message}"):
        module.add[1, 1](x, make(device), 1.0, 1, True)


@pytest.mark.parametrize(("make", "message"), UNUSABLE)
def test_so_does_a_view(slang_module, device, make, message):
    with pytest.raises(ValueError, match=f"input {message}"):
        slang_module.square[1, 1](make(device), 1.0, torch.zeros(1, device=device))


def test_conjugates_and_wrappers_are_refused(module, device):
    x = torch.zeros(2, 1, device=device)
    with pytest.raises(ValueError, match=r"x is a lazily conjugated view.*resolve_conj"):
        module.anything[1, 1](x.cfloat().conj(), (0, 0, 0))
    for transform in (torch.vmap, torch.func.functionalize, torch.func.grad):
        with pytest.raises(ValueError, match="y is a Tensor with no memory of its own"):
            transform(lambda y: module.add[1, 1](x, y, 1.0, 1, True))(x)


def test_a_const_pointer_gets_the_values(module):
    (_, pointer), *_ = module.add.leaves
    copies = [pointer.materialized(make("cpu")) for make in (negated, zero_tensor)]
    assert [copy.numpy().tolist() for copy in copies] == [[-2], [0]]


@pytest.mark.gpu
@pytest.mark.parametrize(("make", "expected"), [(negated, -5), (zero_tensor, 1)])
def test_the_kernel_reads_those_values(module, make, expected):
    for add in (module.add, module.add, module.add.as_op()):
        y = torch.ones(1, device="cuda")
        add[1, 1](make("cuda"), y, torch.tensor(3.0, device="cuda"), numpy.int8(1), numpy.True_)
        add[1, 1](make("cuda"), y, 0.0, 1, True)
        assert y.item() == expected


@pytest.mark.gpu
def test_autograd_takes_negated_zero_and_batched_tensors(slang_module):
    op, z = slang_module.square.autograd("output"), torch.randn(5, dtype=torch.complex64, device="cuda")
    x = z.conj().imag.requires_grad_()
    out = op.over(5)(x, 3.0, torch.empty(5, device="cuda"))
    assert torch.autograd.grad(out.sgn().sum(), x, retain_graph=True)[0].tolist() == [0] * 5
    (jacobian,) = torch.autograd.grad(out, x, torch.eye(5, device="cuda"), is_grads_batched=True)
    torch.testing.assert_close(jacobian, torch.diag(-6 * z.imag))


@pytest.mark.gpu
def test_torchs_assert_is_not_blamed_on_the_next_kernel():
    code = f"""
        import contextlib, torch
        from ninjaless import jit
        module, x = jit.cuda({SOURCE!r}), torch.zeros(4, device="cuda")
        module.add[1, 4](x, x, 1.0, 4, True)
        with contextlib.suppress(RuntimeError):
            x[torch.tensor([9], device="cuda")].cpu()
        for launch in (lambda: module.add[1, 4](x, x, 1.0, 4, True), lambda: module.anything[1, 1](x, (0, 0, 0))):
            try:
                launch()
            except RuntimeError as error:
                print(error)
    """
    assert [line[:17] for line in run_python(code).splitlines()[-2:]] == ["An earlier kernel"] * 2
