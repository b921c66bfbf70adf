"""Hopper's backward pass of five products, whose query gradient is summed in integers."""

import functools

import pytest
import torch

import ninjaless
from ninjaless.attention import dense, dense_attention, neighborhood_attention, sliding_tile_attention
from ninjaless.attention.backends.flash import hopper as backend
from ninjaless.attention.backends.flash import one_pass
from ninjaless.attention.backends.flash.plans import Job
from ninjaless.runtime.device import gpu_of, rehearse
from tests.attention import blocks, problems, sequences

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]
HALVES = torch.bfloat16, torch.float16


@pytest.fixture(autouse=True)
def at_any_length(monkeypatch):
    monkeypatch.setattr(one_pass, "FEWEST_KEYS", 0)
    monkeypatch.setattr(one_pass, "FEWEST_KEYS_IN_FLOATS", 0)
    monkeypatch.setitem(backend._CONFIGS, Job.KEY_GRADIENTS, backend._CONFIGS[Job.ALL_GRADIENTS])
    with ninjaless.force_path("hopper"):
        yield


def check(problem):
    with torch.autograd.set_multithreading_enabled(False), rehearse(gpu_of(torch.device("cuda", 0))) as launches:
        problem.results(problem.ours)
    assert "all_gradients" in [launch.kernel.__name__ for launch in launches]
    problem.check()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", [*problems.FUSED, *sequences.KINDS[2:]])
def test_local_patterns(kind, seed):
    problem = kind(seed + 10, HALVES[seed % 2], "cuda", tokens=600, dims=[128], for_hopper=True)
    for name in ("additional_keys", "additional_values", "additional_lengths"):
        problem.tensors.pop(name, None), problem.settings.pop(name, None)
    check(problem)


@pytest.mark.parametrize("seed", [seed for seed in range(30, 48) if seed % 6 < 4])
def test_dense_patterns(seed):
    problem = sequences.dense_problem(seed, HALVES[seed % 5 % 2], "cuda", tokens=900, dims=[128], for_hopper=True)
    problem.settings["options"] = problem.settings["options"]._replace(
        softcap=None, dropout=0, deterministic=seed % 3 > 0
    )
    check(problem)


def test_heads_that_share_keys_may_see_different_ones():
    tensors = {name: torch.randn(1, 1 + (name == "q"), 256, 128, device="cuda").bfloat16() for name in "qkv"}
    tensors["v"][:, :, :128] *= 2.0**-20
    lists = torch.tensor([0, 1], device="cuda").view(1, 2, 1, 1).expand(1, 2, 2, 1)
    check(blocks.BlockProblem("block_sparse_attention", tensors, {"blocks": lists, "block_size": 128}))


def causal_problem(dtype=torch.bfloat16):
    tensors = {name: torch.randn(1, 2500, 2, 128, device="cuda", dtype=dtype) for name in "qkv"}
    settings = {"sequences": dense.Sequences(), "options": dense.Options(is_causal=True)}
    return sequences.DenseProblem("dense_attention", tensors, settings)


@pytest.mark.parametrize("name", "kv")
@pytest.mark.parametrize("factor", [2.0**6, 2.0**14, 2.0**40])
def test_an_outlier_costs_the_queries_before_it_no_precision(name, factor):
    problem = causal_problem()
    problem.tensors[name][:, -1] *= factor
    ours, exact, pytorch = (
        problem.results(function, dtype)["grad of q"][:, :-1]
        for function, dtype in ((problem.ours, None), (problem.dense, torch.float64), (problem.dense, None))
    )
    problems.assert_as_good_as_pytorch("grad of q", ours, exact, pytorch)


@pytest.mark.parametrize("factor", [0, 2.0**-100, 2.0**-40, 2.0**70])
def test_the_gradient_scales_with_the_outputs(factor):
    q, k, v = (each.requires_grad_() for each in causal_problem().tensors.values())
    out, out_grad = dense_attention(q, k, v), torch.randn_like(q)
    first, second = (torch.autograd.grad(out, (q, k), out_grad * each, retain_graph=True)[0] for each in (1, factor))
    expected = first.double() * factor
    assert (second.double() - expected).norm() <= 2**-8 * expected.norm()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 60000])
def test_a_gradient_that_overflows_is_not_hidden(value):
    """A loss scaler looks for it."""
    q, k, v = (each.requires_grad_() for each in causal_problem(torch.float16).tensors.values())
    out, out_grad = dense_attention(q, k, v, is_causal=True), torch.randn_like(q)
    out_grad[:, 1] = value * (v[:, 0] - v[:, 1]).sign()
    query_grad = torch.autograd.grad(out, (q, k), out_grad)[0]
    assert not query_grad[:, 1].isfinite().any()
    assert query_grad[:, 2:].isfinite().all()


@pytest.mark.parametrize(
    ("attend", "shape"),
    [
        (functools.partial(dense_attention, is_causal=True), (2, 6000, 8, 128)),
        (functools.partial(neighborhood_attention, kernel_size=(12, 15, 15)), (1, 16, 24, 40, 4, 128)),
        (functools.partial(sliding_tile_attention, window=3, canvas=(18, 32, 40), text_length=77), (1, 4, 23140, 128)),
    ],
)
def test_every_run_gives_the_same_bits(attend, shape):
    *inputs, out_grad = (torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in range(4))
    out = attend(*inputs)
    first, *others = (torch.autograd.grad(out, inputs, out_grad, retain_graph=True) for _ in range(10))
    torch.testing.assert_close(others, [first] * 9, rtol=0, atol=0)
