import functools
import math

import pytest
import torch
from numpy import index_exp as index

import ninjaless
from ninjaless.attention import neighborhood_attention, nn, sliding_tile_attention
from ninjaless.attention.backends.flash.hopper import _CONFIGS
from ninjaless.attention.backends.small_window import strip_config
from ninjaless.attention.patterns.neighborhood import Axis, Neighborhood
from ninjaless.attention.unfused import neighborhood_scores
from ninjaless.runtime.device import gpu_of
from tests.accuracy import assert_as_good_as_pytorch, worst_row_error
from tests.attention import reference
from tests.attention.golden import golden_cases
from tests.attention.problems import FUSED, KINDS, Problem, idle_rows_problem, small_window_problem

pytestmark = pytest.mark.gpu

DIMS = (8, 12, 32, 40, 64, 96, 128, 200, 256)
HALVES = (torch.bfloat16, torch.float16)


@pytest.fixture(params=["triton", "hopper"])
def path(request):
    if request.param == "hopper":
        request.getfixturevalue("hopper")
    with ninjaless.force_path(request.param):
        yield request.param


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device="cuda", generator=torch.Generator("cuda").manual_seed(0))


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("kind", KINDS)
def test_portable_kernels(kind, seed):
    dtype = (*HALVES, torch.bfloat16, torch.float32)[seed % 4]
    with ninjaless.force_path("triton"):
        kind(seed, dtype, "cuda", tokens=3000, dims=DIMS).check()


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("kind", FUSED)
def test_hopper_kernels(kind, seed, monkeypatch):
    if seed < 15:  # windows this small would mostly get one warpgroup
        for job, choices in _CONFIGS.items():
            monkeypatch.setitem(_CONFIGS, job, {each: cost for each, cost in choices.items() if each.warpgroups > 1})
    with ninjaless.force_path("hopper"):
        kind(seed, HALVES[seed % 2], "cuda", tokens=4000, for_hopper=True).check()


@pytest.mark.parametrize("seed", range(34))
def test_small_window_kernel(seed):
    dims = {"dims": (128,)} if seed >= 30 else {}
    gpu = gpu_of(torch.device("cuda", 0))
    problem = small_window_problem(seed, HALVES[seed % 2] if gpu.arch >= 80 else torch.float16, "cuda", **dims)
    axes = tuple(Axis(99, extent) for extent in problem.settings["kernel_size"])
    if not gpu.has_large_shared_memory and not strip_config(gpu, Neighborhood(axes), problem.tensors["q"].shape[-1]):
        pytest.skip("this card's shared memory cannot hold the window")
    with ninjaless.force_path("cuda"):
        problem.check(gradients=seed < 6)


@pytest.mark.parametrize(("dim", "dilation"), [(32, 1), (72, 1), (96, 1), (160, 1), (192, 1), (256, 1), (128, 2)])
def test_large_windows_on_the_portable_kernels(dim, dilation):
    settings = WINDOW | {"dilation": (1, dilation)}
    Problem("neighborhood_attention", dict(zip("qkv", randn(3, 1, 37, 50, 2, dim), strict=True)), settings).check()


@pytest.mark.parametrize(("batch", "dim"), [(1, 48), (1500, 16)])
def test_idle_rows_and_a_bias_gradient_over_many_samples(batch, dim):
    idle_rows_problem(torch.float16, "cuda", batch, dim).check()


@pytest.mark.parametrize(("dim", "value_dim"), [(64, 64), (64, 128), (128, 128)])
@pytest.mark.parametrize("stride", [1, 8])
def test_large_windows_in_float32(dim, value_dim, stride):
    (q, k), v = randn(2, 1, 40, 56, 2, dim, dtype=torch.float32), torch.randn(1, 40, 56, 2, value_dim, device="cuda")
    settings = WINDOW | {"kernel_size": (24, 32), "stride": (stride, stride)}
    Problem("neighborhood_attention", {"q": q, "k": k, "v": v}, settings).check()


