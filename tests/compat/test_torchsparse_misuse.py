"""What programs do to the stand-in besides running layers: keep its caches, mix its releases, pass odd values."""

import copy
import gc
import pickle
import warnings
import weakref

import numpy
import pytest
import torch

from ninjaless.compat.torchsparse import columns, convolution
from tests.sparse.problems import random_coordinates
from tests.sparse.test_odd_inputs import DISGUISES, NUMBERS

pytestmark = pytest.mark.filterwarnings("ignore:.*drops voxels")


@pytest.fixture(params=["1.4.0", "2.1.0"])
def ts(request, torchsparse_of):
    return torchsparse_of(request.param)


def tensor_on(ts, cells, caches_of=None):
    x = ts.SparseTensor(torch.ones(len(cells), 2, device=cells.device), ts.SparseTensor.own_columns(cells).clone())
    for name in ("cmaps", "kmaps", "_caches"):
        if hasattr(caches_of, name):
            setattr(x, name, getattr(caches_of, name))
    return x


def cloud(ts, caches_of=None, device="cpu"):
    return tensor_on(ts, random_coordinates((8, 8, 8), 0.2, device=device), caches_of)


def down_and_up(ts):
    return torch.nn.Sequential(ts.nn.Conv3d(2, 2), ts.nn.Conv3d(2, 2, 2, 2), ts.nn.Conv3d(2, 2, 2, 2, transposed=True))


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_caches_that_are_kept_hold_only_the_latest_scan(ts, mode, no_collector):
    model, first, alive = down_and_up(ts), cloud(ts), []
    model(first)
    for _ in range(5):
        with mode():
            x = cloud(ts, first)
            coarse = model[:2](x)
            model[2](coarse)
        alive.append([weakref.ref(each) for each in (x.C, x.sites().index, coarse.sites().index)])
        del x, coarse
    assert [any(each() is not None for each in scan) for scan in alive] == [False] * 4 + [True]
    del first
    assert all(each() is None for each in alive[-1])


def test_scans_that_share_caches_each_return_to_their_own_voxels(ts):
    model, first = down_and_up(ts), cloud(ts)
    scans = [cloud(ts, first) for _ in range(4)]
    for x, coarse in zip(scans, [model[:2](x) for x in scans], strict=True):
        out = model[2](coarse)
        assert out.C is x.C
        assert torch.equal(out.F, model(ts.SparseTensor(x.F, x.C)).F)


def test_copies_keep_what_a_transposed_convolution_needs(ts):
    model, x = down_and_up(ts), cloud(ts)
    coarse = model[:2](x).detach()
    for again in (copy.deepcopy(coarse), pickle.loads(pickle.dumps(coarse))):
        assert torch.equal(model[2](again).F, model[2](coarse).F)


def test_the_other_generations_attributes_name_their_releases(ts):
    x, is_new = cloud(ts), ts.__version__ == "2.1.0"
    names, advice = (
        (("cmaps", "kmaps"), "==1.4.0.*2.0.0") if is_new else (("_caches", "spatial_range", "dense"), "==2.1.0")
    )
    for name in names:
        with pytest.raises(AttributeError, match=f"has no {name} .*{advice}"):
            getattr(x, name)
        setattr(x, name, 1)
        assert getattr(x, name) == 1


def surfaces(count):
    cells = (torch.nn.functional.normalize(torch.randn(9000, 3)) * torch.tensor([30, 20, 12])).floor().int()
    cells = (cells - cells.amin(0)).unique(dim=0)
    return torch.cat([torch.nn.functional.pad(cells[n:], (1, 0), value=n) for n in range(count)])


def in_order(cells):
    return cells[cells[:, 0].argsort(stable=True)]


SCENES = {
    "one surface": lambda: surfaces(1),
    "collated surfaces": lambda: surfaces(3),
    "shuffled surface": lambda: (cells := surfaces(1))[torch.randperm(len(cells))],
    "collated noise": lambda: in_order(random_coordinates((20, 20, 20), 0.05)),
}


