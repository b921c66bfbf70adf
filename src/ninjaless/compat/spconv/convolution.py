"""The convolutions. Each has a weight `[out, *kernel, in]`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ninjaless.compat.spconv.tensor import SparseConvTensor, check_sparse
from ninjaless.compat.spconv.windows import ConvAlgo, Windowed, in_each_rank
from ninjaless.sparse import functional, ops
from ninjaless.sparse.geometry import integer, per_axis
from ninjaless.sparse.tracing import untraced


class SparseConvolution(Windowed):
    bias: Tensor | None

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = 3,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: Any = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: Any = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        *,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        counts = record_voxel_count and not subm and not inverse
        super().__init__(ndim, kernel_size, stride, padding, dilation, indice_key, algo, counts, name)
        self.in_channels, self.out_channels = integer(in_channels, "in_channels"), integer(out_channels, "out_channels")
        self.subm, self.transposed, self.inverse = subm, transposed and not subm, inverse
        self.groups, self.fp32_accum = groups, fp32_accum
        self.output_padding = per_axis(output_padding, "output_padding", ndim, 0)
        self.conv1x1 = max(self.kernel_size) == 1 and (subm or max(self.stride) == 1)
        if groups != 1:
            raise ValueError(f"groups is {groups!r}, and spconv has no grouped convolution; use 1")
        if self.conv1x1 and not subm and any(self.padding):
            raise ValueError(f"padding is {padding!r}; with a kernel_size and stride of 1, use 0")
        shape = self.out_channels, *self.kernel_size, self.in_channels
        self.weight = Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.register_parameter("bias", Parameter(self.weight.new_empty(shape[0])) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = (self.in_channels * math.prod(self.kernel_size)) ** -0.5
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                torch.nn.init.uniform_(parameter, -bound, bound)

    def is_inverseable(self) -> bool:
        return self.indice_key is not None and not self.subm

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, {super().extra_repr()}, bias={self.bias is not None}"

    @untraced
    def forward(self, input: SparseConvTensor, add_input: SparseConvTensor | None = None) -> SparseConvTensor:
        if self.conv1x1:  # spconv reads this weight's memory as [in, out], and checkpoints were trained so
            check_sparse(input)
            matrix = self.weight.reshape(1, self.in_channels, self.out_channels)
            return input.replace_feature(functional.pointwise(input.features, matrix, self.bias, input.indices))
        step = self._step(input)
        fine, coarse = (step.target, step.source) if step.transposed else (step.source, step.target)
        map = fine.map_to(coarse, step.stencil)
        features = ops.convolve(input.features, self.weight, self.bias, map, step.transposed, outputs_first=True)
        out = self._output(input, step, features)
        return out if add_input is None else out + add_input


class _SubMConv(SparseConvolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: Any = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        layer = self.ndim, in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        super().__init__(*layer, subm=True, indice_key=indice_key, algo=algo, fp32_accum=fp32_accum, name=name)


class _SparseConv(SparseConvolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: Any = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        layer = self.ndim, in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        super().__init__(
            *layer,
            transposed=self.transposed,
            indice_key=indice_key,
            algo=algo,
            fp32_accum=fp32_accum,
            record_voxel_count=record_voxel_count,
            name=name,
        )


class _SparseConvTranspose(_SparseConv):
    transposed = True


class _SparseInverseConv(SparseConvolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        indice_key: Any,
        bias: bool = True,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        layer = self.ndim, in_channels, out_channels, kernel_size
        super().__init__(
            *layer, bias=bias, inverse=True, indice_key=indice_key, algo=algo, fp32_accum=fp32_accum, name=name
        )


SubMConv1d, SubMConv2d, SubMConv3d, SubMConv4d = in_each_rank(_SubMConv)
SparseConv1d, SparseConv2d, SparseConv3d, SparseConv4d = in_each_rank(_SparseConv)
SparseConvTranspose1d, SparseConvTranspose2d, SparseConvTranspose3d, SparseConvTranspose4d = in_each_rank(
    _SparseConvTranspose
)
SparseInverseConv1d, SparseInverseConv2d, SparseInverseConv3d, SparseInverseConv4d = in_each_rank(_SparseInverseConv)


def is_sparse_conv(module: object) -> bool:
    return isinstance(module, SparseConvolution)
