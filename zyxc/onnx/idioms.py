"""Ops that exporters spell out, put together again where that is more accurate.

Only an idiom's last node is replaced. The others stay, and cost nothing unless they have other
uses, since tensors are lazy. The e-graph's rules see through most spellings on their own; this
one differs from the op in more than rounding.
"""

from collections.abc import Mapping

from zyxc.onnx.graph import Step
from zyxc.onnx.ops.activations import log_softmax_over
from zyxc.onnx.table import Operator


def with_idioms(steps: list[Step]) -> list[Step]:
    producers = {step.outputs[0]: step for step in steps if step.operator and step.outputs}
    return [_log_softmax(step, producers) or step for step in steps]


def _chain(name: str, producers: Mapping[str, Step], *op_types: str) -> list[Step]:
    """The nodes behind a value, by way of their first inputs, if they are of these types."""
    steps = []
    for op_type in op_types:
        step = producers.get(name)
        if step is None or step.op_type != op_type:
            return []
        steps.append(step)
        name = step.inputs[0]
    return steps


def _log_softmax(step: Step, producers: Mapping[str, Step]) -> Step | None:
    """`s - log(sum(exp(s)))`, where `s` is `x - max(x)`."""
    if step.op_type != "Sub" or not step.operator:
        return None
    shifted, logarithm = step.inputs
    if not (chain := _chain(logarithm, producers, "Log", "ReduceSum", "Exp", "Sub")):
        return None
    _, total, _, shift = chain
    attributes = {"keepdims": 1, "noop_with_empty_axes": 0} | total.attributes
    if (
        shift.outputs != [shifted]
        or not _chain(shift.inputs[1], producers, "ReduceMax")
        or not attributes.pop("keepdims")
        or attributes.pop("noop_with_empty_axes")
    ):
        return None
    inputs = [shifted, *total.inputs[1:]]
    return Step("LogSoftmax", step.name, inputs, step.outputs, attributes, _LOG_SOFTMAX)


_LOG_SOFTMAX = Operator(log_softmax_over)
