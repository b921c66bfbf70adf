"""The judge of accuracy refuses small faults, and accepts PyTorch's own kernels."""

import pytest
import torch

from tests.accuracy import overall_error, rounding_noise
from tests.attention import problems as attention
from tests.attention import reference
from tests.quant import problems as quant
from tests.sparse import problems as voxels

HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
SEEDS = range(6)


def scaled(tensor, factor):
    return (tensor.float() * factor).to(tensor.dtype)


def by_two_last_places(tensor):
    return scaled(tensor, 1 + 1.3 * torch.finfo(tensor.dtype).eps)


def one_row_scaled(out):
    rows = out.flatten(0, -2)
    is_largest = torch.arange(len(rows)) == rows.float().norm(dim=1).argmax()
    return scaled(rows, 1 + 4 * torch.finfo(out.dtype).eps * is_largest[:, None]).view_as(out)


ATTENTION_FAULTS = {
    "out is 1% off in bfloat16 and 0.1% in float16": lambda out, lse: (by_two_last_places(out), lse),
    "one row is off": lambda out, lse: (one_row_scaled(out), lse),
    "only the gradients are off": lambda out, lse: (out.detach() + by_two_last_places(out - out.detach()), lse),
    "lse is rounded to half": lambda out, lse: (out, lse + (lse.to(out.dtype) - lse).detach()),
    "lse is shifted": lambda out, lse: (out, lse + 2e-4),
}


def neighborhood_problems(dtype):
    return [attention.neighborhood_problem(seed, dtype, tokens=150, dims=(32, 64)) for seed in SEEDS]


@HALVES
@pytest.mark.parametrize("fault", ATTENTION_FAULTS)
def test_a_fault_in_attention_is_caught(fault, dtype, monkeypatch):
    honest = attention.OURS["neighborhood_attention"]
    monkeypatch.setitem(attention.OURS, "neighborhood_attention", lambda **k: ATTENTION_FAULTS[fault](*honest(**k)))
    for problem in neighborhood_problems(dtype):
        with pytest.raises(AssertionError, match="allowed"):
            problem.check(gradients="gradients" in fault)


@HALVES
def test_pytorchs_fused_attention_passes(dtype):
    for problem in neighborhood_problems(dtype):
        problem.ours = problem.fused
        problem.check(gradients=False)


def test_float32_attention_through_one_tf32_product_is_caught():
    def in_tf32(q, *rest):
        return reference.attention((q.view(torch.int32) + 0x1000 & ~0x1FFF).view(q.dtype), *rest)

    for problem in neighborhood_problems(torch.float32):
        problem.ours = lambda given, p=problem: reference.neighborhood_attention(
            **given, **p.settings, attention=in_tf32
        )
        with pytest.raises(AssertionError, match="allowed"):
            problem.check(gradients=False)


@HALVES
@pytest.mark.parametrize("seed", SEEDS)
def test_a_fault_in_a_quantized_layer_is_caught(seed, dtype):
    problem = quant.random_problem(seed, (8, 64), (dtype,), channels=(100, 264))
    layer = quant.layer_of(problem)
    layer.register_forward_hook(lambda layer, inputs, out: by_two_last_places(out))
    with pytest.raises(AssertionError, match="allowed"):
        quant.assert_right(layer, torch.randn(problem.rows, problem.depth).to(dtype))


@HALVES
@pytest.mark.parametrize("seed", range(4))
def test_a_fault_in_a_sparse_layer_is_caught(seed, dtype):
    def spoil(layer, inputs, out):
        return out.with_features(by_two_last_places(out.features))

    with torch.nn.modules.module.register_module_forward_hook(spoil), pytest.raises(AssertionError, match="allowed"):
        voxels.Problem.random(seed, (8, 20))._replace(density=0.2).check(dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_one_rounding_is_one_rounding(dtype):
    exact = torch.randn(1000, 64, dtype=torch.float64)
    expected = overall_error(exact + rounding_noise(exact, dtype), exact)
    assert overall_error(exact.to(dtype), exact) == pytest.approx(expected, rel=0.02)
