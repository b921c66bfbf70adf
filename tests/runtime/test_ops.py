import gc
import weakref
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import ninjaless
from ninjaless.attention import neighborhood_attention, sliding_tile_attention
from ninjaless.attention.functional import NEIGHBORHOOD
from ninjaless.attention.unfused import neighborhood_scores, neighborhood_sums
from ninjaless.runtime.ops import Op, _layouts


class Operands(NamedTuple):
    x: torch.Tensor | None


class Option(NamedTuple):
    value: int


class Identity(Op):
    allocate = in_pytorch = None

    def prepare(self, tensors, settings):
        self.calls.append(settings)
        return lambda tensors: tensors.x


def test_prepares_again_for_whatever_a_kernel_could_depend_on(monkeypatch):
    with torch.library._scoped_library("ninjaless", "FRAGMENT") as library:
        monkeypatch.setattr("ninjaless.runtime.ops._library", library)
        op = Identity("identity", Operands, Option)
    op.calls, x = [], torch.zeros(4, 8)

    def call(tensor, option):
        return op(Operands(tensor), (option,), check)

    def check(_, option):
        return Option(option)

    calls = [(x, 1), (x, True), (x, [1]), (x.T, 1), (x[:2], 1), (x[:, :4], 1), (x[:, 1:5], 1), (x.int(), 1), (None, 1)]
    for tensor, option in calls * 2:
        assert call(tensor, option) is tensor
    call(x + 1, 1)
    assert len(op.calls) == len(calls)
    with ninjaless.force_path("torch"):
        call(x, 1)
    assert len(op.calls) == len(calls) + 1


def test_a_list_that_changes_is_read_again():
    q, kernel = torch.randn(1, 9, 1, 4), [3]
    neighborhood_attention(q, q, q, kernel)
    kernel[0] = 5
    assert torch.equal(neighborhood_attention(q, q, q, kernel), neighborhood_attention(q, q, q, 5))
    with pytest.raises(ValueError, match=r"kernel_size is 5\.0"):
        neighborhood_attention(q, q, q, 5.0)


def test_numpys_numbers_with_the_same_bytes_differ():
    q, half = torch.randn(1, 9, 1, 4), np.float32(0.5)
    neighborhood_attention(q, q, q, 3, scale=half.view(np.int32))
    assert torch.equal(neighborhood_attention(q, q, q, 3, scale=half), neighborhood_attention(q, q, q, 3, scale=0.5))


def test_what_is_prepared_keeps_no_tensor_alive(device):
    def step():
        q = torch.randn(1, 11, 2, 16, device=device, requires_grad=True)
        first = q.transpose(1, 2)
        outs = neighborhood_attention(q, q, q, 3), neighborhood_sums(neighborhood_scores(first, first, 3), first, 3)
        return [weakref.ref(tensor) for tensor in (q, *outs, *torch.autograd.grad(outs, q, outs))]

    references = step()
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


def test_the_dispatcher_is_skipped_only_when_nothing_watches():
    x = torch.randn(1, 9, 1, 4)
    assert _layouts([x, None, torch.nn.Parameter(x)], True)
    for watched in (x.to("meta"), x.to("meta")[:, 1:], torch.complex(x, x).conj().imag):
        assert _layouts([x, watched], True) is None
    neighborhood_attention(x, x, x, 3)
    assert "ninjaless.neighborhood_attention" in make_fx(lambda q: neighborhood_attention(q, q, q, 3))(x).code


def test_a_subclass_is_prepared_for_once(monkeypatch):
    monkeypatch.setattr(NEIGHBORHOOD, "_prepared", {})
    x = torch.randn(1, 9, 1, 4).as_subclass(type("Tagged", (torch.Tensor,), {}))
    assert torch.equal(neighborhood_attention(x, x, x, 3), neighborhood_attention(x, x, x, 3))
    assert len(NEIGHBORHOOD._prepared) == 1


def test_a_recorded_backward_pass_prepares_no_kernel(monkeypatch):
    monkeypatch.setattr(NEIGHBORHOOD._backward, "_prepared", {})
    x = torch.randn(1, 9, 1, 4, requires_grad=True)
    assert torch.autograd.grad(neighborhood_attention(x, x, x, 3).sum(), x, create_graph=True)[0].requires_grad
    assert not NEIGHBORHOOD._backward._prepared


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("text_length", lambda x, n: sliding_tile_attention(x, x, x, (1, 1, 1), canvas=(1, 1, 2), text_length=n)),
        ("window", lambda x, n: sliding_tile_attention(x, x, x, (1, 1, n), canvas=(1, 1, 2))),
        ("kernel_size", lambda x, _: neighborhood_attention(x, x, x, x.shape[1] // 2)),
    ],
)
def test_a_trace_freezes_no_size(name, call):
    with pytest.raises(ValueError, match=f"{name} is .* would freeze"):
        torch.jit.trace(call, (torch.randn(1, 6, 6, 4), torch.tensor(1)))


def test_an_empty_batch_leaves_no_input_unused():
    x, shared = torch.randn(0, 8, 2, 4), torch.randn(1, 3, 2, 4, requires_grad=True)
    extra = shared.expand(0, -1, -1, -1)
    neighborhood_attention(x, x, x, 3, additional_keys=extra, additional_values=extra).sum().backward()
    assert torch.equal(shared.grad, torch.zeros_like(shared))
