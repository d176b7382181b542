"""zyxc as an `onnx.backend.base.Backend`. This module, like the class, has its methods."""

from collections.abc import Mapping
from typing import Any

import onnx
from onnx import ModelProto, NodeProto, helper
from onnx.backend import base

from zyxc.errors import BackendError
from zyxc.onnx.model import Model, load
from zyxc.onnx.reading.refusals import UnsupportedError
from zyxc.onnx.table import NEWEST_OPSET

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_FREEZE_OPTIONS = ("tune", "disable", "precision", "math", "memory", "dynamic")


class Prepared(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model
        self._outputs = base.namedtupledict("Outputs", [port.name for port in model.outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Arrays, by position or by name, from a list or a dict of arrays or from one array."""
        if isinstance(inputs, Mapping):
            outputs = self.model.forward(**inputs)
        else:
            outputs = self.model.forward(*inputs if isinstance(inputs, list | tuple) else [inputs])
        return self._outputs(*map(_arrays, outputs))


class Backend(base.Backend):
    """The device "CPU" stands for zyxc's default device."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            load(model)
        except UnsupportedError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> Prepared:
        if not cls.supports_device(device):
            raise BackendError(
                f"the device must be 'CPU', got {device!r}; set ZYXC_BACKEND instead"
            )
        # ONNX's test runner passes its tolerances along.
        options = {name: kwargs[name] for name in _FREEZE_OPTIONS if name in kwargs}
        return Prepared(load(model, **options))

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(filter(None, node.input), inputs, strict=True))
        given, wanted = (
            [onnx.ValueInfoProto(name=name) for name in names if name]
            for names in (inputs, node.output)
        )
        opset = kwargs.get("opset_version", min(NEWEST_OPSET, onnx.defs.onnx_opset_version()))
        model = helper.make_model(
            helper.make_graph([node], node.op_type, given, wanted),
            opset_imports=[helper.make_opsetid(node.domain, opset)],
        )
        return cls.run_model(model, inputs, device, **kwargs)


def _arrays(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_arrays, value))
    return None if value is None else value.numpy()


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
