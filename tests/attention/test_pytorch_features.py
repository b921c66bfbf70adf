"""The ops under PyTorch's own tools."""

import functools
import io

import pytest
import torch

from ninjaless.attention import neighborhood_attention, nn, sliding_tile_attention
from tests.attention import reference
from tests.attention.problems import unfused_attention

OPS = torch.ops.ninjaless


def leaves(*shapes, **options):
    return [torch.randn(shape, **options).requires_grad_() for shape in shapes]


def op_samples(device):
    rows, more, video, first = (2, 6, 7, 2, 16), (2, 3, 2, 16), (1, 2, 40, 16), (2, 2, 6, 7, 16)
    window = [3, 3], [1, 2], [False, True]
    tiles = [1, 1, 3, 3, 1, 1], [2, 3, 6], [1, 2, 2], 3
    new = functools.partial(leaves, device=device)
    return {
        "neighborhood": (
            OPS.neighborhood_attention.default,
            *new(rows, rows, rows, (2, 5, 5), more, more),
            0.3,
            [3, 3],
            [2, 1],
            *window[1:],
        ),
        "tiles": (OPS.sliding_tile_attention.default, *new(video, video, video), None, None, None, 0.3, *tiles),
        "blocks": (
            OPS.block_sparse_attention.default,
            *new(video, video, video),
            *[None] * 3,
            torch.rand(1, 2, 3, 5, device=device) < 0.9,
            None,
            torch.tensor([8, 3, 8, 1, 8], device=device),
            *(0.3, 16, 8),
        ),
        "choice": (OPS.choose_blocks.default, torch.randn(2, 3, 9, device=device), 4),
        "scores": (OPS.neighborhood_scores.default, *new(first, first, (2, 5, 5)), 0.0, *window),
        "sums": (OPS.neighborhood_sums.default, *new((2, 2, 6, 7, 9), first), True, *window),
    }


@pytest.mark.parametrize("name", ["neighborhood", "tiles", "blocks", "choice", "scores", "sums"])
def test_opcheck(name, device):
    op, *arguments = op_samples(device)[name]
    assert set(torch.library.opcheck(op, tuple(arguments)).values()) == {"SUCCESS"}


class Model(torch.nn.Module):
    """Uses every op."""

    def __init__(self):
        super().__init__()
        self.layer = nn.NeighborhoodAttention2D(32, 2, 3, dilation=(1, 2), rel_pos_bias=True)

    def forward(self, x):
        heads = self.layer(x).unflatten(-1, (2, 16)).movedim(-2, 1)
        tokens = unfused_attention(heads, heads, heads, kernel_size=3)[0].flatten(2, 3)
        return sliding_tile_attention(
            tokens, tokens, tokens, [(1, 1, 1), (1, 3, 1)], canvas=(1, 8, 6), tile=(1, 2, 3), text_length=5
        )


def output_and_gradient(model, x):
    x = x.detach().requires_grad_()
    out = model(x)
    return out, torch.autograd.grad(out.square().sum(), x)[0]


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_as_one_graph(device, dynamic):
    torch.compiler.reset()
    model = Model().to(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for batch in (2, 3):
        x = torch.randn(batch, 8, 8, 32, device=device)
        torch.testing.assert_close(output_and_gradient(compiled, x), output_and_gradient(model, x))


@pytest.mark.parametrize("strict", [False, True])
def test_exports_with_a_dynamic_batch_and_gradients(device, strict):
    model, x = Model().to(device), torch.randn(5, 8, 8, 32, device=device)
    program = torch.export.export(model, (x[:2],), dynamic_shapes=[{0: torch.export.Dim("batch")}], strict=strict)
    stored = io.BytesIO()
    torch.export.save(program, stored)
    loaded = torch.export.load(io.BytesIO(stored.getvalue())).module()
    torch.testing.assert_close(output_and_gradient(loaded, x), output_and_gradient(model, x))


def test_follows_autocast(device):
    model, x = Model().to(device), torch.randn(2, 8, 8, 32, device=device)
    q = x.unflatten(-1, (2, 16))
    with torch.autocast(device, torch.bfloat16):
        out, gradient = output_and_gradient(model, x)
        mixed, lse = neighborhood_attention(q, q.bfloat16(), q, 3, return_lse=True)
    assert (out.dtype, gradient.dtype, lse.dtype) == (torch.bfloat16, torch.float32, torch.float32)
    assert torch.equal(mixed, neighborhood_attention(*[q.bfloat16()] * 3, 3))
    torch.testing.assert_close(out.float(), model(x), rtol=0.05, atol=0.01)


def test_exports_to_onnx():
    evaluator = pytest.importorskip("onnx.reference")
    pytest.importorskip("onnxscript")
    layer, x = nn.NeighborhoodAttention2D(32, 2, 3, rel_pos_bias=True).eval(), torch.randn(1, 8, 8, 32)
    program = torch.onnx.export(layer, (x,), dynamo=True, input_names=["x"], verbose=False)
    (out,) = evaluator.ReferenceEvaluator(program.model_proto).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(out), layer(x))


