"""Numbers that are not Python's, tensors that are not plain, and what programs do to outputs."""

import numpy
import pytest
import torch

from ninjaless import sparse
from tests.sparse.problems import line
from tests.sparse.test_convolution import cloud, network, results


def through_dlpack(tensor):
    """Its storage starts one element past an aligned address."""
    shifted = torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)
    return torch.from_dlpack(shifted)


DISGUISES = {
    "dlpack": through_dlpack,
    "negated": lambda tensor: torch._neg_view(-tensor),
    "gaps": lambda tensor: tensor.repeat_interleave(2, 1)[:, ::2],
}


@pytest.mark.parametrize("disguise", DISGUISES.values(), ids=DISGUISES)
def test_odd_tensors(disguise, device):
    model, x = network().to(device), cloud(device)
    odd = sparse.SparseTensor(disguise(x.features), disguise(x.coordinates))
    packed = odd.level.sites.index._finder.coordinates
    assert (packed.data_ptr() % 16, packed.is_neg(), packed.is_contiguous()) == (0, False, True)
    torch.testing.assert_close(results(model, odd), results(model, x))
    out = model(x.with_features(features := x.features.requires_grad_())).features
    out_grad, leaves = torch.randn_like(out), [features, *model.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(out, leaves, g, True) for g in (disguise(out_grad), out_grad)))
    points = x.coordinates[:, 1:] + 0.7
    torch.testing.assert_close(sparse.devoxelize(odd, disguise(points), 1), sparse.devoxelize(x, points, 1))


def test_coordinates_with_no_storage(device):
    cells = torch._efficientzerotensor((1, 4), dtype=torch.int32, device=device)
    layer, features = sparse.Conv3d(1, 1, bias=False).to(device), torch.ones(1, 1, device=device)
    torch.testing.assert_close(layer(sparse.SparseTensor(features, cells)).features, layer.weight[1, 1, 1])


def in_each(kind):
    return lambda value: tuple(map(kind, value)) if isinstance(value, tuple) else kind(value)


NUMBERS = {
    "numpy": in_each(numpy.int64),
    "uint8": in_each(numpy.uint8),
    "arrays": numpy.array,
    "tensors": torch.tensor,
    "0-d": in_each(torch.tensor),
}


@pytest.mark.parametrize("number", NUMBERS.values(), ids=NUMBERS)
def test_integers_that_are_not_pythons(number, device):
    def run(n):
        torch.manual_seed(0)
        model = torch.nn.Sequential(
            sparse.Conv3d(n(4), n(16), n((3, 3, 3)), n(1), n(2), n(2)),
            sparse.BatchNorm(n(16)),
            sparse.Conv3d(n(16), n(16), n(2), n((2, 2, 2))),
            sparse.GroupNorm(n(2), n(16)),
            sparse.ConvTranspose3d(n(16), n(2), n(2), n(2)),
        ).to(device)
        x = cloud(device)
        out = model(sparse.SparseTensor(x.features, x.coordinates, n((12, 12, 12))))
        assert {type(each) for each in (*out.shape, *model[2].stride, model[0].in_channels)} == {int}
        points = sparse.devoxelize(out, x.coordinates[:, 1:] * 2.0, n(2))
        return out.birds_eye(n(3)), sparse.global_pool(out, batch_size=n(3)), points

    torch.testing.assert_close(run(number), run(lambda value: value))


@pytest.mark.parametrize(
    "kind", [list, tuple, numpy.array, lambda b: numpy.array(b[::-1], "uint16")[::-1], torch.tensor]
)
def test_a_batch_of_any_kind(kind, device):
    points, features = torch.zeros(3, 3, device=device), torch.tensor([[1.0], [2], [5]], device=device)
    x, rows = sparse.voxelize(points, features, 1, kind([1, 0, 0]))
    assert (x.features.tolist(), rows.tolist()) == ([[3.5], [1]], [1, 0, 0])
    assert sparse.devoxelize(x, points + 0.5, 1, kind([1, 1, 0])).flatten().tolist() == [1, 1, 3.5]
    assert not len(sparse.voxelize(points[:0], features[:0], 1, [])[1])


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ([0.5, 1], "batch is a list of float64; give 2 integers"),
        (["a", "b"], "give 2 integers"),
        (0, r"batch is torch.int64 \(\); give 2 integers"),
        ([0, -1], "batch is -1 at point 1"),
        (torch.tensor([0, 2**32]), "batch is 4294967296 at point 1"),
    ],
)
def test_a_bad_batch(batch, message):
    with pytest.raises(ValueError, match=message):
        sparse.voxelize(torch.zeros(2, 3), torch.ones(2, 1), 1, batch)


LAYERS = {
    "submanifold": lambda: sparse.Conv3d(4, 4),
    "pointwise": lambda: sparse.Conv3d(4, 4, 1),
    "strided": lambda: sparse.Conv3d(4, 4, 2, 2),
    "generative": lambda: sparse.ConvTranspose3d(4, 4, generative=True),
    "batch norm": lambda: sparse.BatchNorm(4),
    "group norm": lambda: sparse.GroupNorm(2, 4),
    "linear": lambda: sparse.Pointwise(torch.nn.Linear(4, 4)),
}


@pytest.mark.parametrize("make", [*LAYERS.values(), sparse.ReLU], ids=[*LAYERS, "relu"])
def test_layers_refuse_a_plain_tensor(make):
    with pytest.raises(TypeError, match=r"the input is a Tensor; wrap it in ninjaless\.sparse\.SparseTensor"):
        make()(torch.ones(5, 4))


@pytest.mark.parametrize("xs", [[0, 1, 3], [0, 1, 0], []], ids=["plain", "repeats", "empty"])
def test_every_output_may_be_changed_in_place(xs, device):
    x = line(xs, device=device)
    x = x.with_features(torch.randn(len(xs), 4, device=device, requires_grad=True))
    points = x.coordinates[:, 1:] + 0.6
    layers = [make().to(device) for make in LAYERS.values()]
    functions = [lambda x, layer=layer: layer(x).features for layer in layers]
    functions += [lambda x, mode=mode: sparse.global_pool(x, mode) for mode in ("mean", "max", "sum")]
    functions += [
        lambda x: sparse.voxelize(points, x.features, 2)[0].features,
        lambda x: sparse.devoxelize(x, points, 1),
    ]
    functions += [lambda x: sparse.cat([x]).features, lambda x: (x + x).features]
    functions += [sparse.SparseTensor.dense, sparse.SparseTensor.birds_eye]
    for function in functions:
        outputs = function(x).relu_(), function(x).relu()
        torch.testing.assert_close(*((out, torch.autograd.grad(out.square().sum(), x.features)) for out in outputs))
