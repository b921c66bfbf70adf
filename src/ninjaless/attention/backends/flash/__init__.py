"""FlashAttention over a pattern's walk. The portable and the Hopper backend share their plans."""
