"""How a low-precision result is judged: beside PyTorch's computation of the same thing, with the same roundings."""

import math

import torch

# Float32 goes through tensor cores, which truncate each of up to 32 partial sums where PyTorch rounds.
ROUNDINGS = {torch.float16: 1, torch.bfloat16: 1, torch.float32: 64}


def worst_row_error(actual, exact):
    """The largest error of any row, relative to its own size plus the average row's, so that no tile can hide."""
    sizes = exact.norm(dim=-1)
    return ((actual.double() - exact).norm(dim=-1) / (sizes + sizes.mean() + 1e-30)).max().item()


def overall_error(actual, exact):
    """Roundings average out in this one, so a fault that touches every row shows even if it is small."""
    return ((actual.double() - exact).norm() / (exact.norm() + 1e-30)).item()


# The worst row is one draw from a long tail: with the very same roundings, it can be three times another draw.
MARGINS = {worst_row_error: 3.5, overall_error: 1.5}


def rounding_noise(exact, dtype):
    """The root mean square of the error that rounding each element makes."""
    size = exact.abs().to(dtype)
    return (size.nextafter(torch.full_like(size, math.inf)) - size).double() / math.sqrt(12)


def assert_as_good_as_pytorch(name, actual, exact, pytorch):
    """Each measure is within its margin of PyTorch's, or of one rounding's. Few rows leave more to chance."""
    assert actual.shape == exact.shape, name
    rounded = exact + ROUNDINGS[actual.dtype] * rounding_noise(exact, actual.dtype)
    chance = 3 / math.sqrt(math.prod(exact.shape[:-1]))
    for measure, margin in MARGINS.items():
        error, allowed = (
            measure(actual, exact),
            (margin + chance) * max(measure(pytorch, exact), measure(rounded, exact)),
        )
        assert error <= allowed, f"{name}: {measure.__name__} is {error:.2e}, allowed {allowed:.2e}"
