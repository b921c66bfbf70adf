"""What each release stored must open in every later one. `store.py` adds this release's."""

import functools

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from ninjaless import attention, quant, sparse
from tests.attention.test_pytorch_features import Model as EveryAttention
from tests.processes import ROOT
from tests.quant.problems import Problem, layer_of

RELEASES = ROOT / "tests" / "data" / "released"
FORMATS = ("int2", "int4", "int8", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz")


class Everything(nn.Module):
    """Each kind of module that has state. No later change to it may rename or reshape a tensor."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(16, 8, 3, padding=1), nn.LayerNorm(8)
        self.attention = attention.nn.NeighborhoodAttention2D(8, 2, 3, rel_pos_bias=True)
        self.heads = nn.ModuleList(nn.Linear(256, 8) for _ in FORMATS)
        self.voxels = nn.Sequential(
            sparse.Conv3d(8, 4, (3, 1, 2)), sparse.BatchNorm(4), sparse.Conv3d(4, 4, 2, 2), sparse.GroupNorm(2, 4)
        ).append(sparse.ConvTranspose3d(4, 2))

    def quantized(self):
        quant.quantize(self.stem, "int4")
        for head, format in zip(self.heads, FORMATS, strict=True):
            quant.quantize(head, format, "float8" if format == "float8_e4m3fn" else None)
        return self

    def forward(self, image):
        tokens = self.attention(self.norm(self.stem(image).movedim(1, -1)))
        cells = torch.ones(1, 4, 4, 2, device=image.device).nonzero()
        on_voxels = self.voxels(sparse.SparseTensor(tokens.reshape(32, 8), cells)).features
        return torch.cat([on_voxels.flatten(), *(head(tokens.flatten()) for head in self.heads)])


def from_the_checkpoint(folder):
    with torch.device("meta"):
        model = Everything()
    quant.load(model, folder / "checkpoint")
    return model


def from_the_state_dict(folder):
    model = Everything().quantized()
    model.load_state_dict(load_file(folder / "state_dict.safetensors"))
    return model


def from_the_pickle(folder):
    model = Everything()
    for name, child in unpickled(folder / "modules.pt").items():
        setattr(model, name, child)
    return model


class QuantizedLayers(nn.Module):
    def __init__(self):
        super().__init__()
        whole = Everything().quantized()
        self.stem, self.heads = whole.stem, whole.heads

    def forward(self, image):
        return torch.cat([head(self.stem(image).flatten()) for head in self.heads])


class FixedVoxels(nn.Module):
    """A program can hold sparse layers whose maps are already built."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(sparse.Conv3d(4, 4), sparse.Conv3d(4, 4, 2, 2), sparse.ConvTranspose3d(4, 2))
        self.with_features = sparse.SparseTensor(torch.zeros(32, 4), torch.ones(1, 4, 4, 2).nonzero()).with_features

    def forward(self, features):
        return self.layers(self.with_features(features)).features


class LaterAttention(nn.Module):
    """The ops that came with 0.2.0."""

    def forward(self, x):
        x = attention.dense_attention(x, x, x, is_causal=True).transpose(1, 2)
        x = attention.block_sparse_attention(x, x, x, torch.ones(1, 1, 2, 2).tril().bool(), block_size=4)
        return attention.video_sparse_attention(x, x, x, 1, block_size=4)


def grouped_layers():
    problems = ("int4", 0, 64, 64), ("int8", 0, 8, 64)
    options = {"dtype": torch.float32, "group": 32, "zero_points": True, "act_order": True}
    return nn.Sequential(*(layer_of(Problem(*each, **options)) for each in problems)).requires_grad_(False)


PROGRAMS = {
    "later_attention": (LaterAttention, (1, 8, 1, 16)),
    "attention": (EveryAttention, (1, 8, 8, 32)),
    "quant": (QuantizedLayers, (1, 16, 4, 8)),
    "sparse": (FixedVoxels, (32, 4)),
}
each_release, since_0_2 = (
    pytest.mark.parametrize("folder", sorted(RELEASES.iterdir())[first:], ids=lambda folder: folder.name)
    for first in (0, 1)
)
unpickled = functools.partial(torch.load, weights_only=False)
assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5, check_device=False)


def output_and_gradient(program, x):
    out = program(x := x.detach().requires_grad_())
    return out.detach(), *torch.autograd.grad(out.square().sum(), x)


@each_release
@pytest.mark.parametrize("opened", [from_the_checkpoint, from_the_state_dict, from_the_pickle])
def test_a_model_opens_whole(folder, opened, device):
    model, recorded = opened(folder).eval().to(device), load_file(folder / "run.safetensors")
    assert [head.format for head in model.heads] == list(FORMATS)
    assert [head.rounds_to_float8 for head in model.heads] == [format == "float8_e4m3fn" for format in FORMATS]
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert_close(model(recorded["input"].to(device)), recorded["output"])


@each_release
def test_a_sparse_tensor_opens_with_the_grid_that_it_was_strided_from(folder, device):
    x, up, expected = unpickled(folder / "sparse_tensor.pt")
    out = up.to(device)(x.to(device))
    assert (x.shape, x.stride, out.shape, out.stride) == ((2, 2, 1), (2, 2, 2), (4, 4, 2), (1, 1, 1))
    assert_close((out.features, out.coordinates), expected)


@pytest.mark.parametrize("file", sorted(RELEASES.glob("*/*.pt2")), ids=lambda file: f"{file.parent.name}-{file.stem}")
@pytest.mark.skipif(torch.__version__ < (2, 11), reason="torch 2.11 exported them")
def test_an_exported_program_opens(file):
    with file.open("rb") as opened:  # on Windows, torch would open only an ASCII path
        program, (x, *expected) = torch.export.load(opened), unpickled(file.with_name(f"{file.stem}_run.pt"))
    assert "ninjaless" in str(program.graph)
    assert_close(output_and_gradient(program.module(), x), expected)


@since_0_2
def test_layers_with_zero_points_and_act_order_open_whole(folder, device):
    pickled, state, x, expected = unpickled(folder / "grouped.pt")
    loaded, restored = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 8)), grouped_layers()
    quant.load(loaded, folder / "grouped")
    restored.load_state_dict(state)
    for layers in (pickled, loaded, restored):
        assert_close(layers.to(device)(x.to(device)), expected)
