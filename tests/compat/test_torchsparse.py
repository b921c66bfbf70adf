"""The stand-in's names, and each fault that TorchSparse's users have reported."""

import importlib
import pickle
import warnings

import numpy
import pytest
import torch

from tests.sparse.problems import random_coordinates, summing


@pytest.fixture
def ts(torchsparse_of):
    return torchsparse_of("2.1.0")


def ones(ts, cells, **options):
    coords = torch.tensor(cells, dtype=torch.int32).view(-1, 4)
    return ts.SparseTensor(torch.ones(len(coords), 1), coords, **options)


def sums(ts, x, *args, **options):
    return summing(ts.nn.Conv3d(1, 1, *args, **options))(x)


def values(x):
    return x.F.flatten().tolist()


def along_x(*xs):
    return [(0, x, 1, 1) for x in xs]


DIAGONAL = [(0, i, i, i) for i in range(3)]


def test_dropped_planes_warn_once_and_hashmap_mode_keeps_them(ts):
    with pytest.warns(UserWarning, match="drops voxels"):
        assert values(sums(ts, ones(ts, DIAGONAL), 2, 2)) == [2]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert values(sums(ts, ones(ts, [(0, 0, 0, 0), (0, 3, 3, 0)]), 2, 2)) == []
    ts.nn.functional.set_kmap_mode("hashmap")
    assert values(sums(ts, ones(ts, DIAGONAL), 2, 2)) == [2, 1]
    assert values(sums(ts, ones(ts, [(0, 0, 0, 0), (0, 3, 3, 0)]), 2, 2)) == [1, 1]


@pytest.mark.filterwarnings("error")
def test_with_a_range_a_sample_does_not_depend_on_the_batch(ts):
    for others in ([], [(1, 3, 3, 3)]):
        assert values(sums(ts, ones(ts, DIAGONAL + others, spatial_range=(2, 4, 4, 4)), 2, 2))[:2] == [2, 1]


def test_negative_and_large_coordinates(ts):
    assert values(sums(ts, ones(ts, along_x(-2, -1, 0, 1)), 3)) == [2, 3, 3, 2]
    for far in ((0, 2801, 2801, 2801), (1000, 2**20 + 1, 2**20 + 1, 2**20 + 1)):
        assert values(sums(ts, ones(ts, [(0, 1, 1, 1), far]), 2, 2)) == [1, 1]
    assert len(sums(ts, ones(ts, [(0, *[4 * i + 1] * 3) for i in range(100)]), 3, 2, 1).F) == 793


@pytest.mark.parametrize("version", ["1.4.0", "2.0.0", "2.1.0"])
def test_dilation_is_ignored_unless_asked_for(version, torchsparse_of):
    ts = torchsparse_of(version)
    x = ones(ts, [(0, 0, 0, 0), (0, 2, 0, 0)])
    with pytest.warns(UserWarning, match="ignores a convolution's dilation"):
        assert values(sums(ts, x, 3, dilation=2)) == [1, 1]
    ts.backends.apply_dilation = True
    assert values(sums(ts, x, 3, dilation=2)) == [2, 2]


@pytest.mark.parametrize("version", ["1.4.0", "2.0.0"])
def test_a_second_stride_gives_the_same_coordinates(version, torchsparse_of):
    ts = torchsparse_of(version)
    x = ones(ts, [(0, 0, 0, 0), (1, 1, 1, 0), (2, 2, 2, 0)])
    for _ in range(2):
        out = sums(ts, x, 2, 2)
        assert (out.C.tolist(), values(out)) == ([[0, 0, 0, 0], [2, 2, 2, 0]], [2, 1])
    again = ts.SparseTensor(out.F, out.C.clone(), out.s)
    again.cmaps, again.kmaps = out.cmaps, out.kmaps
    assert values(sums(ts, again, 2, 2, transposed=True)) == [2, 2, 1]


