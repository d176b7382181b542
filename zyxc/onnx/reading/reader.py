"""From ONNX's messages to a `Graph`, noting on the way whatever is not supported."""

import dataclasses
import functools
import typing
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, helper
from onnx.defs import OpSchema

from zyxc.errors import FormatError
from zyxc.graph.dtypes import DType
from zyxc.onnx import contrib
from zyxc.onnx.graph import Graph, Step
from zyxc.onnx.idioms import with_idioms
from zyxc.onnx.ops import OPERATORS
from zyxc.onnx.ports import Port, port_of
from zyxc.onnx.reading import files, schemas
from zyxc.onnx.reading.foresight import foresee
from zyxc.onnx.reading.refusals import Refusals
from zyxc.onnx.table import NEWEST_OPSET, Foreseen, Operator
from zyxc.onnx.values import DTYPES, Value, constant, type_name

_DEQUANTIZING = {
    "DequantizeLinear",
    "com.microsoft.DequantizeLinear",
    "com.microsoft.GatherBlockQuantized",
}


def graph_of(model: ModelProto, path: Path | None) -> Graph:
    """The model's graph, if all of it is supported. External data is looked for beside `path`."""
    if not (model.graph.output and model.opset_import):
        raise FormatError("it has no outputs or no opset, so it is cut short or no ONNX model")
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    reader = _Reader(path, schemas.opsets_of(model.opset_import), functions, Refusals())
    try:
        graph = reader.graph(model.graph)
    except UnicodeDecodeError:
        raise FormatError("a name in it is not text, so it is damaged; get it again") from None
    reader.refusals.raise_any()
    if graph.captured:
        raise FormatError(f"it uses {min(graph.captured)!r}, which nothing in it defines")
    return graph


