"""The table of contrib ops. The onnx package has no schemas for them, so signatures stand in.

Besides the rules of `zyxc.onnx.table`: an input whose type includes None is optional, and one of
type None alone is refused. So are inputs past the last parameter, and outputs past those of the
return type. An attribute without a default is required.
"""

import inspect
import itertools
import typing
from collections.abc import Callable
from types import NoneType
from typing import Any, Literal

from zyxc.errors import FormatError
from zyxc.graph.dtypes import DType
from zyxc.onnx.graph import Step
from zyxc.onnx.reading.refusals import Refusals
from zyxc.onnx.reading.schemas import attribute_label, qualified
from zyxc.onnx.table import F, Operator

CONTRIB: dict[str, Operator] = {}


def contrib(name: str, domain: str = "com.microsoft", **fields: Any) -> Callable[[F], F]:
    """Enter a function as the op `name`, with these fields of `Operator`."""

    def enter(function: F) -> F:
        CONTRIB[qualified(domain, name)] = Operator(function, **fields)
        return function

    return enter


def check(step: Step, operator: Operator, refusals: Refusals) -> None:
    """Hold a node to its signature. An attribute that it does not know is refused and dropped."""
    hints = typing.get_type_hints(operator.function)
    parameters = inspect.signature(operator.function).parameters.values()
    inputs = [each.name for each in parameters if each.kind < each.KEYWORD_ONLY]
    for at, (formal, name) in enumerate(itertools.zip_longest(inputs, step.inputs)):
        hint = hints.get(formal, NoneType)
        if name and hint is NoneType:
            refusals.add(f"the input {formal or at} of {step.op_type}")
        elif not name and NoneType not in (hint, *typing.get_args(hint)):
            raise FormatError(f"{step} lacks its input {formal}")
    for at in range(len(typing.get_args(hints["return"])) or 1, len(step.outputs)):
        if step.outputs[at]:
            refusals.add(f"the output {at} of {step.op_type}")
    for each in parameters:
        is_required = each.kind is each.KEYWORD_ONLY and each.default is each.empty
        if is_required and each.name not in (*step.attributes, "output_count"):
            raise FormatError(f"{step} lacks its attribute {each.name}")
    for name, value in list(step.attributes.items()):
        if name not in operator.hints or name in (*inputs, "attributes", "output_count"):
            refusals.add(attribute_label(step, name))
            del step.attributes[name]
        elif not _is_of(value, operator.hints[name]):
            raise FormatError(f"{step} cannot have {value!r} as its attribute {name}")


def _is_of(value: Any, hint: Any) -> bool:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is list:
        return isinstance(value, list) and all(_is_of(item, arguments[0]) for item in value)
    kind = type(arguments[0]) if origin is Literal else int if hint is DType else hint
    return isinstance(value, kind)
