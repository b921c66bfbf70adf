"""What surrounds the convolutions."""

import pytest
import torch
from torch.nn import functional

from ninjaless import sparse
from tests.sparse.problems import line, random_coordinates


def test_voxelize_takes_means(device):
    points, batch = torch.randn(300, 3, device=device), torch.randint(2, (300,), device=device)
    features = torch.randn(300, 2, device=device, requires_grad=True)
    x, rows = sparse.voxelize(points, features, (1, 0.5, 2), batch)
    cells = torch.cat([batch[:, None], (points * points.new_tensor([1, 2, 0.5])).floor()], 1).int()
    assert torch.equal(x.coordinates, cells.unique(dim=0))
    assert torch.equal(x.coordinates[rows], cells)
    members = functional.one_hot(rows).T.float()
    expected = members @ features / members.sum(1, keepdim=True)
    torch.testing.assert_close(x.features, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), features) for each in (x.features, expected)))


@pytest.mark.parametrize("stride", [1, 2])
def test_devoxelize_is_grid_sample_over_the_voxels_that_exist(stride, device):
    cells = random_coordinates((8, 8, 8), 0.7 / stride**3, samples=1, device=device)
    x = sparse.SparseTensor(torch.zeros(len(cells), 1, device=device), cells, (8, 8, 8))
    x = sparse.Conv3d(1, 3, stride, stride).to(device)(x)
    x = x.with_features(features := torch.randn_like(x.features).requires_grad_())
    points = (cells[:, 1:] + torch.rand(len(cells), 3, device=device)) * 0.25

    def sampled(tensor):
        return functional.grid_sample(tensor.dense(), (points.flip(1) - 1).view(1, 1, 1, -1, 3), align_corners=False)[
            0, :, 0, 0
        ].T

    ours, expected = (
        sparse.devoxelize(x, points, 0.25),
        sampled(x) / sampled(x.with_features(torch.ones_like(features))),
    )
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.square().sum(), features) for each in (ours, expected)), atol=1e-3, rtol=1e-3
    )
    assert not sparse.devoxelize(x, points + 100, 0.25).any()


def test_no_points(device):
    nothing = torch.zeros(0, 3, device=device)
    x, _ = sparse.voxelize(nothing, nothing, 1)
    assert sparse.devoxelize(x, torch.ones(2, 3, device=device), 1).tolist() == [[0] * 3] * 2
    assert sparse.devoxelize(line([0], device=device), nothing, 1).shape == (0, 1)
    assert (sparse.global_pool(x).shape, sparse.global_pool(x, batch_size=2).shape) == ((0, 3), (2, 3))


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), 1e12])
def test_points_out_of_range(bad):
    with pytest.raises(ValueError, match="point 1 is at"):
        sparse.voxelize(torch.tensor([[0, 0, 0], [0, bad, 0]]), torch.ones(2, 1), 0.1)


def test_pooling_and_norms_go_by_sample(device):
    cells = random_coordinates((4, 4, 4), 0.5, device=device) * torch.tensor([2, 1, 1, 1], device=device)
    x = sparse.SparseTensor(torch.randn(len(cells), 4, device=device), cells)
    normalized = sparse.GroupNorm(2, 4).to(device)(x).features
    for sample in (0, 2):
        own = cells[:, 0] == sample
        for mode, reduce in {"mean": torch.mean, "max": torch.amax, "sum": torch.sum}.items():
            torch.testing.assert_close(sparse.global_pool(x, mode)[sample], reduce(x.features[own], 0))
            assert not sparse.global_pool(x, mode)[1].any()
        variance, mean = torch.var_mean(x.features[own, :2], correction=0)
        torch.testing.assert_close(normalized[own, :2], (x.features[own, :2] - mean) / (variance + 1e-5).sqrt())
    torch.testing.assert_close(
        sparse.BatchNorm(4).to(device)(x).features, functional.batch_norm(x.features, None, None, training=True)
    )


def test_dense_and_birds_eye():
    x = sparse.SparseTensor(torch.tensor([[5.0, 7.0]]), torch.tensor([[1, 2, 0, 1]]), (3, 4, 2))
    assert (x.dense().shape, x.dense().nonzero().tolist()) == ((2, 2, 3, 4, 2), [[1, 0, 2, 0, 1], [1, 1, 2, 0, 1]])
    assert (x.birds_eye(3).shape, x.birds_eye()[1, :, 2, 0].tolist()) == ((3, 4, 3, 4), [0, 5, 0, 7])
    assert sparse.cat([x, x + x]).features.tolist() == [[5, 7, 10, 14]]


def test_collate():
    samples = [{"scan": line([3, 4]), "label": 1}, {"scan": line([5]), "label": 2}]
    (batch,) = torch.utils.data.DataLoader(samples, 2, collate_fn=sparse.collate)
    assert (batch["scan"].coordinates[:, :2].tolist(), batch["label"].tolist()) == ([[0, 3], [0, 4], [1, 5]], [1, 2])
    with pytest.raises(ValueError, match="every batch index be 0"):
        sparse.collate([batch["scan"]])
    narrow = sparse.SparseTensor(torch.ones(1, 1), torch.zeros(1, 4, dtype=torch.uint8))
    assert sparse.collate([narrow] * 300).coordinates[:, 0].tolist() == list(range(300))


@pytest.mark.parametrize("kernel_size", [2, 3])
def test_devoxelize_knows_where_a_strided_cell_lies(kernel_size):
    cells = random_coordinates((32, 16, 16), 1, samples=1)
    x, layer = sparse.SparseTensor(cells[:, 1:2] + 0.5, cells), sparse.Conv3d(1, 1, kernel_size, 2, bias=False)
    torch.nn.init.constant_(layer.weight, kernel_size**-3)
    assert sparse.devoxelize(layer(layer(x)), torch.tensor([[16.0, 8, 8]]), torch.ones(3)).item() == pytest.approx(16)
