"""What the stand-ins for fastvideo-kernel and vsa compute, against dense float64 attention."""

import itertools
import math
from importlib import import_module

import pytest
import torch

from ninjaless import attention
from tests.accuracy import overall_error


@pytest.fixture
def kernel(fastvideo_kernel_of):
    return fastvideo_kernel_of("0.3.5")


def random(device, *shape):
    return torch.randn(shape, device=device, dtype=torch.float32 if device == "cpu" else torch.bfloat16)


def is_real(sizes, block):
    return (torch.arange(block, device=sizes.device) < sizes[:, None]).flatten()


def padded(device, sizes, block, count):
    """Tensors [2, 2, tokens, 64] whose padding is zeros."""
    return [random(device, 2, 2, len(sizes) * block, 64) * is_real(sizes, block)[:, None] for _ in range(count)]


def masked(q, k, v, seen, scale=None):
    """The result and the lse in base 2."""
    scores = (q @ k.mT * (scale or q.shape[-1] ** -0.5)).masked_fill(~seen, -1e30)
    lse = (scores.logsumexp(-1) / math.log(2)).masked_fill(~seen.any(-1), -math.inf)
    return (scores.softmax(-1) * seen) @ v, lse


def by_blocks(q, k, v, block_map, sizes, block):
    return masked(q, k, v, block_map.repeat_interleave(block, -2).repeat_interleave(block, -1) & is_real(sizes, block))


def video_sparse(q, k, v, gate, key_sizes, query_sizes, top_k, block):
    means = [
        each.unflatten(2, (-1, block)).sum(3) / sizes[:, None]
        for each, sizes in ((q, query_sizes), (k, key_sizes), (v, key_sizes))
    ]
    scores = means[0] @ means[1].mT / math.sqrt(q.shape[-1])
    chosen = scores >= scores.topk(top_k).values[..., -1:]
    coarse = (scores.softmax(-1) @ means[2]).repeat_interleave(block, 2)
    return by_blocks(q, k, v, chosen, key_sizes, block)[0] + coarse * gate


def assert_agree(ours, exact, inputs):
    """In their results and gradients."""
    found = []
    for function, dtype in ((ours, inputs[0].dtype), (exact, torch.float64)):
        leaves = [each.detach().to(dtype).requires_grad_() for each in inputs]
        out = function(*leaves)
        weights = torch.linspace(0, 1e3, out.numel(), device=out.device).sin().view(out.shape).to(inputs[0].dtype)
        found.append((out, *torch.autograd.grad(out, leaves, weights.to(dtype))))
    assert found[0][0].dtype == inputs[0].dtype
    for actual, expected in zip(*found, strict=True):
        assert actual.shape == expected.shape
        assert overall_error(actual, expected) < (1e-5 if actual.dtype == torch.float32 else 1e-2)


def heads_last(function):
    """A `_bshd` function, as one that takes heads first."""

    def call(*arguments, **named):
        def turned(x):
            return x.transpose(1, 2).contiguous() if torch.is_tensor(x) and x.is_floating_point() else x

        result = function(*map(turned, arguments), **{name: turned(each) for name, each in named.items()})
        out, *rest = result if isinstance(result, tuple) else [result]
        assert out.is_contiguous()
        return (out.transpose(1, 2), *rest) if rest else out.transpose(1, 2)

    return call


@pytest.mark.parametrize(("tile", "is_bshd"), [((4, 4, 4), False), ((4, 4, 8), False), ((4, 8, 8), True)])
def test_video_sparse_attn(kernel, device, tile, is_bshd):
    block = math.prod(tile)
    key_sizes, query_sizes = torch.tensor([block, 8, 33], device=device), torch.tensor([16, block], device=device)
    (q, gate), (k, v) = padded(device, query_sizes, block, 2), padded(device, key_sizes, block, 2)
    # The blocks' scores are far apart, so that bfloat16 chooses as float64 does.
    q[..., 0] = is_real(query_sizes, block) * 4
    k[..., 0] = is_real(key_sizes, block) * torch.tensor([1, -3, 3], device=device).repeat_interleave(block)
    function = heads_last(kernel.video_sparse_attn_bshd) if is_bshd else kernel.video_sparse_attn
    assert_agree(
        lambda q, k, v, gate: function(q, k, v, key_sizes, query_sizes, 2, tile, compress_attn_weight=gate),
        lambda *inputs: video_sparse(*inputs, key_sizes, query_sizes, 2, block),
        [q, k, v, gate],
    )


