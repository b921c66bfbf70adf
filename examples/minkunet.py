"""Train a small MinkUNet to tell each voxel's height band from its neighbourhood alone, and draw what it learned.

python examples/minkunet.py [scan.npy]
torchrun --nproc-per-node 2 examples/minkunet.py
"""

import argparse
import math
import os
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import distributed, nn

from ninjaless import sparse
from ninjaless.bench.scans import read_scan, simulated_sweep

BANDS = 3


def block(convolution):
    return nn.Sequential(convolution, sparse.BatchNorm(convolution.out_channels), sparse.ReLU())


class MinkUNet(nn.Module):
    """One level of the U, with the coarser ones inside it."""

    def __init__(self, width, *wider):
        super().__init__()
        self.encode = block(sparse.Conv3d(width, width))
        self.inner = None
        if wider:
            down, up = sparse.Conv3d(width, wider[0], 2, stride=2), sparse.ConvTranspose3d(wider[0], width, 2, stride=2)
            self.inner = nn.Sequential(block(down), MinkUNet(*wider), block(up))
            self.decode = block(sparse.Conv3d(2 * width, width))

    def forward(self, x):
        x = x + self.encode(x)
        return x if self.inner is None else self.decode(sparse.cat([x, self.inner(x)]))


def turned(points):
    angle = 2 * math.pi * torch.rand(()).item()
    x, y, z = points.T
    return torch.stack([x * math.cos(angle) - y * math.sin(angle), x * math.sin(angle) + y * math.cos(angle), z], 1)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument(
    "scan", nargs="?", type=Path, help="a .npy array of x, y, z in metres; by default a simulated sweep"
)
parser.add_argument("--voxel-size", type=float, default=0.15)
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--picture", default="minkunet.png")
arguments = parser.parse_args()
try:
    points = read_scan(arguments.scan) if arguments.scan else simulated_sweep()
except ValueError as error:
    parser.error(str(error))

rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
device = torch.device("cuda", rank % torch.cuda.device_count()) if torch.cuda.is_available() else torch.device("cpu")
torch.manual_seed(rank)
points = points.to(device)
low, high = points[:, 2].quantile(points.new_tensor([0.02, 0.98]))
labels = ((points[:, 2] - low) / (high - low) * BANDS).long().clamp(0, BANDS - 1)

model = nn.Sequential(block(sparse.Conv3d(1, 16)), MinkUNet(16, 32, 64), sparse.Conv3d(16, BANDS, 1)).to(device)
if ranks > 1:
    distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters(), 3e-3)

for step in range(arguments.steps):
    x, voxel_of_point = sparse.voxelize(turned(points), points.new_ones(len(points), 1), arguments.voxel_size)
    with torch.autocast("cuda", torch.bfloat16, enabled=device.type == "cuda"):
        scores = model(x).features[voxel_of_point]
        loss = nn.functional.cross_entropy(scores, labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == 0 and (step % 10 == 0 or step == arguments.steps - 1):
        print(f"step {step}: loss {loss:.3f}")

if rank == 0:
    figure, axes = plt.subplots(1, 2, figsize=(12, 5), subplot_kw={"projection": "3d"}, layout="constrained")
    for axis, title, classes in zip(axes, ("height bands", "predicted"), (labels, scores.argmax(1)), strict=True):
        axis.scatter(*points[::4].T.cpu(), c=classes[::4].cpu(), s=1)
        axis.set(title=title, aspect="equal")
    figure.savefig(arguments.picture)
if ranks > 1:
    distributed.barrier()
    distributed.destroy_process_group()