def test_version_2_0_warns_that_it_drops_negative_voxels(torchsparse_of):
    ts = torchsparse_of("2.0.0")
    with pytest.warns(UserWarning, match="toward zero"):
        assert values(sums(ts, ones(ts, [(-1, 0, 0, 0), (1, 0, 0, 0)]), 2, 2)) == [1]


@pytest.mark.filterwarnings("ignore:.*TorchSparse")
def test_no_table_goes_stale(ts):
    x = ones(ts, along_x(*range(6)))
    sums(ts, sums(ts, x, 3), 2, 2)
    assert values(sums(ts, x, (3, 1, 1))) == [2, 3, 3, 3, 3, 2]
    x.C[5, 1] = 9
    assert values(sums(ts, x, (3, 1, 1))) == [2, 3, 3, 3, 2, 1]
    x = ones(ts, [(0, i, i, i) for i in range(6)])
    assert [len(sums(ts, x, 3, 2, padding).F) for padding in (0, 1)] == [8, 15]
    sums(ts, x, 2, 2).C += 7
    assert sums(ts, x, 2, 2).C.tolist() == [list(cell) for cell in DIAGONAL]


def test_a_transposed_convolution_follows_reordered_rows(ts):
    coarse = sums(ts, ones(ts, along_x(0, 1, 3)), 2, 2)
    turned = ts.SparseTensor(coarse.F.flip(0), coarse.C.flip(0), coarse.s)
    with pytest.raises(ValueError, match="nothing to invert"):
        sums(ts, turned, 2, 2, transposed=True)
    turned._caches = coarse._caches
    assert values(sums(ts, turned, 2, 2, transposed=True)) == [2, 2, 1]


def test_generative(ts):
    ts.nn.functional.set_kmap_mode("hashmap")
    layer = ts.nn.Conv3d(1, 1, 2, 2, transposed=True, generative=True)
    layer.kernel.data = torch.arange(1.0, 9).view(8, 1, 1)
    out = layer(ones(ts, [(0, 3, 3, 3)], stride=2, spatial_range=(1, 4, 4, 4)))
    assert (out.spatial_range, out.s, values(out)) == ((1, 8, 8, 8), (1, 1, 1), [1, 0, 0, 0, 0, 0, 0, 0])
    assert out.C[[0, -1]].tolist() == [[0, 6, 6, 6], [0, 7, 7, 7]]


@pytest.mark.filterwarnings("ignore:.*TorchSparse")
@pytest.mark.parametrize("precision", [torch.float16, torch.bfloat16, None])
def test_backbones_train_in_mixed_precision_and_in_eval_mode(ts, precision, device):
    cells = random_coordinates((48, 48, 48), 0.005, device=device)
    model = ts.backbones.SparseResNet21D(width_multiplier=0.25).to(device).eval()
    x = ts.SparseTensor(torch.randn(len(cells), 4, device=device), cells)
    with torch.autocast(device, precision or torch.float16, enabled=bool(precision)):
        outputs = model(x if precision else x.half())
    outputs[-1].F.float().square().sum().backward()
    assert [each.s for each in outputs] == [(1,) * 3, (2,) * 3, (4,) * 3, (8,) * 3, (8, 16, 8)]
    assert all(p.grad.dtype == torch.float32 and p.grad.isfinite().all() for p in model.parameters())


def test_empty_inputs_and_repeats(ts):
    layer = ts.nn.Conv3d(1, 3, 2, 2)
    layer(ones(ts, [])).F.sum().backward()
    assert not layer.kernel.grad.any()
    assert ts.nn.GlobalMaxPool()(ones(ts, [(0, 0, 0, 0), (2, 0, 0, 0)])).tolist() == [[1], [0], [1]]
    x = ones(ts, along_x(0, 0, 1))
    x.F = torch.tensor([[1.0], [10], [100]])
    assert values(sums(ts, x, 3)) == [101, 101, 101]


