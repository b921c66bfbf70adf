"""Ordinary Triton programs. `main` runs them on a GPU, on whichever launcher this process has."""

import collections
import concurrent.futures
import math

import pytest
import torch
import triton
import triton.language as tl

Pair = collections.namedtuple("Pair", ["source", "factor"])


@triton.jit
def store_scalars(
    out, flag, tiny: tl.int8, short: tl.uint16, usual: tl.int32, wide, half: tl.float16, brain: tl.bfloat16, single
):
    values = flag, tiny, short, usual, wide, half, brain, single
    for place in tl.static_range(8):
        tl.store(out + place, values[place].to(tl.float64))


@triton.jit
def scale(out, pair, nothing, count, BLOCK: tl.constexpr):
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + place, tl.load(pair.source + place, place < count) * pair.factor, place < count)


@triton.jit
def number_programs(out):
    number = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(2) + tl.program_id(2)
    tl.store(out + number, number)


@triton.jit
def copy_box(source, out):
    out.store([0, 0], source.load([16, 32]))


@triton.jit
def copy_own_box(source, out):
    boxes = tl.make_tensor_descriptor(source, [64, 64], [64, 1], [32, 64])
    tl.make_tensor_descriptor(out, [64, 64], [64, 1], [32, 64]).store(
        [32 * tl.program_id(0), 0], boxes.load([32 * tl.program_id(0), 0])
    )


@triton.jit
def multiply(a, b, out, SIDE: tl.constexpr):
    places = tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)[None, :]
    tl.store(out + places, tl.dot(tl.load(a + places), tl.load(b + places)))


def doubled(x, **options):
    out = torch.empty(x.shape, device="cuda")
    scale[triton.cdiv(len(out), 128),](out, Pair(x, 2.0), None, len(out), 128, **options)
    return out


def scalars():
    out = torch.empty(8, dtype=torch.float64, device="cuda")
    store_scalars[1,](out, True, 7, 65535, -(2**31), -(2**40), 0.5, 1.01171875, 0.25)
    assert out.tolist() == [1, 7, 65535, -(2**31), -(2**40), 0.5, 1.0078125, 0.25]
    store_scalars[1,](out, False, 7, 2, 3, 2**40, 0.5, 1.0, -1e300)
    assert out[[0, 7]].tolist() == [0, -math.inf]


def pointers():
    x = torch.randn(1000, device="cuda")
    for given in (x, x.cpu().pin_memory(), triton.reinterpret(x.view(torch.int32), tl.float32)):
        out = torch.empty_like(x)
        scale[8,](out, Pair(given, 2.0), None, 1000, 128)
        assert torch.equal(out, 2 * x)
    with pytest.raises(ValueError, match=r"cannot be accessed from Triton \(cpu tensor\?\)"):
        doubled(x.cpu())
    assert not len(doubled(x[:0]))


def grids():
    out = torch.full((25,), -1, device="cuda")
    kernel = number_programs[2, 0, 4](out)
    assert (out == -1).all()
    kernel[2, 3, 4](out)
    assert out.tolist() == [*range(24), -1]
    assert 0 < kernel.n_regs < 256


def attributes():
    x, has_clusters = torch.randn(1000, device="cuda"), torch.cuda.get_device_capability()[0] in (9, 10)
    for options in ({"launch_cooperative_grid": True}, {"launch_pdl": has_clusters}, {"num_ctas": 1 + has_clusters}):
        assert torch.equal(doubled(x, **options), 2 * x)


def descriptors():
    from triton.tools.tensor_descriptor import TensorDescriptor

    x, out = torch.randn(2, 64, 64, device="cuda")
    copy_box[1,](TensorDescriptor.from_tensor(x, [64, 64], "nan"), TensorDescriptor.from_tensor(out, [64, 64]))
    torch.testing.assert_close(
        out, torch.nn.functional.pad(x[16:, 32:], (0, 32, 0, 16), value=math.nan), equal_nan=True
    )
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))
    copy_own_box[2,](x, out)
    assert torch.equal(out, x)


def shared_memory():
    a, b = torch.randint(-3, 4, (2, 128, 128), device="cuda").half()
    kernel = multiply[1,](a, b, out := torch.empty(128, 128, device="cuda"), 128, num_warps=8)
    assert kernel.metadata.shared > 48 * 1024
    assert torch.equal(out, a.float() @ b.float())


def autotuning():
    tuned = triton.autotune([triton.Config({"BLOCK": size}) for size in (64, 1024)], ["count"])(scale)
    x, out = torch.randn(2, 2**20, device="cuda")
    tuned[lambda chosen: (2**20 // chosen["BLOCK"],)](out, Pair(x, 3.0), None, 2**20)
    assert torch.equal(out, 3 * x)
    assert len(tuned.configs_timings) == 2


def hooks():
    heard, knobs = [], triton.knobs.runtime
    entering, leaving = (lambda about, word=word: heard.append((word, about.get()["name"])) for word in ("in", "out"))
    knobs.launch_enter_hook.add(entering)
    knobs.launch_exit_hook.add(leaving)
    doubled(torch.ones(5, device="cuda"))
    knobs.launch_enter_hook.remove(entering)
    knobs.launch_exit_hook.remove(leaving)
    assert heard == [("in", "scale"), ("out", "scale")]


def threads_and_graphs():
    inputs = torch.randn(64, 1024, device="cuda")
    outputs = torch.empty_like(inputs)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda out, x: scale[8,](out, Pair(x, 2.0), None, 1024, 128), outputs, inputs))
    assert torch.equal(outputs, 2 * inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = doubled(inputs[0])
    inputs.normal_()
    graph.replay()
    assert torch.equal(out, 2 * inputs[0])


def helpers():
    utils, card = triton.runtime.driver.active.utils, torch.cuda.get_device_properties(0)
    assert utils.get_device_properties(0)["multiprocessor_count"] == card.multi_processor_count
    assert triton.testing.get_dram_gbps() > 50
    utils.set_printf_fifo_size(2**22)
    if card.major in (9, 10):
        kernel = number_programs[1,](torch.empty(1, device="cuda"))
        assert utils.cuOccupancyMaxActiveClusters(kernel.function, 0, 2) >= card.multi_processor_count // 2


def main():
    programs = scalars, pointers, grids, attributes, descriptors, shared_memory, autotuning, hooks, threads_and_graphs
    for program in (helpers, *programs):
        program()


def train_compiled(**options):
    """A few steps of a small transformer, beside its eager twin."""
    losses = []
    for compile in (lambda model: model, lambda model: torch.compile(model, **options)):
        torch.manual_seed(0)
        layer = torch.nn.TransformerEncoderLayer(64, 4, 128, dropout=0, activation="gelu", batch_first=True).cuda()
        x, optimizer = torch.randn(4, 32, 64, device="cuda"), torch.optim.SGD(layer.parameters(), 0.5)
        loss_of = compile(lambda x, layer=layer: (layer(x) - x.roll(1, 2)).square().mean())
        for _ in range(4):
            (loss := loss_of(x)).backward()
            losses.append(loss.item())
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(losses[4:], losses[:4], rtol=1e-3, atol=0)
    assert losses[3] < losses[0]
