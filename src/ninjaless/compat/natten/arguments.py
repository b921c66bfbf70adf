"""Reading a window's arguments as natten does: None is the default, and one value serves every axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ninjaless.attention import checks


def plain(value: Any, default: Any = None) -> Any:
    """NumPy's and torch's scalars and arrays as Python's own."""
    if value is None:
        return default
    if isinstance(value, int):
        return value
    if isinstance(value, (tuple, list)):
        return tuple([plain(each) for each in value])
    return value.tolist() if hasattr(value, "tolist") else value


def with_depth(depth: int | None, other: Any) -> Any:
    """Older 3-D calls give the first axis apart from the other two."""
    return plain(other if depth is None else (depth, other, other))


def check_odd(kernel_size: Any) -> None:
    for size in kernel_size if isinstance(kernel_size, (tuple, list)) else (kernel_size,):
        if isinstance(size, int) and size % 2 == 0:
            raise ValueError(
                f"kernel_size is {kernel_size}; give odd sizes. natten takes even ones only from 0.17.5, "
                "in fused attention with no rpb"
            )


def check_kernel_size_arg(na_dim: int, kernel_size: Any) -> tuple[int, ...]:
    return tuple(checks.counts("kernel_size", plain(kernel_size), na_dim))


def check_stride_arg(na_dim: int, stride: Any) -> tuple[int, ...]:
    return tuple(checks.counts("stride", plain(stride, 1), na_dim))


def check_dilation_arg(na_dim: int, dilation: Any) -> tuple[int, ...]:
    return tuple(checks.counts("dilation", plain(dilation, 1), na_dim))


def check_causal_arg(na_dim: int, is_causal: Any) -> tuple[bool, ...]:
    return tuple(checks.flags("is_causal", plain(is_causal) or False, na_dim))


def check_all_args(na_dim: int, kernel_size: Any, dilation: Any, is_causal: Any, **stride: Any) -> tuple[Any, ...]:
    """Each argument as a tuple with one entry per axis."""
    return (
        check_kernel_size_arg(na_dim, kernel_size),
        *(check_stride_arg(na_dim, value) for value in stride.values()),
        check_dilation_arg(na_dim, dilation),
        check_causal_arg(na_dim, is_causal),
    )


def get_num_na_weights(kernel_size: Sequence[int]) -> int:
    return int(math.prod(kernel_size))
