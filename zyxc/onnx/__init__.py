"""ONNX models as modules. `zyxc` imports this package, and onnx with it, on first use."""

import importlib.util

from zyxc.errors import ZyxcError

if importlib.util.find_spec("onnx") is None:
    raise ZyxcError(
        'ONNX models need the onnx package; run pip install ".[onnx]" in zyxc\'s folder'
    )

from zyxc.onnx import backend
from zyxc.onnx.model import Model, load
from zyxc.onnx.reading.refusals import UnsupportedError

__all__ = ["Model", "UnsupportedError", "backend", "load"]
