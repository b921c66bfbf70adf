"""Dense, packed and cached attention, and padded batches of local attention, on every path."""

import functools
import itertools
import re

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ninjaless
from ninjaless.attention import (
    cached_attention,
    dense,
    dense_attention,
    dropout,
    neighborhood_attention,
    sliding_tile_attention,
)
from tests.attention import sequences
from tests.attention.problems import interpreted
from tests.attention.sequences import KINDS, cache_call, check_cache

on_the_gpu = [pytest.mark.gpu]
HALVES = torch.bfloat16, torch.float16


@pytest.fixture(
    params=[
        ("torch", "cpu"),
        pytest.param(("triton", "cpu"), marks=interpreted),
        pytest.param(("triton", "cuda"), marks=on_the_gpu),
        pytest.param(("hopper", "cuda"), marks=on_the_gpu),
    ],
    ids="-".join,
)
def where(request):
    path, device = request.param
    if path == "hopper":
        request.getfixturevalue("hopper")
    with ninjaless.force_path(path):
        yield device


def randn(*shape, device="cpu"):
    return torch.randn(shape, device=device).half()


@pytest.mark.parametrize("kind", KINDS)
def test_the_pytorch_path_matches_the_reference(kind):
    for seed in range(18):
        kind(seed, torch.float64, tokens=150).check()


@pytest.mark.parametrize(
    ("kind", "seed"),
    [
        pytest.param(KINDS[kind], seed, marks=interpreted)
        for kind, seeds in enumerate([range(6), (0, 3, 4, 11), (0, 5), (1,)])
        for seed in seeds
    ],
)
def test_the_interpreted_kernels_match_the_reference(kind, seed):
    with ninjaless.force_path("triton"):
        kind(seed, torch.float16, tokens=50).check()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "seed"), [*itertools.product(KINDS[:2], range(18)), *itertools.product(KINDS[2:], range(6))]
)
def test_the_portable_kernels_match_the_reference(kind, seed):
    dtype = (*HALVES, *HALVES, torch.float32)[seed % 5]
    with ninjaless.force_path("triton"):
        kind(seed, dtype, "cuda", tokens=(300, 1200)[seed % 7 % 2], dims=(8, 40, 64, 96, 128, 256)).check()


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("kind", "seed"), [*itertools.product(KINDS[:1], range(24)), *itertools.product(KINDS[2:], range(6))]
)
def test_the_hopper_kernels_match_the_reference(kind, seed):
    with ninjaless.force_path("hopper"):
        kind(seed, HALVES[seed % 5 % 2], "cuda", tokens=700, for_hopper=True).check()


@pytest.mark.parametrize(
    ("device", "dtype", "seeds"),
    [
        ("cpu", torch.float32, range(12)),
        pytest.param("cpu", torch.float16, (1, 2), marks=interpreted),
        *(pytest.param("cuda", HALVES[seed % 5 % 2], (seed,), marks=on_the_gpu) for seed in range(12)),
    ],
)
def test_appending_to_a_cache(device, dtype, seeds):
    for seed in seeds:
        check_cache(cache_call(seed, dtype, device, dims=(8, 24) if device == "cpu" else (24, 64, 128)))


@pytest.mark.parametrize(("new", "window"), [(5, (None, None)), (5, (9, None)), (40, (None, None))])
def test_keys_that_find_no_room_move_no_query(where, new, window):
    q, k, v = randn(3, 2, new, 1, 64, device=where)
    caches, lengths = randn(2, 2, 64 + new, 1, 64, device=where), torch.tensor([62, 7], device=where)
    options = {"new_keys": k, "new_values": v, "window": window, "alibi_slopes": torch.full((1,), 0.1, device=where)}
    short = cached_attention(q, *caches[:, :, :64].clone(), lengths, **options)
    roomy = cached_attention(q, *caches, lengths, **options)
    assert_close((short[0, :2], short[1]), (roomy[0, :2], roomy[1]), rtol=0, atol=2e-3)
    assert short.isfinite().all()


def test_pairs_may_be_arrays():
    q = torch.randn(1, 9, 1, 8)
    assert torch.equal(dense_attention(q, q, q, window=torch.tensor([1, 2])), dense_attention(q, q, q, window=(1, 2)))


