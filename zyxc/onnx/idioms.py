"""Ops that exporters spell out, put together again where that is faster or more accurate.

Only an idiom's last node is replaced. The others stay, and cost nothing unless they have other
uses, since tensors are lazy. The e-graph's rules see through most spellings on their own; these
two differ from the op in more than rounding.
"""

from collections.abc import Mapping

import numpy as np

from zyxc.graph.dtypes import DType
from zyxc.onnx.graph import Step
from zyxc.onnx.ops.activations import log_softmax_over
from zyxc.onnx.table import Operator
from zyxc.onnx.values import Value
from zyxc.tensor.tensor import Tensor


def with_idioms(steps: list[Step]) -> list[Step]:
    producers = {step.outputs[0]: step for step in steps if step.operator and step.outputs}
    return [_log_softmax(step, producers) or _attention(step, producers) or step for step in steps]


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


def _attention(step: Step, producers: Mapping[str, Step]) -> Step | None:
    """PyTorch's spelling: queries and keys each scaled, and weights that are NaN replaced."""
    if step.op_type != "MatMul" or not step.operator:
        return None
    weights, filler = step.inputs[0], ""
    if guards := _chain(weights, producers, "Where", "IsNaN"):
        _, filler, weights = guards[0].inputs
        if guards[1].inputs != [weights]:
            return None
    masked = _chain(weights, producers, "Softmax", "Add", "MatMul")
    if not (chain := masked or _chain(weights, producers, "Softmax", "MatMul")):
        return None
    scalings = [each for name in chain[-1].inputs for each in _chain(name, producers, "Mul")]
    if len(scalings) < 2 or chain[0].attributes.get("axis") != -1:
        return None
    mask = masked[1].inputs[1] if masked else ""
    inputs = [*step.inputs, *scalings[0].inputs, *scalings[1].inputs, mask, filler]
    return Step("MatMul", step.name, inputs, step.outputs, operator=_ATTEND)


def _attend(
    weights: Tensor,
    value: Tensor,
    query: Tensor,
    query_scale: Value,
    transposed_key: Tensor,
    key_scale: Value,
    mask: Tensor | None,
    filler: Value | None,
) -> Tensor:
    """`weights @ value`, spelled as the tiled kernel's pattern is if the scales are plain."""
    is_plain = (
        query.dtype is DType.F32
        and min(query.ndim, transposed_key.ndim, value.ndim) >= 2
        and all(_is_within(scale, 2**-8, 1) for scale in (query_scale, key_scale))
        and (filler is None or _is_within(filler, 0, 0))
    )
    if not is_plain:
        return weights @ value
    key = transposed_key.mT
    scores = query @ key.mT * float(query_scale.item() * key_scale.item())
    mixed = (scores if mask is None else scores + mask).softmax(-1) @ value
    if filler is None:
        return mixed
    # A softmax is NaN throughout a row or nowhere in it, so the row's result can be replaced.
    return Tensor.where(mixed.isnan(), (value * 0).sum(-2, keepdim=True), mixed)


def _is_within(value: Value, low: float, high: float) -> bool:
    """Whether it is one known number, in this range."""
    is_number = isinstance(value, np.ndarray) and value.shape in ((), (1,))
    return is_number and low <= value.item() <= high


_LOG_SOFTMAX, _ATTEND = Operator(log_softmax_over), Operator(_attend)