@pytest.mark.parametrize("spec", ["fastvideo-kernel==0.2.2", "vsa"])
def test_the_early_call_has_one_list_of_sizes(enable, spec):
    enable(spec)
    function = import_module(spec.partition("=")[0].replace("-", "_")).video_sparse_attn
    sizes = torch.tensor([64, 8, 33, 16], dtype=torch.int32)
    assert_agree(
        lambda q, k, v: function(q, k, v, variable_block_sizes=sizes, topk=2, block_size=(4, 4, 4)),
        lambda *inputs: video_sparse(*inputs, 1, sizes, sizes, 2, 64),
        padded("cpu", sizes, 64, 3),
    )


def test_an_int_is_a_tiles_side_or_its_volume(kernel):
    sizes = torch.tensor([64, 8, 33])
    arguments = *padded("cpu", sizes, 64, 3), sizes, sizes, 2
    expected = kernel.video_sparse_attn(*arguments, (4, 4, 4))
    assert torch.equal(kernel.video_sparse_attn(*arguments, 4), expected)
    assert torch.equal(kernel.video_sparse_attn(*arguments), expected)


@pytest.mark.parametrize("form", ["map", "lists", "128", "128_bshd", "256", "256_bshd"])
def test_block_sparse_attn(kernel, device, form):
    block = int(form[:3]) if form[0].isdigit() else 64
    sizes = torch.tensor([block, 5, block - 1], device=device)
    inputs = [random(device, 1, 2, blocks * block, 64) for blocks in (2, 3, 3)]
    block_map = torch.tensor([[[1, 1, 0], [0, 0, 0]], [[0, 1, 1], [1, 0, 1]]], device=device)  # ints, with no batch
    blocks = [block_map]
    if form == "lists":
        function, blocks = kernel.block_sparse_attn_from_indices, kernel.triton_kernels.index.map_to_index(block_map)
    elif form == "map":
        function = kernel.block_sparse_attn
    else:
        function = getattr(kernel.block_sparse_attn_256, f"block_sparse_attn_{form}")
        function = heads_last(function) if "bshd" in form else function

    def exact(*inputs):
        return by_blocks(*inputs, block_map.bool(), sizes, block)

    assert_agree(lambda *x: function(*x, *blocks, sizes)[0], lambda *x: exact(*x)[0], inputs)
    aux = function(*[each.requires_grad_() for each in inputs], *blocks, sizes)[1]
    assert not aux.requires_grad
    torch.testing.assert_close(aux, exact(*[each.double() for each in inputs])[1].float(), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("query_block", "scale"), [(128, None), (64, 0.2)])
