"""Random problems with lengths: dense attention, and padded batches of local attention. Padding holds NaN."""

import contextlib
import functools
import itertools
import math
import random

import torch

from ninjaless import attention
from ninjaless.attention import dense, dropout
from tests.attention import problems, reference
from tests.attention.problems import ALIGNED, ANY_LAYOUT, Problem, random_tensor


def finite(results):
    """An empty row's lse is minus infinity, which no error can be measured of. Its zeros are still compared."""
    out, lse = results
    return out, lse.nan_to_num(nan=math.nan, posinf=math.inf, neginf=0)


def _spans(sequences, queries, keys):
    """Each sequence's number, queries and keys."""
    count = len(queries) if sequences.query_offsets is None else len(sequences.query_offsets) - 1
    for index in range(count):
        rows, slot = (
            range(tensor.shape[1]) if offsets is None else range(*offsets[index : index + 2].tolist())
            for tensor, offsets in zip((queries, keys), sequences, strict=False)
        )
        start, end = (None if each is None else int(each[index]) for each in sequences[2:4])
        yield index, rows, slot[start:end]


def _unpaged(pages, table):
    return pages[table.long()].flatten(1, 2)


def dense_reference(q, k, v, sequences, options, alibi_slopes=None, seed=None):
    """One sequence at a time."""
    is_packed, has_packed_keys = sequences.query_offsets is not None, sequences.key_offsets is not None
    if sequences.page_table is not None:
        k, v = (_unpaged(each, sequences.page_table) for each in (k, v))
    q, k, v = q[None] if is_packed else q, *((k[None], v[None]) if has_packed_keys else (k, v))
    nothing = sum(each.nan_to_num().sum() * 0 for each in (q, k, v))  # so that every input has a gradient
    out = q.new_zeros(*q.shape[:-1], v.shape[-1]) + nothing.nan_to_num()
    lse = q.new_zeros(q.shape[:-1], dtype=torch.promote_types(q.dtype, torch.float32)) + nothing.nan_to_num()
    for index, rows, columns in _spans(sequences, q, k):
        i, j = (torch.tensor(each, dtype=torch.int64, device=q.device) for each in (rows, columns))
        level = i - rows.stop + columns.stop if options.align == "last" else i - rows.start + columns.start
        before, after = (math.inf if side is None else side for side in options.window)
        ahead = j - level[:, None]
        mask = (ahead >= -before) & (ahead <= (0 if options.is_causal else after))
        i, ahead, mask = (each[mask.any(1)] for each in (i, ahead, mask))
        if not len(i):
            continue
        ours, theirs, heads = 0 if is_packed else index, 0 if has_packed_keys else index, q.shape[2]
        bias, gains = 0, 1
        if alibi_slopes is not None:
            slopes = alibi_slopes if alibi_slopes.dim() == 1 else alibi_slopes[index]
            bias = -slopes[:, None, None].to(lse.dtype) * ahead.abs()
        if options.dropout:
            place = torch.tensor(ours, device=q.device), torch.arange(heads, device=q.device)[:, None, None]
            gains = dropout.kept(seed, options.dropout, *place, i[:, None], j).to(lse.dtype) / (1 - options.dropout)
        heads_first = (each.transpose(0, 1)[None] for each in (q[ours, i], k[theirs, j], v[theirs, j]))
        results = reference.attention(*heads_first, mask, options.scale, bias, options.softcap, gains)
        out[ours, i], lse[ours, i] = (each[0].transpose(0, 1) for each in results)
    return (out[0], lse[0]) if is_packed else (out, lse)


class DenseProblem(Problem):
    def ours(self, tensors):
        return finite(dense.attend(**tensors, **self.settings))

    def dense(self, tensors):
        return dense_reference(**tensors, **self.settings)

    def check(self, gradients=True):
        super().check(gradients and self.settings["sequences"].page_table is None)


