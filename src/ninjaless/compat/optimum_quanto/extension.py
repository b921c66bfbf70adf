"""The functions of quanto's compiled extensions.

Only a program that builds an AWQ or Marlin tensor by name reaches the products here. Those layouts order weights by
tensor-core fragment, so each call first puts them back in quanto's plain order.
"""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from ninjaless.quant import ops
from ninjaless.quant.formats import E4M3, Encoded

# In a Marlin tile of 64 outputs and 16 inputs, output 16 j + 8 b + c and input 8 h + 2 t + e belong to lane 4 c + t.
# N and K count the tiles.
_TILE_SIZES = {"j": 4, "b": 2, "c": 8, "h": 2, "t": 4, "e": 2}
_PLAIN_ORDER, _MARLIN_8_BIT_ORDER, _MARLIN_4_BIT_ORDER = "NjbcKhte", "KNctjbeh", "KNctjebh"


def install(extension: Any) -> bool:
    """Give quanto's `Extension` class this library, unless a program supplies its own. False if it has it already."""
    if getattr(extension.lib, "fget", None) is _library_of:
        return False
    extension.lib = property(_library_of)
    return True


def _library_of(extension: Any) -> Any:
    return Library() if extension._lib is None else extension._lib


class Library:
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"ninjaless stands in for optimum-quanto's extension, and has no {name!r}. Use torch.nn.functional.linear "
            "on the quantized weight, or run without ninjaless's patch, so that quanto builds its own."
        )

    def unpack(self, packed: Tensor, bits: int) -> Tensor:
        return torch.cat([packed >> shift & 2**bits - 1 for shift in range(0, 8, bits)])

    def awq_v2_gemm_f16i4(self, x: Tensor, packed: Tensor, scale: Tensor, addend: Tensor, *_: int) -> Tensor:
        """AWQ interleaves 4 outputs in runs of 64 inputs. Of each 32, input 8 c + 2 a + b is at 8 a + 4 b + c."""
        out_features, in_features = 4 * packed.shape[0], packed.shape[1]
        codes = _nibbles(packed).view(out_features // 4, in_features // 64, 4, 2, 4, 2, 4)
        return _int4_linear(x, codes.permute(0, 2, 1, 3, 6, 4, 5).reshape(out_features, in_features), scale, addend)

    awq_v2_gemv_f16i4 = awq_v2_gemm_f16i4

    def marlin_gemm_f16i4(self, x: Tensor, packed: Tensor, out: Tensor, scale: Tensor, addend: Tensor, *_: Any) -> None:
        shape = scale.shape[1], x.shape[-1]
        codes = _reordered(_nibbles(packed), shape, _MARLIN_4_BIT_ORDER, _PLAIN_ORDER).view(shape)
        out.copy_(_int4_linear(x, codes, _from_marlin_scales(scale), _from_marlin_scales(addend)))

    def gptq_marlin_repack(self, packed: Tensor, perm: Tensor, size_k: int, size_n: int, num_bits: int) -> Tensor:
        """`packed` is `[size_k / 4, size_n]`, with the codes of four inputs in each word."""
        _check_plain_float8(num_bits, perm)
        codes = packed.T.contiguous().view(torch.uint8)
        tiles = _reordered(codes, (size_n, size_k), _PLAIN_ORDER, _MARLIN_8_BIT_ORDER)
        return tiles.view(size_k // 16, -1).view(torch.int32)

    def fp8_marlin_gemm(self, x: Tensor, packed: Tensor, scale: Tensor, _: Tensor, num_bits: int, *__: int) -> Tensor:
        _check_plain_float8(num_bits)
        shape = scale.shape[1], x.shape[-1]
        codes = _reordered(packed.view(torch.uint8), shape, _MARLIN_8_BIT_ORDER, _PLAIN_ORDER).view(shape)
        return ops.linear(x, Encoded(codes, _from_marlin_scales(scale).reshape(-1, 1), None), None, E4M3.name, *shape)


def _check_plain_float8(num_bits: int, perm: Tensor | None = None) -> None:
    if num_bits != 8 or (perm is not None and perm.numel()):
        raise NotImplementedError(
            f"num_bits is {num_bits}{'' if perm is None else f' and perm has {perm.numel()} entries'}; ninjaless's "
            "float8 Marlin takes 8 bits and an empty perm, as quanto's tensors do. Run without ninjaless's patch."
        )


def _nibbles(packed: Tensor) -> Tensor:
    pairs = packed.contiguous().view(torch.uint8)
    return torch.stack((pairs & 15, pairs >> 4), -1)


def _reordered(codes: Tensor, shape: tuple[int, int], source: str, target: str) -> Tensor:
    out_features, in_features = shape
    if out_features % 64 or in_features % 16:
        raise ValueError(
            f"the weight is {out_features} x {in_features}, and a Marlin tile 64 x 16; ninjaless multiplies any shape "
            "that is left as quantize_weight returns it"
        )
    sizes = _TILE_SIZES | {"N": out_features // 64, "K": in_features // 16}
    return codes.reshape([sizes[axis] for axis in source]).permute([source.index(axis) for axis in target]).contiguous()


def _from_marlin_scales(scale: Tensor) -> Tensor:
    """Takes and returns `[groups, out_features]`."""
    block = (4, 4, 2) if len(scale) == 1 else (8, 8, 1)
    return scale.reshape(-1, *block).transpose(1, 2).reshape(scale.shape)


def _int4_linear(x: Tensor, codes: Tensor, scale: Tensor, addend: Tensor) -> Tensor:
    """A weight is `scale * code + addend`. `codes` has a byte for each, and the others are `[groups, out_features]`."""
    low, high = codes.view(2, -1, codes.shape[1] // len(scale))
    weight = Encoded(low | high << 4, scale.T.reshape(-1, 1), -addend.T.reshape(-1, 1))
    return ops.linear(x, weight, None, "int4", *codes.shape)
