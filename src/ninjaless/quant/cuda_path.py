"""The two CUDA C++ kernels: their conditions and their plans. They need no Triton."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from ninjaless.quant import tiling
from ninjaless.quant.formats import Encoded, Layout
from ninjaless.runtime.arguments import VECTOR_BYTES, Pointer, TensorMap, ceil_div
from ninjaless.runtime.cuda_compiler import TYPE_NAMES, CudaKernel
from ninjaless.runtime.device import Gpu
from ninjaless.runtime.plans import Launch, Planned, gpu_for

_KERNELS = Path(__file__).parent / "kernels"
_DEEPEST = 2**24  # offsets into x are 32-bit


def decode_obstacle(x: Tensor, weight: Encoded, layout: Layout, rows: int) -> str | None:
    if rows > tiling.DECODE_ROWS:
        return f"the decode kernel takes at most {tiling.DECODE_ROWS} rows"
    if obstacle := _shared_obstacle("decode", x, weight, layout):
        return obstacle
    if tiling.decode_tiles(gpu_for(x.device), layout, rows) is None:
        return "the decode kernel cannot hold this many scales"
    return None


def hopper_obstacle(x: Tensor, weight: Encoded, layout: Layout, rows: int, in_float8: bool) -> str | None:
    if in_float8:
        return "the Hopper kernel takes no float8 input"
    if (arch := gpu_for(x.device).arch) != 90:
        return f"the Hopper kernel needs sm_90 and this GPU is sm_{arch}"
    if rows > tiling.HOPPER_ROWS:
        return f"the Hopper kernel takes at most {tiling.HOPPER_ROWS} rows"
    if layout.channels % (4 * layout.format.planes) or not tiling.can_fuse(layout):
        return "the Hopper kernel needs a multiple of 4 channels in each bit plane, and groups of a multiple of 32"
    if layout.plane_channels * layout.format.planes != layout.channels:
        return "the Hopper kernel needs full bit planes"
    return _shared_obstacle("Hopper", x, weight, layout)


def _shared_obstacle(kernel: str, x: Tensor, weight: Encoded, layout: Layout) -> str | None:
    if x.itemsize != 2:
        return f"the {kernel} kernel takes float16 or bfloat16"
    if layout.group % VECTOR_BYTES or weight.codes.data_ptr() % VECTOR_BYTES or not layout.has_whole_channels:
        return f"the {kernel} kernel needs groups that start on 16 bytes, and channels that do not straddle bit planes"
    return f"the {kernel} kernel takes at most 2**24 inputs" if layout.depth > _DEEPEST else None


def prepare(
    path: str, x: Tensor, weight: Encoded, bias: Tensor | None, layout: Layout, rows: int
) -> Callable[..., Tensor]:
    shape, kernel = (*x.shape[:-1], layout.channels), _hopper_matmul if path == "hopper" else _decode
    launch = kernel.prepare((x, *weight, bias, x.new_empty(shape, device="meta")), layout, rows)

    def run(*tensors: Any) -> Tensor:
        out = tensors[0].new_empty(shape)
        launch((*tensors, out))
        return out

    return run


def _defines(operands: Sequence[Any], layout: Layout, tiles: Any) -> dict[str, Any]:
    x, _, scale, _, bias, _ = operands
    return {
        "Input": TYPE_NAMES[x.dtype],
        "Scale": TYPE_NAMES[scale.dtype],
        "Bias": TYPE_NAMES[(bias or x).dtype],
        "HAS_BIAS": int(bias is not None),
        "DEPTH": layout.depth,
        "GROUP": layout.group,
        "BITS": layout.format.bits,
        "MANTISSA_BITS": layout.format.mantissa_bits,
        "UNIT": f"{layout.format.unit}f",
        **{name.upper(): value for name, value in tiles._asdict().items()},
    }


def _pointers(operands: Sequence[Any]) -> list[Pointer]:
    """An absent operand gets a stand-in, which is not read."""
    return [Pointer(operand or operands[0]) for operand in operands]


@Planned
def _decode(gpu: Gpu, operands: Sequence[Any], layout: Layout, rows: int) -> Launch:
    tiles = tiling.decode_tiles(gpu, layout, rows)
    assert tiles is not None
    return Launch(
        CudaKernel(_KERNELS / "decode.cu", 32 * tiles.warps, tiles.shared_memory(layout), starts_early=True),
        ceil_div(layout.plane_channels, 8 * tiles.strips),
        (*_pointers(operands), rows, layout.channels, layout.plane_channels),
        _defines(operands, layout, tiles),
    )


@Planned
def _hopper_matmul(gpu: Gpu, operands: Sequence[Any], layout: Layout, rows: int) -> Launch:
    tiles, strides = tiling.hopper_tiles(gpu, layout, rows), (layout.depth, 1)
    x = TensorMap(operands[0], (rows, layout.depth), strides, (tiles.rows, 64))
    codes = TensorMap(operands[1], (layout.plane_channels, layout.depth), strides, (tiles.byte_rows(layout), 128))
    threads = 128 * (tiles.warpgroups + 1)
    return Launch(
        CudaKernel(_KERNELS / "hopper_matmul.cu", threads, tiles.shared_memory(layout), starts_early=True),
        tiles.blocks(layout, rows),
        (x, codes, *_pointers(operands)[2:], rows, layout.channels),
        _defines(operands, layout, tiles),
    )