@pytest.mark.parametrize("scene", SCENES.values(), ids=SCENES)
def test_the_other_generations_columns_warn_once(ts, scene, device):
    layer, cells = ts.nn.Conv3d(2, 2).to(device), scene().to(device)
    theirs = cells.roll(-1, 1) if ts.__version__ == "2.1.0" else cells
    with pytest.warns(UserWarning, match="columns seem to be") as caught:
        [layer(ts.SparseTensor(torch.ones(len(cells), 2, device=device), theirs.clone())) for _ in range(2)]
    assert [each.filename for each in caught if "columns" in str(each.message)] == [__file__]


@pytest.mark.filterwarnings("error:.*columns")
@pytest.mark.parametrize("scene", SCENES.values(), ids=SCENES)
def test_ordinary_scenes_are_not_even_examined(ts, scene, monkeypatch):
    monkeypatch.setattr(columns, "are_swapped", None)
    down_and_up(ts)(tensor_on(ts, scene()))


def similar_shapes(shape):
    """Sorted by class, so that each sample is much like the next."""
    classes = (torch.rand(2, *(-(-side // 4) for side in shape)) < 0.3).repeat_interleave(32, 0)
    solids = torch.nn.functional.interpolate(classes[None].float(), shape)[0]
    return (solids * (torch.rand(solids.shape) < 0.9)).nonzero().int()


@pytest.mark.filterwarnings("error:.*columns")
@pytest.mark.parametrize(
    "scene",
    [
        lambda: random_coordinates((12, 12, 1), 0.3, samples=64),
        lambda: in_order(random_coordinates((1, 12, 12), 0.3, samples=64)),
        lambda: in_order(random_coordinates((3, 3, 3), 0.9, samples=64)),
        lambda: torch.rand(1, 9, 9, 1).lt(0.3).expand(40, -1, -1, -1).nonzero().int(),
        lambda: similar_shapes((8, 8, 8)),
        lambda: torch.tensor([[0, 0, 0, 0], [1000, 0, 0, 0]]),
    ],
    ids=["shuffled pillars", "pictures", "patches", "copies", "classes", "absent samples"],
)
def test_large_batches_of_small_samples_do_not_warn(ts, scene):
    ts.nn.Conv3d(2, 2)(tensor_on(ts, scene()))


def test_quirks_warn_at_the_programs_line(ts):
    x, layer = cloud(ts), ts.nn.Conv3d(2, 2, dilation=2)
    calls = [
        lambda: layer(x),
        lambda: torch.nn.Sequential(layer)(x),
        lambda: ts.nn.functional.conv3d(x, layer.kernel, 3, dilation=2),
    ]
    if ts.__version__ == "2.1.0":
        calls.append(lambda: ts.nn.Conv3d(2, 2, 2, 2)(tensor_on(ts, torch.tensor([[0, 0, 0, 0], [0, 2, 2, 2]]))))
    for call in calls:
        convolution.warned.clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            call()
        assert [(each.filename, each.lineno) for each in caught] == [(__file__, call.__code__.co_firstlineno)]


def test_layers_refuse_a_plain_tensor(ts):
    nn, F = ts.nn, ts.nn.functional
    calls = [nn.Conv3d(2, 2), nn.Conv3d(2, 2, 1), nn.BatchNorm(2), nn.GroupNorm(1, 2), nn.InstanceNorm(2), nn.ReLU()]
    calls += [
        nn.GlobalAvgPool(),
        nn.GlobalMaxPool(),
        nn.SparseCrop(),
        nn.ToBEVReduction(),
        nn.ToBEVConvolution(2, 2, 2),
    ]
    calls += [nn.ToDenseBEVConvolution(2, 2, (2, 2, 2)), nn.ToBEVHeightCompression(2, (2, 2, 2)), F.relu]
    for call in [*calls, lambda x: ts.cat([cloud(ts), x])]:
        with pytest.raises(TypeError, match=r"the input is a Tensor; wrap it in torchsparse\.SparseTensor"):
            call(torch.ones(5, 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"kernel_size": 0}, "kernel_size is 0"), ({"stride": 1.5}, "stride is"), ({"kernel_size": (3, 3)}, r"\(3, 3\)")],
)
def test_bad_sizes(ts, options, message):
    with pytest.raises(ValueError, match=message):
        ts.nn.Conv3d(2, 2, **options)


@pytest.mark.parametrize("number", NUMBERS.values(), ids=NUMBERS)
def test_integers_that_are_not_pythons(ts, number, device):
    def run(n):
        torch.manual_seed(0)
        nn, x = ts.nn, cloud(ts, device=device)
        x.stride = n((1, 1, 1))
        model = torch.nn.Sequential(
            nn.Conv3d(n(2), n(16), n((5, 5, 3)), n(1), dilation=n(1)),
            nn.GroupNorm(n(2), n(16)),
            nn.Conv3d(n(16), n(16), n(2), n((2, 2, 2))),
            nn.Conv3d(n(16), n(2), n((2, 2, 2)), n(2), transposed=numpy.True_),
            nn.SparseCrop(n((0, 0, 0)), n((7, 7, 7))),
        ).to(device)
        coarse, out = model[:3](x), model(x)
        assert {type(each) for each in (*coarse.s, *ts.SparseTensor(x.F, x.C, n((2, 2, 2))).s)} == {int}
        flat = nn.ToBEVConvolution(n(2), n(2), n(8), n(2), n(1)).to(device)(out)
        picture = nn.ToDenseBEVConvolution(n(2), n(2), n((8, 8, 8)), n((0, 0, 0)), n(1)).to(device)(out)
        offsets = nn.utils.get_kernel_offsets(n((3, 3, 3)), n(200), n(2))
        halved = nn.functional.spdownsample(x.C, n(2), n((2, 2, 2)))
        return out.F, out.C, flat.F, flat.s, picture, offsets, halved, nn.functional.spcount(x.C[:, 1], n(8))

    torch.testing.assert_close(run(number), run(lambda value: value))


@pytest.mark.parametrize("disguise", DISGUISES.values(), ids=DISGUISES)
def test_odd_tensors(ts, disguise, device):
    model, x = down_and_up(ts).to(device), cloud(ts, device=device)
    x.F, flatten = torch.randn_like(x.F), ts.nn.ToBEVConvolution(2, 2, 8).to(device)

    def run(change):
        y = ts.SparseTensor(change(x.F), change(x.C))
        found = [model(y).F, flatten(y).F, ts.nn.functional.sphash(y.C)]
        if ts.__version__ == "2.1.0":
            table = ts.backend.GPUHashTable(8)
            table.insert_coords(change(x.C.roll(-1, 1)))
            found.append(table.lookup_coords(change(x.C.roll(-1, 1)), 2, 1, 8))
        return found

    torch.testing.assert_close(run(disguise), run(torch.clone))


@pytest.mark.filterwarnings("ignore:input's size at dim")
def test_every_output_may_be_changed_in_place(ts, device):
    nn, F, x = ts.nn, ts.nn.functional, cloud(ts, device=device)
    x.F, groups = torch.randn_like(x.F).requires_grad_(), x.C[:, 1].contiguous()
    layers = [down_and_up(ts), nn.Conv3d(2, 2, 1), nn.BatchNorm(2), nn.GroupNorm(1, 2), nn.InstanceNorm(2)]
    layers += [
        nn.GlobalAvgPool(),
        nn.GlobalMaxPool(),
        nn.SparseCrop(),
        nn.ToBEVReduction(),
        nn.ToBEVConvolution(2, 2, 8),
    ]
    layers += [nn.ToDenseBEVConvolution(2, 2, (8, 8, 8)), nn.ToBEVHeightCompression(2, (8, 8, 8))]
    functions = [layer.to(device) for layer in layers]
    functions += [
        lambda x: F.spvoxelize(x.F, groups, F.spcount(groups, 8)),
        lambda x: F.spdevoxelize(x.F, x.C, x.C / 8),
    ]
    for function in functions:
        first, second = (getattr(out, "F", out) for out in (function(x), function(x)))
        outputs = first.relu_(), second.relu()
        torch.testing.assert_close(*((out, torch.autograd.grad(out.square().sum(), x.F)) for out in outputs))
