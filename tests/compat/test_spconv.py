"""What programs do with spconv besides calling its layers, and where the stand-in does not copy it."""

import copy
import gc
import importlib
import importlib.metadata
import pickle
import sys
import weakref

import numpy
import pytest
import torch

from ninjaless.compat import catalog, files, installation
from ninjaless.sparse.maps import sites
from tests.sparse.problems import random_coordinates

SHAPE = [7, 6, 9]


@pytest.fixture
def x(spconv, device):
    cells = random_coordinates(SHAPE, 0.3, device=device)
    return spconv.SparseConvTensor(torch.randn(len(cells), 4, device=device), cells, SHAPE, 2)


@pytest.fixture
def unet(spconv, device):
    return spconv.SparseSequential(
        spconv.SubMConv3d(4, 8, 3),
        spconv.SparseConv3d(8, 8, 3, 2, 1, indice_key="down"),
        torch.nn.Tanh(),
        spconv.SubMConv3d(8, 8, 3),
        spconv.SparseInverseConv3d(8, 4, 3, "down"),
        spconv.SubMConv3d(4, 4, 1),
    ).to(device)


def anew(x, indices=None):
    return type(x)(x.features, x.indices if indices is None else indices, x.spatial_shape, x.batch_size)


def test_each_build_is_provided_under_its_own_name_with_cumm(site_packages):
    installation.provide(catalog.resolve_all(["spconv-cu118"]))
    installation.provide(catalog.resolve_all(["spconv_cu124==2.3.6+local"]))
    names = {each.name: each.version for each in importlib.metadata.distributions(path=[str(site_packages)])}
    assert names == {"spconv-cu124": "2.3.6+local", "cumm-cu124": "0.7.11"}
    assert importlib.metadata.version("spconv-cu124") == "2.3.6+local"
    assert importlib.import_module("spconv").__version__ == "2.3.6"
    assert installation.undo(catalog.parse("spconv")[0])
    assert not list(site_packages.iterdir())
    with pytest.raises(ValueError, match="both asked for"):
        catalog.resolve_all(["spconv-cu118", "spconv-cu120"])


def test_another_real_build_is_not_overwritten(site_packages):
    files.write(site_packages, {"cumm_cu118-0.4.11.dist-info/METADATA": "Name: cumm-cu118\nVersion: 0.4.11\n"})
    with pytest.raises(ValueError, match=r"(?s)a real cumm-cu118 0\.4\.11.*uninstall cumm-cu118"):
        installation.provide(catalog.resolve_all(["spconv-cu124"]))


def test_an_old_checkpoint_layout_is_refused(release_of, monkeypatch):
    monkeypatch.setenv("SPCONV_SAVED_WEIGHT_LAYOUT", "RSCK")
    with pytest.raises(ImportError, match="unset it"):
        release_of("spconv", "2.3.8")


def test_the_names_that_programs_probe(spconv):
    root = sys.modules["spconv"]
    assert (float(root.__version__[2:]), root.ConvAlgo.Native.value) == (3.8, 0)
    assert not any(hasattr(root.utils, name) for name in ("VoxelGenerator", "VoxelGeneratorV2"))
    assert not hasattr(root, "SubMConv3d")
    assert all(hasattr(spconv, name) for name in ("conv", "modules", "ops", "functional", "core", "pool", "tables"))
    for stem in ("SparseConv", "SubMConv", "SparseConvTranspose", "SparseInverseConv"):
        kind = getattr(spconv, f"{stem}4d")
        assert issubclass(kind, spconv.conv.SparseConvolution)
        assert kind._load_from_state_dict is spconv.SparseModule._load_from_state_dict  # mmdetection3d replaces it
    with pytest.raises(NotImplementedError, match="4 axes"):
        spconv.SubMConv4d(1, 1, 3)(spconv.SparseConvTensor(torch.ones(1, 1), torch.ones(1, 5).int(), [3] * 4, 2))


