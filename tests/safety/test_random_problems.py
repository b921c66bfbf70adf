"""Over a thousand problems for each family, some with values that are zero, huge, infinite or NaN.

A variant fixes all that is compiled in, and its problems differ in sizes and values. Each is judged by the reference,
and then all run again from two threads with their own streams, and must give the same bits.
"""

import functools
import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ninjaless
from ninjaless import quant, sparse
from tests.attention import problems as attention
from tests.quant import problems as linear
from tests.sparse import problems as voxels

HALVES = (torch.bfloat16, torch.float16)
DTYPES = (*HALVES, torch.float32)


def magnitude(rng, dtype):
    return rng.choice([1, 1, 1, 0, 2.0**7 if dtype == torch.float16 else 2.0**50])


def spoiled(tensor, rng, values=(math.nan, math.inf, -math.inf)):
    """A copy with one element that is not finite, and that element's index."""
    index, copy = tuple(map(rng.randrange, tensor.shape)), tensor.detach().clone()
    copy[index] = rng.choice(values)
    return copy, index


def assert_spoils(result, clean, must, may):
    """`must` and `may` say where the result may not and need not be finite. What is finite has not changed."""
    is_spoiled = ~result.isfinite()
    assert not (must & ~is_spoiled).any()
    assert not (is_spoiled & ~may).any()
    assert torch.equal(result[~is_spoiled], clean[~is_spoiled])


def attention_problem(variant, rng, device):
    dtype, dims = DTYPES[variant % 3], (8, 32, 40, 64, 72, 128)
    template = [
        lambda: attention.neighborhood_problem(variant // 4, dtype, tokens=64, dims=dims),
        lambda: attention.sliding_tile_problem(variant, dtype, dims=dims),
        lambda: attention.small_window_problem(variant, HALVES[variant // 4 % 2], longest=8),
        lambda: attention.FUSED[variant // 4 % 2](variant // 4, HALVES[variant // 8 % 2], tokens=64, for_hopper=True),
    ][variant % 4]()
    settings, batch, dtype = dict(template.settings), rng.randint(1, 3), template.tensors["q"].dtype
    if "canvas" in settings:
        settings |= {"canvas": tuple(rng.randint(2, 9) for _ in range(3)), "text_length": rng.randint(0, 20)}
        axis, length = 2, math.prod(settings["canvas"]) + settings["text_length"] + rng.randint(0, 3)
    else:  # all long axes share their kernels
        axis, length = -3, settings["dilation"][-1] * max(33, 2 * settings["kernel_size"][-1]) + rng.randint(0, 20)
    tensors = {}
    for name, tensor in template.tensors.items():
        shape = list(tensor.shape if name == "bias" else (batch, *tensor.shape[1:]))
        shape[axis] = length if name in "qkv" else shape[axis]
        tensors[name] = torch.randn(shape, device=device).to(dtype)
    tensors["v"] *= magnitude(rng, dtype)
    problem = attention.Problem(template.op, tensors, settings)
    problem.check()

    def out(function, **changes):
        return attention.Problem(template.op, tensors | changes, settings).results(function, gradients=False)["out"]

    name = rng.choice("qkv")
    tensor, index = spoiled(tensors[name], rng, (math.nan, math.inf)[: 1 + (name == "v")])  # -inf is a fine score
    marks = {each: torch.zeros_like(given, dtype=torch.float64) for each, given in tensors.items()}
    if name == "q":
        must = torch.zeros_like(out(problem.ours), dtype=torch.bool)
        must[index[:-1]] = True
    else:
        marks["v"][index if name == "v" else index[:-1]] = 1
        must = out(problem.dense, **marks) > 0
    same_sample = torch.zeros_like(must)
    same_sample[index[0]] = True
    assert_spoils(out(problem.ours, **{name: tensor}), out(problem.ours), must, must if name == "q" else same_sample)
    return functools.partial(problem.results, problem.ours)


def linear_problem(variant, rng, device):
    fewest, most = ((1, 8), (9, 16), (33, 64), (65, 128), (129, 192), (2049, 2100))[variant // 6 % 6]
    problem = linear.random_problem(variant, (0,), (*HALVES, *DTYPES), channels=(7, 32, 100, 272, 1024))
    layer = linear.layer_of(problem, device)
    if rng.random() < 0.2:
        quant.dequantize(layer)
        layer.weight.data[:: rng.randint(1, 3)] = 0
        quant.quantize(layer, problem.format)
    x = torch.randn(rng.randint(fewest, most), problem.depth, device=device) * magnitude(rng, problem.dtype)
    x = x.to(problem.dtype)
    linear.assert_right(layer, x)

    tensor, (row, _) = spoiled(x, rng)
    its_row = (torch.arange(len(x), device=device) == row)[:, None]
    assert_spoils(layer(tensor), layer(x), its_row & linear.exact_weight(layer).any(1), its_row)
    return functools.partial(layer, x)


def sparse_problem(variant, rng, device):
    problem, dtype = voxels.Problem.random(variant, (3, 16, 24, 32, 64, 96, 130), longest=2), DTYPES[variant % 3]
    shape = tuple(least + rng.randint(0, 7) for least in problem.shape)
    problem = problem._replace(shape=shape, density=rng.choice([0.03, 0.2, 0.6]))
    layer, x = problem.check(dtype, device, min(magnitude(rng, dtype), 2**3 if dtype == torch.float16 else math.inf))

    if len(x.features):
        tainted = x.with_features(spoiled(x.features, rng)[0])
        must = ~ninjaless.force_path("torch")(layer)(tainted).features.isfinite()
        assert_spoils(layer(tainted).features, layer(x).features, must, must)

    def with_fresh_maps():
        fresh = sparse.SparseTensor(x.features, x.coordinates.clone(), x.shape)
        out = layer(fresh, onto=x) if problem.kind == "inverse" else layer(fresh)
        return out.features, *torch.autograd.grad(out.features, [x.features, layer.weight], out.features.detach())

    return with_fresh_maps


VARIANTS = [
    *((attention_problem, variant, 42) for variant in range(24)),
    *((linear_problem, variant, 17) for variant in range(60)),
    *((sparse_problem, variant, 50) for variant in range(20)),
]


def checked_problems(family, variant, count, device):
    torch.manual_seed(variant)
    return [family(variant, random.Random(1000 * variant + seed), device) for seed in range(count)]


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "variant", "count"), VARIANTS)
def test_on_a_gpu(family, variant, count, request):
    is_for_hopper = family is attention_problem and variant % 4 == 3
    if is_for_hopper:
        request.getfixturevalue("hopper")

    def on_own_stream(runs):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            results = [run() for run in runs]
        stream.synchronize()
        return results

    with ninjaless.force_path("hopper" if is_for_hopper else None), ThreadPoolExecutor(2) as threads:
        runs = checked_problems(family, variant, count, "cuda")
        expected = [run() for run in runs]
        torch.cuda.synchronize()
        forwards, backwards = threads.map(on_own_stream, [runs, runs[::-1]])
    torch.testing.assert_close([forwards, backwards[::-1]], [expected, expected], rtol=0, atol=0)


@pytest.mark.parametrize("family", [attention_problem, linear_problem, sparse_problem])
@pytest.mark.parametrize("variant", range(4))
def test_on_the_pytorch_path(family, variant):
    for run in checked_problems(family, variant, 3, "cpu"):
        torch.testing.assert_close(run(), run(), rtol=0, atol=0)
