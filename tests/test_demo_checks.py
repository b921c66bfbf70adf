"""The checks that `ninjaless demo` makes on a user's card."""

import pytest
import torch

from ninjaless.demo import checks
from tests.compiling import planned_launches
from tests.processes import run_python
from tests.safety.every_kernel import KERNELS


def test_they_plan_every_attention_and_quantized_kernel():
    """Building a sparse map needs its results, so only a GPU shows those kernels."""
    pytest.importorskip("triton.experimental.gluon")
    reached = set()
    for check in (each for each in checks.checks() if "convolution" not in each.name):
        arch = 90 if "hopper" in check.path else 89
        inputs = [torch.empty(tuple(shape), dtype=torch.bfloat16) for shape in check.shapes]
        for launch in planned_launches(arch, checks.results, check, inputs, path=check.path):
            reached.add(launch.kernel.source.stem if hasattr(launch.kernel, "source") else launch.kernel.__name__)
    assert reached == {*KERNELS["attention"].split(), *KERNELS["quant"].split()}


@pytest.mark.parametrize("fault", [1.05, torch.nan])
def test_a_wrong_gradient_is_a_miss(fault):
    def doubled(x):
        if x.dtype != torch.float64 and x.requires_grad:
            x.register_hook(lambda grad: grad * fault)
        return checks.attention.dense_attention(x, x, x)

    right, wrong = (
        checks.verdict(checks.Check("", "torch", function, [(1, 9, 1, 8)]), torch.device("cpu"), torch.bfloat16)
        for function in (lambda x: checks.attention.dense_attention(x, x, x), doubled)
    )
    assert right.error < right.tolerance
    assert not wrong.error <= wrong.tolerance


def test_the_cpu_takes_none_of_their_paths():
    assert {checks.verdict(each, torch.device("cpu"), torch.float32) for each in checks.checks()} == {None}


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(("arch", "fewest"), [("", 30), (89, 25), (86, 25), (80, 25), (75, 7)])
def test_they_pass_on_each_card(arch, fewest):
    code = """
        import torch
        from ninjaless.demo import checks, ops
        device = torch.device("cuda", 0)
        verdicts = [checks.verdict(each, device, ops.dtype_for(device)) for each in checks.checks()]
        wrong = [each for each in verdicts if each and not each.error <= each.tolerance]
        assert not wrong, wrong
        print(sum(map(bool, verdicts)))
    """
    assert int(run_python(code, NINJALESS_AS_ARCH=arch)) >= fewest
