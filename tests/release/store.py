"""Adds this release's files to tests/data/released: `python -m tests.release.store`."""

import importlib
import json

import torch
from safetensors.torch import save_file
from torch import nn

import ninjaless
import ninjaless.compat
from ninjaless import quant, sparse
from ninjaless.compat import catalog, files
from tests.compat.packages import RELEASED
from tests.processes import run_python
from tests.release import test_stored_files as stored

STAND_INS = [
    "natten==0.14.6",
    "natten==0.17.4",
    "natten==0.21.7",
    "torchsparse==1.4.0",
    "torchsparse==2.1.0",
    "spconv==2.3.8",
]
FOLDER = stored.RELEASES / ninjaless.__version__


def model():
    model, image = stored.Everything().quantized(), torch.randn(1, 16, 4, 8)
    model(image)  # so that the norm has statistics
    quant.save(model, FOLDER / "checkpoint", max_shard_bytes=8000)
    save_file(model.state_dict(), FOLDER / "state_dict.safetensors")
    save_file({"input": image, "output": model.eval()(image).detach()}, FOLDER / "run.safetensors")


def grouped_layers():
    layers, x = stored.grouped_layers(), torch.randn(3, 64)
    quant.save(layers, FOLDER / "grouped")
    torch.save((layers, layers.state_dict(), x, layers(x)), FOLDER / "grouped.pt")


def pickles():
    torch.save(nn.ModuleDict(stored.from_the_state_dict(FOLDER).named_children()), FOLDER / "modules.pt")
    with torch.no_grad():
        fine = sparse.SparseTensor(torch.randn(32, 4), torch.ones(1, 4, 4, 2).nonzero(), (4, 4, 2))
        out = (up := sparse.ConvTranspose3d(4, 2))(x := sparse.Conv3d(4, 4, 2, 2)(fine))
    torch.save((x, up, (out.features, out.coordinates)), FOLDER / "sparse_tensor.pt")


def programs():
    for name, (kind, shape) in stored.PROGRAMS.items():
        model, x = kind(), torch.randn(shape)
        torch.save((x, *stored.output_and_gradient(model, x)), FOLDER / f"{name}_run.pt")
        program = torch.export.export(model, (x.requires_grad_(),), strict=False)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it names this machine's folders
        torch.export.save(program, FOLDER / f"{name}.pt2")


def provided():
    specs = [*RELEASED, "flash-attn", "sageattention", "vsa", "torch-scatter", "spconv-cu124", "cumm-cu124", "triton"]
    texts = {spec: files.installed(catalog.resolve(spec)) for spec in specs}
    (FOLDER / "provided").mkdir()
    (FOLDER / "provided" / "site-packages.json").write_text(json.dumps(texts, indent=1) + "\n")


@torch.no_grad()
def stand_in(spec):
    ninjaless.compat.enable(spec)
    name, version = spec.split("==")
    features, cells = torch.randn(32, 4), torch.ones(1, 4, 4, 2).nonzero().int()
    if name == "natten":
        layer, x = importlib.import_module(name).NeighborhoodAttention2D(8, 2, 3), torch.randn(1, 4, 5, 8)
        expected = layer(x)
    elif name == "torchsparse":
        package, layers = importlib.import_module(name), importlib.import_module("torchsparse.nn")
        down, up = layers.Conv3d(4, 4, 2, 2), layers.Conv3d(4, 2, 2, 2, transposed=True)
        layer = nn.Sequential(layers.Conv3d(4, 4), layers.BatchNorm(4), layers.ReLU(), down, up).eval()
        out = layer(x := package.SparseTensor(features, cells.roll(-(version == "1.4.0"), 1)))
        expected = out.feats, out.coords
    else:
        layers = importlib.import_module("spconv.pytorch")
        down, up = layers.SparseConv3d(4, 4, 2, 2, indice_key="down"), layers.SparseInverseConv3d(4, 2, 2, "down")
        layer = layers.SparseSequential(layers.SubMConv3d(4, 4, 3), nn.ReLU(), down, up).eval()
        out = layer(x := layers.SparseConvTensor(features, cells, [4, 4, 2], 1))
        expected = out.features, out.indices
    torch.save((layer, x, expected), FOLDER / f"{name}_{version}.pt")


if __name__ == "__main__":
    FOLDER.mkdir(parents=True)
    for store in (model, grouped_layers, pickles, programs, provided):
        store()
    for spec in STAND_INS:  # a process can have only one release of each
        run_python(f"from tests.release.store import stand_in; stand_in({spec!r})")
