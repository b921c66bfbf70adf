"""PyTorch's wrappers, with every class of sparse tensor going in and coming out."""

import dataclasses

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

from ninjaless import sparse
from tests.ranks import on_two_ranks
from tests.sparse import containers
from tests.sparse.containers import KINDS, Checkpointed, features_of, gradients, loss, sample, three_blocks

every_kind = pytest.mark.parametrize("kind", KINDS)


def gradients_after(model, run):
    model.zero_grad()
    loss(run()).backward()
    return gradients(model)


def test_ddp_and_fsdp_average_the_gradients(tmp_path):
    on_two_ranks(containers.__name__, "check_gradients_are_averaged", tmp_path)


@pytest.fixture
def lone_rank():
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.gpu
def test_ddp_and_fsdp_on_a_gpu(lone_rank):
    containers.check_gradients_are_averaged(0, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["ours", "1.4", "2.1"])
def test_ddp_takes_inputs_on_the_cpu(kind, lone_rank):
    model, x = three_blocks(kind).cuda(), sample(kind)
    expected = gradients_after(model, lambda: model(pytree.tree_map(torch.Tensor.cuda, x)))
    with pytest.raises(ValueError, match="move one with"):
        model(x)
    parallel = torch.nn.parallel.DistributedDataParallel(model, [0], static_graph=True)
    torch.testing.assert_close(gradients_after(model, lambda: parallel(x)), expected)
    assert features_of(x).is_cpu


@every_kind
def test_checkpointing(kind, device):
    model, x = three_blocks(kind).to(device), sample(kind, device)
    actual = gradients_after(model, lambda: Checkpointed(*model)(x))
    torch.testing.assert_close(actual, gradients_after(model, lambda: model(x)))


@every_kind
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_reentrant_checkpointing_is_right_or_refused(kind, device):
    model, x = three_blocks(kind).to(device), sample(kind, device)

    def on_features():
        (features,), spec = pytree.tree_flatten(model[0](x))

        def rest(features):
            return features_of(Checkpointed(*model[1:])(pytree.tree_unflatten([features], spec)))

        return pytree.tree_unflatten([checkpoint(rest, features, use_reentrant=True)], spec)

    torch.testing.assert_close(gradients_after(model, on_features), gradients_after(model, lambda: model(x)))
    with pytest.raises(RuntimeError, match="would drop its gradient; pass use_reentrant=False"):
        checkpoint(model[1], model[0](x), use_reentrant=True)
    with torch.no_grad():
        assert torch.equal(features_of(checkpoint(model, x, use_reentrant=True)), features_of(model(x)))


@every_kind
def test_only_the_features_are_shown_and_the_coordinates_follow(kind):
    x = sample(kind)
    name, coordinates = dataclasses.fields(x)[0].name, "coordinates" if kind == "ours" else "C"
    doubled = dataclasses.replace(x, **{name: features_of(x) * 2})
    for each in (doubled, pytree.tree_map(torch.add, x, x)):
        assert (type(each), getattr(each, "label", None)) == (type(x), getattr(x, "label", None))
        assert getattr(each, coordinates) is getattr(x, coordinates)
        assert torch.equal(features_of(each), features_of(x) * 2)
    assert getattr(pytree.tree_map(lambda t: t.to("meta"), x), coordinates).is_meta
    with pytest.raises(ValueError, match=r"[Cc]ontext|[Mm]ismatch"):
        pytree.tree_map(torch.add, x, sample(kind))


def test_an_exported_network_takes_only_its_own_voxels():
    model, x = three_blocks("ours"), sample("ours")
    model(x)
    exported, y = torch.export.export(model, (x,), strict=False).module(), x + x
    torch.testing.assert_close(exported(y).features, model(y).features)
    with pytest.raises(ValueError, match="tree spec"):
        exported(sparse.SparseTensor(x.features, x.coordinates.flip(0)))


@pytest.mark.gpu
@every_kind
def test_a_data_loader_pins(kind):
    (x,) = torch.utils.data.DataLoader([sample(kind)], None, pin_memory=True)
    assert (features_of(x).is_pinned(), (x.coordinates if kind == "ours" else x.C).is_pinned()) == (True, True)


class FromPoints(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.blocks = kind, three_blocks(kind)

    def forward(self, features, cells):
        return features_of(self.blocks(KINDS[self.kind](features[0], cells[0])))[None]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["ours", "1.4", "2.1"])
def test_data_parallel_replicas(kind):
    model, cells = FromPoints(kind).cuda(), sample("ours", "cuda").coordinates
    inputs = torch.randn(2, len(cells), 4, device="cuda"), torch.stack([cells, cells.flip(0)])
    actual = torch.nn.DataParallel(model, [0, 0])(*inputs)
    expected = torch.cat([model(*(each[i : i + 1] for each in inputs)) for i in range(2)])
    torch.testing.assert_close(
        *((out, torch.autograd.grad(out.square().sum(), list(model.parameters()))) for out in (actual, expected))
    )


@pytest.mark.parametrize(
    "where",
    ["cpu", pytest.param("interpreted", marks=pytest.mark.interpreted), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_maps_built_under_torch_func_serve_later_calls(where):
    device = "cuda" if where == "cuda" else "cpu"
    model, points = three_blocks("ours").to(device), torch.rand(30, 3, device=device) * 4
    features = torch.randn(30, 4, device=device)

    def from_points(features):
        x, _ = sparse.voxelize(points, features, 1)
        return sparse.devoxelize(model(x), points, 1).square().sum()

    leaf = features.clone().requires_grad_()
    torch.testing.assert_close(torch.func.grad(from_points)(features), torch.autograd.grad(from_points(leaf), leaf)[0])
    x, _ = sparse.voxelize(points, features, 1)
    actual = torch.func.grad(lambda x: loss(model(x)))(x).features
    leaf = x.features.requires_grad_()
    torch.testing.assert_close(actual, torch.autograd.grad(loss(model(x)), leaf)[0])
