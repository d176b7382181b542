"""Finding at load the refusals that depend on a node's inputs, as far as the file tells them."""

from collections.abc import Iterable, Mapping

from zyxc.errors import FormatError
from zyxc.onnx.graph import Step
from zyxc.onnx.ports import Port
from zyxc.onnx.reading.refusals import Refusals, UnsupportedError
from zyxc.onnx.table import Foreseen


def foresee(steps: Iterable[Step], known: Mapping[str, Foreseen], refusals: Refusals) -> None:
    """`known` has the graph's constants, and its declarations of other values."""
    known = dict(known)
    for step in steps:
        inputs = [known.get(name, Port(name)) if name else None for name in step.inputs]
        if step.operator is None:
            if all(map(_has_static_type, inputs)) and _lacks_definition(step, inputs):
                settings = ", ".join(f"{name}={value!r}" for name, value in step.attributes.items())
                refusals.add(f"{step.op_type} with {settings or 'inputs of these types'}")
        elif step.operator.objection and (mix := step.operator.objection(step.attributes, inputs)):
            refusals.add(f"{step.op_type} with {mix}")
        elif step.op_type == "Constant" and "value" in step.attributes:
            known |= dict.fromkeys(step.outputs, step.attributes["value"])


def _has_static_type(value: Foreseen) -> bool:
    if not isinstance(value, Port):
        return True
    is_tensor = value.dtype is not None and not (value.is_sequence or value.is_optional)
    return is_tensor and value.shape is not None and all(isinstance(n, int) for n in value.shape)


def _lacks_definition(step: Step, inputs: list[Foreseen]) -> bool:
    try:
        if step.definition:
            step.definition(inputs)
    except UnsupportedError:
        return True
    except FormatError:  # The fault may be a stale declaration's, so a call decides.
        pass
    return False
