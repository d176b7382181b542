"""The ops, by family. Importing a family enters it in the table."""

from zyxc.onnx.ops import (  # noqa: F401
    activations,
    attention,
    control,
    convolution,
    creation,
    elementwise,
    indexing,
    norms,
    pooling,
    products,
    quantization,
    recurrent,
    reductions,
    resize,
    sampling,
    selection,
    sequences,
    shapes,
    signals,
)
from zyxc.onnx.table import OPERATORS

__all__ = ["OPERATORS"]
