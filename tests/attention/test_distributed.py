"""Two gloo processes against the one-process result, gradients included."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

from ninjaless.attention import distributed, neighborhood_attention, sliding_tile_attention
from ninjaless.attention.unfused import neighborhood_scores, neighborhood_sums
from tests.ranks import on_two_ranks

WINDOWS = [(1, 1, 1), (1, 3, 1), (3, 1, 1), (1, 1, 3)]
TILES = {"canvas": (3, 4, 6), "tile": (1, 2, 2), "text_length": 3}
IMAGE_SHAPES = [(3, 7, 6, 4, 8), (3, 7, 6, 2, 8), (3, 7, 6, 2, 5), (4, 5, 5), (3, 2, 2, 8), (3, 2, 2, 5)]
VIDEO_SHAPES = [(3, 4, 77, 8), (3, 2, 77, 8), (3, 2, 77, 8)]


def on_image(q, k, v, bias, keys, values, attend=neighborhood_attention, **options):
    more = {"bias": bias, "additional_keys": keys, "additional_values": values}
    out, lse = attend(q, k, v, 3, dilation=(2, 1), return_lse=True, **more, **options)
    return out * lse[..., None]


def on_video(q, k, v):
    return sliding_tile_attention(q, k, v, WINDOWS, **TILES)


def unfused(q, k, rpb):
    return neighborhood_sums(neighborhood_scores(q, k, 3, rpb=rpb), k, 3)


def whole_problem(function, shapes):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    out = function(*inputs)
    return inputs, out, torch.autograd.grad(out, inputs, out)


def dtensors(rank):
    mesh = init_device_mesh("cpu", (2,))
    batch, whole = Shard(0), Replicate()
    cases = [
        (on_image, IMAGE_SHAPES, [batch, batch, batch, whole, batch, batch], 0),
        (on_image, IMAGE_SHAPES, [Shard(3), Shard(3), Shard(3), Shard(0), Shard(2), Shard(2)], 0),
        (on_image, IMAGE_SHAPES, [whole, Shard(3), batch, whole, whole, whole], 2),
        (on_video, VIDEO_SHAPES, [batch] * 3, 0),
        (on_video, VIDEO_SHAPES, [Shard(1)] * 3, 0),
        (on_video, VIDEO_SHAPES, [Shard(2)] * 3, 5),  # q, k and v go to heads; the output and lse come back
        (unfused, [(3, 2, 9, 4), (3, 2, 9, 4), (2, 5)], [batch, batch, whole], 0),
        (unfused, [(3, 2, 9, 4), (3, 2, 9, 4), (2, 5)], [Shard(1), Shard(1), Shard(0)], 0),
    ]
    for function, shapes, placements, collectives in cases:
        inputs, expected, expected_grads = whole_problem(function, shapes)
        placed = [
            distribute_tensor(t.detach(), mesh, [p]).requires_grad_() for t, p in zip(inputs, placements, strict=True)
        ]
        with CommDebugMode() as traffic:
            out = function(*placed)
        assert traffic.get_total_counts() <= collectives
        assert out.placements == (placements[0],)
        grads = [grad.full_tensor() for grad in torch.autograd.grad(out, placed, out)]
        torch.testing.assert_close((out.full_tensor(), *grads), (expected, *expected_grads))

    inputs, expected, _ = whole_problem(on_video, VIDEO_SHAPES)
    placed = [distribute_tensor(tensor.detach(), mesh, [Shard(1)]) for tensor in inputs]
    compiled = torch.compile(on_video, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*placed).full_tensor(), expected)
    with pytest.raises(ValueError, match="only one of q and k is a DTensor"):
        on_video(placed[0], *inputs[1:])


def summed(tensors):
    tensors = [tensor.contiguous() for tensor in tensors]
    for tensor in tensors:
        dist.all_reduce(tensor)
    return tuple(tensors)


def sequence_parallel(rank):
    inputs, expected, expected_grads = whole_problem(on_image, IMAGE_SHAPES)
    rows = [slice(0, 4), slice(4, 7)][rank]
    for lengths in (None, [4, 3]):
        shards = [tensor[:, rows] for tensor in inputs[:3]]
        out = on_image(*shards, *inputs[3:], attend=distributed.neighborhood_attention, lengths=lengths)
        torch.testing.assert_close(out, expected[:, rows])
        torch.testing.assert_close(summed(torch.autograd.grad(out, inputs, out)), expected_grads)

    inputs, expected, expected_grads = whole_problem(on_video, VIDEO_SHAPES)
    tokens = [slice(0, 40), slice(40, 77)][rank]
    out = distributed.sliding_tile_attention(*(tensor[:, :, tokens] for tensor in inputs), WINDOWS, **TILES)
    torch.testing.assert_close(out, expected[:, :, tokens])
    torch.testing.assert_close(summed(torch.autograd.grad(out, inputs, out)), expected_grads)

    tokens, text = slice(36 * rank, 36 * rank + 36), tuple(tensor[:, :, 72:] for tensor in inputs)
    out = distributed.sliding_tile_attention(*(tensor[:, :, tokens] for tensor in inputs), WINDOWS, text=text, **TILES)
    torch.testing.assert_close(out, torch.cat([expected[:, :, tokens], expected[:, :, 72:]], 2))
    upstream = torch.cat([out[:, :, :36], out[:, :, 36:] / 2], 2)  # both ranks hold the text's loss
    torch.testing.assert_close(summed(torch.autograd.grad(out, inputs, upstream)), expected_grads)

    with pytest.raises(ValueError, match="k has 1 heads and the group 2 ranks"):
        distributed.sliding_tile_attention(*(tensor[:, :1] for tensor in inputs), (1, 1, 1), **TILES)
    with pytest.raises(ValueError, match=r"lengths is \[1, 2\]"):
        distributed.sliding_tile_attention(*inputs, WINDOWS, lengths=[1, 2], **TILES)


@pytest.mark.parametrize("function", ["dtensors", "sequence_parallel"])
def test_two_ranks(function, tmp_path):
    on_two_ranks("tests.attention.test_distributed", function, tmp_path)