WINDOW = {"kernel_size": (3, 3), "dilation": (1, 1), "is_causal": (False, False)}
DIFFERENTIABLE = {
    "neighborhood": (
        lambda q, k, v, b, m: neighborhood_attention(
            q, k, v, 3, bias=b, additional_keys=m, additional_values=m, return_lse=True
        ),
        [(2, 3, 4, 1, 4)] * 3 + [(1, 5, 5), (2, 2, 1, 4)],
    ),
    "tiles": (
        lambda q, k, v: sliding_tile_attention(
            q, k, v, [(1, 1, 1), (1, 1, 3)], canvas=(1, 2, 3), tile=(1, 2, 2), text_length=1
        ),
        [(1, 2, 8, 3), (1, 1, 8, 3), (1, 1, 8, 2)],
    ),
    "unfused": (functools.partial(unfused_attention, **WINDOW), [(1, 1, 3, 4, 3)] * 3 + [(1, 5, 5)]),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_forward_mode_and_double_backward(name):
    function, shapes = DIFFERENTIABLE[name]
    inputs = leaves(*shapes, dtype=torch.float64)
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_double_backward_after_kernels(name):
    function, shapes = DIFFERENTIABLE[name]

    def second_derivative(tensors):
        out = function(*tensors)[0]
        (first,) = torch.autograd.grad(out.square().sum(), tensors[0], create_graph=True)
        return [grad.double().cpu() for grad in torch.autograd.grad(first.square().sum(), tensors)]

    inputs = leaves(*shapes, dtype=torch.float64)
    on_gpu = [tensor.detach().float().cuda().requires_grad_() for tensor in inputs]
    torch.testing.assert_close(second_derivative(on_gpu), second_derivative(inputs), rtol=1e-3, atol=1e-3)


def test_torch_func(device):
    q, tangent = torch.randn(2, 1, 6, 6, 1, 8, device=device)

    def ours(x):
        return neighborhood_attention(x, x, x, 3)

    def dense(x):
        return reference.neighborhood_attention(*[x.double()] * 3, stride=(1, 1), **WINDOW)[0].float()

    def transformed(function):
        gradient = torch.func.grad(lambda x: function(x).square().sum())
        return torch.func.jvp(function, (q,), (tangent,)), torch.func.vmap(gradient)(torch.stack([q, tangent]))

    torch.testing.assert_close(transformed(ours), transformed(dense), rtol=1e-4, atol=1e-4)


def test_only_the_gradients_that_are_needed(device):
    inputs = leaves(*DIFFERENTIABLE["neighborhood"][1], device=device)
    function = DIFFERENTIABLE["neighborhood"][0]
    expected = torch.autograd.grad(function(*inputs)[1].sum(), inputs)
    for index, leaf in enumerate(inputs):
        lse = function(*(tensor if tensor is leaf else tensor.detach() for tensor in inputs))[1]
        torch.testing.assert_close(torch.autograd.grad(lse.sum(), leaf)[0], expected[index])