def test_an_empty_row_has_zeros_and_no_gradient(where):
    q, k, v = (randn(1, n, 1, 64, device=where).requires_grad_() for n in (70, 3, 3))
    out, lse = dense_attention(q, k, v, is_causal=True, return_lse=True)
    (query_grad,) = torch.autograd.grad(out, q, torch.ones_like(out))
    assert (lse[:, :67] == -torch.inf).all()
    assert lse[:, 67:].isfinite().all()
    assert not out[:, :67].any()
    assert not query_grad[:, :67].any()


@pytest.mark.parametrize("lengths", [(0, 5), (5, 0), (0, 0)])
def test_no_queries_or_no_keys(lengths, device):
    q, k = (torch.randn(2, n, 2, 8, device=device, requires_grad=True) for n in lengths)
    out, lse = dense_attention(q, k, k, return_lse=True)
    assert_close((out, lse), (torch.zeros_like(q), torch.full_like(q[..., 0], -torch.inf)))
    assert_close(torch.autograd.grad(out.sum(), (q, k)), (torch.zeros_like(q), torch.zeros_like(k)))


def test_a_nan_stays_in_its_packed_sequence(where):
    inputs, offsets = randn(4, 90, 1, 64, device=where), torch.tensor([0, 37, 45, 90], device=where)

    def results(inputs):
        q, k, v = (each.clone().requires_grad_() for each in inputs[:3])
        out = dense_attention(q, k, v, query_offsets=offsets, key_offsets=offsets)
        return torch.stack([out, *torch.autograd.grad(out, (q, k, v), inputs[3])])

    spoiled, others = inputs.clone(), [*range(37), *range(45, 90)]
    spoiled[:, 37:45] = torch.nan
    assert torch.equal(results(spoiled)[:, others], results(inputs)[:, others])


def test_numbers_out_of_range_touch_nothing_outside(where):
    with sequences.moated(where) as moated:
        sequences.run_with_wild_numbers(moated, where)


def test_a_length_past_the_end_counts_as_the_end(where):
    q, k = randn(2, 2, 9, 1, 64, device=where)
    out = dense_attention(q, k, k, key_lengths=torch.tensor([2**40, -7], device=where))
    assert_close(out, torch.cat([dense_attention(q, k, k)[:1], torch.zeros_like(q[1:])]))


def test_dropout_is_fair_and_independent():
    def mask(seed):
        axes = [torch.arange(n).view(-1, *[1] * (3 - axis)) for axis, n in enumerate((4, 4, 256, 256))]
        return dropout.kept(torch.tensor(seed), 0.25, *axes).double() - 0.75

    first, deviation = mask([0, 0]), 0.25 * 0.75 / 1024
    assert first.mean().abs() < 4 * (0.25 * 0.75) ** 0.5 / 1024
    others = mask([1, 0]), mask([0, 1]), first.mT.roll(1, -1), *(first.roll(1, axis) for axis in range(4))
    assert all((first * other).mean().abs() < 4 * deviation for other in others)
    assert first.mean(-1).std().item() == pytest.approx((0.25 * 0.75 / 256) ** 0.5, rel=0.05)


def test_dropout_follows_torchs_generator(device):
    x = torch.randn(1, 20, 2, 16, device=device, requires_grad=True)
    attend = functools.partial(dense_attention, dropout=0.5)

    def results(function):
        torch.manual_seed(1)
        return (out := function(x, x, x)), torch.autograd.grad(out.square().sum(), x)

    assert_close(results(attend), results(functools.partial(checkpoint, attend, use_reentrant=False)), rtol=0, atol=0)
    assert not torch.equal(attend(x, x, x), attend(x, x, x))
    assert not dense_attention(x, x, x, dropout=1).any()


