"""A new pattern runs on every backend with no change to them. This one has all that the package's own lack."""

import functools
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

import ninjaless
from ninjaless.attention import neighborhood_attention, sliding_tile_attention
from ninjaless.attention.ops import Attention
from ninjaless.runtime.device import OLDEST_GLUON, triton_release
from tests.accuracy import assert_as_good_as_pytorch
from tests.attention import ragged, reference
from tests.compiling import assert_fit_for, planned_launches, training_launches


@pytest.fixture(scope="module")
def attend():
    with torch.library._scoped_library("ninjaless", "FRAGMENT") as library, pytest.MonkeyPatch.context() as patch:
        patch.setattr("ninjaless.runtime.ops._library", library)
        op = Attention("ragged_attention", ragged.Inputs, ragged.Ragged)
        yield lambda q, k, v, lengths: op(ragged.Inputs(q, k, v, None, None, None, lengths), ragged.Ragged(0.125))


def dense(q, k, v, lengths):
    """A sample with no keys is left out."""
    mask = torch.arange(k.shape[1], device=k.device) < lengths.clamp(min=1).view(-1, 1, 1, 1)
    out, lse = reference.attention(*(each.transpose(1, 2) for each in (q, k, v)), mask, 0.125)
    return out.transpose(1, 2), lse.transpose(1, 2)


@pytest.mark.parametrize(
    ("path", "where"),
    [
        ("torch", "cpu"),
        pytest.param("triton", "cpu", marks=pytest.mark.interpreted),
        pytest.param("triton", "cuda", marks=pytest.mark.gpu),
        pytest.param("hopper", "cuda", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize(("queries", "keys"), [(37, 150), (200, 70)])
def test_unequal_lengths_a_tensor_and_rows_that_see_nothing(attend, queries, keys, path, where, request):
    if path == "hopper":
        request.getfixturevalue("hopper")
    shapes = (3, queries, 2, 64), (3, keys, 1, 64), (3, keys, 1, 64), (3, queries, 2, 64)
    *inputs, out_grad = (torch.randn(shape, device=where).half() for shape in shapes)
    lengths = torch.tensor([0, keys, 19], dtype=torch.int32, device=where)

    def results(function, dtype):
        leaves = [each.to(dtype).detach().requires_grad_() for each in inputs]
        out, lse = function(*leaves, lengths)
        return lse.detach(), out.detach(), *torch.autograd.grad(out, leaves, out_grad.to(dtype))

    with ninjaless.force_path(path):
        ours = lse, *others = results(attend, torch.float16)
    assert (lse[0] == -torch.inf).all()
    assert not any(each[0].any() for each in others)
    for each in zip(ours, results(dense, torch.float64), results(dense, torch.float16), strict=True):
        assert_as_good_as_pytorch(path, *(tensor[1:] for tensor in each))


@pytest.mark.skipif(triton_release() < OLDEST_GLUON, reason="Gluon needs Triton 3.6")
def test_it_compiles_for_hopper(attend):
    call = functools.partial(attend, lengths=torch.ones(1, dtype=torch.int32))
    for launch in training_launches(90, call, *torch.empty(3, 1, 9, 1, 64, dtype=torch.float16)):
        assert "wgmma" in assert_fit_for(90, launch)


IMAGE, VIDEO = torch.empty(1, 40, 40, 2, 64, dtype=torch.float16), torch.empty(1, 2, 1152, 64, dtype=torch.float16)
CALLS = {
    "hopper": lambda: neighborhood_attention(IMAGE, IMAGE, IMAGE, 31),
    "cuda": lambda: neighborhood_attention(IMAGE, IMAGE, IMAGE, 7),
    "triton": lambda: neighborhood_attention(IMAGE, IMAGE, IMAGE, 7, stride=2),
    "tiles": lambda: sliding_tile_attention(VIDEO, VIDEO, VIDEO, (1, 1, 3), canvas=(6, 8, 24)),
}


@pytest.mark.parametrize("arch", [89, 90])
@pytest.mark.parametrize("call", CALLS)
def test_a_first_call_crosses_at_most_ten_files_to_its_launch(call, arch):
    files, package = set(), str(Path(ninjaless.__file__).parent)

    def followed():
        sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
        try:
            CALLS[call]()
        finally:
            sys.setprofile(None)

    planned_launches(arch, CALLS[call])  # for the imports
    assert len(planned_launches(arch, followed)) == 1
    assert 5 < len([name for name in files if name.startswith(package)]) <= 10, files