@dataclass(frozen=True)
class _Reader:
    path: Path | None
    opsets: Mapping[str, int]
    functions: Mapping[tuple[str, str, str], FunctionProto]  # that the model defines
    refusals: Refusals
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)  # of the enclosing call
    callers: tuple[tuple[str, str, str], ...] = ()

    def graph(self, graph: GraphProto) -> Graph:
        steps = self._steps(graph.node)
        # Integers narrower than a byte can be held in bytes, if they are only dequantized.
        exact = {info.name for info in graph.output}.union(
            *(step.needs for step in steps if step.op_type not in _DEQUANTIZING)
        )
        constants = {t.name: self._tensor(t, widens=t.name not in exact) for t in graph.initializer}
        constants |= {each.values.name: self._tensor(each) for each in graph.sparse_initializer}
        inputs, outputs = (
            [port_of(info, self.refusals) for info in infos]
            for infos in (graph.input, graph.output)
        )
        declared = [port_of(info, Refusals()) for info in graph.value_info]
        known: dict[str, Foreseen] = {port.name: port for port in (*declared, *outputs)}
        # An initializer that is also an input is only a default.
        foresee(steps, known | constants | {port.name: port for port in inputs}, self.refusals)
        return Graph(inputs, outputs, constants, steps)

    def _steps(self, nodes: Iterable[NodeProto]) -> list[Step]:
        steps, made = list(map(self._step, nodes)), set[str]()
        for step in steps:
            if repeated := made.intersection(step.outputs):
                raise FormatError(f"{step} defines {min(repeated)!r} a second time")
            made.update(filter(None, step.outputs))
        return with_idioms(steps)

    def _tensor(
        self, tensor: onnx.TensorProto | onnx.SparseTensorProto, *, widens: bool = False
    ) -> Value:
        values = tensor if isinstance(tensor, onnx.TensorProto) else tensor.values
        if values.data_type not in DTYPES and not (widens and values.data_type in files.PACKED):
            self.refusals.add(f"the element type {type_name(values.data_type)}")
            return np.empty(0)
        if isinstance(tensor, onnx.TensorProto):
            return constant(files.read_tensor(tensor, self.path))
        return constant(files.read_sparse_tensor(tensor, self.path))

    def _step(self, node: NodeProto) -> Step:
        step = Step(node.op_type, node.name, _trimmed(node.input), _trimmed(node.output))
        given = self._given(node)
        # An op that is refused may hold more that is, in a subgraph or a tensor.
        step.attributes = {name: self._value(attribute) for name, attribute in given.items()}
        if (key := (node.domain, node.op_type, node.overload)) in self.functions:
            step.definition = functools.partial(_fixed, self._local_function(key, given))
        elif operator := self._contrib(node):
            step.op_type, step.operator = schemas.qualified(node.domain, node.op_type), operator
            contrib.check(step, operator, self.refusals)
            self._conform(step, operator)
        elif schema := self._schema(node):
            schemas.check(step, given, schema, self.refusals)
            self._implement(step, given, schema)
        return step

    def _given(self, node: NodeProto) -> dict[str, AttributeProto]:
        """The node's attributes. In a function, one may refer to an attribute of the call."""
        found = (
            (each.name, self.arguments.get(each.ref_attr_name) if each.ref_attr_name else each)
            for each in node.attribute
        )
        return {name: attribute for name, attribute in found if attribute is not None}

    def _value(self, attribute: AttributeProto) -> Any:
        match attribute.type:
            case AttributeProto.GRAPH:
                return self.graph(attribute.g)
            case AttributeProto.TENSOR:
                return self._tensor(attribute.t)
            case AttributeProto.SPARSE_TENSOR:
                return self._tensor(attribute.sparse_tensor)
            case AttributeProto.STRING:
                return attribute.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in attribute.strings]
            case AttributeProto.TYPE_PROTO:  # No op needs it, and it would keep the file in memory.
                return None
        return helper.get_attribute_value(attribute)

    def _contrib(self, node: NodeProto) -> Operator | None:
        """ONNX Runtime's op of this name, unless ONNX has one in this opset."""
        domain = schemas.canonical(node.domain)
        if schemas.find(node.op_type, self.opsets.get(domain, 0), domain):
            return None
        return contrib.CONTRIB.get(schemas.qualified(domain, node.op_type))

    def _schema(self, node: NodeProto) -> OpSchema | None:
        domain = schemas.canonical(node.domain)
        opset, newest = self.opsets.get(domain, 0), onnx.defs.onnx_opset_version()
        if not domain and opset > newest:
            self.refusals.add(f"opset {opset}, as the installed onnx knows only those to {newest}")
        schema = schemas.find(node.op_type, opset, domain)
        if schema is None:
            unknown = f"{domain}.{node.op_type}" if domain else f"{node.op_type} in opset {opset}"
            self.refusals.add(f"the op {unknown}")
        return schema

    def _implement(self, step: Step, given: dict[str, AttributeProto], schema: OpSchema) -> None:
        opset = self.opsets[schema.domain]
        step.operator = operator_for(schema)
        if step.operator:
            self._conform(step, step.operator)
        if schemas.is_defined_by_types(schema):
            # What is kept refers to no part of the file, which can then be freed.
            reader = dataclasses.replace(self, functions={}, arguments={})
            copies = [schemas.renamed(name, attribute) for name, attribute in given.items()]
            step.definition = functools.partial(reader._for_types, step, copies, schema, opset)
        elif not step.operator:
            self._expand(step, given, schema, opset)

    def _expand(
        self, step: Step, given: dict[str, AttributeProto], schema: OpSchema, opset: int
    ) -> None:
        if function := schemas.definition(schema, opset):
            graph = self._function(function, schemas.defaults(schema) | given)
            step.definition = functools.partial(_fixed, graph)
        elif not schema.domain and schema.name in OPERATORS:
            self.refusals.add(f"the op {schema.name} as it is in opset {opset}")
        else:
            self.refusals.add(f"the op {schemas.qualified(schema.domain, schema.name)}")

    def _conform(self, step: Step, operator: Operator) -> None:
        """Hold the attributes to the operator's signature."""
        for name, value in step.attributes.items():
            hint = operator.hints.get(name)
            if hint is None:
                self.refusals.add(schemas.attribute_label(step, name))
            elif hint is DType:
                step.attributes[name] = DTYPES.get(value)
                if value and value not in DTYPES:
                    self.refusals.add(f"{step.op_type} with {name}={type_name(value)}")
            elif choices := _choices(hint):
                for item in value if isinstance(value, list) else [value]:
                    if item not in choices:
                        self.refusals.add(f"{step.op_type} with {name}={item!r}")
        if "output_count" in operator.hints:
            step.attributes["output_count"] = len(step.outputs)

    def _local_function(self, key: tuple[str, str, str], given: dict[str, AttributeProto]) -> Graph:
        function = self.functions[key]
        if key in self.callers:
            raise FormatError(f"its function {function.name} calls itself")
        defaults = {each.name: each for each in function.attribute_proto}
        reader = dataclasses.replace(self, callers=(*self.callers, key))
        graph = reader._function(function, defaults | given)
        if graph.captured:
            raise FormatError(f"its function {function.name} lacks {min(graph.captured)!r}")
        return graph

    def _function(self, function: FunctionProto, arguments: dict[str, AttributeProto]) -> Graph:
        opsets = {**self.opsets, **schemas.opsets_of(function.opset_import)}
        reader = dataclasses.replace(self, opsets=opsets, arguments=arguments)
        steps = reader._steps(function.node)
        foresee(steps, {}, self.refusals)
        # A definition leaves out the optional outputs that its node does not ask for.
        made = {*function.input, *(name for step in steps for name in step.outputs)}
        absent: dict[str, Any] = {name: None for name in function.output if name not in made}
        inputs, outputs = (list(map(Port, names)) for names in (function.input, function.output))
        return Graph(inputs, outputs, absent, steps)

    def _for_types(
        self,
        step: Step,
        attributes: list[AttributeProto],
        schema: OpSchema,
        opset: int,
        inputs: Sequence[Any],
    ) -> Graph:
        """The definition of an op that ONNX writes anew for each node and its inputs' types."""
        function = schemas.definition_for(step, attributes, schema, opset, inputs)
        reader = dataclasses.replace(self, refusals=Refusals())
        given = {attribute.name: attribute for attribute in attributes}
        graph = reader._function(function, schemas.defaults(schema) | given)
        reader.refusals.raise_any()
        return graph


def operator_for(schema: OpSchema) -> Operator | None:
    """The table's entry for this version of an op."""
    if schema.domain or schema.since_version > NEWEST_OPSET:
        return None
    for entry in reversed(OPERATORS.get(schema.name, [])):
        first = schemas.find(schema.name, entry.since, "")
        if first is None or first.since_version <= schema.since_version:
            return entry
    return None


def _choices(hint: Any) -> tuple[Any, ...]:
    if typing.get_origin(hint) is list:
        (hint,) = typing.get_args(hint)
    return typing.get_args(hint) if typing.get_origin(hint) is Literal else ()


def _fixed(graph: Graph, inputs: Sequence[Any]) -> Graph:
    return graph


def _trimmed(names: Iterable[str]) -> list[str]:
    names = list(names)
    while names and not names[-1]:
        names.pop()
    return names