def test_gradients_of_a_part_of_the_keys(device):
    """As ring attention takes them."""
    q, k, v, out_grad = (torch.randn(2, 30, 2, 16, device=device, requires_grad=True) for _ in range(4))
    out, lse = dense_attention(q, k, v, return_lse=True)
    expected = torch.autograd.grad(out, (q, k, v), out_grad)
    with torch.no_grad():
        halves = [
            dense.gradients(out_grad, out, lse, q, k[:, half], v[:, half], dense.Sequences(), dense.Options())
            for half in (slice(11), slice(11, None))
        ]
    query_grads, *others = zip(*halves, strict=True)
    assert_close((sum(query_grads), *(torch.cat(each, 1) for each in others)), expected)


def test_second_derivatives_and_torch_func():
    q, offsets = torch.randn(5, 1, 2, dtype=torch.float64, requires_grad=True), torch.tensor([0, 2, 5])

    def attend(x):
        return dense_attention(x, x, x, softcap=2, is_causal=True, query_offsets=offsets, key_offsets=offsets)

    assert torch.autograd.gradgradcheck(attend, q)
    assert_close(torch.func.jacrev(attend)(q), torch.autograd.functional.jacobian(attend, q))
    assert_close(torch.func.vmap(attend)(torch.stack([q, 2 * q])), torch.stack([attend(q), attend(2 * q)]))


def decoding_step(q, keys, values, lengths, angles):
    out = cached_attention(2 * q, keys, values, lengths, new_keys=q[:, :, :1], new_values=-q[:, :, :1], rotary=angles)
    lengths += 1
    return out.relu()


@pytest.mark.parametrize(
    ("device", "how"),
    [("cpu", "aot_eager"), *(pytest.param("cuda", how, marks=on_the_gpu) for how in ("inductor", "graph"))],
)
@pytest.mark.usefixtures("ampere")
def test_compiled_and_captured_decoding_writes_to_the_cache(device, how):
    q, angles = randn(2, 1, 4, 64, device=device), randn(2, 99, 32, device=device).unbind()
    eager = [*randn(2, 2, 99, 1, 64, device=device).unbind(), torch.tensor([0, 70], device=device)]
    state = [each.clone() for each in eager]
    if how == "graph":
        decoding_step(q, *(each.clone() for each in state), angles)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = decoding_step(q, *state, angles)
    else:
        torch.compiler.reset()
        compiled = torch.compile(decoding_step, fullgraph=True, backend=how)
    for _ in range(3):
        q.normal_()
        actual = (graph.replay() or out) if how == "graph" else compiled(q, *state, angles)
        assert_close((actual, state), (decoding_step(q, *eager, angles), eager), rtol=0, atol=0)


def test_new_lengths_do_not_start_torch_compile_again():
    def attend(x, offsets):
        return dense_attention(x, x, x, is_causal=True, query_offsets=offsets, key_offsets=offsets)

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, ends in (("default", [0, 3, 5, 7]), ("fail_on_recompile", [0, 1, 2, 9, 11])):
        x, offsets = torch.randn(ends[-1], 2, 8, requires_grad=True), torch.tensor(ends)
        with torch.compiler.set_stance(stance):
            grads = [torch.autograd.grad(each(x, offsets).square().sum(), x) for each in (compiled, attend)]
        assert_close(*grads)


