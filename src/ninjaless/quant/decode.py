"""The decode kernel's plan and its conditions. It is CUDA C++, so this path needs no Triton."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ninjaless.quant import tiling
from ninjaless.quant.formats import Encoded, Layout
from ninjaless.runtime.arguments import VECTOR_BYTES, Pointer, ceil_div
from ninjaless.runtime.cuda_compiler import CudaKernel
from ninjaless.runtime.device import Gpu
from ninjaless.runtime.plans import Launch, Planned, gpu_for

_TYPES = {torch.float16: "Half", torch.bfloat16: "BFloat", torch.float32: "float"}
_SOURCE = Path(__file__).parent / "kernels" / "decode.cu"
_DEEPEST = 2**24  # offsets into x are 32-bit


def obstacle(x: Tensor, weight: Encoded, layout: Layout, rows: int) -> str | None:
    if rows > tiling.DECODE_ROWS:
        return f"the decode kernel takes at most {tiling.DECODE_ROWS} rows"
    if x.itemsize != 2:
        return "the decode kernel takes float16 or bfloat16"
    if layout.group % VECTOR_BYTES or weight.codes.data_ptr() % VECTOR_BYTES or not layout.has_whole_channels:
        return "the decode kernel needs groups that start on 16 bytes, and channels that do not straddle bit planes"
    if layout.depth > _DEEPEST or tiling.decode_tiles(gpu_for(x.device), layout, rows) is None:
        return "the decode kernel cannot hold this many scales"
    return None


def prepare(x: Tensor, weight: Encoded, bias: Tensor | None, layout: Layout, rows: int) -> Callable[..., Tensor]:
    shape = (*x.shape[:-1], layout.channels)
    launch = _decode.prepare((x, *weight, bias, x.new_empty(shape, device="meta")), layout, rows)

    def run(*tensors: Any) -> Tensor:
        out = tensors[0].new_empty(shape)
        launch((*tensors, out))
        return out

    return run


@Planned
def _decode(gpu: Gpu, operands: Sequence[Any], layout: Layout, rows: int) -> Launch:
    x, codes, scale, shift, bias, out = operands
    tiles, format = tiling.decode_tiles(gpu, layout, rows), layout.format
    assert tiles is not None
    defines = {
        "Input": _TYPES[x.dtype],
        "Scale": _TYPES[scale.dtype],
        "Bias": _TYPES[(bias or x).dtype],
        "HAS_BIAS": int(bias is not None),
        "DEPTH": layout.depth,
        "GROUP": layout.group,
        "BITS": format.bits,
        "MANTISSA_BITS": format.mantissa_bits,
        "UNIT": f"{format.unit}f",
        **{name.upper(): value for name, value in tiles._asdict().items()},
    }
    pointers = map(Pointer, (x, codes, scale, shift or scale, bias or x, out))  # it does not read the stand-ins
    return Launch(
        CudaKernel(_SOURCE, "decode", 32 * tiles.warps, tiles.shared_memory(layout)),
        ceil_div(layout.plane_channels, 8 * tiles.strips),
        (*pointers, rows, layout.channels, layout.plane_channels),
        defines,
    )
