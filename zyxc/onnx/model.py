"""An ONNX model as a module."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from onnx import ModelProto

from zyxc.errors import DTypeError, FormatError
from zyxc.nn.module import Module
from zyxc.nn.state import Parameter
from zyxc.onnx.graph import Graph
from zyxc.onnx.plans import Plans
from zyxc.onnx.ports import Port, conformed
from zyxc.onnx.reading.files import read_model
from zyxc.onnx.reading.reader import graph_of
from zyxc.onnx.reading.refusals import UnsupportedError
from zyxc.onnx.speculation import DIFFERENTIABLE, allowing, speculate
from zyxc.onnx.values import as_output, dtype_of
from zyxc.tensor.tensor import Tensor
from zyxc.tensor.tracing.recording import thread

# Float inputs that are measured, not learned: running statistics, and scales of quantization.
_MEASURED = {
    "BatchNormalization": (3, 4),
    "DequantizeLinear": (1,),
    "QuantizeLinear": (1,),
    "QLinearConv": (1, 4, 6),
    "QLinearMatMul": (1, 4, 6),
    "RotaryEmbedding": (1, 2),
    "com.microsoft.DequantizeLinear": (1,),
    "com.microsoft.DynamicQuantizeMatMul": (2,),
    "com.microsoft.GatherBlockQuantized": (2,),
    "com.microsoft.GroupQueryAttention": (7, 8),
    "com.microsoft.MatMulBnb4": (2,),
    "com.microsoft.MatMulIntegerToFloat": (2, 3),
    "com.microsoft.MatMulNBits": (2, 3),
    "com.microsoft.QAttention": (3, 4),
    "com.microsoft.QEmbedLayerNormalization": (8, 9, 10, 11, 12),
    "com.microsoft.QuantizeLinear": (1,),
    "com.microsoft.RotaryEmbedding": (2, 3),
}
# Exporters put these between an initializer and its use, to share it or to store it narrower.
_PASSING_ON = ("Identity", "Cast")


def load(
    source: str | os.PathLike[str] | ModelProto,
    *,
    device: str | None = None,
    tune: float | None = None,
    disable: Iterable[str] = (),
    precision: str | None = None,
    math: str | None = None,
    memory: int | None = None,
    dynamic: bool = True,
) -> Model:
    """The model in an ONNX file or message. The options are those of `jit`.

    >>> import onnx.parser
    >>> text = '''<ir_version: 10, opset_import: ["": 21]>
    ... square (float[n] x) => (float[n] y) { y = Mul(x, x) }'''
    >>> load(onnx.parser.parse_model(text), tune=0)(x=[1.0, 2.0, 3.0])[0].tolist()
    [1.0, 4.0, 9.0]
    """
    names = [disable] if isinstance(disable, str) else list(disable)  # Every plan reads them.
    graph = _graph_in(source)
    options = {"tune": tune, "disable": names, "precision": precision, "math": math}
    return Model(graph, Plans(graph, dynamic, device=device, memory=memory, **options))


def _graph_in(source: str | os.PathLike[str] | ModelProto) -> Graph:
    if isinstance(source, ModelProto):
        return graph_of(source, None)
    path = Path(source)
    try:
        return graph_of(read_model(path), path)
    except (FormatError, UnsupportedError) as error:
        raise type(error)(f"{path}: {error}") from None


class Model(Module):
    """What `load` returns. Call it with its inputs, by name or in order, for a list of outputs.

    Its parameters and buffers are the file's initializers, under the same names.
    """

    def __init__(self, graph: Graph, plans: Plans) -> None:
        self._graph, self._plans = graph, plans
        self.inputs: list[Port] = [p for p in graph.inputs if p.name not in graph.constants]
        self.outputs: list[Port] = graph.outputs
        structural, measured = _not_learned(graph)
        self._weights: dict[str, Tensor] = {}
        for name, value in list(graph.constants.items()):
            is_array_of_floats = dtype_of(value).is_float and value.ndim > 0
            if isinstance(value, Tensor) or (is_array_of_floats and name not in structural):
                self._weights[name] = Parameter(graph.constants.pop(name))
        self._buffers = dict.fromkeys(self._weights.keys() & (structural | measured), True)

    def __copy__(self) -> Model:
        """It has plans of its own, since it may be given other weights."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _plans=copy.deepcopy(self._plans))
        return twin

    def _attributes(self) -> Iterable[tuple[str, Any]]:
        return self._weights.items()

    def extra_repr(self) -> str:
        inputs, outputs = (
            ", ".join(f"{port.name}: {port}" for port in ports)
            for ports in (self.inputs, self.outputs)
        )
        return f"{inputs} -> {outputs}"

    def forward(self, /, *ordered: Any, **named: Any) -> list[Any]:
        given = self._named(ordered, named)
        sizes: dict[str, tuple[int, str]] = {}
        feeds = {
            port.name: conformed(port, given[port.name], sizes)
            for port in self._graph.inputs
            if port.name in given
        }
        if not thread.open:
            return self._plans.run(self._weights, feeds)
        with allowing(*DIFFERENTIABLE):
            outputs = speculate(lambda: self._graph.run(self._weights | feeds, {}))
        return list(map(as_output, outputs))

    def explain(self) -> str:
        """The plans that the last call outside a tape ran, and which of their sizes vary."""
        return self._plans.explain()

    def _named(self, ordered: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
        """The inputs by name. One that has an initializer, or is optional, may be left out."""
        leading = {port.name: value for port, value in zip(self.inputs, ordered, strict=False)}
        given = {port.name: None for port in self.inputs if port.is_optional} | leading | named
        known = {port.name for port in self._graph.inputs}
        faults = [f"{name!r} is no input" for name in named if name not in known]
        faults += (f"{name!r} is given twice" for name in named if name in leading)
        faults += (f"{port.name!r} is missing" for port in self.inputs if port.name not in given)
        if len(ordered) > len(self.inputs):
            faults.append(f"{len(ordered)} inputs are too many")
        if faults:
            wanted = ", ".join(f"{port.name} ({port})" for port in self.inputs) or "no input"
            raise DTypeError(f"{', '.join(faults)}; the model takes {wanted}")
        return given


def _not_learned(graph: Graph) -> tuple[set[str], set[str]]:
    """The values that decide a shape, as Resize's scales do, and those that are measured."""
    structural, measured = set[str](), set[str]()
    for step in reversed(list(graph.all_steps())):
        for position, name in enumerate(step.inputs):
            if step.operator and step.operator.reads(position):
                structural.add(name)
            if position in _MEASURED.get(step.op_type, ()):
                measured.add(name)
        for names in (structural, measured):
            if step.op_type in _PASSING_ON and names.intersection(step.outputs):
                names.update(step.inputs)
    return structural, measured
