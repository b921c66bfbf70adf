"""Quantized linear and convolution layers, whose checkpoints are optimum-quanto's."""

from ninjaless.quant import nn
from ninjaless.quant.checkpoints import load, save
from ninjaless.quant.models import dequantize, quantize

__all__ = ["dequantize", "load", "nn", "quantize", "save"]
