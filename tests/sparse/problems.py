"""Random sparse layers, judged by PyTorch's dense convolutions."""

import random
from typing import NamedTuple

import torch
from torch.nn import functional

from ninjaless import sparse
from ninjaless.sparse.backends.portable import PORTABLE
from tests.accuracy import assert_as_good_as_pytorch

KINDS = ("submanifold", "regular", "inverse", "generative")


def random_coordinates(shape, density, samples=2, device="cpu"):
    cells = (torch.rand(samples, *shape) < density).nonzero()
    return cells[torch.randperm(len(cells))].int().to(device)


class Problem(NamedTuple):
    kind: str
    shape: tuple
    channels: tuple
    settings: dict
    density: float = 0.2

    @classmethod
    def random(cls, seed, channels=(1, 3, 8, 20), longest=9):
        rng, kind = random.Random(seed), KINDS[seed % 4]

        def three(*choices):
            return (rng.choice(choices),) * 3 if rng.random() < 0.5 else tuple(rng.choice(choices) for _ in range(3))

        kernel, dilation = three(1, 2, 3, 3, 3, 4, 5), three(1, 1, 1, 2)
        spans = [(k - 1) * d for k, d in zip(kernel, dilation, strict=True)]
        settings = {"kernel_size": kernel, "dilation": dilation, "bias": rng.random() < 0.5}
        settings["stride"] = (1, 1, 1) if kind == "submanifold" else three(1, 2, 2, 3)
        settings["padding"] = rng.choice([None, None, tuple(rng.randint(0, span // 2) for span in spans)])
        shape = tuple(span + rng.randint(2, longest) for span in spans)
        return cls(kind, shape, (rng.choice(channels), rng.choice(channels)), settings, rng.choice([0.03, 0.2, 0.6]))

    def build(self, dtype, device):
        """The layer and its input."""
        cells = random_coordinates(self.shape, self.density, device=device)
        x = sparse.SparseTensor(torch.zeros(len(cells), 1, device=device), cells, self.shape)
        if self.kind == "inverse":
            x = sparse.Conv3d(1, 1, **self.settings, submanifold=False).to(device)(x)
        if self.kind in ("inverse", "generative"):
            layer = sparse.ConvTranspose3d(*self.channels, **self.settings, generative=self.kind == "generative")
        else:
            layer = sparse.Conv3d(*self.channels, **self.settings, submanifold=self.kind == "submanifold")
        features = torch.randn(len(x.coordinates), self.channels[0], device=device).to(dtype).requires_grad_()
        return layer.to(device, dtype), x.with_features(features)

    def dense(self, layer, x, features, weight, bias=None):
        grid = features.new_zeros(2, *x.shape, features.shape[1]).index_put(tuple(x.coordinates.long().T), features)
        grid = grid.movedim(-1, 1)
        if self.kind in ("submanifold", "regular"):
            if self.kind == "submanifold":  # its voxels stay, even where the dense output would have ended
                grid = functional.pad(grid, (0, 8) * 3)
            return functional.conv3d(
                grid, weight.permute(4, 3, 0, 1, 2), bias, layer.stride, layer.padding, layer.dilation
            )
        if self.kind == "inverse":
            grid = functional.pad(grid, (0, 1) * 3)
        return functional.conv_transpose3d(
            grid, weight.permute(3, 4, 0, 1, 2), bias, layer.stride, layer.padding, dilation=layer.dilation
        )

    def check(self, dtype, device="cpu", magnitude=1):
        """Returns the layer and its input."""
        layer, x = self.build(dtype, device)
        x.features.data *= magnitude
        out = layer(x)
        if self.kind in ("regular", "generative"):
            ones = torch.ones(*layer.kernel_size, 1, 1, device=device, dtype=torch.float64)
            reached = self.dense(layer, x, torch.ones_like(x.features[:, :1]).double(), ones)[:, 0]
            assert (out.shape, out.coordinates.tolist()) == (reached.shape[1:], (reached > 0.5).nonzero().tolist())
        else:
            assert out.level.sites is (x.level.finer if self.kind == "inverse" else x.level).sites
        leaves, out_grad = [x.features, *layer.parameters()], torch.randn_like(out.features)

        def reference(dtype):
            own = [leaf.detach().to(dtype).requires_grad_() for leaf in leaves]
            result = self.dense(layer, x, *own).movedim(1, -1)[tuple(out.coordinates.long().T)]
            return result, *torch.autograd.grad(result, own, out_grad.to(dtype))

        ours, exact = (out.features, *torch.autograd.grad(out.features, leaves, out_grad)), reference(torch.float64)
        for name, actual, expected in zip(("out", "x grad", "weight grad", "bias grad"), ours, exact, strict=False):
            if dtype == torch.float64 or not actual.numel():
                torch.testing.assert_close(actual.double(), expected)
            else:  # no worse than rounding the exact result
                assert_as_good_as_pytorch(f"{name} of {self}", actual.detach(), expected, expected.to(dtype))
        return layer, x


def convolve(x, weight, bias, table, *orientation):
    return PORTABLE.convolution(x, weight, table, *orientation)(x, weight, bias, table)


def weight_gradient(x, out_grad, pairs, dtype):
    return PORTABLE.weight_gradient(x, out_grad, pairs, dtype, False)(x, out_grad, pairs)


def line(xs, features=None, device="cpu"):
    """Voxels along x."""
    cells = torch.tensor([[0, x, 0, 0] for x in xs], dtype=torch.int32, device=device).view(-1, 4)
    values = torch.ones(len(xs)) if features is None else torch.tensor(features).float()
    return sparse.SparseTensor(values[:, None].to(device), cells)


def summing(layer, device="cpu"):
    """With weights of one."""
    for parameter in layer.parameters():
        torch.nn.init.ones_(parameter)
    return layer.to(device)
