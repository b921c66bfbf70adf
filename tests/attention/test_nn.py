import pytest
import torch

from ninjaless.attention import nn
from tests.attention import reference

LAYERS = {1: nn.NeighborhoodAttention1D, 2: nn.NeighborhoodAttention2D, 3: nn.NeighborhoodAttention3D}


@pytest.mark.parametrize("rank", LAYERS)
def test_is_projection_attention_projection(rank):
    layer = LAYERS[rank](12, 3, 3, stride=2, dilation=2, qk_scale=0.4, rel_pos_bias=True).double()
    x = torch.randn(2, *[7] * rank, 12, dtype=torch.float64)
    q, k, v = (part.unflatten(-1, (3, 4)) for part in layer.qkv(x).chunk(3, -1))
    out, _ = reference.neighborhood_attention(
        q, k, v, [3] * rank, [2] * rank, [2] * rank, [False] * rank, 0.4, layer.rpb
    )
    torch.testing.assert_close(layer(x), layer.proj(out.flatten(-2)))


def test_the_state_dict_is_nattens():
    def shapes(**options):
        state = nn.NeighborhoodAttention2D(8, 2, (3, 5), **options).state_dict()
        return [(name, list(tensor.shape)) for name, tensor in state.items()]

    projections = [("qkv.weight", [24, 8]), ("qkv.bias", [24]), ("proj.weight", [8, 8]), ("proj.bias", [8])]
    assert shapes() == projections
    assert shapes(rel_pos_bias=True) == [("rpb", [2, 5, 9]), *projections]


def test_dropping_weights_changes_training_only():
    layer, x = nn.NeighborhoodAttention2D(8, 2, 3, attn_drop=0.5, rel_pos_bias=True), torch.randn(2, 5, 6, 8)
    dropped, kept = layer(x), layer.eval()(x)
    assert not torch.allclose(dropped, kept, atol=1e-3)
    layer.train().attn_drop.p = 1e-12
    torch.testing.assert_close(layer(x), kept)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="num_heads is 3 and embed_dim is 8"):
        nn.NeighborhoodAttention1D(8, 3, 3)
    with pytest.raises(ValueError, match="dropping weights needs a stride of 1"):
        nn.NeighborhoodAttention1D(8, 2, 3, stride=2, attn_drop=0.1)
    with pytest.raises(ValueError, match=r"x has shape \[1, 8, 5, 5\]; it must be \[batch, tokens, tokens, 8\]"):
        nn.NeighborhoodAttention2D(8, 2, 3)(torch.zeros(1, 8, 5, 5))
