"""The PyTorch path on torch's memory-efficient attention. On the CPU, a few lines stand in for torch's kernels."""

import dataclasses

import pytest
import torch

import ninjaless
from ninjaless.attention import cached_attention, dense_attention
from ninjaless.attention.backends import memory_efficient
from ninjaless.runtime import internals
from tests.attention import blocks, problems, sequences

pytestmark = pytest.mark.filterwarnings("ignore:ninjaless is using its slower PyTorch path")


def scores_of(query, key, bias, kind, scale):
    scores = torch.einsum("bqhd,bkhd->bhqk", query.float(), key.float()) * scale + (0 if bias is None else bias)
    shift = key.shape[1] - query.shape[1] if kind == 2 else 0
    return scores.where(torch.ones_like(scores, dtype=torch.bool).tril(shift), -torch.inf) if kind else scores


def attend(query, key, value, bias, _0, _1, _2, _3, dropout, kind, wants_lse, scale):
    scores = scores_of(query, key, bias, kind, scale)
    out = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), value.float())  # NaN where a row sees nothing
    return out.to(query.dtype), torch.nn.functional.pad(scores.logsumexp(-1), (0, -query.shape[1] % 32))


def gradients(out_grad, query, key, value, bias, out, *more, scale, num_splits_key):
    lse, kind = more[4], more[8]
    weights = (scores_of(query, key, bias, kind, scale) - lse[..., : query.shape[1], None]).exp()
    do, q, k, v, o = (each.float().transpose(1, 2) for each in (out_grad, query, key, value, out))
    score_grads = weights * (do @ v.mT - (do * o).sum(-1, keepdim=True)) * scale
    return *(g.transpose(1, 2).to(query.dtype) for g in (score_grads @ k, score_grads.mT @ q, weights.mT @ do)), None


@pytest.fixture
def calls(device, monkeypatch):
    """Which of torch's two kernels were called, on a machine where none of ours can run."""
    called = []
    monkeypatch.setattr("ninjaless.runtime.ops._key", lambda *_: None)  # no other test may find these plans
    for obstacle in ("triton_obstacle", "own_cuda_obstacle"):
        monkeypatch.setattr(f"ninjaless.runtime.device.{obstacle}", lambda *_, **__: "this is a test")
    if device == "cpu":
        monkeypatch.setattr(memory_efficient, "_has_kernels", lambda like: like.itemsize == 2)
    for name, twin in (("efficient_attention", attend), ("efficient_attention_backward", gradients)):
        kernel = twin if device == "cpu" else getattr(internals, name)
        monkeypatch.setattr(internals, name, lambda *a, _n=name, _k=kernel, **k: called.append(_n) or _k(*a, **k))
    return called


def without_lse_gradient(problem):
    class OutOnly(type(problem)):
        def results(self, function, *settings, **named):
            def out_only(tensors):
                return found[0] if isinstance(found := function(tensors), tuple) else found

            return super().results(out_only, *settings, **named)

    return OutOnly(*(getattr(problem, field.name) for field in dataclasses.fields(problem)))


@pytest.mark.parametrize("kind", [*problems.FUSED, *sequences.KINDS, blocks.block_problem])
def test_every_pattern(kind, device, calls):
    for seed in range(12 if device == "cpu" else 30):
        dtype = (torch.float16, torch.bfloat16)[seed % 5 == 4]
        problem = kind(seed, dtype, device, tokens=200 if device == "cpu" else 1500, dims=(8, 24, 72))
        before = len(calls)
        problem.check(gradients=False)
        if len(calls) > before:  # the others stay in float32, which has its own tests
            without_lse_gradient(problem).check()
    assert len(set(calls)) == 2


@pytest.mark.parametrize(("queries", "keys"), [(1, 300), (200, 200), (77, 300), (300, 77)])
@pytest.mark.parametrize("align", [None, "first", "last"])
def test_whole_sequences(align, queries, keys, device, calls):
    q, k, v = (torch.randn(2, n, heads, 40, device=device).half() for n, heads in ((queries, 4), (keys, 2), (keys, 2)))
    options = sequences.dense.Options(is_causal=bool(align), align=align or "last")
    settings = {"sequences": sequences.dense.Sequences(), "options": options, "seed": None}
    problem = sequences.DenseProblem("dense_attention", {"q": q, "k": k, "v": v}, settings)
    problem.check(gradients=False)
    without_lse_gradient(problem).check()
    assert len(set(calls)) == 2


def test_keys_that_find_no_room_move_no_query(device, calls):
    (q, k, v), caches = torch.randn(3, 1, 5, 1, 32, device=device).half(), torch.randn(2, 1, 9, 1, 32).to(device).half()
    new = {"lengths": torch.tensor([6], device=device), "new_keys": k, "new_values": v}
    out = cached_attention(q, *caches, **new)
    expected = dense_attention(q[:, :3].float(), *caches.float(), is_causal=True)
    torch.testing.assert_close(out[:, :3].float(), expected, rtol=0, atol=4e-3)
    assert calls


def test_the_forced_path_stays_in_float32(device, calls):
    with ninjaless.force_path("torch"):
        dense_attention(*torch.randn(3, 1, 99, 2, 32, device=device).half())
    assert not calls


def test_this_torch_has_both_kernels():
    assert internals.efficient_attention
    assert internals.efficient_attention_backward
