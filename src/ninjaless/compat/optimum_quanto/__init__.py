"""The patch for optimum-quanto: its tensors keep their plain layout, their products are ours, and it builds nothing.

Every class and function of quanto's stays where it is, since programs read, wrap and replace them.
"""

from __future__ import annotations

import importlib
import sys
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from ninjaless.compat import catalog
from ninjaless.compat.optimum_quanto import extension, generation, layers, products, updates
from ninjaless.quant import encoding


def patch(quanto: Any) -> None:
    catalog.resolve("optimum-quanto")  # another version may have been installed since `ninjaless provide`
    if not extension.install(_module("library.extensions.extension").Extension):
        return
    if hasattr(quanto, "WeightQBytesTensor"):
        bits, bytes_ = quanto.WeightQBitsTensor, quanto.WeightQBytesTensor
        checks = {
            bits: products.install(bits, sys.modules[bits.__module__], "QuantizedLinearFunction"),
            bytes_: products.install(bytes_, sys.modules[bytes_.__module__], "WeightQBytesLinearFunction"),
        }
        products.add_bias(_module("tensor.weights.marlin.fp8.qbits").MarlinF8QBytesLinearFunction)
        bytes_.create = staticmethod(_create_plain(bytes_))
    else:  # 0.2.4 has one autograd function, and one class for 8-bit weights and activations
        bits, bytes_ = quanto.QBitsTensor, quanto.QBytesTensor
        check = products.install_by_table((bits, bytes_), _module("tensor.qtensor_func"))
        checks = {bits: check, bytes_: check}
    generation.install(layers.install(quanto.QLinear, checks))
    bits.create = staticmethod(bits)  # never Marlin, AWQ or tinygemm
    bits.optimize = lambda self: self
    bits.dequantize = products.dequantize_or(bits.dequantize)
    library = _module("library.qbytes_mm")
    library.qbytes_mm = products.qbytes_mm_or(library.qbytes_mm)
    library.qbytes_int8pack_mm = library.qbytes_mm  # torch's CPU kernel crashes on weights that are not aligned
    quanto.AbsmaxOptimizer.optimize = _without_underflow(quanto.AbsmaxOptimizer.optimize)
    quanto.QModuleMixin._replicate_for_data_parallel = updates.replicate
    for kind in (bits, bytes_):
        updates.install(kind)


def _module(name: str) -> Any:
    return importlib.import_module(f"optimum.quanto.{name}")


def _create_plain(kind: Any) -> Any:
    def create(
        qtype: Any,
        axis: Any,
        size: Any,
        stride: Any,
        data: Any,
        scale: Any,
        activation_qtype: Any = None,
        requires_grad: bool = False,
    ) -> Any:
        return kind(qtype, axis, size, stride, data, scale, activation_qtype, requires_grad)

    return create


def _without_underflow(stock: Any) -> Any:
    """A float16 scale that rounds to zero would silently turn a float8 layer into zeros."""

    def optimize(self: Any, base: Tensor, qtype: Any = None, axis: int | None = None, *, qmax: Any = None) -> Tensor:
        if hasattr(qtype, "qmax"):
            return encoding.symmetric_scale(stock(self, base, SimpleNamespace(qmax=1), axis), qtype.qmax)
        return encoding.symmetric_scale(stock(self, base, 1, axis), qmax or qtype)  # 0.2.4 passes the number

    return optimize