def test_bad_input(ts):
    for coords, rows, message in [((5, 3), 6, "four columns: batch, x, y, z"), ((5, 4), 6, "6 rows and coordinates 5")]:
        with pytest.raises(ValueError, match=message):
            sums(ts, ts.SparseTensor(torch.ones(rows, 1), torch.zeros(coords, dtype=torch.int32)), 3)
    with pytest.raises(ValueError, match=r"\[0, 9, 0, 0\] is outside spatial_range"):
        ones(ts, [(0, 9, 0, 0)], spatial_range=(1, 4, 4, 4)).dense()
    assert ones(ts, [(0, 3, 0, 1)], spatial_range=(1, 4, 4, 2)).dense().nonzero().tolist() == [[0, 3, 0, 1, 0]]


def test_the_layers_config_wins_then_the_global_one(ts):
    F = ts.nn.functional
    config = F.conv_config.get_default_conv_config().copy()
    config.kmap_mode = "hashmap"
    assert len(sums(ts, ones(ts, DIAGONAL), 2, 2, config=config).F) == 2
    F.conv_config.set_global_conv_config(config)
    assert (F.get_kmap_mode(), len(sums(ts, ones(ts, DIAGONAL), 2, 2).F)) == ("hashmap", 2)
    F.conv_config.clear_global_conv_config()
    F.set_conv_mode(2)
    assert (F.get_kmap_mode(), F.get_conv_mode()) == ("hashmap_on_the_fly", F.ConvMode.mode2)


@pytest.mark.parametrize(
    ("version", "voxels", "batched"),
    [
        ("1.4.0", [[0, 5, 1], [2, 0, 0]], [2, 0, 0, 1]),
        ("2.0.0", [[3, 3, 3], [5, -2, 2]], [5, -2, 2, 1]),
        ("2.1.0", [[3, 3, 3], [5, -2, 2]], [1, 5, -2, 2]),
    ],
)
def test_a_data_loaders_steps(version, voxels, batched, torchsparse_of):
    ts, points = torchsparse_of(version), numpy.array([[5.5, -1.5, 2], [3, 3, 3], [5.1, -1.2, 2.9]])
    results = ts.utils.quantize.sparse_quantize(points, return_index=True, return_inverse=True)
    assert [each.tolist() for each in results] == [voxels, [1, 0], [1, 0, 1]]
    samples = [{"x": ts.SparseTensor(numpy.arange(2), results[0]), "pose": numpy.eye(2), "name": "a"} for _ in range(2)]
    batch = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(ts.utils.collate.sparse_collate_fn))(samples)))
    assert (batch["x"].C[3].tolist(), batch["x"].F.tolist()) == (batched, [0, 1, 0, 1])
    assert (batch["pose"].shape, batch["name"]) == ((2, 2, 2), ["a", "a"])


@pytest.mark.parametrize("version", ["1.4.0", "2.1.0"])
def test_birds_eye_layers_and_cropping(version, torchsparse_of):
    ts = torchsparse_of(version)
    cells = torch.tensor([[0, 1, 0, 2], [0, 1, 1, 2], [1, 0, 1, 0]], dtype=torch.int32)
    x = ts.SparseTensor(torch.tensor([[1.0], [3], [5]]), ts.SparseTensor.own_columns(cells))
    assert sorted(values(ts.nn.ToBEVReduction()(x))) == [2, 5]
    stacked = ts.nn.ToBEVHeightCompression(1, (2, 2, 3))(x)
    assert (stacked.shape, stacked[0, :, 1, 2].tolist(), stacked[1, :, 0, 0].tolist()) == ((2, 2, 2, 3), [1, 3], [0, 5])
    dense, flat = ts.nn.ToDenseBEVConvolution(1, 1, (2, 2, 3)), ts.nn.ToBEVConvolution(1, 1, 2, stride=2)
    dense.kernel.data = flat.kernel.data = torch.tensor([10.0, 100]).view(2, 1, 1)
    assert (dense(x)[0, 0, 1, 2], dense(x).sum(), sorted(values(flat(x))), flat(x).s) == (
        310,
        810,
        [310, 500],
        (2, 2, 2),
    )
    assert values(ts.nn.SparseCrop((1, 1, 0), (2, 2, 3))(x)) == [3]
    assert ts.nn.GlobalAvgPool()(x).flatten().tolist() == [2, 5]
    assert [round(value) for value in values(ts.nn.GroupNorm(1, 1)(x))[:2]] == [-1, 1]


