"""Every kernel, compiled for each kind of card from the plan that a real call makes."""

import collections
import functools
import importlib
import pkgutil
import re

import pytest
import torch

pytest.importorskip("triton")

import triton

from ninjaless.attention import (
    block_sparse_attention,
    cached_attention,
    choosing,
    dense_attention,
    kernels,
    neighborhood_attention,
    pooling,
    sliding_tile_attention,
)
from ninjaless.attention.backends.flash import portable
from ninjaless.attention.backends.small_window import strip_config
from ninjaless.attention.patterns.neighborhood import Axis, Neighborhood
from ninjaless.attention.unfused import neighborhood_scores, neighborhood_sums
from ninjaless.runtime.device import KNOWN_GPUS, OLDEST_GLUON, triton_release
from ninjaless.runtime.nvidia.binding import Packed
from ninjaless.runtime.nvidia.cubin import Cubin
from tests.compiling import ARCHS, assert_fit_for, each_arch, loadable_cubin, planned_launches, training_launches

needs_gluon = pytest.mark.skipif(triton_release() < OLDEST_GLUON, reason="Gluon needs Triton 3.6")
counts_lookups = pytest.mark.skipif(triton_release() < (3, 6), reason="older ones get no stages for lookups")


def tiles(dtype, dim):
    settings = {"window": ((3, 3, 3), (5, 6, 1)), "canvas": (18, 24, 32), "text_length": 256}
    return functools.partial(sliding_tile_attention, **settings), *torch.empty(3, 2, 2, 13824 + 256, dim, dtype=dtype)


def neighborhood(axes, dtype, dim, value_dim=None, bias=False, additional=False, batch=2):
    lengths, kernel, stride, dilation, causal = zip(*axes, strict=True)
    shapes = {
        name: (batch, *lengths, 2, width) for name, width in zip("qkv", (dim, dim, value_dim or dim), strict=True)
    }
    if bias:
        shapes["bias"] = 2, *(2 * size - 1 for size in kernel)
    if additional:
        shapes |= {"additional_keys": (batch, 77, 2, dim), "additional_values": (batch, 77, 2, value_dim or dim)}

    def attend(*tensors, **options):
        window = {"kernel_size": kernel, "stride": stride, "dilation": dilation, "is_causal": causal}
        return neighborhood_attention(**dict(zip(shapes, tensors, strict=True)), **window, **options, return_lse=True)

    return attend, *(torch.empty(shape, dtype=dtype) for shape in shapes.values())


def packed(dim, tokens=16384, **options):
    offsets = torch.tensor([0, 9, tokens])
    attend = functools.partial(dense_attention, query_offsets=offsets, key_offsets=offsets, **options)
    return attend, *torch.empty(3, tokens, 2, dim, dtype=torch.bfloat16)


