"""Every name of fastvideo-kernel that we serve: its releases, its modules, and what it does."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NoReturn

from ninjaless.compat.fastvideo_kernel import blocks, calls, tiles, varlen
from ninjaless.compat.namespace import Export, constant_exports

REMEDY = (
    "ninjaless serves its video sparse, block-sparse, sliding tile and SLA attention. For anything else, install the "
    "real fastvideo-kernel (after `ninjaless provide --undo fastvideo-kernel`, if it was provided), which ninjaless "
    "then patches; or choose another backend, as with FASTVIDEO_ATTENTION_BACKEND=TORCH_SDPA"
)


def _values(since: str, homes: list[str], until: str = "0.3.5", /, **values: Any) -> list[Export]:
    return constant_exports(since, until, homes, values)


def _named(since: str, homes: list[str], *functions: Callable[..., Any]) -> list[Export]:
    return _values(since, homes, **{each.__name__: each for each in functions})


def _refusing(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"fastvideo_kernel.{name} is for VMoBA attention, which is not served. {REMEDY}")

    return refuse


# These also replace an installed package's own.
ENTRY_POINTS = [
    *_named("0.2.2", ["ops", ""], calls.sliding_tile_attention),
    *_values("0.2.2", ["ops", ""], "0.2.2", video_sparse_attn=calls.early_video_sparse_attn),
    *_named("0.2.3", ["ops", ""], calls.video_sparse_attn),
    *_named("0.3.0", ["ops", ""], calls.video_sparse_attn_bshd),
    *_values("0.2.3", ["block_sparse_attn"], "0.2.6", block_sparse_attn=calls.block_sparse_attn),
    *_named("0.3.0", ["block_sparse_attn", ""], calls.block_sparse_attn, calls.block_sparse_attn_from_indices),
    *_named("0.3.0", ["block_sparse_attn_256"], calls.block_sparse_attn_256, calls.block_sparse_attn_256_bshd),
    *_named("0.3.4", ["block_sparse_attn_256"], calls.block_sparse_attn_128, calls.block_sparse_attn_128_bshd),
    *_named("0.3.0", ["block_sparse_attn_varlen", ""], varlen.block_sparse_attn_varlen),
    *_values("0.2.2", ["triton_kernels.sla_triton"], _attention=calls.SparseLinearAttention),
]
EXPORTS = [
    *ENTRY_POINTS,
    *_values("0.2.3", ["block_sparse_attn"], "0.2.6", block_sparse_attn_triton=calls.block_sparse_attn),
    *_values("0.3.0", ["block_sparse_attn"], block_sparse_attn_triton=calls.block_sparse_attn_from_indices),
    *_values("0.2.5", ["block_sparse_attn"], _map_to_index=blocks.map_to_index),
    *_named("0.2.2", ["triton_kernels.index"], blocks.map_to_index, blocks.topk_index_to_map),
    *_named("0.3.0", ["triton_kernels.fused_compress_topk"], blocks.fused_block_mean, blocks.fused_topk_mask),
    *_values("0.3.1", ["vsa_utils", ""], VSA_TILE_SIZE=tiles.TILE),
    *_named("0.3.1", ["vsa_utils", ""], tiles.get_tile_partition_indices, tiles.get_reverse_tile_partition_indices),
    *_named(
        "0.3.1",
        ["vsa_utils", ""],
        tiles.construct_variable_block_sizes,
        tiles.get_non_pad_index,
        tiles.build_vsa_metadata,
    ),
    *_values("0.3.4", ["comm_ops"], is_available=lambda: False),  # FastVideo then uses torch.distributed
    # FastVideo's training pipelines import these whatever the backend.
    *_values(
        "0.2.2",
        ["vmoba", ""],
        **{name: _refusing(name) for name in ("moba_attn_varlen", "process_moba_input", "process_moba_output")},
    ),
    Export("0.2.2", "0.3.5", ["version"], "__version__", lambda home: sys.modules[home.partition(".")[0]].__version__),
]
