"""Branches and loops. A condition is read while tracing, and a loop is unrolled."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from zyxc.onnx.graph import Body
from zyxc.onnx.ports import Port
from zyxc.onnx.table import op
from zyxc.onnx.values import Value, as_array, as_tensor, constant
from zyxc.tensor.tensor import Tensor


@op("If", folds=False)
def branch(condition: bool, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    return tuple(then_branch() if condition else else_branch())


@op("Loop", folds=False)
def loop(
    most: int | None = None, condition: bool | None = None, *carried: Any, body: Body
) -> tuple[Any, ...]:
    count, rows = len(carried), []
    # ONNX has a loop with only a trip count ignore the condition that its body gives.
    is_counted = condition is None and most is not None
    for turn in itertools.count() if most is None else range(most):
        if condition is False:
            break
        goes_on, *results = body(np.array(turn, np.int64), np.array(True), *carried)
        condition = is_counted or bool(as_array(goes_on).item())
        carried = tuple(results[:count])
        rows.append(results[count:])
    ports = body.graph.outputs[1 + count :]
    return *carried, *(_stacked([row[at] for row in rows], p) for at, p in enumerate(ports))


@op("Scan", since=9, folds=False)
def scan(
    *inputs: Value,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: list[int] | None = None,
    scan_input_directions: list[int] | None = None,
    scan_output_axes: list[int] | None = None,
    scan_output_directions: list[int] | None = None,
) -> tuple[Any, ...]:
    count = len(inputs) - num_scan_inputs
    carried, rows = list(inputs[:count]), []
    columns = [
        _directed(as_tensor(x).unbind(_at(scan_input_axes, at)), _at(scan_input_directions, at))
        for at, x in enumerate(inputs[count:])
    ]
    for elements in zip(*columns, strict=True):
        results = body(*carried, *elements)
        carried = results[:count]
        rows.append(results[count:])
    for at, port in enumerate(body.graph.outputs[count:]):
        parts = _directed([row[at] for row in rows], _at(scan_output_directions, at))
        carried.append(as_tensor(_stacked(parts, port)).movedim(0, _at(scan_output_axes, at)))
    return tuple(carried)


@op("SequenceMap", folds=False)
def sequence_map(sequence: Any, *others: Any, body: Body) -> tuple[Any, ...]:
    columns = [each if isinstance(each, list) else [each] * len(sequence) for each in others]
    rows = [body(*elements) for elements in zip(sequence, *columns, strict=True)]
    return tuple([row[at] for row in rows] for at in range(len(body.graph.outputs)))


def _at(settings: list[int] | None, position: int) -> int:
    return settings[position] if settings else 0


def _directed(parts: Sequence[Value], is_backward: int) -> Sequence[Value]:
    return parts[::-1] if is_backward else parts


def _stacked(parts: Sequence[Value], port: Port) -> Value:
    """What a loop's turns gave. After none, only the body's declaration tells their form."""
    if not parts:
        sizes = [size if isinstance(size, int) else 0 for size in port.shape or ()]
        return Tensor.zeros(0, *sizes, dtype=port.dtype)
    if all(isinstance(part, np.ndarray) for part in parts):
        return constant(np.array(parts))
    return Tensor.stack(list(map(as_tensor, parts)))
