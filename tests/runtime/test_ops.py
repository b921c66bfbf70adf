import gc
import weakref
from typing import NamedTuple

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import ninjaless
from ninjaless.attention import neighborhood_attention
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
    for watched in (x.to("meta"), torch.complex(x, x).conj().imag):
        assert _layouts([x, watched], True) is None
    neighborhood_attention(x, x, x, 3)
    assert "ninjaless.neighborhood_attention" in make_fx(lambda q: neighborhood_attention(q, q, q, 3))(x).code
