"""What makes a comparison fair: a peer does the same job, in the order that suits it."""

import gc
import random
import sys
import types
import weakref

import pytest
import torch

from ninjaless.attention import neighborhood_attention
from ninjaless.attention.patterns.neighborhood import Axis, Neighborhood
from ninjaless.bench import attention, attention_peers, cases, catalog, flex, published, video_sparse


@pytest.mark.parametrize("seed", range(12))
def test_flexattentions_tiles_and_mask_give_our_result(seed):
    pick, axes = random.Random(seed).choice, []
    for _ in range(1 + seed % 3):
        kernel, dilation, is_causal = pick([2, 3, 5]), pick([1, 1, 2, 3]), pick([False, False, True])
        axes.append(Axis(kernel * dilation + pick(range(4)), kernel, pick([1, 2]), dilation, is_causal))
    tiling = flex.Tiling(tuple(axes), tuple(pick([1, 2, 4]) for _ in axes))
    inputs = torch.randn(3, 2, *(axis.length for axis in axes), 2, 8, dtype=torch.float64)
    q, k, v = map(tiling.arranged, inputs)
    tokens = torch.arange(q.shape[2])
    some, every = (
        each.repeat_interleave(tiling.block, 0).repeat_interleave(tiling.block, 1) for each in tiling.blocks()
    )
    seen = every | (some & tiling.visible(tokens[:, None], tokens))
    out = tiling.restored(torch.nn.functional.scaled_dot_product_attention(q, k, v, seen))
    torch.testing.assert_close(
        out, neighborhood_attention(*inputs, **attention_peers.window_of(Neighborhood(tuple(axes))))
    )


def test_a_dilation_group_that_fits_a_small_block_gets_one():
    tilings = flex.tilings(Neighborhood((Axis(56, 7, dilation=8),) * 2))
    assert (tilings[-1].tile, tilings[-1].scores) == ((8, 8), 64 * 64**2)


@pytest.mark.parametrize(
    "prepare",
    [lambda: attention_peers.fastvideo(attention.HUNYUAN, 24), lambda: video_sparse.fastvideo(None, 1, False)],
)
def test_fastvideos_fallback_is_timed_only_where_it_has_no_cuda_kernels(prepare, monkeypatch, tmp_path):
    (tmp_path / "fastvideo_kernel_ops.py").write_text("raise ImportError('libcudart.so.13: cannot open')")
    ops = types.SimpleNamespace(sliding_tile_attention=print, video_sparse_attn=print)
    extensions = types.ModuleType("fastvideo_kernel._C")
    extensions.__path__ = [str(tmp_path)]
    monkeypatch.setitem(sys.modules, "fastvideo_kernel.ops", ops)
    monkeypatch.setitem(sys.modules, "fastvideo_kernel._C", extensions)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 9))
    assert callable(prepare())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    with pytest.raises(ImportError, match="libcudart"):
        prepare()


def test_each_published_name_is_a_case():
    names = {case.name for listed in catalog.families(None, []).values() for case in listed()}
    assert set(published.NAMES) - names <= {"wan-block"}  # which needs diffusers


def test_a_peers_result_is_compared_in_our_layout(monkeypatch):
    monkeypatch.setattr(cases.timing, "peak_bytes", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: 0)

    def version(factor, flips=False):
        x = torch.randn(9) * factor
        return cases.Arranged(lambda: x.flip(0), lambda out: out.flip(0), "backwards") if flips else lambda: x

    peers = {"same": cases.Peer(lambda: version(1, True)), "wrong": cases.Peer(lambda: version(1.5))}
    peers |= {"own": cases.Peer(lambda: version(1), is_rival=False), "other": cases.Peer(lambda: version(9), False)}
    case = cases.Case("model", "", lambda _: cases.ModelTrial(lambda: version(1), peers))
    found = cases.measure(case, torch.device("cpu"), print, only_rivals=True)["peers"]
    differences = {name: each.get("difference") for name, each in found.items()}
    assert (differences, found["same"]["setting"]) == (
        {"same": 0, "wrong": pytest.approx(0.5), "other": None},
        "backwards",
    )


def test_peak_memory_is_the_models_own(monkeypatch):
    """Each model takes one byte, and only the garbage collector can free it."""
    living = weakref.WeakSet()
    monkeypatch.setattr(cases.timing, "peak_bytes", lambda _: len(living))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: len(living))

    def version():
        def call():
            return call and torch.ones(1)

        living.add(call)
        return call

    gc.disable()
    try:
        version()
        case = cases.Case("model", "", lambda _: cases.ModelTrial(version, {"peer": cases.Peer(version)}))
        found = cases.measure(case, torch.device("cpu"), print)
    finally:
        gc.enable()
    assert (found["peak_bytes"], found["peers"]["peer"]["peak_bytes"]) == (1, 1)


def test_work_that_was_queued_before_is_not_timed(monkeypatch):
    """A made-up device, on which a call takes a second."""
    clock = {"now": 0, "queued": 0}
    monkeypatch.setattr(cases.timing.time, "perf_counter", lambda: clock["now"])
    monkeypatch.setattr(torch.cpu, "synchronize", lambda: clock.update(now=clock["now"] + clock["queued"], queued=0))
    assert cases.timing.wall_milliseconds(lambda: clock.update(queued=clock["queued"] + 1), torch.device("cpu")) == 1000
