"""Seeded random attention problems, and their comparison with the dense reference."""

import functools
import math
import random
from dataclasses import dataclass

import pytest
import torch

from ninjaless import attention
from ninjaless.attention.unfused import neighborhood_scores, neighborhood_sums
from tests.accuracy import assert_as_good_as_pytorch
from tests.attention import reference

interpreted = [
    pytest.mark.interpreted,
    pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning"),
]


def unfused_attention(q, k, v, rpb=None, **window):
    scores = neighborhood_scores(q, k, **window, rpb=rpb)
    return neighborhood_sums((scores / 8).softmax(-1), v, **window), scores.nan_to_num(neginf=0)


OURS = {
    "neighborhood_attention": functools.partial(attention.neighborhood_attention, return_lse=True),
    "sliding_tile_attention": attention.sliding_tile_attention,
    "unfused_attention": unfused_attention,
}


@dataclass
class Problem:
    op: str
    tensors: dict
    settings: dict

    def ours(self, tensors):
        return OURS[self.op](**tensors, **self.settings)

    def dense(self, tensors):
        return getattr(reference, self.op)(**tensors, **self.settings)

    def fused(self, tensors):
        return getattr(reference, self.op)(**tensors, **self.settings, attention=reference.fused_attention)

    def results(self, function, dtype=None, gradients=True):
        """Outputs by name, and the gradients of one fixed random loss."""
        tensors = {name: t.detach().to(dtype or t.dtype).requires_grad_(gradients) for name, t in self.tensors.items()}
        outputs = function(tensors)
        named = dict(zip(["out", "lse or scores"], outputs if isinstance(outputs, tuple) else [outputs], strict=False))
        if gradients:
            generator = torch.Generator().manual_seed(0)
            upstream = [torch.randn(t.shape, generator=generator).bfloat16().to(t) for t in named.values()]
            grads = torch.autograd.grad(list(named.values()), list(tensors.values()), upstream)
            named |= {f"grad of {name}": grad for name, grad in zip(tensors, grads, strict=True)}
        return {name: result.detach() for name, result in named.items()}

    def check(self, gradients=True):
        ours = self.results(self.ours, gradients=gradients)
        exact = self.results(self.dense, torch.float64, gradients)
        if ours["out"].dtype == torch.float64:
            torch.testing.assert_close(ours, exact, rtol=1e-9, atol=1e-11)
            return
        pytorch = self.results(self.dense, gradients=gradients)
        assert ours["out"].is_contiguous()
        for name in ours:
            assert_as_good_as_pytorch(f"{name} of {self.settings}", ours[name], exact[name], pytorch[name])


