"""Branches and loops. Each stays one if it can, and is otherwise decided or unrolled."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from zyxc.errors import TapeError
from zyxc.graph.sizes.symbols import is_zero
from zyxc.onnx.graph import Body
from zyxc.onnx.ports import Port
from zyxc.onnx.speculation import attempt
from zyxc.onnx.table import op
from zyxc.onnx.values import Value, as_output, as_tensor, constant, entries_of
from zyxc.tensor.tensor import Tensor
from zyxc.tensor.transforms.control import cond, scan, while_loop


@op("If", folds=False)
def branch(condition: Value, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    branches = (lambda: as_output(then_branch()), lambda: as_output(else_branch()))
    if isinstance(condition, Tensor) and (results := attempt(cond, condition, *branches)):
        return tuple(results)
    return tuple(then_branch() if _item(condition) else else_branch())


@op("Loop", folds=False)
def loop(
    most: Value | None = None, condition: Value | None = None, *carried: Any, body: Body
) -> tuple[Any, ...]:
    repeated = _Loop(body, list(carried), is_counted=condition is None and most is not None)
    condition = np.array(True) if condition is None else condition
    is_known = not isinstance(most, Tensor) and not isinstance(condition, Tensor)
    if not is_known and (results := repeated.as_while_loop(most, condition)):
        return results
    count = 0 if not _item(condition) else None if most is None else max(0, _item(most))
    if count is not None and is_zero(count):
        return repeated.unrolled(count)
    return (
        (count and repeated.as_scan(count))
        or (is_known and repeated.as_while_loop(most, condition))
        or repeated.unrolled(count)
    )


class _Loop(NamedTuple):
    """Three ways to run a Loop. The first two give None for one that they do not fit."""

    body: Body
    firsts: list[Any]
    is_counted: bool  # ONNX has a loop with only a trip count ignore its body's condition.

    @property
    def scan_outputs(self) -> list[Port]:
        return self.body.graph.outputs[1 + len(self.firsts) :]

    def step(self, turn: Value, carried: list[Any]) -> tuple[Value, list[Any], list[Value]]:
        """Whether the loop goes on, what it carries, and a row of each scan output."""
        goes_on, *results = self.body(turn, np.array(True), *carried)
        count = len(carried)
        return np.array(True) if self.is_counted else goes_on, results[:count], results[count:]

    def as_scan(self, count: int) -> tuple[Any, ...] | None:
        def step(carry: list[Any], _: None) -> Any:
            goes_on, carried, row = self.step(carry[0], carry[1:])
            if isinstance(goes_on, Tensor) or not _item(goes_on):
                raise TapeError("the loop may end early")
            return as_output([carry[0] + 1, *carried]), as_output(row)

        results = attempt(scan, step, as_output([np.array(0, np.int64), *self.firsts]), None, count)
        return results and (*results[0][1:], *results[1])

    def as_while_loop(self, most: Value | None, condition: Value) -> tuple[Any, ...] | None:
        def state(turn: Tensor, goes_on: Value, carried: list[Any]) -> Any:
            goes_on = as_tensor(goes_on).reshape(())
            if most is not None:
                goes_on = goes_on & (turn < as_tensor(most).reshape(()))
            return as_output([goes_on, turn, *carried])

        def step(before: list[Any]) -> Any:
            goes_on, carried, _ = self.step(before[1], before[2:])
            return state(before[1] + 1, goes_on, carried)

        if self.scan_outputs:  # Their shapes depend on when it ends.
            return None
        first = state(as_tensor(np.array(0, np.int64)), condition, self.firsts)
        last = attempt(while_loop, lambda now: now[0], step, first)
        return last and tuple(last[2:])

    def unrolled(self, count: int | None) -> tuple[Any, ...]:
        carried, rows = self.firsts, []
        for turn in itertools.count() if count is None else range(count):
            goes_on, carried, row = self.step(np.array(turn, np.int64), carried)
            rows.append(row)
            if not _item(goes_on):
                break
        return *carried, *_stacks(rows, self.scan_outputs)


@op("Scan", since=9, folds=False)
def sweep(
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
    xs = [
        _directed(as_tensor(x).movedim(_at(scan_input_axes, at), 0), _at(scan_input_directions, at))
        for at, x in enumerate(inputs[count:])
    ]

    def step(carried: list[Any], elements: list[Tensor]) -> Any:
        results = as_output(body(*carried, *elements))
        return results[:count], results[count:]

    if results := attempt(scan, step, as_output(carried), xs):
        carried, stacks = results
    else:
        for elements in zip(*(x.unbind() for x in xs), strict=True):
            results = body(*carried, *elements)
            carried = results[:count]
            rows.append(results[count:])
        stacks = _stacks(rows, body.graph.outputs[count:])
    for at, stack in enumerate(stacks):
        directed = _directed(as_tensor(stack), _at(scan_output_directions, at))
        carried.append(directed.movedim(0, _at(scan_output_axes, at)))
    return tuple(carried)


@op("SequenceMap", folds=False)
def sequence_map(sequence: Any, *others: Any, body: Body) -> tuple[Any, ...]:
    columns = [each if isinstance(each, list) else [each] * len(sequence) for each in others]
    rows = [body(*elements) for elements in zip(sequence, *columns, strict=True)]
    return tuple([row[at] for row in rows] for at in range(len(body.graph.outputs)))


def _at(settings: list[int] | None, position: int) -> int:
    return settings[position] if settings else 0


def _item(value: Value) -> Any:
    (only,) = entries_of(value)
    return only


def _directed(x: Tensor, is_backward: int) -> Tensor:
    return x.flip(0) if is_backward else x


def _stacks(rows: list[list[Value]], ports: list[Port]) -> list[Value]:
    return [_stacked([row[at] for row in rows], port) for at, port in enumerate(ports)]


def _stacked(parts: Sequence[Value], port: Port) -> Value:
    """What a loop's turns gave. After none, only the body's declaration tells their type."""
    if not parts:
        sizes = [size if isinstance(size, int) else 0 for size in port.shape or ()]
        return Tensor.zeros(0, *sizes, dtype=port.dtype)
    if all(isinstance(part, np.ndarray) for part in parts):
        return constant(np.array(parts))
    return Tensor.stack(list(map(as_tensor, parts)))
