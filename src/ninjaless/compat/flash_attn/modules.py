"""flash-attn's RotaryEmbedding. Its protected members keep their names, since ModernBERT's subclass uses them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ninjaless.compat.flash_attn import rotary


class RotaryEmbedding(torch.nn.Module):
    """Turns q and k in place, from tables that grow as needed. With a `scale_base` it is xPos. It stores no state."""

    inv_freq: Tensor
    scale: Tensor | None
    pos_idx_in_fp32 = True  # 2.8's pickles lack it

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
        *,
        pos_idx_in_fp32: bool = True,  # 2.8 dropped it, but programs still pass it
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.pos_idx_in_fp32 = pos_idx_in_fp32
        decays = None if scale_base is None else (self._even_channels(device) + 0.4 * dim) / (1.4 * dim)
        for name, buffer in (("inv_freq", self._compute_inv_freq(device)), ("scale", decays)):
            self.register_buffer(name, buffer, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """With `kv`, the first argument is q alone, and both are returned."""
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        elif self._cos_cached is None:
            raise ValueError("seqlen_offset is a tensor and max_seqlen is None; give max_seqlen, to size the tables")
        queries = self._cos_cached, self._sin_cached
        keys = queries if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return rotary.apply_rotary_emb_qkv_(qkv, *queries, *keys, self.interleaved, seqlen_offset, num_heads_q)
        q = rotary.apply_rotary_emb(qkv, *queries, self.interleaved, True, seqlen_offset)
        return q, rotary.apply_rotary_emb_kv_(kv, *keys, self.interleaved, seqlen_offset)

    def _even_channels(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device)

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return (self.base ** (self._even_channels(device) / self.dim)).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        if self._has_tables(seqlen, device, dtype):
            return
        frequencies = self.inv_freq
        if self.pos_idx_in_fp32 and frequencies.dtype != torch.float32:  # casting the model has rounded them
            frequencies = self._compute_inv_freq(device=device)
        positions = torch.arange(seqlen, dtype=frequencies.dtype, device=device)
        angles = positions[:, None] * frequencies.to(positions.device)
        tables = [angles.cos(), angles.sin()]
        if self.scale is not None and self.scale_base is not None:
            from_middle = torch.arange(seqlen, dtype=self.scale.dtype, device=angles.device) - seqlen // 2
            decay = self.scale.to(angles.device) ** (from_middle / self.scale_base)[:, None]
            self._cos_k_cached, self._sin_k_cached = [(table / decay).to(dtype) for table in tables]
            tables = [table * decay for table in tables]
        self._cos_cached, self._sin_cached = [table.to(dtype) for table in tables]
        self._seq_len_cached = seqlen

    def _has_tables(self, seqlen: int, device: Any, dtype: Any) -> bool:
        cos = self._cos_cached
        if cos is None or self._seq_len_cached < seqlen or cos.device != device or cos.dtype != dtype:
            return False
        # Autograd cannot save tables that were made in inference mode.
        return torch.compiler.is_compiling() or torch.is_inference_mode_enabled() or not cos.is_inference()


class EarlyRotaryEmbedding(RotaryEmbedding):
    """Before 2.8, `pos_idx_in_fp32` comes before `device`."""

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        pos_idx_in_fp32: bool = True,
        device: Any = None,
    ) -> None:
        super().__init__(dim, base, interleaved, scale_base, device, pos_idx_in_fp32=pos_idx_in_fp32)
