"""The stand-ins' calls of torch's attention, given output gradients of several layouts."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from ninjaless.compat import sdpa
from tests.accuracy import worst_row_error

SHAPE = 2, 256, 4, 64


def gradients(**like):
    yield torch.randn(SHAPE, **like)
    yield torch.randn(2, 4, 256, 64, **like).transpose(1, 2)
    yield torch.randn(2, 256, 12, 64, **like)[:, :, :4]  # as from a concatenation
    yield torch.ones((), **like).expand(SHAPE)


def assert_right_gradients(qkv, out, grad, tolerance, **options):
    exact = [each.detach().cpu().double().requires_grad_() for each in qkv]
    result = scaled_dot_product_attention(*(each.transpose(1, 2) for each in exact), **options).transpose(1, 2)
    expected = torch.autograd.grad(result, exact, grad.cpu().double())
    for ours, theirs in zip(torch.autograd.grad(out, qkv, grad), expected, strict=True):
        assert worst_row_error(ours.cpu(), theirs) < tolerance


def test_the_kernel_gets_every_gradient_in_its_outputs_layout():
    qkv, seen = [torch.randn(SHAPE, requires_grad=True) for _ in range(3)], []
    for grad in gradients():
        out = sdpa.attend(*qkv)
        out._base.grad_fn.register_prehook(lambda grads: seen.append(grads[0].stride()))
        assert_right_gradients(qkv, out, grad, 1e-4)
        assert seen.pop() == out._base.stride()


@pytest.mark.gpu
@pytest.mark.parametrize("is_masked", [False, True])
def test_cudnn_gives_right_gradients_for_each_layout_in_turn(is_masked):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("cuDNN's attention needs Ampere")
    like, mask = {"device": "cuda", "dtype": torch.float16}, torch.rand(1, 1, 256, 256) < 0.8
    qkv = [torch.randn(SHAPE, **like, requires_grad=True) for _ in range(3)]
    for grad in gradients(**like):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            out = sdpa.attend(*qkv, attn_mask=mask.cuda() if is_masked else None)
        assert_right_gradients(qkv, out, grad, 2e-2, attn_mask=mask if is_masked else None)
