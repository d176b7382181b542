"""Dividing a fused op into Triton's launches, and finding each one's rows and columns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from zyxc.graph.node import Node, ancestors
from zyxc.graph.ops import ELEMENTWISE, Op
from zyxc.kernel.generator import Unsupported
from zyxc.kernel.ir.computation import (
    Computation,
    Element,
    Output,
    Reduce,
    outermost_reductions,
    walk,
)
from zyxc.kernel.ir.index import Variable, volume
from zyxc.kernel.lower.nesting import Nesting
from zyxc.kernel.lower.simplify_axes import simplify_axes
from zyxc.kernel.triton.softmax import OnlineSoftmax

_MAX_ACCUMULATORS = 2


class Stage(NamedTuple):
    """A launch. Each of its programs has one point of `batch`, and a block of the others."""

    batch: Sequence[Variable]
    rows: Sequence[Variable]
    columns: Sequence[Variable]
    outputs: Sequence[Output]
    reductions: Sequence[Reduce]  # that share a loop
    softmax: OnlineSoftmax | None = None


def stages_of(nesting: Nesting) -> list[Stage | Computation]:
    """In order. A plain computation multiplies no matrices, and is left to the other templates."""
    if any(node.op in (Op.SCAN, Op.SCATTER) for node in nesting.nodes):
        raise Unsupported
    stored = {node: nesting.store(node) for node in _stored(nesting)}
    first, last = list[Stage | Computation](), list[Stage | Computation]()
    for node, place in stored.items():
        position = tuple(axis.index for axis in nesting.axes(node.shape))
        stage = _stage(nesting, Output(place(position), nesting.reduced(node, position)))
        _add(first, stage, range(len(first))[-1:])
    for node, place in zip(nesting.outputs, nesting.targets, strict=True):
        position = tuple(axis.index for axis in nesting.axes(node.shape))
        stage = _stage(nesting, Output(place(position), nesting.value(node, position)))
        _add(last, stage, range(len(last)))
    if not any(isinstance(each, Stage) for each in (*first, *last)):
        raise Unsupported
    return [*first, *last]


def _stored(nesting: Nesting) -> Iterator[Node]:
    """All reductions but the first matmuls, and those that one output's elements each read once."""
    every = set(nesting.reductions)
    behind = {x: every.intersection(ancestors(x.inputs)) for x in nesting.reductions}
    for node in nesting.reductions:
        is_read = any(node in each for each in behind.values())
        if is_read and not behind[node] and node.op is Op.CONTRACT and any(node.attr.free):
            continue
        paths = [
            [each for each in ancestors([output]) if node in ancestors([each]) and each is not node]
            for output in nesting.outputs
            if node in ancestors([output])
        ]
        if is_read or len(paths) > 1 or any(each.op not in ELEMENTWISE for each in paths[0]):
            yield node


def _stage(nesting: Nesting, output: Output) -> Stage | Computation:
    index = output.target.index
    axes = sorted(index.variables, key=lambda axis: -(index.stride(axis) or 0))
    reductions = outermost_reductions([output.value])
    if reductions and len(factors := reductions[0].factors) == 2:
        a, b = sorted(factors, key=lambda factor: not outermost_reductions([factor]))
        rows, columns = ([x for x in axes if x in p.axes - q.axes] for p, q in ((a, b), (b, a)))
        if rows and columns:
            batch = [axis for axis in axes if axis not in (*rows, *columns)]
            return Stage(batch, rows, columns, [output], reductions[:1])
    inner = outermost_reductions([factor for each in reductions for factor in each.factors])
    if not inner and len(reductions) < 2:
        summed = nesting.order[reductions[0]] if reductions else ()
        return simplify_axes(Computation(tuple(axes), summed, (output,)))
    if len(reductions) > 1 or len(factors := inner[0].factors) != 2:
        raise Unsupported
    sides = ([x for x in axes if x in p.axes - q.axes] for p, q in (factors, factors[::-1]))
    if not (rows := max(sides, key=volume)):
        raise Unsupported
    return Stage([axis for axis in axes if axis not in rows], rows, (), [output], reductions)


def _add(stages: list[Stage | Computation], new: Stage | Computation, places: range) -> None:
    for at in places:
        old = stages[at]
        if isinstance(old, Stage) and isinstance(new, Stage) and (both := _joined(old, new)):
            stages[at] = both
            return
    stages.append(new)


def _joined(old: Stage, new: Stage) -> Stage | None:
    """One stage for both, if they compute the same matmul within the same loop."""
    first, second = old.reductions[0], new.reductions[0]
    is_alike = all(set(a) == set(b) for a, b in zip(old[:3], new[:3], strict=True))
    is_alike &= first.reduction_axes == second.reduction_axes
    is_full = old.columns and len(old.reductions) == _MAX_ACCUMULATORS
    if (
        not is_alike
        or is_full
        or set(outermost_reductions(first.factors)).isdisjoint(walk(second.factors))
    ):
        return None
    both = old._replace(outputs=[*old.outputs, *new.outputs], reductions=[*old.reductions, second])
    read = {x.buffer for x in walk([new.outputs[0].value]) if isinstance(x, Element)}
    if not any(target.buffer in read for target, _ in old.outputs):
        return both
    (target, value), *others = old.outputs
    softmax = OnlineSoftmax.of(first, second, target) if value is first and not others else None
    return both._replace(softmax=softmax) if softmax and not old.columns else None