def test_generative_add_and_subclasses(ts):
    total = ts.generative_add(ones(ts, along_x(2, 0)), ones(ts, along_x(1, 2)))
    assert (total.C[:, 1].tolist(), values(total)) == ([0, 1, 2], [1, 1, 2])

    class Points(ts.SparseTensor):
        def __init__(self, feats, coords):
            super().__init__(feats=feats, coords=coords)
            self._caches.idx_query = {}

    assert sums(ts, Points(total.F, total.C), 3)._caches.idx_query == {}


def test_both_shapes_of_a_lone_tap_load(ts):
    layer = ts.nn.Conv3d(2, 3, 1, 2)
    layer.load_state_dict({"kernel": torch.ones(2, 3)})
    assert (layer.kernel.shape, layer.kernel.sum()) == ((1, 2, 3), 6)


@pytest.mark.parametrize(
    ("version", "imports"),
    [
        ("1.4.0", "from torchsparse import PointTensor, SparseTensor, cat; from torchsparse.tensor import PointTensor"),
        ("1.4.0", "from torchsparse.nn.utils import fapply, get_kernel_offsets; from torchsparse.nn import LeakyReLU"),
        ("2.1.0", "from torchsparse.nn.functional.devoxelize import calc_ti_weights; import torchsparse.backend"),
        (
            "2.1.0",
            "from torchsparse.utils import *; from torchsparse.nn.utils import *; make_ntuple, make_tensor, fapply",
        ),
        (
            "2.1.0",
            "from torchsparse.utils.tensor_cache import TensorCache; from torchsparse.backbones.modules import *",
        ),
        ("2.1.0", "from torchsparse.utils.collate import sparse_collate_fn; from torchsparse import tune, backends"),
    ],
)
def test_what_programs_import(version, imports, torchsparse_of):
    torchsparse_of(version)
    exec(imports, {})
    assert importlib.metadata.version("torchsparse") == version


def test_no_table_goes_stale_in_inference_mode(ts):
    with torch.inference_mode():
        x = ones(ts, along_x(0, 1, 2))
        assert values(sums(ts, x, 3)) == [2, 3, 2]
        x.C *= 2
        assert values(sums(ts, x, 3)) == [1, 1, 1]


@pytest.mark.parametrize("version", ["1.4.0", "2.1.0"])
def test_an_applied_dilation_also_widens_a_stride(version, torchsparse_of):
    ts = torchsparse_of(version)
    ts.backends.apply_dilation = True
    x = ones(ts, ts.SparseTensor.own_columns(torch.tensor([[0, 4, 4, 4], [1, 0, 0, 0], [2, 9, 9, 9]])).tolist())
    out = sums(ts, x, 3, 2, dilation=2, **({"padding": 1} if version == "2.1.0" else {}))
    assert out.F[out.batch_column == 0].flatten().tolist() == [1] * 27


def test_rows_that_do_not_match_are_never_dropped(ts):
    x = ts.SparseTensor(torch.ones(9, 1), torch.zeros(5, 4, dtype=torch.int32))
    for layer in (ts.nn.GroupNorm(1, 1), ts.nn.GlobalAvgPool(), ts.nn.Conv3d(1, 1, 1)):
        with pytest.raises(ValueError, match="9 rows"):
            layer(x)


def test_a_hash_table_keeps_every_insertion(ts):
    table = ts.backend.GPUHashTable(8)
    for keys in ([5, 6], [7]):
        table.insert_vals(torch.tensor(keys))
    assert table.lookup_vals(torch.tensor([5, 6, 7, 8]))[:4].tolist() == [1, 2, 1, 0]
