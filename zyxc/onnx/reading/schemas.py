"""What the onnx package says about an op: its inputs, its attributes and its definition."""

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, OperatorSetIdProto, TypeProto, helper
from onnx.defs import OpSchema
from onnx.shape_inference import InferenceError

from zyxc.errors import FormatError
from zyxc.onnx.graph import Step
from zyxc.onnx.reading.refusals import Refusals, UnsupportedError
from zyxc.onnx.values import dtype_of

# Opset 11 wants empty tensors for these.
_OFTEN_LEFT_OUT = {("Resize", "roi"), ("Resize", "scales")}


def canonical(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def qualified(domain: str, op_type: str) -> str:
    return f"{domain}.{op_type}" if canonical(domain) else op_type


def opsets_of(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {canonical(each.domain): each.version for each in imports}


@functools.cache
def find(op_type: str, opset: int, domain: str) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def attribute_label(step: Step, name: str) -> str:
    return f"the attribute {name} of {step.op_type}"


def check(
    step: Step, given: Mapping[str, AttributeProto], schema: OpSchema, refusals: Refusals
) -> None:
    """Hold a node to its schema. An attribute that it does not know is refused and dropped."""
    if not schema.min_input <= len(step.inputs) <= schema.max_input:
        raise FormatError(f"{step} cannot have {len(step.inputs)} inputs")
    if len(step.outputs) > schema.max_output:
        raise FormatError(f"{step} cannot have {len(step.outputs)} outputs")
    for name, formal in zip(step.inputs, schema.inputs, strict=False):
        is_required = formal.option == OpSchema.FormalParameterOption.Single
        if not name and is_required and (step.op_type, formal.name) not in _OFTEN_LEFT_OUT:
            raise FormatError(f"{step} lacks its input {formal.name}")
    declared: dict[str, Any] = schema.attributes
    for name, attribute in declared.items():
        if attribute.required and name not in given:
            raise FormatError(f"{step} lacks its attribute {name}")
        if name in given and given[name].type != int(attribute.type):
            raise FormatError(f"{step} needs {attribute.type.name} as its attribute {name}")
    for name in sorted(given.keys() - declared.keys()):
        refusals.add(attribute_label(step, name))
        del step.attributes[name]


def defaults(schema: OpSchema) -> dict[str, AttributeProto]:
    values = {name: attribute.default_value for name, attribute in schema.attributes.items()}
    return {name: value for name, value in values.items() if value.type}


def renamed(name: str, attribute: AttributeProto) -> AttributeProto:
    copy = AttributeProto()
    copy.CopyFrom(attribute)
    copy.name = name
    return copy


def definition(schema: Any, opset: int) -> FunctionProto | None:
    """The op in terms of others, if ONNX has one such function for every use of it."""
    if not schema.function_opset_versions:
        return None
    version = _nearest(schema.function_opset_versions, opset)
    return FunctionProto.FromString(schema.get_function_with_opset_version(version))


def is_defined_by_types(schema: Any) -> bool:
    return bool(schema.context_dependent_function_opset_versions)


def definition_for(
    step: Step, attributes: list[AttributeProto], schema: Any, opset: int, inputs: Sequence[Any]
) -> FunctionProto:
    names = ["" if value is None else name for name, value in zip(step.inputs, inputs, strict=True)]
    node = helper.make_node(step.op_type, names, step.outputs, domain=schema.domain)
    node.attribute.extend(attributes)
    types = [_type_of(value).SerializeToString() for value in inputs]
    version = _nearest(schema.context_dependent_function_opset_versions, opset)
    define = schema.get_context_dependent_function_with_opset_version
    try:
        function = FunctionProto.FromString(define(version, node.SerializeToString(), types))
    except InferenceError as error:
        raise FormatError(f"ONNX finds it invalid: {error}") from None
    if not function.output:
        raise UnsupportedError(f"ONNX has no definition for it with {step.attributes}")
    return function


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _type_of(value: Any) -> TypeProto:
    if value is None:
        return TypeProto()
    element = helper.np_dtype_to_tensor_dtype(dtype_of(value).numpy)
    return helper.make_tensor_type_proto(element, list(map(operator.index, value.shape)))
