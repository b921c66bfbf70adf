import pytest
import torch

from ninjaless.attention import neighborhood_attention, sliding_tile_attention, to_tile_order

X = torch.zeros(2, 8, 6, 4, 16)
MORE = torch.zeros(2, 3, 4, 16)
VIDEO = torch.zeros(1, 4, 4 * 4 * 6 + 5, 8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": X.numpy()}, "q is a ndarray; give a torch.Tensor"),
        ({"k": X.half()}, "k is torch.float16 but q is torch.float32"),
        ({"v": X.to("meta")}, "v is on meta but q is on cpu"),
        (dict.fromkeys("qkv", X.long()), "q is torch.int64; cast it to float16"),
        (dict.fromkeys("qkv", X[0, 0]), r"q has shape \[6, 4, 16\]; it must be \[batch, \*1 to 3 token axes"),
        ({"k": X.to_sparse()}, "k is a sparse or nested tensor"),
        ({"k": X[:, :7]}, r"k has shape \[2, 7, 6, 4, 16\]; it must be \[2, 8, 6, key heads, 16\]"),
        ({"k": X[..., :8]}, r"k has shape \[2, 8, 6, 4, 8\]; it must be \[2, 8, 6, key heads, 16\]"),
        ({"v": X[:1]}, r"v has shape \[1, 8, 6, 4, 16\]; it must be \[2, 8, 6, 4, value dim\]"),
        (dict.fromkeys("kv", X[..., :3, :]), "q has 4 heads and k has 3"),
        ({"v": X[..., :0]}, "v's is 0; both must be at least 1"),
        ({"kernel_size": 7}, "kernel_size 7 times dilation 1 is more than the 6 tokens of token axis 1"),
        ({"dilation": 3}, "kernel_size 3 times dilation 3 is more than the 8 tokens .* pad the input to 9"),
        ({"kernel_size": (3, 3, 3)}, r"kernel_size is \(3, 3, 3\); give a positive int, or 2 of them"),
        ({"kernel_size": 0}, "kernel_size is 0"),
        ({"kernel_size": 3.0}, "kernel_size is 3.0"),
        ({"stride": True}, "stride is True"),
        ({"stride": (1, 4)}, "stride 4 is more than kernel_size 3 on token axis 1"),
        ({"is_causal": (1, 0)}, r"is_causal is \(1, 0\); give a bool, or 2 of them"),
        ({"scale": float("nan")}, "scale is nan; give a finite number"),
        ({"scale": "1"}, "scale is '1'"),
        ({"bias": torch.zeros(4, 3, 3)}, r"bias has shape \[4, 3, 3\]; it must be \[4, 5, 5\]"),
        ({"bias": torch.zeros(4, 5, 5).double()}, "bias is torch.float64 on cpu; it must be torch.float32"),
        ({"additional_keys": MORE}, "additional_values is None; give both"),
        ({"additional_keys": MORE[0], "additional_values": MORE}, r"it must be \[2, tokens, 4, 16\]"),
        ({"additional_keys": MORE, "additional_values": MORE[:, :2]}, r"it must be \[2, 3, 4, 16\]"),
    ],
)
def test_neighborhood_attention_names_the_mistake(changes, message):
    with pytest.raises(ValueError, match=message):
        neighborhood_attention(**{"q": X, "k": X, "v": X, "kernel_size": 3} | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict.fromkeys("qkv", VIDEO[0]), r"it must be \[batch, heads, tokens, dim\]"),
        ({"k": VIDEO[:, :, 1:]}, r"it must be \[1, key heads, 101, 8\]"),
        ({"window": [(1, 1, 1)] * 3}, "window has 3 triples but q has 4 heads; give 4"),
        ({"window": (1, 1)}, r"window is \(1, 1\)"),
        ({"window": [(1, 1, 1)] * 3 + [(1, 0, 1)]}, r"window\[3\] is \(1, 0, 1\)"),
        ({"canvas": (4, 4, 8)}, r"q has 101 tokens but canvas \(4, 4, 8\) holds 128"),
        ({"canvas": "4x4x6"}, "canvas is '4x4x6'"),
        ({"tile": (2, 2)}, r"tile is \(2, 2\)"),
        ({"text_length": 6}, "text_length is 6 but q has 5 tokens after .* from 0 to 5"),
        ({"text_length": -1}, "text_length is -1"),
    ],
)
def test_sliding_tile_attention_names_the_mistake(changes, message):
    arguments = dict.fromkeys("qkv", VIDEO) | {"window": (1, 1, 1), "canvas": (4, 4, 6), "tile": (2, 2, 2)}
    with pytest.raises(ValueError, match=message):
        sliding_tile_attention(**arguments | changes)


def test_tile_order_names_a_short_sequence():
    with pytest.raises(ValueError, match="dim 1 of x has 4 tokens but canvas"):
        to_tile_order(VIDEO, (4, 4, 6), dim=1)


def test_an_empty_batch_gives_an_empty_result():
    q = X[:0].clone().requires_grad_()
    out, lse = neighborhood_attention(q, q, q[..., :5], 3, return_lse=True)
    assert (out.shape, lse.shape) == ((0, 8, 6, 4, 5), (0, 8, 6, 4))
    assert torch.autograd.grad(out.sum(), q)[0].shape == q.shape
    assert sliding_tile_attention(*[VIDEO[:0]] * 3, (1, 1, 1), canvas=(4, 4, 6)).shape == (0, 4, 101, 8)


def test_no_additional_keys_is_the_same_as_none():
    q = torch.randn(X.shape)
    out = neighborhood_attention(q, q, q, 3, additional_keys=MORE[:, :0], additional_values=MORE[:, :0])
    assert torch.equal(out, neighborhood_attention(q, q, q, 3))
