"""Which weights dropout keeps: a hash of the seed and a pair's place, so every path and pass finds the same ones.

`kernels/dropout.py` is the same in Triton.
"""

from __future__ import annotations

import torch
from torch import Tensor

# Odd constants: two that space out queries and keys, and the multipliers of MurmurHash3's finalizer.
QUERY_STEP, KEY_STEP = 0x9E3779B1, 0x6C8E9CF5
FIRST_MULTIPLIER, SECOND_MULTIPLIER = 0x85EBCA6B, 0xC2B2AE35
_32_BITS = 2**32 - 1


def new_seed(device: torch.device) -> Tensor:
    """From torch's generator and on the device, so checkpointing repeats it and a CUDA graph's replay does not."""
    return torch.randint(2**31 - 1, (2,), device=device)


def threshold(probability: float) -> int:
    """A weight is kept if its 31-bit hash is at least this."""
    return min(round(probability * 2**31), 2**31 - 1)


def gain(probability: float) -> float:
    """What the kept weights are multiplied by."""
    return 1 / (1 - probability) if probability < 1 else 0.0


def _mixed(bits: Tensor) -> Tensor:
    bits = bits & _32_BITS
    bits = (bits ^ bits >> 16) * FIRST_MULTIPLIER & _32_BITS
    return (bits ^ bits >> 13) * SECOND_MULTIPLIER & _32_BITS


def kept(seed: Tensor, probability: float, batch: Tensor, heads: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
    """The last four are int64 indices into the tensors' axes, and broadcast together."""
    salt = _mixed(_mixed(_mixed(seed[0] + batch) ^ seed[1]) + heads)
    return _mixed(salt + queries * QUERY_STEP + keys * KEY_STEP) >> 1 >= threshold(probability)