def _length(rng, longest):
    return rng.choice([0, 1, rng.randint(1, longest), *[rng.randint(longest // 2, longest)] * 5])


def _integers(rng, values, device):
    """With a stride, as a column of a larger table has."""
    made = torch.tensor(values, dtype=rng.choice([torch.int32, torch.int32, torch.int64]), device=device)
    return torch.stack([made, made - 99], -1)[..., 0]


STORAGES = "padded", "packed", "lengths", "packed lengths", "pages", "packed pages"


def dense_problem(seed, dtype, device="cpu", tokens=100, dims=(4, 12, 16, 24), for_hopper=False, queries=None):
    rng = random.Random(seed)
    storage, count = STORAGES[seed % len(STORAGES)], rng.randint(1, 3)
    heads, key_heads, dim, value_dim = problems.random_heads(rng, dims, for_hopper)
    tables, longest = {}, queries or tokens

    def packed(name, longest):
        offsets = list(itertools.accumulate([rng.choice([0, 0, 3]), *(_length(rng, longest) for _ in range(count))]))
        tables[name] = offsets
        return [offsets[-1] + rng.choice([1, 1, min(5, longest)])], list(itertools.pairwise(offsets))

    def padded(longest):
        length = rng.randint(longest // 2 + 1, longest)
        return [count, length], [(0, length)] * count

    query_shape, _ = packed("query_offsets", longest) if "packed" in storage else padded(longest)
    key_shape, slots = packed("key_offsets", tokens) if storage in ("packed", "packed lengths") else padded(tokens)
    used = [range(*slot) for slot in slots]
    if "pages" in storage:
        size = 128 if for_hopper else rng.choice([1, 7, 16, 128])
        each = -(-tokens // size)
        tables["page_table"] = torch.tensor(rng.sample(range(count * each + 2), count * each)).view(count, -1).tolist()
        key_shape, used = [count * each + 2, size], [range(each * size)] * count
    if "lengths" in storage or "pages" in storage:
        ends = tables["key_lengths"] = [min(_length(rng, tokens), len(slot)) for slot in used]
        starts = [0] * count
        if "lengths" in storage and rng.random() < 0.5:
            starts = tables["key_starts"] = [rng.randint(0, end // 2) for end in ends]
        used = [slot[start:end] for slot, start, end in zip(used, starts, ends, strict=True)]

    layouts = ALIGNED if for_hopper else ANY_LAYOUT
    shapes = {
        "q": (*query_shape, heads, dim),
        "k": (*key_shape, key_heads, dim),
        "v": (*key_shape, key_heads, value_dim),
    }
    tensors = {name: random_tensor(rng, shape, dtype, device, layouts) for name, shape in shapes.items()}
    is_padding = torch.ones(key_shape, dtype=torch.bool)
    for index, positions in enumerate(torch.tensor(each, dtype=torch.int64) for each in used):
        if "pages" in storage:
            is_padding[torch.tensor(tables["page_table"][index])[positions // size], positions % size] = False
        else:
            (is_padding if len(key_shape) == 1 else is_padding[index])[positions] = False
    tensors["k"][is_padding] = tensors["v"][is_padding] = math.nan
    if offsets := tables.get("query_offsets"):
        tensors["q"][: offsets[0]] = tensors["q"][offsets[-1] :] = math.nan

    options = dense.Options(
        is_causal=rng.random() < 0.5,
        window=tuple(rng.choice([None, None, rng.randint(0, tokens)]) for _ in range(2)),
        align=rng.choice(["last", "last", "first"]),
        scale=problems.random_scale(rng, for_hopper),
        softcap=rng.choice([None, None, None, 1.5, 30.0]),
        dropout=0.0 if "pages" in storage else rng.choice([0.0, 0.0, 0.0, 0.3]),
    )
    sequences = dense.Sequences(**{name: _integers(rng, values, device) for name, values in tables.items()})
    settings = {"sequences": sequences, "options": options, "seed": torch.tensor([seed, 7], device=device)}
    if rng.random() < 0.3:
        slopes = [[rng.random() * 8 / tokens for _ in range(heads)] for _ in range(count)]
        settings["alibi_slopes"] = torch.tensor(rng.choice([slopes, slopes[0]]), device=device)
    return DenseProblem("dense_attention", tensors, settings)


decoding_problem = functools.partial(dense_problem, queries=5)


class PaddedNeighborhoods(Problem):
    """Each sample is judged as if it were alone."""

    def ours(self, tensors):
        return finite(super().ours(tensors))

    def dense(self, tensors):
        settings, results = dict(self.settings), []
        lengths, counts = settings.pop("lengths").tolist(), settings.pop("additional_lengths", None)
        for index, sizes in enumerate(lengths):
            cut = {name: tensors[name][(index, *map(slice, sizes))][None] for name in "qkv"}
            for name in {"additional_keys", "additional_values"} & {*tensors}:
                cut[name] = tensors[name][index, : counts[index]][None]
            spare = [
                n
                for whole, size in zip(tensors["q"].shape[-3:0:-1], sizes[::-1], strict=True)
                for n in (0, whole - size)
            ]
            if math.prod(sizes):
                out, lse = reference.neighborhood_attention(**tensors | cut, **settings)
            else:
                out, lse = cut["v"].repeat_interleave(cut["q"].shape[-2] // cut["v"].shape[-2], -2), cut["q"].sum(-1)
            pad = torch.nn.functional.pad
            results.append((pad(out, (0, 0, 0, 0, *spare)), pad(lse, (0, 0, *spare))))
        return tuple(map(torch.cat, zip(*results, strict=True)))


def padded_neighborhood_problem(seed, dtype, device="cpu", **options):
    if options.get("for_hopper") and seed % 3 == 2:  # it takes lengths on one or two axes
        seed = 3 * seed + 1
    rng, whole = random.Random(seed), problems.neighborhood_problem(seed, dtype, device, **options)
    tensors = {
        name: t if name == "bias" else torch.cat([t, t.flip(1), t.flip(-1)]) for name, t in whole.tensors.items()
    }
    batch, *shape = tensors["q"].shape[:-2]
    lengths = [[rng.choice([n, rng.randint(1, n), rng.randint(n // 2, n)]) for n in shape] for _ in range(batch)]
    lengths[-1][rng.randrange(len(shape))] *= seed % 2
    settings = whole.settings | {"lengths": _integers(rng, lengths, device)}
    for name, (index, sizes) in itertools.product("qkv", enumerate(lengths)):
        for axis, size in enumerate(sizes):
            tensors[name][index].movedim(axis, 0)[size:] = math.nan
    if "additional_keys" in tensors:
        counts = [rng.randint(index == 0, tensors["additional_keys"].shape[1]) for index in range(batch)]
        settings["additional_lengths"] = _integers(rng, counts, device)
        for index, count in enumerate(counts):
            tensors["additional_keys"][index, count:] = tensors["additional_values"][index, count:] = math.nan
    return PaddedNeighborhoods(whole.op, tensors, settings)


class PaddedText(Problem):
    def dense(self, tensors):
        video, outs = math.prod(self.settings["canvas"]), []
        for index, text in enumerate(self.settings["text_length"].tolist()):
            q, k, v = (tensors[name][index : index + 1] for name in "qkv")
            is_padding = torch.arange(k.shape[2], device=k.device)[:, None] >= video + text
            cleaned = (each.masked_fill(is_padding, 0) for each in (k, v))
            outs.append(reference.sliding_tile_attention(q, *cleaned, **self.settings | {"text_length": text}))
        return torch.cat(outs)


def padded_text_problem(seed, dtype, device="cpu", tokens=200, **options):
    rng, whole = random.Random(seed), problems.sliding_tile_problem(seed, dtype, device, tokens, **options)
    video, room = math.prod(whole.settings["canvas"]), rng.randint(1, max(2, tokens // 3))
    tensors = {name: torch.randn(3, t.shape[1], video + room, t.shape[3]).to(t) for name, t in whole.tensors.items()}
    texts = rng.sample([0, room, rng.randint(0, room)], 3)
    for index, text in enumerate(texts):
        tensors["k"][index, :, video + text :] = tensors["v"][index, :, video + text :] = math.nan
    return PaddedText(whole.op, tensors, whole.settings | {"text_length": _integers(rng, texts, device)})


def cache_call(seed, dtype, device="cpu", dims=(8, 16, 24)):
    """The arguments of a call of `cached_attention` that appends."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    batch, new, size = rng.randint(1, 3), rng.choice([1, 1, 3, 40]), rng.choice([5, 16, 128])
    (heads, key_heads, dim, value_dim), each = problems.random_heads(rng, dims, False), -(-200 // size)
    heads *= rng.choice([1, 5])
    leading = (batch * each + 1, size) if seed % 2 else (batch, each * size)
    shapes = {
        "q": (batch, new, heads, dim),
        "key_cache": (*leading, key_heads, dim),
        "value_cache": (*leading, key_heads, value_dim),
        "new_keys": (batch, new, key_heads, dim),
        "new_values": (batch, new, key_heads, value_dim),
    }
    call = {name: random_tensor(rng, shape, dtype, device, ANY_LAYOUT) for name, shape in shapes.items()}
    call["lengths"] = _integers(rng, [rng.choice([0, 200 - new, rng.randint(0, 160)]) for _ in range(batch)], device)
    if seed % 2:
        call["page_table"] = torch.randperm(batch * each + 1, generator=generator)[1:].view(batch, -1).to(device)
    if seed % 3:
        angles = torch.rand(200, rng.randint(1, dim // 2), generator=generator).to(device) * 7
        call |= {"rotary": (angles.cos().to(dtype), angles.sin().to(dtype)), "rotary_interleaved": seed % 3 == 1}
    return call


def check_cache(call):
    """Rotary embeddings are products of complex numbers."""
    table, new = call.get("page_table"), call["new_keys"].shape[1]
    positions = call["lengths"][:, None].long() + torch.arange(new, device=call["q"].device)

    def turned(x):
        if "rotary" not in call:
            return x
        turn = torch.complex(*(each[positions].double() for each in call["rotary"]))[:, :, None]
        pairs, result = turn.shape[-1], x.clone()
        a, b = slice(pairs), slice(pairs, 2 * pairs)
        if call["rotary_interleaved"]:
            a, b = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
        product = torch.complex(x[..., a].double(), x[..., b].double()) * turn
        result[..., a], result[..., b] = product.real, product.imag
        return result

    expected = [call[name].clone() for name in ("key_cache", "value_cache")]
    samples, size = torch.arange(len(positions), device=positions.device)[:, None], expected[0].shape[1]
    places = (samples, positions) if table is None else (table[samples, positions // size], positions % size)
    expected[0][places], expected[1][places] = turned(call["new_keys"]), call["new_values"]
    out = attention.cached_attention(**call)
    torch.testing.assert_close([call["key_cache"], call["value_cache"]], expected)
    sequences = dense.Sequences(key_lengths=call["lengths"] + new, page_table=table)
    inputs = turned(call["q"]), call["key_cache"], call["value_cache"]
    exact, pytorch = (
        dense_reference(*(each.to(dtype) for each in inputs), sequences, dense.Options(is_causal=True))[0]
        for dtype in (torch.float64, out.dtype)
    )
    problems.assert_as_good_as_pytorch("out", out, exact, pytorch)


KINDS = [dense_problem, decoding_problem, padded_neighborhood_problem, padded_text_problem]


@contextlib.contextmanager
def moated(device):
    """Gives a maker of tensors with NaN around them, and checks at the end that it is still there."""
    moats = []

    def make(*shape):
        memory = torch.full((3, *shape), math.nan, dtype=torch.float16, device=device)
        moats.append(memory[::2])
        return memory[1].normal_()

    yield make
    assert all(moat.isnan().all() for moat in moats)


def run_with_wild_numbers(make, device):
    """Offsets, lengths and pages that are negative, huge or out of order. A read outside would bring in NaN."""
    wild = functools.partial(torch.tensor, dtype=torch.int32, device=device)
    huge, lowest = 2**31 - 1, -(2**31)
    q, k, v = (make(70, 1, 64).requires_grad_() for _ in range(3))
    for ends, are_in_order in (([lowest, -3, 40, 99, huge], True), ([60, huge, 5, lowest, 30], False)):
        out = attention.dense_attention(q, k, v, query_offsets=wild(ends), key_offsets=wild(ends), is_causal=True)
        results = out, *torch.autograd.grad(out, (q, k, v), torch.ones_like(out))
        assert not are_in_order or all(each.isfinite().all() for each in results)  # otherwise rows go unwritten

    q, new, angles = make(3, 2, 2, 64), make(3, 2, 1, 64), make(4, 32)
    for leading, table in (((3, 128), None), ((2, 128), wild([[-1, 2], [huge, 0], [1, lowest]]))):
        caches = make(*leading, 1, 64), make(*leading, 1, 64)
        options = {"new_keys": new, "new_values": new, "page_table": table, "rotary": (angles, angles)}
        assert attention.cached_attention(q, *caches, wild([huge, lowest, 127]), **options).isfinite().all()

    x, lengths = make(2, 5, 6, 1, 64), wild([[huge, 3], [lowest, 9]])
    more = {"additional_keys": x[:, 0], "additional_values": x[:, 1], "additional_lengths": wild([huge, -1])}
    assert attention.neighborhood_attention(x, x, x, 3, lengths=lengths, **more).isfinite().all()
    x, video = make(2, 1, 30, 64), {"canvas": (1, 4, 6), "tile": (1, 2, 3)}
    assert attention.sliding_tile_attention(x, x, x, 1, **video, text_length=wild([huge, lowest])).isfinite().all()
