"""Quantization: a model's weights in 8 or 4 bits, and with calibration, its products in INT8."""

from zyxc.quantization.model import quantize

__all__ = ["quantize"]
