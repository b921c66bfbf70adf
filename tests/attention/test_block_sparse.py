"""Block-sparse attention, the choice of blocks, and VSA."""

import functools
import math
import re

import pytest
import torch

import ninjaless
from ninjaless.attention import block_sparse_attention, choosing, sliding_tile_attention, video_sparse_attention
from ninjaless.attention.backends.flash import one_pass
from tests.attention import blocks, problems, sequences

interpreted = pytest.mark.interpreted
HALVES = torch.bfloat16, torch.float16
anywhere = pytest.mark.parametrize(
    ("device", "path"),
    [
        ("cpu", "torch"),
        pytest.param("cpu", "triton", marks=interpreted),
        pytest.param("cuda", "triton", marks=pytest.mark.gpu),
    ],
)


def test_the_pytorch_path_matches_the_reference():
    for seed in range(24):
        blocks.block_problem(seed, torch.float64, tokens=60, sizes=(8, 5, (16, 4), 1, (3, 64))).check()
    for seed in range(8):
        blocks.video_problem(seed, torch.float64, sizes=(4, 8, 3)).check()


@interpreted
@pytest.mark.parametrize("seed", range(6))
def test_the_interpreted_kernels_match_the_reference(seed):
    with ninjaless.force_path("triton"):
        blocks.block_problem(seed, torch.float16, tokens=150, sizes=(64, (32, 128), 24, (128, 64))).check()


@interpreted
@pytest.mark.parametrize("seed", [3, 4])
def test_interpreted_vsa_matches_the_reference(seed):
    with ninjaless.force_path("triton"):
        blocks.video_problem(seed, torch.float16, dims=[12], sizes=[20]).check()


def test_vsa_has_second_and_forward_derivatives():
    problem = blocks.video_problem(4, torch.float64, dims=[2], sizes=[2])

    def attend(*tensors):
        return problem.ours(dict(zip(problem.tensors, tensors, strict=True)))

    leaves = [torch.randn_like(each).requires_grad_() for each in problem.tensors.values()]
    assert torch.autograd.gradcheck(attend, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(attend, leaves, fast_mode=True)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(10))
def test_the_portable_kernels_match_the_reference(seed):
    options = {"dims": (40, 64, 128, 256), "sizes": (*blocks.SIZES, 24)}
    with ninjaless.force_path("triton"):
        blocks.block_problem(seed, (*HALVES, *HALVES, torch.float32)[seed % 5], "cuda", **options).check()


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("seed", range(14))
def test_the_hopper_kernels_match_the_reference(seed, monkeypatch):
    monkeypatch.setattr(one_pass, "FEWEST_KEYS", 0)
    with ninjaless.force_path("hopper"):
        blocks.block_problem(seed, HALVES[seed % 2], "cuda", dims=[128 if seed % 5 else 64], for_hopper=True).check()


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(4))
def test_vsa_matches_the_reference(seed):
    blocks.video_problem(seed, torch.bfloat16, "cuda", dims=[128], for_hopper=True).check()


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
def test_tiles_of_64_tokens_take_the_hopper_kernel():
    tensors = {name: torch.randn(1, 2, 9 * 14 * 18 + 9, 128, device="cuda", dtype=torch.bfloat16) for name in "qkv"}
    settings = {"window": [(3, 3, 3), (1, 3, 5)], "canvas": (9, 14, 18), "tile": (4, 4, 4), "text_length": 7}
    assert ninjaless.which_path(sliding_tile_attention, **tensors, **settings).path == "hopper"
    problems.Problem("sliding_tile_attention", tensors, settings).check()


@anywhere
def test_wild_numbers_are_ignored(device, path):
    with ninjaless.force_path(path), sequences.moated(device) as make:
        blocks.run_with_wild_numbers(make, device)


@anywhere
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_highest_scores_are_chosen_and_ties_go_to_the_lowest(device, path, dtype):
    values = torch.tensor([-math.inf, -2, -1e-7, -0.0, 0.0, 1e-7, 1, 1.001, math.inf, math.nan, -math.nan], dtype=dtype)
    for length, count in ((1, 1), (11, 11), (37, 5), (37, 20), (37, 33), (2500, 700)):
        scores = values[torch.randint(len(values), (2, length))]
        expected = [
            sorted(
                sorted(range(length), key=lambda i: (not math.isnan(row[i]), 0 if row[i] != row[i] else -row[i]))[
                    :count
                ]
            )
            for row in scores.tolist()
        ]
        with ninjaless.force_path(path):
            assert choosing.highest(scores.to(device), count).tolist() == expected


@anywhere
def test_a_map_becomes_lists(device, path):
    block_map = torch.tensor([[0, 1, 0], [1, 1, 0], [0, 1, 0], [1, 1, 0]], device=device).bool().T
    with ninjaless.force_path(path):
        lists, counts = choosing.marked(block_map)
    assert (lists.tolist(), counts.tolist()) == ([[1, 3, -1, -1], [0, 1, 2, 3], [-1] * 4], [2, 4, 0])


