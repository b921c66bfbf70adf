"""What users reported against NATTEN and FastVideo, reduced. Those that need a large GPU are in test_gpu.py."""

import pytest
import torch

from ninjaless.attention import neighborhood_attention, sliding_tile_attention
from tests.attention.problems import Problem


def neighborhood(device, shape, value_dim=None, dtype=torch.float16, **settings):
    q, k = torch.randn(2, *shape, dtype=dtype, device=device)
    v = torch.randn(*shape[:-1], value_dim or shape[-1], dtype=dtype, device=device)
    rank = len(shape) - 3
    defaults = {"stride": (1,) * rank, "dilation": (1,) * rank, "is_causal": (False,) * rank}
    return Problem("neighborhood_attention", {"q": q, "k": k, "v": v}, defaults | settings)


def test_wide_values_with_a_large_dilation(device):
    neighborhood(device, (1, 48, 48, 1, 32), 384, torch.float32, kernel_size=(3, 3), dilation=(16, 16)).check()


def test_gradients_with_partial_tiles(device):
    neighborhood(device, (1, 13, 11, 2, 32), kernel_size=(5, 3), dilation=(2, 3)).check()


def test_a_head_dim_of_12(device):
    neighborhood(device, (1, 8, 8, 2, 12), kernel_size=(3, 3)).check()


def test_a_kernel_or_an_axis_of_one(device):
    neighborhood(device, (1, 4, 8, 1, 8), kernel_size=(1, 3)).check()
    neighborhood(device, (1, 1, 4, 8, 1, 8), kernel_size=(1, 3, 3)).check()


def test_an_axis_shorter_than_its_window(natten_of):
    with pytest.raises(ValueError, match="more than the 2 tokens of token axis 0"):
        natten_of("0.21.7").na1d(*torch.randn(3, 1, 2, 1, 8), 3)


def test_allin1s_old_names(natten_of, device):
    (q, k), rpb = torch.randn(2, 1, 2, 40, 12, device=device), torch.randn(2, 9, device=device)
    assert natten_of("0.17.4").functional.natten1dqkrpb(q, k, rpb, 5, 8).shape == (1, 2, 40, 5)


def test_padding_is_hidden_by_the_documented_extra_channel():
    q, k, v = torch.randn(3, 2, 16, 1, 8)
    padding = (torch.arange(16) >= torch.tensor([[16], [9]]))[..., None, None]
    extended = torch.cat([q, torch.ones_like(q[..., :1])], -1), torch.cat([k, padding * -1e4], -1)
    out, other = (neighborhood_attention(*extended, v + 99 * padding * junk, 5, scale=8**-0.5) for junk in (0, 1))
    assert torch.equal(out[1, :9], other[1, :9])
    torch.testing.assert_close(out[0], neighborhood_attention(q, k, v, 5)[0])
    with pytest.raises(TypeError, match="attn_mask"):
        neighborhood_attention(q, k, v, 5, attn_mask=padding)


@pytest.mark.parametrize("text_length", [300, 396])
def test_another_canvas_a_long_text_and_float16(enable, device, text_length):
    enable("st_attn")
    from st_attn import sliding_tile_attention as theirs

    q, k, v = torch.randn(3, 1, 2, 12 * 16 * 24 + 396, 64, dtype=torch.float16, device=device)
    windows = [(1, 1, 3), (2, 1, 1)]
    settings = {"window": windows, "canvas": (12, 16, 24), "tile": (6, 8, 8), "text_length": text_length}
    if device == "cuda":
        Problem("sliding_tile_attention", {"q": q, "k": k, "v": v}, settings).check()
    expected = sliding_tile_attention(q, k, v, **settings)
    assert torch.equal(theirs(q, k, v, windows, text_length, True, "12x16x24"), expected)
    assert torch.equal(theirs(q, k, v, windows, torch.tensor(text_length), img_latent_shape="12*16*24"), expected)
    with pytest.raises(ValueError, match="has_text is False and q has 5004 tokens"):
        theirs(q, k, v, windows, 0, False, "12x16x24")
