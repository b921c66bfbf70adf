"""The portable kernels' logic, on the CPU. The interpreter's bfloat16 is wrong, so that is left to the GPU."""

import pytest
import torch

import ninjaless
from ninjaless.attention.backends.flash.portable import Portable
from tests.attention.problems import KINDS, Problem, idle_rows_problem
from tests.compiling import planned_launches

pytestmark = [
    pytest.mark.interpreted,
    pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning"),
]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", KINDS)
def test_matches_the_dense_reference(kind, seed):
    with ninjaless.force_path("triton"):
        kind(seed, torch.float16, tokens=80).check()


@pytest.mark.parametrize(
    ("lengths", "kernel", "stride", "causal"),
    [((700,), (520,), (1,), (True,)), ((26, 40), (16, 32), (8, 16), (False, False))],
)
def test_large_windows_whose_inner_boxes_need_no_mask(lengths, kernel, stride, causal):
    window = {"kernel_size": kernel, "stride": stride, "dilation": (1,) * len(kernel), "is_causal": causal}
    tensors = dict(zip("qkv", torch.randn(3, 1, *lengths, 1, 16).half(), strict=True))
    problem = Problem("neighborhood_attention", tensors, window)
    (launch,) = planned_launches(80, problem.ours, tensors)
    assert launch.arguments[0].pattern.ever_whole.value
    with ninjaless.force_path("triton"):
        problem.check()


@pytest.mark.parametrize(("kind", "seed"), [(KINDS[0], 3), (KINDS[0], 7), (KINDS[1], 2), (KINDS[2], 1)])
def test_wide_values_go_in_slices(kind, seed, monkeypatch):
    monkeypatch.setattr(Portable, "widest_value", lambda *_: 16)
    with ninjaless.force_path("triton"):
        kind(seed, torch.float32, tokens=40, dims=(40,)).check()


@pytest.mark.parametrize("splits", [1, 5])
def test_idle_rows_and_blocks_that_sum_the_bias_gradient_over_samples(splits, monkeypatch):
    monkeypatch.setattr("ninjaless.attention.backends.flash.reductions._split_count", lambda *_: splits)
    problem = idle_rows_problem(torch.float16, dim=40 if splits == 1 else 72)
    (launch,) = planned_launches(80, problem.ours, problem.tensors)
    assert launch.arguments[0].pattern.axes.t.own.extent.value == 5
    with ninjaless.force_path("triton"):
        problem.check()
