"""Dense attention for few queries, as in Flash-Decoding. It is the portable forward kernel, on other views.

Reading the keys is all of the cost. So the query heads that share keys become rows of one block, and if that leaves
too few blocks to fill the GPU, the keys are split between several, whose results a second kernel merges.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ninjaless.attention.backends import Fill, Problem
from ninjaless.attention.backends.flash import plans
from ninjaless.attention.backends.flash.plans import Heads, Kernels, padded_width
from ninjaless.attention.buffers import Buffers
from ninjaless.attention.patterns.band import UNBOUNDED, Band, sequence_count
from ninjaless.runtime.arguments import Launch
from ninjaless.runtime.device import Gpu, gpu_of
from ninjaless.runtime.plans import Operand, Planned, ceil_div, constants

_FEW_QUERIES = 32
_MOST_ROWS = 64  # of a block
_MOST_SPLITS = 32
_BUSY_SMS = 0.9  # with a block each, these read as fast as memory goes


def suits(kernels: Kernels, pattern: Band, sample: Buffers) -> bool:
    group = sample.query.shape[-2] // sample.key.shape[-2]
    return (
        pattern.queries < _FEW_QUERIES
        and not pattern.dropout
        and sample.query.shape[1] * group <= UNBOUNDED
        and sample.value.shape[-1] <= kernels.widest_value(Heads.of(sample))
    )


def prepare(kernels: Kernels, problem: Problem, sample: Buffers) -> Fill:
    assert isinstance(problem.pattern, Band)
    key_heads = sample.key.shape[-2]
    group = sample.query.shape[-2] // key_heads
    blocks = sequence_count(sample) * key_heads * ceil_div(problem.pattern.queries * group, _MOST_ROWS)
    # Not by the keys' number: it grows with every step, and may lie on the device.
    splits = min(ceil_div(int(_BUSY_SMS * gpu_of(sample.query.device).sm_count), blocks), _MOST_SPLITS)
    pattern = problem.pattern._replace(packed_heads=group, splits=splits)

    def planned(outs: Tensor, lses: Tensor) -> Fill:
        """Views [splits, batch, tokens, heads, dim] as [batch, t: split, y: packed head, x: token, key head, dim]."""
        query, out, lse = (
            each.unflatten(3, (key_heads, -1)).permute(1, 0, 4, 2, 3, 5)
            for each in (sample.query.expand(splits, *sample.query.shape), outs, lses[..., None])
        )
        buffers = sample._replace(query=query, out=out, lse=lse[..., 0])
        return plans.prepare_forward(kernels, problem._replace(pattern=pattern), buffers)

    if splits == 1:
        return planned(sample.out[None], sample.lse[None])
    shape = splits, *sample.out.shape
    outs, lses = (torch.empty(each, dtype=torch.float32, device="meta") for each in (shape, shape[:-1]))
    attend, merge = planned(outs, lses), _merge.prepare((sample.query, outs, lses, sample.out, sample.lse))
    outs_size, lses_size = outs.numel(), lses.numel()

    def fill(buffers: Buffers) -> None:
        outs, lses = buffers.lse.new_empty(outs_size), buffers.lse.new_empty(lses_size)
        attend(Buffers(*buffers[:6], outs, lses, pattern_tensors=buffers.pattern_tensors))  # type: ignore[misc]
        merge((buffers.query, outs, lses, buffers.out, buffers.lse))

    return fill


@Planned
def _merge(gpu: Gpu, operands: Sequence[Operand]) -> Launch:
    from ninjaless.attention.kernels.portable.merge import merge_splits

    _, outs, lses, out, lse = operands
    pointers, width = [each.aligned_pointer() for each in (outs, lses, out, lse)], out.shape[-1]
    sizes = outs.shape[0], lse.span, *constants(_MOST_SPLITS, width, padded_width(width))
    return Launch(merge_splits, lse.span, (*pointers, *sizes), {"num_warps": 4})
