"""ONNX Runtime's contrib ops, which its optimizer and its quantizers write."""

from zyxc.onnx.contrib import (  # noqa: F401
    activations,
    attention,
    blocks,
    embeddings,
    grouped_attention,
    norms,
    products,
    rotary,
)
from zyxc.onnx.contrib.signatures import CONTRIB, check

__all__ = ["CONTRIB", "check"]
