"""The stand-in's rotary embeddings and padding."""

import io

import pytest
import torch

from tests.compat import flash_reference as reference
from tests.compat.flash_reference import assert_close, assert_same_gradients, exact, int32, randn


def all_turned(x, cos, sin, firsts, interleaved=False):
    rows = [range(first, first + len(each)) for each, first in zip(x, firsts, strict=True)]
    return [reference.turned(each, cos, sin, positions, interleaved) for each, positions in zip(x, rows, strict=True)]


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(("interleaved", "pairs", "firsts"), [(False, 6, [3, 3]), (True, 4, [7, 0])])
def test_turning_a_batch(flash_attn, device, inplace, interleaved, pairs, firsts):
    x, (cos, sin) = randn(device, 2, 5, 3, 12).requires_grad_(), reference.rotary_tables(device, 12, pairs)
    before, offsets = exact(x), firsts[0] if firsts[0] == firsts[1] else int32(device, firsts)
    expected = torch.stack(all_turned(before, cos, sin, firsts, interleaved))
    out = flash_attn.layers.rotary.apply_rotary_emb(x, cos, sin, interleaved, inplace, offsets)
    assert_close(out, expected)
    assert_close(x, expected if inplace else before)
    assert_same_gradients(out, [x], expected, [before])
    rows = torch.tensor(firsts)[:, None] + torch.arange(5)
    plain = flash_attn.layers.rotary.apply_rotary_emb_torch(before.to(x), cos[rows], sin[rows], interleaved)
    assert_close(plain, expected)


def test_turning_packed_sequences_and_back(flash_attn, device):
    x, (cos, sin), offsets = randn(device, 12, 2, 8), reference.rotary_tables(device, 7, 4), [1, 4, 4, 10]
    before, options = exact(x), (int32(device, [2, 0, 2]), int32(device, offsets), 6)
    first, _, last = all_turned(reference.pieces(before, [1, 4, 4, 9]), cos, sin, [2, 0, 2])
    assert flash_attn.ops.triton.rotary.apply_rotary(x, cos, sin, *options, inplace=True) is x
    # Row 9 is past the end of the tables, and rows 0, 10 and 11 are in no sequence.
    assert_close(x, torch.cat([before[:1], first, last, before[9:]]))
    assert_close(flash_attn.ops.triton.rotary.apply_rotary(x, cos, sin, *options, conjugate=True), before)


def test_turning_in_place_leaves_a_saved_sibling_usable(flash_attn):
    weight, (cos, sin) = torch.randn(3, 1, 5, 2, 8, requires_grad=True), reference.rotary_tables("cpu", 5, 4)
    turn = flash_attn.layers.rotary.apply_rotary_emb

    def loss(inplace):
        q, k, v = (weight * 2).unbind()
        return (v.square() * turn(q, cos, sin, inplace=inplace) * turn(k, cos, sin, inplace=inplace)).sum()

    expected = torch.autograd.grad(loss(False), weight)
    for each in (loss, torch.compile(loss, fullgraph=True, backend="aot_eager")):
        torch.testing.assert_close(torch.autograd.grad(each(True), weight), expected)


@pytest.mark.parametrize("form", ["qkv", "grouped", "q and kv"])
@pytest.mark.parametrize("scale_base", [None, 4])
def test_the_layer(flash_attn, device, form, scale_base):
    layer = flash_attn.layers.rotary.RotaryEmbedding(8, 100, scale_base=scale_base, device=device)
    x = randn(device, 2, 5, 3, 2, 12).requires_grad_()
    before, steps, fractions = exact(x), torch.arange(7.0)[:, None], torch.arange(4) / 4
    angles, decay = steps * 100**-fractions, ((fractions + 0.4) / 1.4) ** ((steps - 3) / 4 if scale_base else 0)
    q, k = (
        torch.stack(all_turned(before[:, :, part], angles.cos() * size, angles.sin() * size, [2, 2]))
        for part, size in enumerate([decay, 1 / decay])
    )
    expected = torch.stack([q, k, before[:, :, 2]], 2)
    with torch.inference_mode():  # these tables cannot be saved for a backward pass
        fresh = x.clone()
        assert layer(fresh, seqlen_offset=2) is fresh
    if form == "q and kv":
        q, kv = layer(x[:, :, 0], x[:, :, 1:], int32(device, [2, 2]), max_seqlen=7)
        out = torch.cat([q[:, :, None], kv], 2)
    else:
        out = layer(x.flatten(2, 3) if form == "grouped" else x, seqlen_offset=2, num_heads_q=2).view_as(x)
    for result in (out, x, fresh):
        assert_close(result, expected)
    assert_same_gradients(out, [x], expected, [before])