def test_sla_takes_a_length_that_ends_within_a_block(kernel, device, query_block, scale):
    from fastvideo_kernel.triton_kernels.sla_triton import _attention

    lists = torch.rand(2, 2, -(-300 // query_block), 5, device=device).topk(2).indices
    block_map = kernel.triton_kernels.index.topk_index_to_map(lists, 5)
    seen = block_map.repeat_interleave(query_block, 2).repeat_interleave(64, 3)[..., :300, :300]
    assert_agree(
        lambda *inputs: _attention.apply(*inputs, block_map.to(torch.int8), lists, 2, query_block, 64, scale),
        lambda *inputs: masked(*inputs, seen, scale)[0],
        random(device, 3, 2, 2, 300, 64).unbind(),
    )


@pytest.mark.parametrize("has_query_sizes", [False, True])
def test_packed_sequences_see_only_their_own_blocks(kernel, device, has_query_sizes):
    def tensors(*rows):
        return [torch.tensor(row, dtype=torch.int32, device=device) for row in rows]

    key_sizes, query_sizes = tensors([10, 64], [64, 3, 20]), tensors([64, 6], [30])
    query_offsets, key_offsets = tensors([0, 70, 100], [0, 74, 161])
    if has_query_sizes:
        query_sizes[0] = query_sizes[0].flip(0)
    lists = tensors([[[[1, 2], [0, 1]]] * 2], [[[[2, -1, 1, 0]]] * 2])  # the 2 and the -1 would be a neighbour's
    counts = tensors([[[2, 2]] * 2], [[[3]] * 2])
    seen = torch.tensor([[0, 1, 0, 0, 0], [1, 1, 0, 0, 0], [0, 0, 0, 1, 1]], device=device).bool()
    seen = seen.repeat_interleave(torch.cat(query_sizes), 0).repeat_interleave(torch.cat(key_sizes), 1)
    arguments = query_offsets, key_offsets, lists, counts, key_sizes, query_sizes if has_query_sizes else None
    assert_agree(
        lambda *inputs: kernel.block_sparse_attn_varlen(*inputs, *arguments),
        lambda *inputs: masked(*[each.transpose(0, 1) for each in inputs], seen)[0].transpose(0, 1),
        [random(device, tokens, 2, 64) for tokens in (100, 161, 161)],
    )


def test_sliding_tile_attention(fastvideo_kernel_of):
    inputs, windows = random("cpu", 3, 1, 2, 6 * 8 * 24 + 9, 16), [(1, 1, 1), (1, 1, 3)]
    out = fastvideo_kernel_of("0.2.2").sliding_tile_attention(*inputs, windows, 5, True, "6x8x24")
    assert torch.equal(out, attention.sliding_tile_attention(*inputs, windows, canvas=(6, 8, 24), text_length=5))


def test_it_compiles_whole(kernel):
    sizes = torch.tensor([64, 8, 33])
    arguments = *padded("cpu", sizes, 64, 3), sizes, sizes, 2, (4, 4, 4)
    compiled = torch.compile(kernel.video_sparse_attn, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*arguments), kernel.video_sparse_attn(*arguments))


def test_the_layout_of_a_grid_with_clipped_tiles(kernel):
    shape, tokens = (5, 6, 9), torch.arange(270).view(5, 6, 9)
    corners = itertools.product(*(range(0, length, 4) for length in shape))
    tiles = [tokens[t : t + 4, h : h + 4, w : w + 4].flatten().tolist() for t, h, w in corners]
    found = kernel.build_vsa_metadata(shape, device="cpu")
    order = found["tile_partition_indices"]
    assert order.tolist() == [token for tile in tiles for token in tile]
    assert order[kernel.get_reverse_tile_partition_indices(shape, (4, 4, 4), "cpu")].tolist() == list(range(270))
    assert found["variable_block_sizes"].tolist() == list(map(len, tiles))
    assert found["non_pad_index"].tolist() == [64 * i + j for i, tile in enumerate(tiles) for j in range(len(tile))]
    assert (found["num_tiles"], found["max_block_size"]) == ((2, 2, 3), 64)


def test_the_helpers_for_blocks(kernel):
    helpers, index = kernel.triton_kernels.fused_compress_topk, kernel.triton_kernels.index
    block_map = helpers.fused_topk_mask(torch.tensor([[[[1.0, 0, 1, 2], [0, 3, 0, 0]]]]), 2)
    lists, counts = index.map_to_index(block_map)
    assert (lists.tolist(), counts.tolist()) == ([[[[0, 3, -1, -1], [0, 1, -1, -1]]]], [[[2, 2]]])
    assert lists.dtype == counts.dtype == torch.int32
    transposed = index.topk_index_to_map(lists, 4, transpose_map=True)
    assert torch.equal(transposed, block_map)
    assert transposed.mT.is_contiguous()
    means = helpers.fused_block_mean(torch.tensor([1.0, 3, 5, 0]).view(1, 1, 4, 1), torch.tensor([2, 1]), 2)
    assert means.flatten().tolist() == [2, 5]


X, SIZES, LISTS = torch.zeros(1, 1, 128, 16), torch.tensor([64, 64]), torch.zeros(1, 1, 2, 1, dtype=torch.int32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: f.video_sparse_attn(X, X, X, SIZES, SIZES[:1], 1), r"q_variable_block_sizes has shape \(1,\).*128"),
        (lambda f: f.video_sparse_attn(X, X, X, SIZES, 1, (4, 4, 4)), r"is 1;.*written for fastvideo-kernel==0\.2\.2"),
        (lambda f: f.video_sparse_attn(X, X, X, SIZES, SIZES, 1, (8, 8)), r"block_size is \(8, 8\); give"),
        (lambda f: f.block_sparse_attn(X, X, X, LISTS[0, 0], SIZES), r"block_map has shape \(2, 1\); give"),
        (lambda f: f.block_sparse_attn(X, X[:, :, 1:], X, LISTS, SIZES), "k has 127 tokens; pad each block to 64"),
        (lambda f: f.triton_kernels.sla_triton._attention.apply(X, X, X, X, LISTS, 2, 64, 64), "topk is 2, but lut"),
        (lambda f: f.block_sparse_attn_varlen(X, X, X, SIZES, SIZES, [], [], []), "q2k_idx_list is for 0 sequences"),
        (lambda f: f.build_vsa_metadata((4, 4, 4), (3, 3, 3)), "holds 27 tokens; make its volume one of"),
        (lambda f: f.build_vsa_metadata((4, 4)), r"dit_seq_shape is \(4, 4\); give three"),
        (lambda f: f.construct_variable_block_sizes((5, 4, 4), (1, 1, 1), "cpu"), r"pass \(2, 1, 1\)"),
    ],
)
def test_a_wrong_argument_is_named(kernel, call, message):
    with pytest.raises(ValueError, match=message):
        call(kernel)