@pytest.mark.parametrize(("dtype", "seed"), [(torch.float32, 3), (torch.float32, 7), (torch.bfloat16, 1)])
def test_values_wider_than_one_launch(dtype, seed):
    problem = FUSED[0](seed, dtype, "cuda", tokens=500, dims=(32,))
    for name in {"v", "additional_values"} & set(problem.tensors):
        problem.tensors[name] = randn(*problem.tensors[name].shape[:-1], 300, dtype=dtype)
    problem.check()


@pytest.mark.parametrize("kind", KINDS)
def test_float64_takes_the_torch_path(kind):
    with ninjaless.force_path("torch"):
        kind(1, torch.float64, "cuda").check()
    problem = kind(1, torch.float64, "cuda")
    assert "float64" in ninjaless.which_path(problem.ours, problem.tensors).reason


@pytest.mark.parametrize(("settings", "tensors"), golden_cases("fused_0.21.7")[::3])
def test_matches_natten(settings, tensors):
    query, key, value = (tensors[name].cuda() for name in ("query", "key", "value"))
    more = {name: tensor.cuda() for name, tensor in tensors.items() if name.startswith("additional")}
    out, lse = neighborhood_attention(query, key, value, **settings, **more, return_lse=True)
    torch.testing.assert_close((out.cpu(), lse.cpu()), (tensors["out"], tensors["lse"]), rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("canvas", [(30, 48, 80), (21, 45, 80)])
def test_a_hunyuan_layer(path, canvas):
    windows, video = [(5, 3, 3), (1, 6, 10), (3, 3, 5), (5, 1, 10), (5, 6, 1)], math.prod(canvas)
    q, k, v = randn(3, 1, 5, video + 396, 128)
    k[:, :, video + 300 :] = v[:, :, video + 300 :] = torch.nan
    out = sliding_tile_attention(q, k, v, windows, canvas=canvas, text_length=300)
    rows = torch.cat([torch.arange(0, video + 396, 97), torch.tensor([video - 1, video, video + 395])])
    masks = [reference.sliding_tile_mask(w, canvas, (6, 8, 8), 300, video + 396, rows) for w in windows]
    inputs = q[:, :, rows], k.nan_to_num(), v.nan_to_num()
    pytorch, exact = (
        reference.attention(*(t.to(d) for t in inputs), torch.stack(masks))[0] for d in (q.dtype, torch.float64)
    )
    assert out.isfinite().all()
    assert_as_good_as_pytorch("out", out[:, :, rows], exact, pytorch)


def test_huge_scores_stay_finite(path):
    q, k, v = randn(3, 1, 40, 40, 2, 64)
    problem = Problem("neighborhood_attention", {"q": q * 2**20, "k": k * 2**20, "v": v}, WINDOW)
    out, exact = problem.ours(problem.tensors)[0], problem.results(problem.dense, torch.float64, False)["out"]
    torch.testing.assert_close(out.double(), exact)


WINDOW = {"kernel_size": (23, 23), "stride": (1, 1), "dilation": (1, 1), "is_causal": (False, False)}


def test_broadcast_inputs(path):
    q, k, v = randn(3, 2, 40, 40, 2, 64)
    Problem(
        "neighborhood_attention", {"q": q, "k": k[:1].expand_as(q), "v": v[..., :1, :].expand_as(q)}, WINDOW
    ).check()


def test_extra_memory_is_the_output_and_lse(path):
    q, k, v = randn(2, 128, 128, 3, 4, 64).unbind(3)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out, lse = neighborhood_attention(q, k, v, 23, return_lse=True)
    assert torch.cuda.max_memory_allocated() - before <= 1.05 * (out.nbytes + lse.nbytes)


def test_the_same_bits_on_every_run_stream_and_replay(path):
    q, k, v = randn(3, 1, 2, 12 * 16 * 24 + 50, 64)

    def attend():
        return sliding_tile_attention(q, k, v, [(1, 1, 3), (3, 1, 1)], canvas=(12, 16, 24), text_length=33)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = attend()
    for _ in range(3):
        q.normal_()
        graph.replay()
        assert torch.equal(replayed, attend())


def test_the_automatic_path(hopper):
    q = randn(1, 64, 64, 2, 128)

    def route(*args, **kwargs):
        return ninjaless.which_path(neighborhood_attention, *args, **kwargs)

    assert route(q, q, q, 31).path == "hopper"
    assert route(q[..., :64], q[..., :64], q[..., :64], 7).path == "cuda"
    assert route(q, q, q, 7, stride=2).path == "triton"
    assert route(q, q, q, 31, dilation=2) == ("triton", "the Hopper kernel takes no dilation")
    assert "16 bytes" in route(q[..., 1:65], q[..., :64], q[..., :64], 31).reason


def test_an_empty_batch(path):
    q = randn(0, 40, 40, 2, 64).requires_grad_()
    out = neighborhood_attention(q, q, q, 23)
    assert out.shape == torch.autograd.grad(out.sum(), q)[0].shape == q.shape


def _needs_memory(gigabytes):
    if torch.cuda.mem_get_info()[1] < gigabytes * 2**30:
        pytest.skip(f"needs {gigabytes} GiB of GPU memory")


def _assert_last_rows_match(function, inputs, keep, check):
    """Far from a cut, results and gradients must be those of the cropped problem."""

    def run(tensors):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        out = function(*leaves)
        return [t[check].clone() for t in (out.detach(), *torch.autograd.grad(out, leaves, out.detach()))]

    assert max(tensor.numel() for tensor in inputs) > 2**31 or function(*inputs).numel() > 2**31
    for whole, cropped in zip(run(inputs), run([tensor[keep].clone() for tensor in inputs]), strict=True):
        assert worst_row_error(whole, cropped.double()) < 4 * torch.finfo(whole.dtype).eps
    torch.cuda.empty_cache()


@pytest.mark.whole_gpu
def test_wide_values_past_2_to_the_31_elements():
    _needs_memory(70)
    (q, k), v = randn(2, 1, 1216, 1216, 4, 32, dtype=torch.float16), randn(1, 1216, 1216, 4, 384, dtype=torch.float16)
    attend = functools.partial(neighborhood_attention, kernel_size=(3, 15), dilation=16)
    _assert_last_rows_match(attend, (q, k, v), index[:, -160:], index[:, -32:])


@pytest.mark.whole_gpu
def test_batches_past_2_to_the_31_elements(path):
    _needs_memory(70)
    q = randn(33, 256, 256, 8, 128)
    _assert_last_rows_match(functools.partial(neighborhood_attention, kernel_size=5), (q, q, q), index[-1:], index[-1:])


@pytest.mark.whole_gpu
def test_scores_past_2_to_the_31_elements():
    _needs_memory(70)
    q, k = randn(2, 1, 16, 1664, 1664, 8, dtype=torch.float16)
    _assert_last_rows_match(
        functools.partial(neighborhood_scores, kernel_size=7), (q, k), index[:, :, -40:], index[:, :, -8:]
    )


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_have_the_same_bits_on_every_run(kind):
    for seed in (0, 4):
        problem = kind(seed, torch.bfloat16, "cuda", tokens=3000, dims=DIMS)
        torch.testing.assert_close(problem.results(problem.ours), problem.results(problem.ours), rtol=0, atol=0)


def test_a_training_step_replays_from_a_cuda_graph():
    layer = nn.NeighborhoodAttention2D(64, 2, 7, rel_pos_bias=True).cuda().bfloat16()
    x = randn(2, 24, 24, 64)

    def step():
        return torch.autograd.grad(layer(x).sum(), list(layer.parameters()))

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    x.normal_()
    graph.replay()
    torch.testing.assert_close(replayed, step())
