"""INT8 inference: a model's weights as bytes, and its products as sums of integers."""

from zyxc.quantization.model import quantize

__all__ = ["quantize"]