def test_tensors_and_containers(spconv, x):
    y = spconv.SparseConvTensor(x.features, x.indices, list(x.indices.amax(0) + 1)[1:], 2, x.grid, None, x.indice_dict)
    assert [type(size) for size in y.spatial_shape] == [int] * 3
    assert y.replace_feature(x.features[:3]).indice_dict is x.indice_dict
    y += x.minus() + 2 * x.features
    torch.testing.assert_close(y.features, 2 * x.features)
    assert torch.equal(x.select_by_index(torch.tensor([2, 0])).indices, x.indices[[2, 0]])
    net = spconv.SparseSequential(a=spconv.Identity(), b=spconv.SparseReLU())
    net.add(torch.nn.Tanh())
    assert (list(net._modules), type(net[-1])) == (["a", "b", "2"], torch.nn.Tanh)
    assert torch.equal(net(x).features, x.features.relu().tanh())
    assert torch.equal(net(x.features), x.features.relu().tanh())
    both = spconv.ConcatTable().add(spconv.Identity()).add(net)(x)
    assert torch.equal(spconv.AddTable()(both).features, x.features + net(x).features)
    assert torch.equal(spconv.JoinTable()(both).features, torch.cat([x.features, net(x).features], 1))


def test_bad_input_is_named(spconv, x, unet):
    for misuse, message in (
        (lambda: setattr(x, "features", x.features), "replace_feature"),
        (lambda: anew(x, x.indices.long()), "indices are torch.int64"),
        (lambda: anew(x, x.indices[:, :3]), r"spatial_shape is \[7, 6, 9\]"),
        (lambda: unet(x.replace_feature(x.features[1:])), "rows"),
        (lambda: spconv.SparseMaxPool3d(2)(x.replace_feature(x.features[1:])), "rows"),
        (lambda: spconv.SubMConv2d(4, 4, 3)(x), "SubMConv2d needs 2 axes"),
        (lambda: spconv.SubMConv2d(4, 4, (3, 3, 3)), "kernel_size is"),
        (lambda: unet[4](unet[1](unet[0](x)).select_by_index(torch.arange(3))), "indice_key is 'down'"),
    ):
        with pytest.raises(ValueError, match=message):
            misuse()


