"""One small network for each class of sparse tensor."""

import copy
import warnings

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ninjaless import sparse
from ninjaless.compat.torchsparse import layers, v1, v2
from ninjaless.compat.torchsparse.tensor import PointTensor
from tests.sparse.problems import random_coordinates


class Labelled(v2.SparseTensor):
    """A program's own subclass, with a constructor of its own."""

    def __init__(self, points):
        super().__init__(*points, spatial_range=(2, 8, 8, 8))
        self.label = "a scan"


class OnPoints(nn.Linear):
    def forward(self, z):
        return PointTensor(super().forward(z.F) + z.C[:, :1].frac().to(z.F.dtype), z.C, z.idx_query)


KINDS = {
    "ours": sparse.SparseTensor,
    "1.4": lambda features, cells: v1.SparseTensor(features, cells.roll(-1, 1)),
    "2.1": lambda features, cells: v2.SparseTensor(features, cells, spatial_range=(2, 8, 8, 8)),
    "subclass": lambda features, cells: Labelled((features, cells)),
    "points": lambda features, cells: PointTensor(features, cells + 1000.25),
}


def sample(kind, device="cpu"):
    cells = random_coordinates((8, 8, 8), 0.1, device=device)
    return KINDS[kind](torch.randn(len(cells), 4, device=device), cells)


def features_of(x):
    return x.features if isinstance(x, sparse.SparseTensor) else x.F


def three_blocks(kind):
    """The last inverts the second, so what is not a feature must come through too."""
    if kind == "points":
        return nn.Sequential(OnPoints(4, 8), OnPoints(8, 8), OnPoints(8, 2))
    if kind == "ours":
        first = nn.Sequential(sparse.Conv3d(4, 8), sparse.ReLU())
        return nn.Sequential(first, sparse.Conv3d(8, 8, 2, 2), sparse.ConvTranspose3d(8, 2))
    conv = (v1 if kind == "1.4" else v2).Conv3d
    return nn.Sequential(nn.Sequential(conv(4, 8), layers.ReLU()), conv(8, 8, 2, 2), conv(8, 2, 2, 2, transposed=True))


class Checkpointed(nn.Sequential):
    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=False)
        return x


class WithSpare(nn.Sequential):
    def __init__(self, *blocks):
        super().__init__(*blocks)
        self.spare = nn.Parameter(torch.ones(1, device=next(self.parameters()).device))


def loss(x):
    return features_of(x).float().square().mean()


def gradients(model):
    grads = [p.grad for name, p in model.named_parameters() if "spare" not in name]
    return [grad.full_tensor() if hasattr(grad, "full_tensor") else grad for grad in grads]


def wrappers(device):
    """Ways to train on several ranks, each with its tolerance."""
    from torch.distributed import fsdp
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh(device, (torch.distributed.get_world_size(),))
    ids = None if device == "cpu" else [0]

    def ddp(kind, **options):
        return lambda model: nn.parallel.DistributedDataParallel(kind(*model), ids, **options)

    def sharded(kind, **options):
        def wrap(model):
            blocks = [fsdp.fully_shard(block, mesh=mesh, **options) for block in model]
            return fsdp.fully_shard(kind(*blocks), mesh=mesh, **options)

        return wrap

    yield ddp(nn.Sequential), 1e-5
    yield ddp(nn.Sequential, static_graph=True), 1e-5
    yield ddp(WithSpare, find_unused_parameters=True), 1e-5
    yield ddp(Checkpointed, static_graph=True), 1e-5
    if hasattr(fsdp, "fully_shard"):
        yield sharded(nn.Sequential), 1e-5
        yield sharded(Checkpointed), 1e-5
        yield sharded(nn.Sequential, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)), 0.05


def check_gradients_are_averaged(rank, device="cpu"):
    warnings.filterwarnings("error", ".*returned a view")
    ranks = torch.distributed.get_world_size()
    for kind in KINDS:
        torch.manual_seed(0)
        model, steps = three_blocks(kind).to(device), []
        for _ in range(2):  # a static graph's first step is unlike the rest
            samples = [sample(kind, device) for _ in range(ranks)]
            mean = sum(loss(model(x)) for x in samples) / ranks
            steps.append((samples[rank], torch.autograd.grad(mean, list(model.parameters()))))
        for way, (wrap, tolerance) in enumerate(wrappers(device)):
            parallel = wrap(copy.deepcopy(model))
            for x, means in steps:
                parallel.zero_grad()
                loss(parallel(x)).backward()
                for actual, expected in zip(gradients(parallel), means, strict=True):
                    assert torch.dist(actual, expected) <= tolerance * expected.norm(), (kind, way)
