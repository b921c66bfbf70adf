"""The whole float matrix, for products so large that decoding each weight once pays for storing it."""

import triton
import triton.language as tl

from ninjaless.quant.kernels.codes import Weight, code_values, scaled
from ninjaless.quant.kernels.float8 import to_float8


@triton.jit
def dequantize(
    weight: Weight,
    out: tl.tensor,
    out_scale: tl.tensor,
    plane_runs: tl.tensor,
    RUN: tl.constexpr,
    GROUP_RUNS: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    """A run is RUN adjacent bytes within one group. With `out_scale`, one for each channel, `out` is float8.

    The roundings are quanto's, so the result has the same bits.
    """
    dtype: tl.constexpr = weight.scale.dtype.element_ty
    byte_run = tl.program_id(0).to(plane_runs.dtype) * RUNS + tl.arange(0, RUNS)[:, None]
    within, depth_runs = tl.arange(0, RUN)[None, :], weight.depth // RUN
    stored = tl.load(weight.codes + byte_run * RUN + within, byte_run < plane_runs, eviction_policy="evict_first")
    for plane in tl.static_range(8 // weight.BITS):
        run = plane * plane_runs + byte_run
        exists = (byte_run < plane_runs) & (run < weight.channels * depth_runs)
        scale = tl.load(weight.scale + run // GROUP_RUNS, exists)
        values = code_values(stored >> weight.BITS * plane, weight, dtype)
        if weight.BITS < 8:
            values = values * scale - tl.load(weight.shift + run // GROUP_RUNS, exists)
        elif weight.MANTISSA_BITS == 0:
            values *= scale
        else:
            values = scaled(values * weight.UNIT, scale)
        if out_scale is not None:
            values = to_float8(values, tl.load(out_scale + run // depth_runs, exists))
        tl.store(out + run * RUN + within, values, exists)
