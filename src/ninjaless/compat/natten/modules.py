"""natten's layers: ninjaless's own, with each generation's constructor and quirks."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ninjaless.attention import checks
from ninjaless.attention.nn import NeighborhoodAttention
from ninjaless.compat.natten import switches
from ninjaless.compat.natten.arguments import check_all_args, check_odd, plain, with_depth


class Layer(NeighborhoodAttention):
    """From 0.17 on."""

    def _drops_weights(self) -> bool:
        return super()._drops_weights() and not switches.is_fused_na_enabled()  # natten's fused path skips dropout

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Accept a whole layer that real natten pickled, which has only its own generation's attributes."""
        super().__setstate__({"stride": 1, "is_causal": False, **state})
        self.embed_dim = self.num_heads * self.head_dim
        if "attn_drop" not in self._modules:
            self.attn_drop = nn.Dropout(0.0)
        if not hasattr(self, "rpb"):
            self.rpb = None


class PaddingLayer(Layer):
    """Up to 0.15, an input smaller than the window is padded with zeros, which then count as tokens."""

    dilation: Any
    kernel_size_d: int | None = None
    dilation_d: int | None = None

    def forward(self, x: Tensor) -> Tensor:
        checks.shaped("x", x, ["batch", *["tokens"] * self.rank, self.embed_dim], "with channels last")
        lengths = x.shape[1:-1]
        kernel = checks.counts("kernel_size", with_depth(self.kernel_size_d, self.kernel_size), self.rank)
        dilation = self.dilation or max(int(min(lengths)) // kernel[0], 1)  # None: the largest that fits
        steps = checks.counts("dilation", with_depth(self.dilation_d, dilation), self.rank)
        missing = [max(size * step - length, 0) for size, step, length in zip(kernel, steps, lengths, strict=True)]
        if any(missing):
            x = nn.functional.pad(x, [0, 0, *(side for count in reversed(missing) for side in (0, count))])
        unpadded = (slice(None), *[slice(length) for length in lengths])
        return self.proj_drop(self.proj(self._mix(x, kernel, steps)[unpadded]))


def initialize(
    self: Any,
    num_heads: int,
    kernel_size: Any,
    dilation: Any,
    qkv_bias: bool,
    qk_scale: float | None,
    proj_drop: float,
    na_dim: int | None = None,
    dim: int = 0,
    embed_dim: int = 0,
    stride: Any = None,
    is_causal: Any = None,
    attn_drop: float = 0.0,
    rel_pos_bias: bool = False,
    bias: bool = False,
    kernel_size_d: int | None = None,
    dilation_d: int | None = None,
    odd: bool = False,
    **_: Any,
) -> None:
    self.rank = na_dim or self.rank
    adaptive = isinstance(dilation, str)
    kernel_size, dilation = plain(kernel_size), 1 if adaptive else plain(dilation, 1)
    kernel, strides, steps, causal = check_all_args(
        self.rank, with_depth(kernel_size_d, kernel_size), with_depth(dilation_d, dilation), is_causal, stride=stride
    )
    if odd or rel_pos_bias:
        check_odd(kernel)
    NeighborhoodAttention.__init__(
        self,
        plain(embed_dim or dim),
        plain(num_heads),
        kernel,
        strides,
        steps,
        causal,
        qkv_bias,
        plain(qk_scale),
        proj_drop,
        rel_pos_bias=rel_pos_bias or bias,
        attn_drop=attn_drop,
    )
    if isinstance(self, PaddingLayer):  # programs read these back, as the plain ints that they gave
        vars(self).update(kernel_size=kernel_size, dilation=None if adaptive else dilation)
        if self.rank == 3:
            vars(self).update(kernel_size_d=kernel[0], dilation_d=steps[0])
