"""How a low-precision result is judged."""

import torch


def worst_row_error(actual, exact):
    """The largest error of any row, relative to its own size plus the average row's, so that no tile can hide."""
    sizes = exact.norm(dim=-1)
    return ((actual.double() - exact).norm(dim=-1) / (sizes + sizes.mean() + 1e-30)).max().item()


def assert_as_good_as_pytorch(name, actual, pytorch, exact):
    """At most twice the error of PyTorch's own computation in the same dtype, or else one rounding."""
    assert actual.shape == exact.shape, name
    allowed = max(2 * worst_row_error(pytorch, exact), torch.finfo(actual.dtype).eps)
    error = worst_row_error(actual, exact)
    assert error <= allowed, f"{name}: error {error:.2e}, allowed {allowed:.2e}"