@pytest.mark.parametrize(("version", "fifth"), [("2.7.4", False), ("2.8.3", "cpu")])
def test_the_layer_keeps_its_angles_when_cast(flash_attn_of, version, fifth):
    layer_type = flash_attn_of(version).layers.rotary.RotaryEmbedding
    assert layer_type(8, 1e4, False, None, fifth).pos_idx_in_fp32 == (version == "2.8.3")
    torch.save(layer_type(8, pos_idx_in_fp32=True).bfloat16(), stored := io.BytesIO())
    layer = torch.load(io.BytesIO(stored.getvalue()), weights_only=False)
    layer._update_cos_sin_cache(1002, device=torch.device("cpu"), dtype=torch.float32)
    torch.testing.assert_close(layer._sin_cached[1001], (1001 / 10.0 ** torch.arange(4)).sin(), atol=1e-4, rtol=0)
    assert not layer.state_dict()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seqlen_offsets": 2}, "cos has 6 rows; give at least 7"),
        ({"seqlen_offsets": torch.zeros(2)}, "seqlen_offsets is torch.float32"),
        ({"seqlen_offsets": torch.arange(3)}, r"seqlen_offsets has shape \[3\]; it must be \[2\]"),
        ({"cu_seqlens": torch.arange(3)}, "x has shape .* since cu_seqlens is given"),
        ({"x": torch.ones(2, 5, 1, 6)}, "cos has 4 columns; give at most 3"),
    ],
)
def test_rotary_names_a_mistake(flash_attn, changes, message):
    arguments = {"x": torch.ones(2, 5, 1, 8), "cos": torch.ones(6, 4), "sin": torch.ones(6, 4)} | changes
    with pytest.raises(ValueError, match=message):
        flash_attn.layers.rotary.apply_rotary_emb(**arguments)


@pytest.mark.parametrize("version", ["2.6.3", "2.8.3"])
def test_unpadding_and_padding(flash_attn_of, device, version):
    padding, x = flash_attn_of(version).bert_padding, randn(device, 3, 4, 2).requires_grad_()
    mask = torch.tensor([[0, 1, 1, 1], [0, 0, 0, 0], [1, 0, 1, 0]], device=device)
    tokens, indices, cu_seqlens, longest, *lengths = padding.unpad_input(x, mask)
    assert (indices.tolist(), cu_seqlens.tolist(), longest) == ([1, 2, 3, 8, 10], [0, 3, 3, 5], 3)
    assert (indices.dtype, cu_seqlens.dtype, type(longest)) == (torch.int64, torch.int32, int)
    assert [(each.tolist(), each.dtype) for each in lengths] == [([3, 0, 2], torch.int32)] * (version == "2.8.3")
    padded = padding.pad_input(tokens, indices, 3, 4)
    assert torch.equal(padded, x * mask[..., None])
    assert torch.equal(torch.autograd.grad(padded, x, x)[0], padded)
    with pytest.raises(ValueError, match=r"attention_mask has shape \[3, 3\] and hidden_states has \[3, 4, 2\]"):
        padding.unpad_input(x, mask[:, 1:])


def test_unused_tokens_and_concatenated_sequences(flash_attn):
    padding, x = flash_attn.bert_padding, torch.arange(8).view(2, 4, 1)
    used, unused = torch.tensor([[[1, 1, 0, 0], [1, 0, 0, 0]], [[0, 0, 1, 0], [0, 0, 0, 0]]]).bool()
    tokens, _, cu_seqlens, longest, lengths = padding.unpad_input(x, used, unused)
    assert (tokens.flatten().tolist(), cu_seqlens.tolist(), longest, lengths.tolist()) == (
        [0, 1, 2, 4],
        [0, 3, 4],
        3,
        [2, 1],
    )
    listed = torch.tensor([[1, 2, 0, 0], [2, 0, 0, 0]])
    tokens, _, cu_seqlens, longest = padding.unpad_input_for_concatenated_sequences(x, listed)
    assert (tokens.flatten().tolist(), cu_seqlens.tolist(), longest) == ([0, 1, 2, 4, 5], [0, 1, 3, 5], 2)