def test_scores_that_would_outgrow_q_are_made_in_pieces():
    problem = blocks.video_problem(1, torch.float64, dims=[1], sizes=[2])
    assert problem.tensors["k"].shape[2] // 2 > 2 * problem.tensors["q"].shape[3]
    problem.check()


@pytest.mark.parametrize("shape", [(0, 2, 64, 64, 1), (1, 2, 0, 64, 1), (1, 2, 64, 0, 1), (1, 2, 64, 64, 0)])
def test_nothing_to_attend_to(shape, device):
    batch, heads, queries, keys, width = shape
    q, k = (torch.randn(batch, heads, n, 64, device=device).half().requires_grad_() for n in (queries, keys))
    lists = torch.zeros(batch, heads, queries // 64, width, dtype=torch.int32, device=device)
    for out in (block_sparse_attention(q, k, k, lists), *[video_sparse_attention(q, k, k, 1)] * width):
        assert out.shape == q.shape
        assert not any(each.any() for each in (out, *torch.autograd.grad(out.sum(), (q, k))))


@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_compiled_graph_serves_every_length(device):
    def attend(x, sizes):
        return video_sparse_attention(
            x, x, x, x.shape[2] // 8, block_size=4, key_sizes=sizes, query_sizes=sizes, gate=x
        )

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for count in (6, 9, 14):
        x, sizes = (
            torch.randn(1, 2, 4 * count, 16, device=device, requires_grad=True),
            torch.full((count,), 4).to(device),
        )
        outs = compiled(x, sizes), attend(x, sizes)
        torch.testing.assert_close(*[(out, *torch.autograd.grad(out.sum(), x)) for out in outs])


@pytest.mark.gpu
def test_vsa_never_waits_for_the_gpu_and_repeats_its_bits():
    inputs = [torch.randn(1, 4, 200 * 64, 128, device="cuda", dtype=torch.bfloat16).requires_grad_() for _ in range(4)]
    sizes = torch.randint(1, 65, (200,), device="cuda")

    def step():
        out = video_sparse_attention(*inputs[:3], 40, key_sizes=sizes, query_sizes=sizes, gate=inputs[3])
        return out, *torch.autograd.grad(out, inputs, inputs[0])

    first = step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        others = [step() for _ in range(5)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(others, [first] * 5, rtol=0, atol=0)


@pytest.mark.gpu
def test_memory_is_linear_in_the_tokens_and_the_chosen_blocks():
    def peak(count):
        x = torch.randn(1, 1, count * 4, 16, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        video_sparse_attention(x, x, x, 4, block_size=4).sum().backward()
        return torch.cuda.max_memory_allocated() - before

    peak(4096)  # cuBLAS makes its workspace
    assert peak(16384) < 4.5 * peak(4096)


X, LISTS, SIZES = (
    torch.zeros(2, 4, 128, 8),
    torch.zeros(2, 4, 2, 3, dtype=torch.int32),
    torch.ones(2, dtype=torch.int32),
)
sparse = functools.partial(block_sparse_attention, q=X, k=X, v=X, blocks=LISTS)
video = functools.partial(video_sparse_attention, q=X, k=X, v=X, top_k=1)


@pytest.mark.parametrize(
    ("call", "changes", "message"),
    [
        (sparse, {"blocks": LISTS.float()}, "blocks is torch.float32 on cpu; it must be torch.bool or"),
        (sparse, {"blocks": [[0]]}, "blocks is a list"),
        (sparse, {"blocks": LISTS[0]}, "blocks has shape [4, 2, 3]"),
        (sparse, {"blocks": LISTS[:, :2]}, "it must be [2, 4, 2, width]"),
        (sparse, {"blocks": LISTS.bool()}, "it must be [2, 4, 2, 2], for blocks of 64 queries and 64 keys"),
        (sparse, {"blocks": LISTS[..., :1].expand(2, 4, 2, 2**25)}, "give at most 16777216"),
        (sparse, {"blocks": LISTS[..., :2].bool(), "counts": LISTS[..., 0]}, "counts is given and blocks is a map"),
        (sparse, {"counts": LISTS[:1, ..., 0]}, "counts has shape [1, 4, 2]; it must be [2, 4, 2]"),
        (sparse, {"key_sizes": SIZES[:1]}, "key_sizes has shape [1]; it must be [2]"),
        (sparse, {"block_size": (4, 4, 4)}, "block_size is (4, 4, 4); give an int from 1 to 4096"),
        (sparse, {"block_size": 0}, "block_size is 0"),
        (sparse, {"k": X[:1]}, "k has shape [1, 4, 128, 8]"),
        (video, {"top_k": 0}, "top_k is 0; give a positive int"),
        (video, {"top_k": 0.1}, "top_k is 0.1"),
        (video, {"block_size": 48}, "q has 128 tokens; pad it with zeros to whole blocks of 48"),
        (video, {"query_sizes": SIZES.float()}, "query_sizes is torch.float32"),
        (video, {"gate": X[0]}, "gate has shape [4, 128, 8]; it must be [2, 4, 128, 8]"),
        (video, {"gate": X.half()}, "gate is torch.float16 but q is torch.float32"),
    ],
)
def test_bad_arguments(call, changes, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        call(**changes)
