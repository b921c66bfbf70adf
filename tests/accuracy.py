"""How a low-precision result is judged."""

import torch

# One rounding, for the halves. Float32 goes through tensor cores, which truncate each of up to 32 partial sums.
FLOORS = {torch.float16: 2**-10, torch.bfloat16: 2**-7, torch.float32: 32 * 2**-23}


def worst_row_error(actual, exact):
    """The largest error of any row, relative to its own size plus the average row's, so that no tile can hide."""
    sizes = exact.norm(dim=-1)
    return ((actual.double() - exact).norm(dim=-1) / (sizes + sizes.mean() + 1e-30)).max().item()


def assert_as_good_as_pytorch(name, actual, exact, *pytorch):
    """At most twice the error of PyTorch's own computations in the same dtype, or else the dtype's floor."""
    assert actual.shape == exact.shape, name
    allowed = max(*(2 * worst_row_error(each, exact) for each in pytorch), FLOORS[actual.dtype])
    error = worst_row_error(actual, exact)
    assert error <= allowed, f"{name}: error {error:.2e}, allowed {allowed:.2e}"