X, ONE, TWO = torch.zeros(1, 6, 2, 8), torch.tensor([6]), torch.tensor([0, 6])
PACKED = {"q": X[0], "k": X[0], "v": X[0], "query_offsets": TWO, "key_offsets": TWO}
MISTAKES = {
    dense_attention: [
        ({"q": X[0]}, "q has shape [6, 2, 8]; it must be [batch, tokens, heads, dim]"),
        ({"k": X[..., :4]}, "k has shape [1, 6, 2, 4]"),
        ({"v": X[:, :5]}, "v has shape [1, 5, 2, 8]"),
        ({"v": X.half()}, "v is torch.float16 but q is torch.float32"),
        ({"q": X[:, :, :1]}, "q has 1 heads and k has 2"),
        ({"window": 3}, "window is 3; give (before, after)"),
        ({"window": (-1, 0)}, "window is (-1, 0)"),
        ({"align": "top"}, "align is 'top'"),
        ({"is_causal": "yes"}, "is_causal is 'yes'"),
        ({"softcap": -1}, "softcap is -1"),
        ({"dropout": 1.5}, "dropout is 1.5"),
        ({"alibi_slopes": torch.ones(3)}, "alibi_slopes has shape [3]; it must be [2]"),
        ({"alibi_slopes": torch.ones(2).half()}, "alibi_slopes is torch.float16 on cpu; it must be torch.float32"),
        ({"key_lengths": [6]}, "key_lengths is a list; give a tensor"),
        ({"key_lengths": TWO}, "key_lengths has shape [2]; it must be [1]"),
        ({"key_offsets": TWO}, "only one of query_offsets and key_offsets"),
        (PACKED | {"query_offsets": TWO.float()}, "query_offsets is torch.float32 on cpu"),
        (PACKED | {"key_offsets": TWO.to("meta")}, "key_offsets is torch.int64 on meta"),
        (PACKED | {"key_offsets": ONE}, "key_offsets has shape [1]; it must be [2]"),
        (PACKED | {"query_offsets": ONE}, "query_offsets has 1 entries"),
        (dict.fromkeys("kv", X[:, :1].expand(1, 2**29 + 1, 2, 8)), "at most 2**29"),
    ],
    functools.partial(neighborhood_attention, kernel_size=3): [
        ({"lengths": torch.ones(1, 2).long()}, "lengths has shape [1, 2]; it must be [1, 1]"),
        ({"lengths": [4]}, "lengths is a list"),
        ({"additional_lengths": ONE}, "additional_keys is None"),
    ],
    functools.partial(sliding_tile_attention, window=1, canvas=1): [
        ({"text_length": TWO}, "text_length has shape [2]; it must be [1]"),
        ({"text_length": ONE.float()}, "text_length is torch.float32"),
    ],
}


@pytest.mark.parametrize(("function", "changes", "message"), [(f, *each) for f in MISTAKES for each in MISTAKES[f]])
def test_mistakes_are_named(function, changes, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        function(**dict.fromkeys("qkv", X) | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"new_values": None}, "new_values is None"),
        ({"new_keys": X[:, :2, :1]}, "new_keys has shape [1, 2, 1, 8]"),
        (dict.fromkeys(("new_keys", "new_values"), torch.ones(1, 7, 2, 8)), "room for 6"),
        ({"lengths": None}, "lengths is a NoneType"),
        ({"page_table": ONE}, "page_table has shape [1]"),
        ({"rotary": X}, "rotary is a Tensor"),
        ({"rotary": (torch.ones(6, 5),) * 2}, "give 1 to 4 pairs"),
        ({"window": "all"}, "window is 'all'"),
        ({"q": X.clone().requires_grad_()}, "q requires a gradient"),
    ],
)
def test_a_mistake_leaves_the_cache_as_it_was(changes, message):
    cache, new = X.clone(), torch.ones(1, 2, 2, 8)
    call = {"q": X, "key_cache": cache, "value_cache": cache, "lengths": ONE * 0, "new_keys": new, "new_values": new}
    with pytest.raises(ValueError, match=re.escape(message)):
        cached_attention(**call | changes)
    assert not cache.any()


@pytest.mark.parametrize("new", [None, X[:, :2]], ids=["reading", "appending"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key_cache": X.half()}, "key_cache is torch.float16 but q is torch.float32"),
        ({"value_cache": X[:, :5]}, "value_cache has shape [1, 5, 2, 8]"),
        ({"lengths": TWO}, "lengths has shape [2]"),
    ],
)
def test_a_mistake_in_the_cache_has_the_arguments_name(changes, message, new):
    call = {"q": X, "key_cache": X, "value_cache": X, "lengths": ONE, "new_keys": new, "new_values": new}
    with pytest.raises(ValueError, match="^" + re.escape(message)):
        cached_attention(**call | changes)


def test_which_path_answers_for_the_attention_that_follows_an_append():
    q, cache = torch.zeros(1, 1, 1, 512), torch.zeros(1, 9, 1, 512)
    with ninjaless.force_path("cuda"), pytest.raises(RuntimeError, match="'cuda' path is forced"):  # attention's alone
        ninjaless.which_path(cached_attention, q, cache, cache, torch.zeros(1).int(), new_keys=q, new_values=q)
