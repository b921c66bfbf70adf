"""One small, ragged problem for each kernel, checked against the reference. `python -m` runs it, for any families."""

import sys
from unittest import mock

import torch

import ninjaless
from ninjaless import sparse
from ninjaless.attention import dense
from ninjaless.runtime.device import gpu_of, hopper_obstacle
from tests.attention import blocks, rounded, sequences
from tests.attention import problems as attention
from tests.quant import problems as quant
from tests.sparse import problems as voxels


def _attention(has_hopper):
    def tensors(lengths, dim, **more):
        shapes = dict.fromkeys("qkv", (1, *lengths, 2, dim)) | more
        return {name: torch.randn(shape, dtype=torch.bfloat16, device="cuda") for name, shape in shapes.items()}

    def window(kernel, dilation=(1, 1)):
        return {"kernel_size": kernel, "dilation": dilation, "is_causal": (False, False), "stride": (1, 1)}

    def additional(dim):
        return dict.fromkeys(("additional_keys", "additional_values"), (1, 5, 2, dim))

    def neighborhood(given, settings):
        return attention.Problem("neighborhood_attention", given, settings)

    def sliding_tiles(dim):
        given = {name: each.transpose(1, 2) for name, each in tensors([3 * 9 * 11 + 9], dim).items()}
        settings = {"window": [(1, 1, 3), (3, 1, 1)], "canvas": (3, 9, 11), "tile": (2, 4, 4), "text_length": 7}
        return attention.Problem("sliding_tile_attention", given, settings)

    def packed(dim, queries, keys):
        offsets = [torch.tensor([0, 5, count - 1], device="cuda") for count in (queries, keys)]
        given = {name: each[0, : queries if name == "q" else keys] for name, each in tensors([keys], dim).items()}
        settings = {"sequences": dense.Sequences(*offsets), "options": dense.Options(is_causal=True)}
        return sequences.DenseProblem("dense_attention", given, settings)

    def wild_numbers():
        for module in (sequences, blocks):
            module.run_with_wild_numbers(lambda *shape: torch.randn(shape, device="cuda").half(), "cuda")

    def in_8_bits(path):
        for problem in (neighborhood(tensors((19, 21), 72, **additional(72)), window((9, 13))), sliding_tiles(128)):
            rounded.assert_within_the_stated_error(*[each["out"] for each in rounded.results(problem, path)])
        rounded.run_with_wild_numbers(lambda *shape: torch.randn(shape, device="cuda").half(), "cuda")

    yield "triton", wild_numbers
    yield "triton-8bit", lambda: in_8_bits("triton-8bit")
    yield "triton", lambda: sequences.check_cache(sequences.cache_call(1, torch.float16, "cuda"))
    yield "triton", neighborhood(tensors((9, 11), 24, bias=(2, 5, 9), **additional(24)), window((3, 5), (2, 1))).check
    yield "triton", attention.idle_rows_problem(torch.float16, "cuda").check
    yield "triton", sliding_tiles(40).check
    yield "triton", blocks.video_problem(1, torch.float16, "cuda", dims=[24], sizes=[40]).check
    yield "triton", attention.unfused_problem(1, torch.float16, "cuda", tokens=100).check
    dim = 32 if has_hopper else 16  # what a card with little shared memory takes
    yield "cuda", lambda: neighborhood(tensors((21, 37), dim, bias=(2, 13, 13)), window((7, 7), (1, 2))).check(False)
    if has_hopper:
        yield "hopper", neighborhood(tensors((19, 21), 64, **additional(64)), window((9, 13))).check
        yield "hopper", sliding_tiles(128).check
        yield "hopper", packed(128, 140, 6200).check
        yield "hopper", wild_numbers
        yield "hopper-8bit", lambda: in_8_bits("hopper-8bit")


def _quant(has_hopper):
    def checking(*problem, check=quant.check):
        return lambda: check(quant.Problem(*problem), "cuda")

    yield "cuda", checking("int4", 3, 100, 1120)
    yield "cuda", checking("int4", 19, 100, 1120, torch.float16, True, None, 32, True)  # with zero points
    yield "triton", checking("int4", 37, 100, 1120)
    yield "triton", checking("float8_e5m2", 300, 7, 131, torch.float32)
    if gpu_of(torch.device("cuda", 0)).arch >= 89:
        yield "triton", checking("int8", 131, 100, 131, check=quant.check_float8)
    if gpu_of(torch.device("cuda", 0)).has_only_mma_sync:
        yield "cuda", checking("int4", 70, 100, 1120)
        yield "cuda", checking("int8", 40, 100, 208)
    if has_hopper:
        yield "hopper", checking("int4", 70, 88, 2400)
        with mock.patch("ninjaless.quant.backends.hopper._beats_dequantizing", return_value=True):
            yield "hopper", checking("int8", 1100, 136, 160)  # two bands of rows


def _sparse(_):
    for kind, kernel, stride in (("submanifold", 3, 1), ("regular", 3, 2), ("regular", 2, 2)):
        problem = voxels.Problem(kind, (7, 9, 11), (24, 40), {"kernel_size": kernel, "stride": stride})
        yield "triton", lambda problem=problem: problem.check(torch.float16, "cuda")

    def repeats():
        layer = voxels.summing(sparse.Conv3d(1, 1, bias=False), "cuda")
        assert layer(voxels.line([0, 1, 0], [1, 100, 10], "cuda")).features.flatten().tolist() == [101] * 3

    yield "triton", repeats


FAMILIES = {"attention": _attention, "quant": _quant, "sparse": _sparse}
KERNELS = {
    "attention": (
        "attend query_gradient key_gradients additional_gradients bias_gradient_tiles window_scores window_sums "
        "small_windows append_to_cache merge_splits find_extremes start_query_sums all_gradients finish_query_gradient "
        "choose_blocks pool_blocks spread_rows survey_channels choose_units round_keys attend_8bit"
    ),
    "quant": (
        "decode tiled_matmul finish_splits hopper_matmul fused_matmul add_splits dequantize quantize_rows float8_matmul"
    ),
    "sparse": (
        "insert look_up arrange count_pairs list_pairs number_readers numbered_cells gather_matmul scatter_matmul "
        "multiply_splits sum_splits"
    ),
}


def run(families=FAMILIES):
    torch.manual_seed(0)
    for family in families:
        for path, check in FAMILIES[family](hopper_obstacle(torch.device("cuda", 0)) is None):
            with ninjaless.force_path(path):
                check()


def _multiplying_on_the_cpu():
    """cuBLAS's own Hopper kernels fault under racecheck. This holds while the result lives."""
    library = torch.library.Library("aten", "IMPL")
    for product in (torch.mm, torch.bmm, torch.addmm):
        library.impl(product.__name__, lambda *ts, f=product, **more: f(*(t.cpu() for t in ts), **more).cuda(), "CUDA")
    return library


if __name__ == "__main__":
    override = _multiplying_on_the_cpu()
    run(sys.argv[1:] or FAMILIES)
