"""The stand-in for vsa, FastVideo's first video sparse attention package."""

from __future__ import annotations

from ninjaless.compat import namespace
from ninjaless.compat.fastvideo_kernel import blocks, calls

_NAMES: dict[str, dict[str, object]] = {
    "": {
        "video_sparse_attn": calls.early_video_sparse_attn,
        "block_sparse_attn": calls.block_sparse_attn,
        "BLOCK_M": calls.BLOCK,
        "BLOCK_N": calls.BLOCK,
    },
    "block_sparse_wrapper": dict.fromkeys(
        ("block_sparse_attn_triton", "block_sparse_attn_SM90"), calls.block_sparse_attn
    ),
    "index": {"map_to_index": blocks.map_to_index, "topk_index_to_map": blocks.topk_index_to_map},
}
EXPORTS = [
    export for path, names in _NAMES.items() for export in namespace.constant_exports("0.0.1", "0.0.4", [path], names)
]


def populate(name: str, version: str) -> None:
    namespace.populate(name, version, EXPORTS, raises=True, remedy="For its raw kernels, call vsa.block_sparse_attn")
