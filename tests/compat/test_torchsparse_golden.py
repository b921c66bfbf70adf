"""Against outputs recorded from real TorchSparse 1.4, 2.0 and 2.1."""

import json
import zlib

import numpy
import pytest
import torch

from tests.processes import ROOT

VERSIONS = {"v14": "1.4.0", "v20": "2.0.0", "v21": "2.1.0"}
pytestmark = pytest.mark.filterwarnings("ignore:.*TorchSparse")


def recorded(path, device):
    with numpy.load(path) as file:
        return {
            k: json.loads(str(a)) if a.dtype.kind == "U" else torch.tensor(a, device=device) for k, a in file.items()
        }


@pytest.mark.parametrize("generation", VERSIONS)
def test_convolutions(generation, torchsparse_of, device):
    ts, file = (
        torchsparse_of(VERSIONS[generation]),
        recorded(ROOT / f"tests/data/torchsparse/conv_{generation}.npz", device),
    )
    assert len(file["meta"]) >= 13
    for name, case in file["meta"].items():
        options, more = {"stride": case["s"], "dilation": case.get("d", 1)}, {}
        if generation == "v21":
            ts.nn.functional.set_kmap_mode("hashmap" if case["mode"] == "hashmap" else "hashmap_on_the_fly")
            ts.nn.functional.set_downsample_mode(case.get("ds", "spconv"))
            ts.tensor.set_allow_negative_coordinates(case.get("neg", False))
            options["padding"], more = case.get("p", 0), {"spatial_range": case.get("rng")}
        layer = ts.nn.Conv3d(3, 2, case["k"], bias=True, **options).to(device)
        assert layer.kernel.shape == file[f"{name}/kernel"].shape
        layer.load_state_dict({key: file[f"{name}/{key}"] for key in ("kernel", "bias")})
        x = ts.SparseTensor(file["feats"], file[case["coords"]], **more)
        out = layer(x)
        torch.testing.assert_close((out.C, out.F), (file[f"{name}/out_coords"], file[f"{name}/out_feats"]), msg=name)
        assert (list(out.s), list(getattr(out, "spatial_range", None) or [])) == (
            case["out_stride"],
            case["out_range"] or [],
        )
        if f"{name}/up_kernel" in file:
            kernel = file[f"{name}/up_kernel"]
            back = ts.nn.functional.conv3d(out, kernel, case["k"], transposed=True, **options)
            torch.testing.assert_close((back.C, back.F), (x.C, file[f"{name}/up_feats"]), msg=name)


@pytest.mark.parametrize("generation", VERSIONS)
def test_points_and_voxels(generation, torchsparse_of, device):
    ts = torchsparse_of(VERSIONS[generation])
    file, F = recorded(ROOT / f"tests/data/torchsparse/pointvoxel_{generation}.npz", device), ts.nn.functional
    cells = file["points"].floor().int()
    ours = {"hash": F.sphash(cells), "offsets": ts.nn.utils.get_kernel_offsets(2, device=device)}
    ours["unique_hash"] = ours["hash"].unique()
    ours["idx"] = F.sphashquery(ours["hash"], ours["unique_hash"])
    ours["counts"] = F.spcount(ours["idx"].int(), len(ours["unique_hash"]))
    ours["voxel_coords"] = F.spvoxelize(cells.float(), ours["idx"], ours["counts"]).round().int()
    ours["voxel_feats"] = F.spvoxelize(file["point_feats"], ours["idx"], ours["counts"])
    ours["offset_hash"] = F.sphash(cells, ours["offsets"])
    corners = F.sphashquery(ours["offset_hash"], F.sphash(ours["voxel_coords"]))
    if generation == "v21":
        ours["corner_idx"], ours["weights"] = corners.T, F.calc_ti_weights(file["points"][:, 1:], corners.T)
        ours["devox"] = F.spdevoxelize(ours["voxel_feats"], corners.T, ours["weights"])
        table = ts.backend.GPUHashTable(300)
        table.insert_coords(ours["voxel_coords"].roll(-1, 1))
        found = table.lookup_coords(cells.roll(-1, 1), torch.tensor([2, 2, 2]), torch.tensor([1, 1, 1]), numpy.int64(8))
        assert (found.shape, found[150:].any()) == ((256, 8), False)
        assert torch.equal(found[:150] - 1, corners.T.int())
    else:
        ours["corner_idx"], ours["weights"] = corners, F.calc_ti_weights(file["points"], corners)
        ours["devox"] = F.spdevoxelize(ours["voxel_feats"], corners.T, ours["weights"].T)
    torch.testing.assert_close(ours, {key: file[key] for key in ours})
    assert len(ours) == len(file) - 2


@pytest.mark.parametrize(("generation", "mode"), [("v14", "v14"), ("v20", "v20"), ("v21", "fly"), ("v21", "hashmap")])
def test_whole_unets(generation, mode, torchsparse_of, device):
    path = ROOT.parent / "shared" / "data" / "golden" / "torchsparse" / f"unet_{generation}.npz"
    if not path.exists():
        pytest.skip("the recorded U-Nets hold part of a scan that may not be redistributed")
    ts, file = torchsparse_of(VERSIONS[generation]), recorded(path, device)
    if mode == "hashmap":
        ts.nn.functional.set_kmap_mode(mode)
    model = ts.backbones.SparseResUNet42(width_multiplier=0.25).eval()
    assert {key: list(tensor.shape) for key, tensor in model.state_dict().items()} == file["state_shapes"]
    for key, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            a = torch.tensor(numpy.random.RandomState(zlib.crc32(key.encode())).uniform(-1, 1, tensor.shape))
            scaled = 2 * a / (a.numel() / a.shape[-1]) ** 0.5
            tensor.copy_(
                {"kernel": scaled, "weight": 1 + a / 4, "running_var": 1 + a / 4}.get(key.split(".")[-1], a / 10)
            )
    outputs = model.to(device)(ts.SparseTensor(file["feats"], file["coords"]))
    assert [len(each.F) for each in outputs] == file[f"{mode}/rows"].tolist()
    torch.testing.assert_close(outputs[-1].F[:, :12], file[f"{mode}/out"], atol=2e-5, rtol=1e-5)
