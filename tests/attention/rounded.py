"""The random problems of every pattern, in 8 bits, and how their results are judged."""

import dataclasses
import functools
import math

import torch

import ninjaless
from ninjaless import attention
from ninjaless.attention import dense
from tests.accuracy import overall_error, worst_row_error
from tests.attention import blocks, problems, sequences

# The manual's limits for random inputs. A weight and a value in float8 each err by 3%, and a score by 1% of its spread.
OVERALL, WORST_ROW, LSE = 0.06, 0.12, 0.2
KINDS = {
    "dense": sequences.dense_problem,
    "neighborhood": problems.neighborhood_problem,
    "tiles": problems.sliding_tile_problem,
    "blocks": blocks.block_problem,
    "padded-neighborhood": sequences.padded_neighborhood_problem,
    "padded-text": sequences.padded_text_problem,
}


def problem_of(kind, seed, dtype, device, tokens, dims):
    """Without what the 8-bit kernels refuse. Only declared padding still holds NaN."""
    if kind == "dense":
        seed = seed // 4 * 6 + seed % 4  # no pages
    made = KINDS[kind](seed, dtype, device, tokens=tokens, dims=dims)
    made.tensors.pop("bias", None)
    made.settings.pop("alibi_slopes", None)
    if "dilation" in made.settings:
        made.settings["dilation"] = (1,) * len(made.settings["dilation"])
    if "options" in made.settings:
        made.settings["options"] = made.settings["options"]._replace(softcap=None, dropout=0.0)
    if kind == "blocks":
        size, sizes = made.settings["block_size"], made.settings.get("key_sizes")
        size, places = size[1] if isinstance(size, tuple) else size, torch.arange(made.tensors["k"].shape[2])
        is_real = places >= 0 if sizes is None else places % size < sizes.cpu()[places // size]
        for name in "kv":
            made.tensors[name][:, :, is_real] = made.tensors[name][:, :, is_real].nan_to_num(0.5)
    return made


def in_8_bits(problem):
    if isinstance(problem.settings.get("options"), dense.Options):
        changed = {"options": problem.settings["options"]._replace(precision="8bit")}
    else:
        changed = {"precision": "8bit"}
    return dataclasses.replace(problem, settings=problem.settings | changed)


def results(problem, path):
    """Ours, from that path's kernel, and the exact ones."""
    rounded = in_8_bits(problem)
    with ninjaless.force_path(path):
        assert ninjaless.which_path(rounded.ours, rounded.tensors).path == path
        ours = rounded.results(rounded.ours, gradients=False)
    return ours, problem.results(problem.dense, torch.float64, gradients=False)


def assert_within_the_stated_error(actual, exact):
    assert actual.isfinite().all()
    assert overall_error(actual, exact) < OVERALL
    assert worst_row_error(actual, exact) < WORST_ROW


def check(problem, path):
    ours, exact = results(problem, path)
    assert_within_the_stated_error(ours.pop("out"), exact.pop("out"))
    torch.testing.assert_close(ours, exact, rtol=0, atol=LSE, check_dtype=False)

    # That error could hide a key too many or too few. With equal weights and values of 0 or 1, nothing is rounded.
    changes = {"q": lambda q: q * 0, "v": lambda v: (v > 0) + v * 0}
    changes["additional_values"] = changes["v"]
    tensors = {name: changes.get(name, torch.clone)(each) for name, each in problem.tensors.items()}
    ours, exact = results(dataclasses.replace(problem, tensors=tensors), path)
    torch.testing.assert_close(ours.pop("out").double(), exact.pop("out"), rtol=2**-7, atol=1e-6)
    torch.testing.assert_close(ours, exact, rtol=0, atol=1e-4, check_dtype=False)


def hard_inputs(name, queries, keys, dim, dtype, device):
    """q, k and v with heads last, of a kind that real layers have and random numbers lack."""
    q, k, v = (torch.randn(1, tokens, 2, dim) for tokens in (queries, keys, keys))
    if name == "shared offsets":
        k, v = k + 100 * torch.randn(2, dim), v + 10 * torch.randn(2, dim)
    elif name == "outlier channels":
        q[..., ::16] /= 30
        k[..., ::16] *= 30
        v[..., 3::16] *= 1000
    elif name == "outlier tokens":
        k[:, ::500] *= 4
        v[:, 7::500] *= 100
    elif name == "rows of zeros":
        q[:, ::3] = k[:, keys // 4 : keys // 2] = v[:, ::5] = 0
        k[..., 5] = v[..., 6] = 0
    elif name == "all zeros":
        q[:, :, 0] = k[:, :, 1] = v[..., : dim // 2] = 0
    elif name == "tiny":
        q, k, v = q / 1000, k / 1000, v / 1000
    elif name == "sink":  # the first key has half of the weight
        q[..., 0], k[..., 0] = 4, 0
        q[..., 1:] /= 8
        k[:, 0, :, 0], v = math.log(keys) * dim**0.5 / 4, v + 1
    else:
        assert name == "random"
    return [each.to(device, dtype) for each in (q, k, v)]


HARD = "random", "shared offsets", "outlier channels", "outlier tokens", "rows of zeros", "all zeros", "tiny", "sink"


def run_with_wild_numbers(make, device):
    """Offsets, lengths and entries that are negative, huge or out of order. A read outside would bring in NaN."""
    wild, huge, lowest = functools.partial(torch.tensor, dtype=torch.int32, device=device), 2**31 - 1, -(2**31)
    x, outs = make(70, 1, 64), []
    for ends in ([60, huge, 5, lowest, 30], [lowest, -3, 40, 99, huge]):  # the first leaves rows unwritten
        outs = [attention.dense_attention(x, x, x, query_offsets=wild(ends), key_offsets=wild(ends), precision="8bit")]
    x, lists = make(1, 1, 150, 64), wild([[[[huge, 2, lowest], [3, -1, 0], [1, 1, 2]]]])
    tables = {"counts": wild([[[huge, 3, lowest]]]), "key_sizes": wild([huge, lowest, 99])}
    outs.append(attention.block_sparse_attention(x, x, x, lists, **tables, precision="8bit"))
    x, tables = (
        make(2, 5, 6, 1, 64),
        {"lengths": wild([[huge, 3], [lowest, 9]]), "additional_lengths": wild([huge, -1])},
    )
    more = {"additional_keys": x[:, 0], "additional_values": x[:, 1]}
    outs.append(attention.neighborhood_attention(x, x, x, 3, **tables, **more, precision="8bit"))
    x, video = make(2, 1, 30, 64), {"canvas": (1, 4, 6), "tile": (1, 2, 3), "text_length": wild([huge, lowest])}
    outs.append(attention.sliding_tile_attention(x, x, x, 1, **video, precision="8bit"))
    assert all(out.isfinite().all() for out in outs)
