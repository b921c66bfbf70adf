"""Random problems of block-sparse attention and of VSA. Keys that no query sees hold NaN."""

import itertools
import math
import random

import torch

from ninjaless import attention
from tests.attention import problems, reference
from tests.attention.problems import ALIGNED, ANY_LAYOUT, Problem, random_tensor
from tests.attention.sequences import finite


def times_seen(queries, keys, blocks, block_size, counts=None, key_sizes=None):
    """[batch or 1, heads or 1, queries, keys]"""
    query_block, key_block = block_size if isinstance(block_size, tuple) else (block_size, block_size)
    times = torch.zeros(*blocks.shape[:3], math.ceil(keys / key_block))
    if blocks.dtype == torch.bool:
        times += blocks.cpu()
    else:
        for row in itertools.product(*map(range, blocks.shape[:3])):
            for entry in blocks[row].tolist()[: None if counts is None else max(int(counts[row]), 0)]:
                if 0 <= entry < times.shape[3]:
                    times[row][entry] += 1
    rows, columns = torch.arange(queries), torch.arange(keys)
    times = times[:, :, rows // query_block][..., columns // key_block]
    return times if key_sizes is None else times * (columns % key_block < key_sizes.cpu()[columns // key_block])


def block_sparse_reference(q, k, v, scale=None, **pattern):
    times = times_seen(q.shape[2], k.shape[2], **pattern).to(q.device)
    k, v = (each.masked_fill(~times.bool().flatten(0, 2).any(0)[:, None], 0) for each in (k, v))
    is_empty = ~times.bool().any(-1, keepdim=True)
    bias = times.clamp(min=1).to(torch.promote_types(q.dtype, torch.float32)).log()
    out, lse = reference.attention(q, k, v, times.bool() | is_empty, scale, bias)
    return out * ~is_empty, lse * ~is_empty[..., 0]


class BlockProblem(Problem):
    def ours(self, tensors):
        return finite(attention.block_sparse_attention(**tensors, **self.settings, return_lse=True))

    def dense(self, tensors):
        return block_sparse_reference(**tensors, **self.settings)


SIZES = 64, 64, 64, 128, 256, (128, 64), (64, 128)


def block_problem(seed, dtype, device="cpu", tokens=900, dims=(4, 12, 16, 24), for_hopper=False, sizes=SIZES):
    """The seed's last digits choose the size, the kind of table, and whether blocks are ragged."""
    rng, size = random.Random(seed), sizes[seed % len(sizes)]
    query_block, key_block = size if isinstance(size, tuple) else (size, size)
    batch, (heads, key_heads, dim, value_dim) = rng.randint(1, 2), problems.random_heads(rng, dims, for_hopper)
    queries, keys = (rng.randint(tokens // 2, tokens) for _ in range(2))
    leading = rng.choice([1, batch]), rng.choice([1, heads, heads]), math.ceil(queries / query_block)
    key_blocks, generator = math.ceil(keys / key_block), torch.Generator().manual_seed(seed)
    if seed % 3 == 0:
        tables = {"blocks": torch.rand(*leading, key_blocks, generator=generator) < 0.6}
    else:
        lists = torch.randint(-1, key_blocks + 1, (*leading, key_blocks + 2), generator=generator)
        tables = {"blocks": lists.to(rng.choice([torch.int32, torch.int64]))[..., 1:]}
    if seed % 3 == 1:
        tables["counts"] = torch.randint(-1, key_blocks + 4, leading, generator=generator, dtype=torch.int32)
    if seed % 4:
        ragged = [rng.choice([0, rng.randint(1, key_block), key_block + 9, key_block]) for _ in range(key_blocks)]
        tables["key_sizes"] = torch.tensor([key_block, *ragged[1:]], dtype=rng.choice([torch.int32, torch.int64]))

    shapes = {
        "q": (batch, heads, queries, dim),
        "k": (batch, key_heads, keys, dim),
        "v": (batch, key_heads, keys, value_dim),
    }
    layouts = ALIGNED if for_hopper else ANY_LAYOUT
    tensors = {name: random_tensor(rng, shape, dtype, device, layouts) for name, shape in shapes.items()}
    is_unseen = ~times_seen(queries, keys, block_size=size, **tables).bool().flatten(0, 2).any(0)
    tensors["k"][:, :, is_unseen] = tensors["v"][:, :, is_unseen] = math.nan
    settings = {name: table.to(device) for name, table in tables.items()}
    settings |= {"block_size": size, "scale": problems.random_scale(rng, for_hopper)}
    return BlockProblem("block_sparse_attention", tensors, settings)


def _means(x, sizes, block_size):
    sums = x.unflatten(2, (-1, block_size)).to(torch.promote_types(x.dtype, torch.float32)).sum(3)
    return (sums / sizes[:, None]).to(x.dtype)


class VideoProblem(Problem):
    """The choice of blocks follows from the scores' roundings, so the reference makes it in the problem's dtype."""

    def ours(self, tensors):
        return attention.video_sparse_attention(**tensors, **self.settings)

    def dense(self, tensors):
        top_k, size, key_sizes, query_sizes = self.settings.values()

        def means(of):
            return [_means(of[name], query_sizes if name == "q" else key_sizes, size) for name in "qkv"]

        q, k, _ = means(self.tensors)
        scores = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT / math.sqrt(q.shape[-1])
        best = scores.argsort(dim=-1, descending=True, stable=True)[..., :top_k]
        q, k, v = (tensors[name] for name in "qkv")
        fine = block_sparse_reference(q, k, v, blocks=best, block_size=size, key_sizes=key_sizes)[0]
        coarse = reference.attention(*means(tensors), torch.tensor(True))[0].repeat_interleave(size, 2)
        return fine + coarse * tensors.get("gate", 1)


def video_problem(seed, dtype, device="cpu", dims=(8, 16), for_hopper=False, sizes=(64, 64, 128, 256)):
    rng, size = random.Random(seed), sizes[seed % len(sizes)]
    batch, (heads, key_heads, dim, value_dim) = rng.randint(1, 2), problems.random_heads(rng, dims, for_hopper)
    real = [[rng.choice([size, size, rng.randint(1, size)]) for _ in range(rng.randint(3, 9))] for _ in range(2)]
    query_sizes, key_sizes = (torch.tensor(each, device=device) for each in real)
    shapes = {"q": (heads, dim), "k": (key_heads, dim), "v": (key_heads, value_dim), "gate": (heads, value_dim)}
    tensors = {}
    for name, (count, width) in list(shapes.items())[: 3 + (seed % 3 > 0)]:
        is_padding = (
            torch.arange(size, device=device) >= (key_sizes if name in "kv" else query_sizes)[:, None]
        ).flatten()
        tensors[name] = random_tensor(rng, (batch, count, len(is_padding), width), dtype, device, ALIGNED)
        tensors[name][:, :, is_padding] = 0
    settings = {"top_k": rng.randint(1, 5), "block_size": size, "key_sizes": key_sizes, "query_sizes": query_sizes}
    return VideoProblem("video_sparse_attention", tensors, settings)


def run_with_wild_numbers(make, device):
    """Entries, counts and sizes that are negative or huge. A read outside would bring in NaN."""
    huge, lowest = 2**31 - 1, -(2**31)
    q, k, v = (make(1, 1, 150, 64).requires_grad_() for _ in range(3))
    for dtype, more in ((torch.int32, 3), (torch.int64, 2**32 + 1)):
        tables = [[[[huge, 2, lowest], [more, -1, 0], [1, 1, 2]]]], [[[huge, 3, lowest]]], [huge, lowest, 99]
        lists, counts, sizes = (torch.tensor(each, dtype=dtype, device=device) for each in tables)
        out = attention.block_sparse_attention(q, k, v, lists, counts=counts, key_sizes=sizes)
        assert all(each.isfinite().all() for each in (out, *torch.autograd.grad(out, (q, k, v), torch.ones_like(out))))
        expected = block_sparse_reference(q, k, v, blocks=lists, block_size=64, counts=counts, key_sizes=sizes)[0]
        torch.testing.assert_close(out, expected, rtol=0.01, atol=0.01)
