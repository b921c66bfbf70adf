"""Attention: local and block-sparse, for images and video, and dense."""

from ninjaless.attention import nn
from ninjaless.attention.block_sparse import block_sparse_attention
from ninjaless.attention.dense import dense_attention
from ninjaless.attention.functional import neighborhood_attention, sliding_tile_attention
from ninjaless.attention.kv_cache import cached_attention
from ninjaless.attention.mask_strategy import read_mask_strategy
from ninjaless.attention.tile_order import from_tile_order, to_tile_order
from ninjaless.attention.video_sparse import video_sparse_attention

__all__ = [
    "block_sparse_attention",
    "cached_attention",
    "dense_attention",
    "from_tile_order",
    "neighborhood_attention",
    "nn",
    "read_mask_strategy",
    "sliding_tile_attention",
    "to_tile_order",
    "video_sparse_attention",
]
