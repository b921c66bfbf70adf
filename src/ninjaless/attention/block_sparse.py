"""Block-sparse attention: its arguments, and the lists that each pass walks."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

from ninjaless.attention import checks, choosing
from ninjaless.attention.backends import Scoring
from ninjaless.attention.buffers import Buffers
from ninjaless.attention.checks import Precision
from ninjaless.attention.ops import Attention, from_heads_first
from ninjaless.attention.patterns.blocks import BlockSparse, BlockTensors, listed
from ninjaless.runtime.ops import autocast, is_distributed
from ninjaless.runtime.plans import ceil_div

LARGEST_BLOCK = 2**12
_MOST_LISTED = 2**30  # keys in one list, so that its steps can be counted in 32 bits
_MAP_OR_LISTS = torch.bool, torch.int32, torch.int64


@overload
def block_sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, blocks: Tensor, *, return_lse: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
@overload
def block_sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, blocks: Tensor, *, return_lse: Literal[False] = False, **options: Any
) -> Tensor: ...
def block_sparse_attention(  # type: ignore[misc]
    q: Tensor,
    k: Tensor,
    v: Tensor,
    blocks: Tensor,
    *,
    counts: Tensor | None = None,
    block_size: int | tuple[int, int] = 64,
    key_sizes: Tensor | None = None,
    scale: float | None = None,
    return_lse: bool = False,
    precision: Precision = "exact",
) -> Tensor | tuple[Tensor, Tensor]:
    """Attend from each block of queries to chosen blocks of keys. A query that sees no key gets zeros.

    Args:
        q, k, v: [batch, heads, tokens, dim], with any strides. k and v may have other tokens and fewer heads than q,
            and v another dim. The last block may be cut short.
        blocks: a map of bools [batch, heads, query blocks, key blocks], or lists of integers [batch, heads, query
            blocks, any width]. An entry out of range, such as -1, is ignored, and a repeated one counts again. A batch
            or head axis of length 1 serves all.
        counts: integers [batch, heads, query blocks], how many entries of each list to read.
        block_size: the tokens in a block, or a pair: of queries and of keys.
        key_sizes: integers [key blocks], how many of each block's keys come before its padding, which may hold
            anything. A size is clamped to the block.
        scale: multiplies q.k; dim ** -0.5 by default.
        return_lse: also return the log of each softmax's denominator, [batch, heads, tokens].
        precision: "8bit" trades accuracy for speed where that is faster. It has no gradients.

    Returns:
        A contiguous [batch, heads, tokens, v's dim].
    """
    checks.precision(precision, q=q, k=k, v=v)
    q, k, v = autocast(q, k, v)
    inputs = BlockInputs(q, k, v, None, None, None, blocks, counts, key_sizes)
    out, lse = BLOCK_SPARSE(inputs, (scale, block_size, precision), _checked)
    return (out, lse) if return_lse else out


class BlockInputs(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    additional_keys: Tensor | None
    additional_values: Tensor | None
    blocks: Tensor
    counts: Tensor | None
    key_sizes: Tensor | None


class Blocks(NamedTuple):
    scale: float
    query_block: int
    key_block: int
    precision: str = "exact"

    @property
    def scoring(self) -> Scoring:
        return Scoring(self.scale, precision=self.precision)

    def pattern(self, buffers: Buffers) -> BlockSparse:
        return BlockSparse(self.query_block, self.key_block, buffers.pattern_tensors[0].shape[-1])

    def of_heads(self, heads: slice) -> Blocks:
        return self


def _with_lists(buffers: Buffers, settings: Blocks) -> Buffers:
    blocks, counts, key_sizes = buffers.pattern_tensors
    is_map, key_blocks = blocks.dtype == torch.bool, ceil_div(buffers.key.shape[2], settings.key_block)
    tensors = [*(choosing.marked(blocks) if is_map else (blocks, counts)), key_sizes]
    if buffers.key_grad is not None:
        tensors += choosing.marked(blocks.mT) if is_map else _inverted(blocks, counts, key_blocks)
    return buffers._replace(pattern_tensors=tuple(BlockTensors(*tensors)))


def _inverted(lists: Tensor, counts: Tensor | None, key_blocks: int) -> tuple[Tensor, ...]:
    """Lists of the query blocks that see each key block, their counts and their starts. A sort fixes their order."""
    batch, heads, query_blocks, width = lists.shape
    numbers = torch.arange(batch * heads * key_blocks + 1, dtype=torch.int32, device=lists.device)
    firsts = numbers[: -1 : max(key_blocks, 1)].view(batch, heads, 1, 1) if key_blocks else 0
    seen, places = (
        (lists.int() + firsts).where(listed(lists, counts, key_blocks), len(numbers)).flatten().sort(stable=True)
    )
    edges, shape = torch.searchsorted(seen, numbers), (batch, heads, key_blocks)
    seers = (places // max(width, 1) % max(query_blocks, 1)).int()
    return seers.expand(*shape, -1), edges.diff().view(shape), edges[:-1].view(shape)


BLOCK_SPARSE = Attention("block_sparse_attention", BlockInputs, Blocks, from_heads_first, _with_lists)


def check_tensors(q: Tensor, k: Tensor, v: Tensor) -> None:
    checks.alike(q=q, k=k, v=v)
    if is_distributed(q):
        raise NotImplementedError(
            "q is a DTensor, and blocks do not go with those; shard the heads, and use to_local()"
        )
    checks.shaped("q", q, ["batch", "heads", "tokens", "dim"], "with heads first")
    checks.shaped("k", k, [q.shape[0], "key heads", "tokens", q.shape[3]], "to match q")
    checks.shaped("v", v, [*k.shape[:-1], "value dim"], "to match k")
    checks.heads_and_dims(q, k, v, heads_axis=1)


def checked_block_size(name: str, size: object) -> int:
    if isinstance(size, bool) or not isinstance(size, int) or not 0 < size <= LARGEST_BLOCK:
        raise ValueError(f"{name} is {size!r}; give an int from 1 to {LARGEST_BLOCK}, best a multiple of 64")
    return size


def _checked(inputs: BlockInputs, scale: object, block_size: object, precision: str) -> Blocks:
    q, k, v, *_, blocks, counts, key_sizes = inputs
    check_tensors(q, k, v)
    sizes = checks.plain("block_size", block_size)
    sizes = sizes if isinstance(sizes, tuple) and len(sizes) == 2 else (sizes, sizes)
    query_block, key_block = (checked_block_size("block_size", size) for size in sizes)
    query_blocks, key_blocks = ceil_div(q.shape[2], query_block), ceil_div(k.shape[2], key_block)

    checks.table("blocks", blocks, q, ["batch", "heads", "query blocks", "width"], "a map or lists", _MAP_OR_LISTS)
    leading = [1 if given == 1 else size for given, size in zip(blocks.shape, q.shape[:2], strict=False)]
    shape = [*leading, query_blocks, key_blocks if blocks.dtype == torch.bool else "width"]
    checks.shaped("blocks", blocks, shape, f"for blocks of {query_block} queries and {key_block} keys")
    if blocks.shape[3] * key_block > _MOST_LISTED:
        raise ValueError(f"blocks has lists of {blocks.shape[3]} entries; give at most {_MOST_LISTED // key_block}")
    if counts is not None:
        if blocks.dtype == torch.bool:
            raise ValueError("counts is given and blocks is a map of bools; give lists of integers, or no counts")
        checks.table("counts", counts, q, blocks.shape[:3], "with one for each list of blocks")
    if key_sizes is not None:
        checks.table("key_sizes", key_sizes, q, [key_blocks], f"with one for each block of {key_block} keys")
    return Blocks(checks.scale_or_default(scale, q.shape[-1]), query_block, key_block, precision)