def listed(block_size=64, is_ragged=True, dim=128, dtype=torch.bfloat16):
    lists, sizes = torch.zeros(1, 2, 4096 // block_size, 16, dtype=torch.int32), torch.zeros(4096 // block_size).long()
    attend = functools.partial(block_sparse_attention, blocks=lists, block_size=block_size)
    return functools.partial(attend, key_sizes=sizes if is_ragged else None), *torch.empty(
        3, 1, 2, 4096, dim, dtype=dtype
    )


def decoding(dim, dtype=torch.bfloat16, keys=64, queries=1, page_size=None, **options):
    cache = torch.empty(2, page_size or keys, 2, dim, dtype=dtype)
    table = page_size and torch.zeros(2, keys // page_size, dtype=torch.int32)
    attend = functools.partial(cached_attention, page_table=table, **options)
    return attend, torch.empty(2, queries, 8, dim, dtype=dtype), cache, cache, torch.zeros(2, dtype=torch.int32)


IMAGE = Axis(56, 7), Axis(56, 7)
VIDEO = Axis(30, 18, 16), Axis(48, 24, 8), Axis(40, 24, 8)
EVERYTHING = Axis(9, 4, 2, 2, causal=True), Axis(20, 5, 1, 3), Axis(33, 8, 3)
SEQUENCE = (Axis(4096, 1024, causal=True),)
PORTABLE = {
    "tiles": lambda: tiles(torch.bfloat16, 128),
    "image": lambda: neighborhood(IMAGE, torch.float16, 32),
    "widest": lambda: neighborhood(SEQUENCE, torch.bfloat16, 256),
    "widest float32": lambda: neighborhood(IMAGE, torch.float32, 256),
    "packed": lambda: packed(32, 400, softcap=30, dropout=0.1, alibi_slopes=torch.ones(2)),
    "blocks": lambda: listed(128, is_ragged=False),
    "everything": lambda: neighborhood(EVERYTHING, torch.float32, 12, 40, bias=True, additional=True),
}
HOPPER = {
    "tiles": PORTABLE["tiles"],
    "video": lambda: neighborhood(VIDEO, torch.float16, 64, additional=True),
    "blocks": listed,
    "large blocks": lambda: listed(256, is_ragged=False),
    "sequence": lambda: neighborhood(SEQUENCE, torch.bfloat16, 128),
    "packed": lambda: packed(64, softcap=30, dropout=0.1, alibi_slopes=torch.ones(2)),
}


@each_arch
@pytest.mark.parametrize("case", PORTABLE)
def test_portable_kernels(case, arch):
    launches = training_launches(arch, *PORTABLE[case](), path="triton")
    assert len({launch.kernel for launch in launches}) == (5 if case == "everything" else 3)
    for launch in launches:
        assert_fit_for(arch, launch)


@each_arch
@pytest.mark.parametrize(("dtype", "dim"), [(torch.bfloat16, 32), (torch.float32, 256)])
def test_unfused_kernels(dtype, dim, arch):
    rows, bias = torch.empty(2, 2, 56, 56, dim, dtype=dtype), torch.empty(2, 13, 13, dtype=dtype)

    def attend(value):
        return neighborhood_sums(neighborhood_scores(rows, rows, 7, rpb=bias), value, 7)

    launches = training_launches(arch, attend, rows.clone())
    assert len({assert_fit_for(arch, launch) for launch in launches}) == 3


@each_arch
@pytest.mark.parametrize(
    ("axis", "dim", "bias"), [(Axis(56, 3, dilation=2), 16, True), (Axis(56, 7), 32, True), (Axis(128, 7), 128, False)]
)
def test_small_window_kernel(axis, dim, bias, arch, needs_nvrtc):
    if strip_config(KNOWN_GPUS[arch], Neighborhood((axis, axis)), dim) is None:
        assert dim > 64
        assert not KNOWN_GPUS[arch].has_large_shared_memory
        pytest.skip("with little shared memory, the portable kernel takes this")
    (launch,) = planned_launches(arch, *neighborhood((axis, axis), torch.bfloat16, dim, bias=bias))
    assert loadable_cubin(arch, launch).symbol == "small_windows"


@pytest.mark.parametrize("arch", [75, 86, 120])
@pytest.mark.parametrize(("axis", "dim"), [(Axis(56, 7, dilation=4), 32), (Axis(128, 7), 64)], ids=["DiNAT", "HDiT"])
def test_small_windows_in_little_shared_memory(axis, dim, arch, needs_nvrtc):
    (launch,) = planned_launches(arch, *neighborhood((axis, axis), torch.float16, dim))
    assert loadable_cubin(arch, launch).symbol == "small_windows"


@pytest.mark.parametrize("case", ["tiles", "image"])
def test_the_rule_knows_the_compiled_shared_memory(case, monkeypatch):
    chosen, rule = [], portable.PORTABLE.config
    monkeypatch.setattr(
        portable.Portable, "config", lambda _, *call: chosen.append((rule(*call), *call[2:])) or rule(*call)
    )
    launches = training_launches(89, *PORTABLE[case](), path="triton")
    counted = {portable.mma_sync_memory(*each) for each in chosen}
    assert {loadable_cubin(89, launch).shared_memory for launch in launches} == counted


@needs_gluon
@pytest.mark.parametrize("case", HOPPER)
def test_hopper_kernels(case):
    launches = training_launches(90, *HOPPER[case]())
    assert ("all_gradients" in [launch.kernel.__name__ for launch in launches]) == (case in ("tiles", "large blocks"))
    for launch in launches:
        is_gluon = ".hopper." in launch.kernel.fn.__module__
        ptx = assert_fit_for(90, launch, launch.kernel.__name__ not in ("find_extremes", "start_query_sums"))
        assert ("wgmma" in ptx and "cp.async.bulk.tensor.5d" in ptx) == is_gluon


EIGHT_BIT = {
    "tiles": PORTABLE["tiles"],
    "blocks": listed,
    "video": lambda: neighborhood(VIDEO, torch.float16, 72, 64, additional=True),
}


@pytest.mark.parametrize("arch", sorted({*ARCHS, 86}))
@pytest.mark.parametrize("case", EIGHT_BIT)
def test_8_bit_kernels(case, arch):
    is_gluon, (attend, *tensors) = arch == 90 and triton_release() >= OLDEST_GLUON, EIGHT_BIT[case]()
    attend = functools.partial(attend, precision="8bit")
    *rounding, last = planned_launches(arch, attend, *tensors, path="hopper-8bit" if is_gluon else "triton-8bit")
    for launch in rounding:
        assert_fit_for(arch, launch, tensor_cores=False)
    ptx = assert_fit_for(arch, last)
    assert ("cp.async.bulk.tensor" if is_gluon else "cp.async.cg.shared.global") in ptx
    if arch != 100:  # whose instructions do not name their types
        values = {80: "f32.f16.f16", 86: "f16.f16.f16"}.get(arch, "f32.e4m3.e4m3")
        values = "f16.f16.f16" if arch == 120 and triton_release() < (3, 5) else values
        assert re.search(r"mma.*\.s32\.s8\.s8", ptx)
        assert re.search(rf"mma.*\.{values}", ptx)


@each_arch
@pytest.mark.parametrize("page_size", [None, pytest.param(16, marks=counts_lookups)])
def test_decoding_fetches_keys_ahead(page_size, arch):
    """Triton says nothing when it fails to pipeline a loop."""
    attend, merge = planned_launches(arch, *decoding(128, page_size=page_size))
    assert re.search(r"cp\.async\.wait_group\s+[1-9]", assert_fit_for(arch, attend))
    assert_fit_for(arch, merge, tensor_cores=False)


@counts_lookups
@each_arch
def test_listed_blocks_are_fetched_ahead(arch):
    (launch,) = planned_launches(arch, *listed(), path="triton")
    assert "cp.async.cg.shared.global" in assert_fit_for(arch, launch)


@each_arch
def test_the_kernels_around_blocks(arch):
    def calls(x):
        choosing.marked(x[0] > 0), choosing.highest(x[0], 3)
        pooling.spread(pooling.pool(x, x, torch.ones(3, dtype=torch.int32)), x, x)

    launches = planned_launches(arch, calls, torch.empty(1, 2, 3, 64, 128, dtype=torch.bfloat16))
    assert len({assert_fit_for(arch, launch, tensor_cores=False) for launch in launches}) == 4


@each_arch
def test_the_appending_kernel(arch):
    new, angles = torch.empty(2, 1, 2, 40, dtype=torch.bfloat16), (torch.empty(64, 16),) * 2
    launch, *_ = planned_launches(arch, *decoding(40, page_size=16, new_keys=new, new_values=new, rotary=angles))
    assert_fit_for(arch, launch, tensor_cores=False)


def test_loads_are_vectors_only_where_rows_are_aligned():
    def uses_16_byte_copies(x):
        ptx = assert_fit_for(89, *planned_launches(89, neighborhood_attention, x, x, x, 7, path="triton"))
        return bool(re.search(r"cp\.async\.cg\.shared\.global.*0x10|ld\.global\.v4\.b32", ptx))

    assert uses_16_byte_copies(torch.empty(2, 56, 56, 2, 32, dtype=torch.float16))
    assert not uses_16_byte_copies(torch.empty(2, 56, 56, 2, 40, dtype=torch.float16)[..., 1:33])


def test_new_sizes_compile_nothing():
    def cubin(batch, height, width):
        call = neighborhood((Axis(height, 7), Axis(width, 7)), torch.float16, 32, batch=batch)
        return loadable_cubin(90, *planned_launches(90, *call, path="triton"))

    assert cubin(2, 56, 56) is cubin(1, 97, 131) is cubin(16, 640, 33)


@pytest.mark.parametrize("arch", [89, 90])
def test_new_lengths_compile_nothing(arch, monkeypatch):
    monkeypatch.setattr("ninjaless.runtime.nvidia.binding._cubins", variants := {})
    monkeypatch.setattr("ninjaless.runtime.nvidia.triton_compiler.cubin_for", lambda *_, **__: Cubin(b"", "", 0, 0, 0))

    def count(calls):
        variants.clear()
        for launch in (launch for call in calls for launch in planned_launches(arch, *call)):
            Packed(launch).cubin(KNOWN_GPUS[arch])
        return len(variants)

    assert count(decoding(128, keys=keys) for keys in (2, 17, 500, 4097, 70000)) == 2
    assert count(packed(128, tokens) for tokens in (1024, 1111, 4096, 99999)) == 1


@needs_gluon
def test_jit_functions_have_distinct_names():
    """Triton 3.3 tells functions apart by their bare names."""
    found = pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}.")
    modules = [importlib.import_module(each.name) for each in found]
    functions = {f.fn for module in modules for f in vars(module).values() if type(f) is triton.JITFunction}
    assert [name for name, count in collections.Counter(f.__name__ for f in functions).items() if count > 1] == []
