"""What each release stored must open in every later one. Run this module with `python -m` to add this release's."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import ninjaless
from ninjaless import attention, quant, sparse
from tests.processes import ROOT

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


@pytest.mark.parametrize("opened", [from_the_checkpoint, from_the_state_dict])
@pytest.mark.parametrize("release", ["0.1.0"])
def test_it_opens_whole(release, opened, device):
    model, recorded = opened(RELEASES / release).eval().to(device), load_file(RELEASES / release / "run.safetensors")
    assert [head.format for head in model.heads] == list(FORMATS)
    assert [head.rounds_to_float8 for head in model.heads] == [format == "float8_e4m3fn" for format in FORMATS]
    with torch.backends.cudnn.flags(allow_tf32=False):
        torch.testing.assert_close(model(recorded["input"].to(device)).cpu(), recorded["output"], rtol=1e-4, atol=1e-5)


if __name__ == "__main__":
    (folder := RELEASES / ninjaless.__version__).mkdir(parents=True)
    model, image = Everything().quantized(), torch.randn(1, 16, 4, 8)
    model(image)  # so that the norm has statistics
    quant.save(model, folder / "checkpoint", max_shard_bytes=8000)
    save_file(model.state_dict(), folder / "state_dict.safetensors")
    save_file({"input": image, "output": model.eval()(image).detach()}, folder / "run.safetensors")