def test_a_tensor_that_is_rebuilt_builds_no_map_again(x, unet, monkeypatch):
    expected = unet(x).features
    monkeypatch.setattr(sites.Index, "table_for", None)
    assert torch.equal(unet(anew(x)).features, expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("alias", [lambda indices: indices, lambda indices: indices.data], ids=["counted", "uncounted"])
def test_edited_indices_get_a_new_map(spconv, x, unet, alias, mode):
    with mode():
        x = anew(x, x.indices.clone())
        coarse = unet[1](unet[0](x))
        before = coarse.indices.clone()
        unet[3](coarse)
        alias(coarse.indices)[:, 1:] *= 2  # as VoxelNeXt does
        coarse.spatial_shape = [2 * size for size in coarse.spatial_shape]
        torch.testing.assert_close(
            unet[3](coarse).features, coarse.features @ unet[3].weight[:, 1, 1, 1].T + unet[3].bias
        )
        assert torch.equal(unet[1](unet[0](x)).indices, before)
        alias(x.indices)[:, 1] = 6 - x.indices[:, 1]
        assert torch.equal(unet(x).features, unet(anew(x, x.indices.clone())).features)


def test_a_key_goes_by_position(spconv, x, device):
    layer = spconv.SubMConv3d(4, 4, 3, indice_key="same").to(device)
    y = layer(x).replace_feature(x.features)
    y.indices = y.indices.flip(0)
    assert torch.equal(layer(y).features, layer(x).features)


def test_maps_die_with_their_indices(x, unet):
    gc.disable()
    try:
        y = unet(anew(x, x.indices.clone()))
        watched = [weakref.ref(each) for each in y.indice_dict["down"][:2]]
        del y
        assert [each() for each in watched] == [None, None]
    finally:
        gc.enable()


def test_it_differentiates_in_eval_and_follows_autocast(x, unet, device, ampere):
    exact = unet.eval()(x).features
    with torch.autocast(device, torch.bfloat16):
        rounded = unet(x).features
    assert rounded.dtype == torch.bfloat16
    torch.testing.assert_close(rounded.float(), exact, rtol=0, atol=1e-2)
    grads = [torch.autograd.grad(out.sum(), unet[0].weight)[0] for out in (rounded, exact)]
    assert (grads[0] - grads[1]).norm() < 0.02 * grads[1].norm()


def test_no_rows_give_no_rows(spconv, x, unet, device):
    empty = x.select_by_index(torch.arange(0))
    for layer in (unet, spconv.SparseMaxPool3d(2), spconv.SparseAvgPool3d(3), spconv.SparseConvTranspose3d(4, 4, 2, 2)):
        y = layer.to(device)(empty)
        assert y.features.shape == y.indices.shape == (0, 4)
        assert not y.dense().any()
    wider = spconv.SparseSequential(torch.nn.Linear(4, 6), torch.nn.BatchNorm1d(6), spconv.SubMConv3d(6, 2, 3))
    assert wider.to(device)(empty).features.shape == (0, 2)


def test_repeated_and_stray_indices(spconv, device):
    cells = torch.tensor([[0, 0], [0, 0], [0, 1], [0, 9]], dtype=torch.int32, device=device)
    x = spconv.SparseConvTensor(torch.tensor([[1.0], [10], [100], [1000]], device=device), cells, [4], 1)
    layer = spconv.SparseConv1d(1, 1, 2, 2, bias=False).to(device)
    torch.nn.init.ones_(layer.weight)
    with pytest.warns(UserWarning, match="outside batch_size or spatial_shape"):
        assert layer(x).features.tolist() == [[101]]
    assert x.select_by_index(torch.arange(3)).dense().tolist() == [[[1, 100, 0, 0]]]
    with pytest.raises(ValueError, match="outside"):
        x.dense()


@pytest.mark.filterwarnings("error")
def test_a_shape_that_holds_just_the_strided_voxels_gives_no_warning(spconv):
    cells = torch.tensor([[0, 0, 0], [0, 2, 2], [0, 8, 1], [0, 1, 8]], dtype=torch.int32)
    coarse = spconv.SparseConv2d(2, 2, 1, stride=2)(spconv.SparseConvTensor(torch.ones(4, 2), cells, [9, 9], 1))
    tight = spconv.SparseConvTensor(coarse.features, coarse.indices, [2, 2], 1)
    assert spconv.SubMConv2d(2, 2, 3)(tight).indices.tolist() == [[0, 0, 0], [0, 1, 1]]


def test_averages(spconv, device):
    cells = torch.tensor([[0, 0], [0, 1], [2, 3]], dtype=torch.int32, device=device)
    features = torch.tensor([[-1.0, 2], [-3, 4], [5, 6]], device=device, requires_grad=True)
    x = spconv.SparseConvTensor(features, cells, [4], 3)
    pooled = spconv.SparseAvgPool1d(2)(x).features
    assert pooled.tolist() == [[-2, 3], [5, 6]]
    assert torch.autograd.grad(pooled.sum(), features)[0][:, 0].tolist() == [0.5, 0.5, 1]
    assert spconv.SparseGlobalAvgPool()(x).tolist() == [[-2, 3], [0, 0], [5, 6]]
    assert spconv.SparseGlobalMaxPool()(x).tolist() == [[-1, 4], [0, 0], [5, 6]]


def test_the_voxel_count_is_optional_on_load(spconv, x, device):
    layer = spconv.SparseConv3d(4, 4, 2, 2, record_voxel_count=True).to(device)
    layer.load_state_dict(spconv.SparseConv3d(4, 4, 2, 2).state_dict())
    rows = len(layer(x).indices)
    layer(x.select_by_index(torch.arange(3)))
    assert layer.state_dict()["max_num_voxels_during_training"].tolist() == [rows]


def test_copies_and_pickles_keep_their_keys(x, unet):
    with torch.no_grad():
        coarse = unet[1](unet[0](x))
        for net, again in (copy.deepcopy((unet, coarse)), pickle.loads(pickle.dumps((unet, coarse)))):
            assert torch.equal(net[4](again).features, unet[4](coarse).features)


def test_empty_slots_can_hold_the_mean(spconv):
    voxelizer = spconv.utils.PointToVoxel(numpy.float32([1, 2]), numpy.array([0, 0, 3, 4]), 2, 5, 3)
    voxels, cells, _ = voxelizer(torch.tensor([[2.5, 1], [0.5, 3], [2, 0]]), empty_mean=True)
    assert (voxelizer.grid_size, cells.tolist()) == ([2, 3], [[0, 2], [1, 0]])
    assert voxels.tolist() == [[[2.5, 1], [2, 0], [2.25, 0.5]], [[0.5, 3]] * 3]
