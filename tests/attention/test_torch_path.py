import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from ninjaless.attention import neighborhood_attention, sliding_tile_attention
from ninjaless.attention.backends import Scoring, pytorch
from ninjaless.attention.buffers import Buffers
from ninjaless.attention.patterns.chunks import Budget
from ninjaless.attention.patterns.neighborhood import Axis, Neighborhood
from tests.attention.golden import golden_cases
from tests.attention.problems import KINDS
from tests.processes import run_python


@pytest.mark.parametrize("seed", range(90))
@pytest.mark.parametrize("kind", KINDS)
def test_matches_the_dense_reference(kind, seed):
    kind(seed, torch.float64, tokens=500).check()


@pytest.mark.parametrize("seed", range(9))
@pytest.mark.parametrize("kind", KINDS)
def test_matches_with_one_block_in_each_chunk(kind, seed, monkeypatch):
    monkeypatch.setattr(Budget, "blocks", lambda *_: 1)
    kind(seed, torch.float64).check()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", KINDS)
def test_half_precision(kind, dtype):
    for seed in range(6):
        kind(seed, dtype).check()


@pytest.mark.parametrize(("settings", "tensors"), golden_cases("fused_0.21.7"))
def test_matches_natten(settings, tensors):
    more = {name: tensors.get(name) for name in ("additional_keys", "additional_values")}
    out, lse = neighborhood_attention(
        tensors["query"], tensors["key"], tensors["value"], **settings, **more, return_lse=True
    )
    torch.testing.assert_close(out, tensors["out"], rtol=1e-5, atol=2e-6)
    torch.testing.assert_close(lse, tensors["lse"], rtol=1e-5, atol=2e-6)


def test_padding_after_the_text_is_never_read():
    q, k, v = torch.randn(3, 1, 2, 8 + 6, 4)
    expected = sliding_tile_attention(q, k, v, (1, 1, 1), canvas=(2, 2, 2), tile=(1, 2, 2), text_length=2)
    k[:, :, 10:] = v[:, :, 10:] = torch.nan
    assert torch.equal(
        sliding_tile_attention(q, k, v, (1, 1, 1), canvas=(2, 2, 2), tile=(1, 2, 2), text_length=2), expected
    )


def test_work_grows_linearly_with_tokens():
    def operations(side):
        q = torch.empty(1, side, side, 2, 32, device="meta")
        with FlopCounterMode(display=False) as counter:
            pytorch.forward(Neighborhood((Axis(side, 7),) * 2), Buffers(q, q, q), Scoring(1.0))
        return counter.get_total_flops()

    assert operations(512) == 16 * operations(128) > 0


def test_a_large_image_takes_under_2_gb():
    pytest.importorskip("resource")
    peak = run_python("""
        import resource, sys, torch
        from ninjaless.attention import neighborhood_attention
        neighborhood_attention(*torch.randn(3, 1, 512, 512, 2, 32), 7)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
    """)
    assert int(peak) < 2e9