def random_tensor(rng, shape, dtype, device, layouts):
    """Random values in one of the layouts that users pass. Memory between the elements holds NaN."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(rng.getrandbits(32))).to(device, dtype)
    layout = rng.choice(layouts)
    if layout == "contiguous":
        return values
    if layout == "transposed":
        return values.transpose(1, -2).contiguous().transpose(1, -2)
    if layout == "channels apart":
        return values.mT.contiguous().mT
    before, after = {"packed": (shape[-1], shape[-1]), "misaligned": (1, 2)}[layout]
    return torch.nn.functional.pad(values, (before, after), value=torch.nan)[..., before:-after]


ALIGNED = ["contiguous", "transposed", "packed"]
ANY_LAYOUT = [*ALIGNED, *ALIGNED, "misaligned", "channels apart"]


def random_heads(rng, dims, for_hopper):
    key_heads = rng.randint(1, 2)
    dim = rng.choice(([dim for dim in dims if dim in (64, 128)] or [64, 128]) if for_hopper else dims)
    return (
        key_heads * rng.choice([1, 1, 2]),
        key_heads,
        dim,
        dim if for_hopper or rng.random() < 0.6 else rng.choice(dims),
    )


def random_scale(rng, for_hopper):
    return rng.choice([None, None, 0.25] + ([] if for_hopper else [None, -0.2]))


def random_axis(rng, longest, dilate):
    length = rng.randint(1, longest) if rng.random() < 0.2 else rng.randint(longest // 2, longest)
    dilation = rng.randint(1, min(length, 4)) if dilate and rng.random() < 0.4 else 1
    kernel = rng.randint(1, length // dilation)
    return length, kernel, rng.randint(1, kernel) if rng.random() < 0.4 else 1, dilation, rng.random() < 0.3


def neighborhood_problem(seed, dtype, device="cpu", tokens=200, dims=(4, 12, 16, 24), for_hopper=False):
    rng = random.Random(seed)
    rank = seed % 3 + 1
    axes = [random_axis(rng, round(tokens ** (1 / rank)), not for_hopper) for _ in range(rank)]
    lengths, kernel, stride, dilation, causal = zip(*axes, strict=True)
    heads, key_heads, dim, value_dim = random_heads(rng, dims, for_hopper)
    batch = rng.randint(1, 2)
    shapes = {
        "q": (batch, *lengths, heads, dim),
        "k": (batch, *lengths, key_heads, dim),
        "v": (batch, *lengths, key_heads, value_dim),
    }
    if rng.random() < 0.35:
        more = rng.randint(1, max(2, tokens // 5))
        shapes |= {
            "additional_keys": (batch, more, key_heads, dim),
            "additional_values": (batch, more, key_heads, value_dim),
        }
    layouts = ALIGNED if for_hopper else ANY_LAYOUT
    tensors = {name: random_tensor(rng, shape, dtype, device, layouts) for name, shape in shapes.items()}
    if not for_hopper and rng.random() < 0.35:
        tensors["bias"] = random_tensor(
            rng, (heads, *(2 * k - 1 for k in kernel)), dtype, device, ["contiguous", "misaligned"]
        )
    settings = {"kernel_size": kernel, "stride": stride, "dilation": dilation, "is_causal": causal}
    return Problem("neighborhood_attention", tensors, settings | {"scale": random_scale(rng, for_hopper)})


def small_window_problem(seed, dtype, device="cpu", longest=40, dims=(16, 32, 32, 48, 64, 64)):
    """One that the CUDA C++ kernel takes."""
    rng = random.Random(seed)
    dim = rng.choice(dims)
    kernel = [rng.choice([1, 2, 3, 5, 7, 7, 7] + [8, 9, 11] * (dim <= 32)) for _ in range(2)]
    dilation = [rng.choice([1, 1, 2, 3]) for _ in range(2)]
    lengths = [
        k * d + rng.choice([0, 1, rng.randint(2, longest)] + [rng.randint(2, longest)] * 2)
        for k, d in zip(kernel, dilation, strict=True)
    ]
    (heads, key_heads, _, _), batch = random_heads(rng, [dim], False), rng.randint(1, 2)
    counts = {"q": heads, "k": key_heads, "v": key_heads}
    tensors = {
        name: random_tensor(rng, (batch, *lengths, n, dim), dtype, device, ALIGNED) for name, n in counts.items()
    }
    if rng.random() < 0.4:
        tensors["bias"] = random_tensor(rng, (heads, *(2 * k - 1 for k in kernel)), dtype, device, ["contiguous"])
    settings = {"kernel_size": kernel, "stride": (1, 1), "dilation": dilation, "is_causal": (False, False)}
    return Problem("neighborhood_attention", tensors, settings | {"scale": random_scale(rng, False)})


def sliding_tile_problem(seed, dtype, device="cpu", tokens=200, dims=(4, 12, 16, 24), for_hopper=False):
    rng = random.Random(seed)
    longest = round(tokens ** (1 / 3))
    canvas = tuple(rng.randint(longest // 2, longest + 1) for _ in range(3))
    tile = tuple(rng.randint(max(2, longest // 5), longest * 2 // 3 + 1) for _ in range(3))
    heads, key_heads, dim, value_dim = random_heads(rng, dims, for_hopper)
    windows = [tuple(rng.choice([1, 1, 2, 3, 5]) for _ in range(3)) for _ in range(heads)]
    after_video = rng.choice([0, rng.randint(1, max(2, tokens // 6))])
    batch, length = rng.randint(1, 2), math.prod(canvas) + after_video
    shapes = {
        "q": (batch, heads, length, dim),
        "k": (batch, key_heads, length, dim),
        "v": (batch, key_heads, length, value_dim),
    }
    layouts = ALIGNED if for_hopper else ANY_LAYOUT
    tensors = {name: random_tensor(rng, shape, dtype, device, layouts) for name, shape in shapes.items()}
    settings = {
        "window": windows if rng.random() < 0.7 else windows[0],
        "canvas": canvas,
        "tile": tile,
        "text_length": rng.choice([after_video, rng.randint(0, after_video)]),
        "scale": random_scale(rng, for_hopper),
    }
    return Problem("sliding_tile_attention", tensors, settings)


def unfused_problem(seed, dtype, device="cpu", tokens=200, dims=(4, 12, 16, 24)):
    rng = random.Random(seed)
    rank = seed % 3 + 1
    axes = [random_axis(rng, round(min(tokens, 1000) ** (1 / rank)), dilate=True) for _ in range(rank)]
    lengths, kernel, _, dilation, causal = zip(*axes, strict=True)
    batch, heads, dim = rng.randint(1, 2), rng.randint(1, 2), rng.choice(dims)
    widths = {"q": dim, "k": dim, "v": rng.choice([dim, rng.choice(dims)])}
    tensors = {n: random_tensor(rng, (batch, heads, *lengths, w), dtype, device, ANY_LAYOUT) for n, w in widths.items()}
    if rng.random() < 0.5:
        tensors["rpb"] = random_tensor(rng, (heads, *(2 * k - 1 for k in kernel)), dtype, device, ["contiguous"])
    return Problem("unfused_attention", tensors, {"kernel_size": kernel, "dilation": dilation, "is_causal": causal})


FUSED = [neighborhood_problem, sliding_tile_problem]
KINDS = [*FUSED, unfused_problem]


def idle_rows_problem(dtype, device="cpu", batch=3, dim=40):
    """Boxes of five frames leave rows idle, the bias's gradient goes through samples, and the panels are uneven."""
    tensors = {name: torch.randn(batch, 5, 4, 6, 1, dim, device=device).to(dtype) for name in "qkv"}
    settings = {"kernel_size": (5, 3, 3), "stride": (1,) * 3, "dilation": (1,) * 3, "is_causal": (False,) * 3}
    return Problem("neighborhood_attention", tensors | {"bias": torch.randn(1, 9, 5, 5, device=device)}, settings)
