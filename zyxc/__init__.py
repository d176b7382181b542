"""A tensor compiler that plans whole training steps from measured kernels."""

import importlib
import typing

from zyxc import distributed, linalg, nn, optim
from zyxc.custom.kernel.builder import Kernel
from zyxc.custom.native import Binary, Source
from zyxc.custom.patterns import register_pattern
from zyxc.custom.rules import load_rules, register_rule
from zyxc.errors import (
    BackendError,
    DistributedError,
    DTypeError,
    FormatError,
    LinAlgError,
    SettingError,
    ShapeError,
    TapeError,
    ZyxcError,
    ZyxcWarning,
)
from zyxc.graph.dtypes import DType
from zyxc.graph.sizes.dim import Dim
from zyxc.io import load, load_weights, save_weights
from zyxc.quantization import quantize
from zyxc.tensor.functional.einsum import einsum
from zyxc.tensor.jit.decorator import jit
from zyxc.tensor.ops.conversion import from_dlpack
from zyxc.tensor.ops.random import manual_seed
from zyxc.tensor.tensor import Tensor
from zyxc.tensor.tracing.frozen import FrozenTape
from zyxc.tensor.tracing.tape import Tape
from zyxc.tensor.transforms.autodiff import grad, hessian, jacobian, jvp, value_and_grad, vjp
from zyxc.tensor.transforms.checkpoint import checkpoint
from zyxc.tensor.transforms.control import cond, scan, while_loop
from zyxc.tensor.transforms.custom_gradient import custom_gradient
from zyxc.tensor.transforms.vmap import vmap

GradientTape = Tape

if typing.TYPE_CHECKING:
    from zyxc import onnx as onnx
else:

    def __getattr__(name):
        """`zyxc.onnx` needs an extra and is slow to import, so it waits until it is asked for."""
        if name == "onnx":
            return importlib.import_module("zyxc.onnx")
        raise AttributeError(f"module 'zyxc' has no attribute {name!r}")

    def __dir__():
        """Completion offers the public names, and not every package that has been imported."""
        return [*__all__, *(name for name in globals() if name.startswith("__"))]


__all__ = [
    "BackendError",
    "Binary",
    "DType",
    "DTypeError",
    "Dim",
    "DistributedError",
    "FormatError",
    "FrozenTape",
    "GradientTape",
    "Kernel",
    "LinAlgError",
    "SettingError",
    "ShapeError",
    "Source",
    "Tape",
    "TapeError",
    "Tensor",
    "ZyxcError",
    "ZyxcWarning",
    "checkpoint",
    "cond",
    "custom_gradient",
    "distributed",
    "einsum",
    "from_dlpack",
    "grad",
    "hessian",
    "jacobian",
    "jit",
    "jvp",
    "linalg",
    "load",
    "load_rules",
    "load_weights",
    "manual_seed",
    "nn",
    "optim",
    "quantize",
    "register_pattern",
    "register_rule",
    "save_weights",
    "scan",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
