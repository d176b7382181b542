"""From a fused piece of the graph to the computations that a template schedules."""

from __future__ import annotations

import collections
import functools
import hashlib
import math
import sys
from dataclasses import dataclass, replace

from zyxc.graph import build
from zyxc.graph.dtypes import DType
from zyxc.graph.node import Node
from zyxc.graph.ops import ELEMENTWISE, VIEWS, Op
from zyxc.graph.program import Program
from zyxc.kernel.axes import simplify_axes
from zyxc.kernel.computation import (
    Apply,
    Computation,
    Counter,
    Element,
    Expression,
    Fold,
    Guarded,
    Literal,
    Lookup,
    Output,
    walk,
)
from zyxc.kernel.frame import Frame, Layout, Position, moved, offset_in, through_view
from zyxc.kernel.index import Index
from zyxc.kernel.loops import Buffer, Space


@dataclass(frozen=True)
class Piece:
    """The work of one kernel. Its first output is the root, whose elements the loops visit."""

    program: Program
    layouts: tuple[Layout, ...]  # of the inputs, then of the outputs

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(f"{self.program}\n{self.layouts}".encode()).hexdigest()


def without_offsets(piece: Piece, multiple: int = 1) -> tuple[Piece, list[int]]:
    """The piece with its inputs sliced from zero, and the bytes to skip in each to make up for it.

    So the steps of an unrolled loop, which read ever later slices, all share one kernel. An
    input stays as it is if its bytes are no `multiple` of what the device can skip.
    """
    steps, offsets = list(piece.program.instructions), [0] * piece.program.input_count
    for slot, (at, stride) in _only_slices(piece).items():
        skipped = steps[at].attr.start * stride * steps[at].dtype.itemsize
        if skipped % multiple == 0:
            offsets[slot] = skipped
            steps[at] = steps[at]._replace(attr=steps[at].attr._replace(start=0))
    return replace(piece, program=replace(piece.program, instructions=tuple(steps))), offsets


def _only_slices(piece: Piece) -> dict[int, tuple[int, int]]:
    """For inputs that only one forward slice reads: that instruction, and its axis's stride."""
    steps, count = piece.program.instructions, piece.program.input_count
    uses = collections.Counter(slot for step in steps for slot in step.operands if slot < count)
    found = {}
    for at, step in enumerate(steps):
        if step.op is Op.SLICE and step.attr.step > 0 and uses[slot := step.operands[0]] == 1:
            layout, shape = piece.layouts[slot], steps[slot].shape
            inner_axes = layout[layout.index(step.attr.axis) + 1 :]
            found[slot] = at, math.prod(shape[axis] for axis in inner_axes)
    return found


@dataclass(frozen=True)
class Lowered:
    arguments: tuple[Buffer, ...]
    computations: tuple[Computation, ...]  # to run one after the other

    def may_overwrite(self, input_slot: int, output_slot: int) -> bool:
        """Whether an output can share an input's memory: each element is read just as it goes."""
        source, target = self.arguments[input_slot], self.arguments[output_slot]
        if source.size != target.size:  # A device may have to declare the two as one array.
            return False
        first, *later = self.computations
        written = next(out.target for out in first.outputs if out.target.buffer is target)
        # A template may read a fold's operands at any time, or more than once.
        unsafe = [*walk(first.folds), *(access for c in later for access in c.accesses)]
        return all(
            access.index == written.index for access in first.accesses if access.buffer is source
        ) and not any(isinstance(access, Element) and access.buffer is source for access in unsafe)

    def starts_with_copy(self, input_slot: int, output_slot: int) -> bool:
        """Whether the first of several computations only copies that input to that output."""
        first, *later = self.computations
        if not later or len(first.outputs) > 1:
            return False
        target, value = first.outputs[0].target, first.outputs[0].value
        return (
            isinstance(value, Element)
            and value.buffer is self.arguments[input_slot]
            and target.buffer is self.arguments[output_slot]
            and value.index == target.index
        )


def lower(
    piece: Piece, running_sums: DType = DType.F64, most_arguments: int = sys.maxsize
) -> Lowered:
    """A running sum cannot be blocked, so floats are added up as `running_sums` at the least.

    A concatenation with more than `most_arguments` is written a few parts at a time.
    """
    nodes = piece.program.nodes()
    inputs, outputs = nodes[: piece.program.input_count], [nodes[i] for i in piece.program.outputs]
    sizes = [node.size for node in inputs]
    for slot, (at, stride) in _only_slices(piece).items():
        # The argument may start part of the way in, so nothing past the slice is there to read.
        axis, start, step = nodes[at].attr
        last = start + (nodes[at].shape[axis] - 1) * step
        sizes[slot] -= (inputs[slot].shape[axis] - 1 - last) * stride
    steady, written = piece.program.steady, {node.size for node in outputs}
    arguments = [
        Buffer(f"in{slot}", node.dtype, size, Space.INPUT, slot in steady, size in written)
        for slot, (node, size) in enumerate(zip(inputs, sizes, strict=True))
    ]
    arguments += [Buffer(f"out{at}", n.dtype, n.size, Space.OUTPUT) for at, n in enumerate(outputs)]
    places = list(zip(arguments, piece.layouts, strict=True))
    sources = dict(zip(inputs, places, strict=False))
    root, targets = outputs[0], places[len(inputs) :]
    layout = piece.layouts[len(inputs)]
    if root.op is Op.SCATTER:
        base = _Lowering(sources, root, layout).outputs([root.inputs[0]], targets)
        computations = [base, _Lowering(sources, root.inputs[1], layout).scatter(root, *targets)]
    elif root.op is Op.SCAN:
        computations = [_Lowering(sources, root, layout).scan(root, targets[0], running_sums)]
    elif root.op is Op.CONCAT and len(arguments) > most_arguments:
        computations, start = [], 0
        for at in range(0, len(root.inputs), most_arguments - 1):
            run = build.concat(root.inputs[at : at + most_arguments - 1], root.attr)
            lowering = _Lowering(sources, run, layout)
            computations.append(lowering.part(run, root, targets[0], start))
            start += run.shape[root.attr]
    else:
        computations = [_Lowering(sources, root, layout).outputs(outputs, targets)]
    return Lowered(tuple(arguments), tuple(map(simplify_axes, computations)))


_Place = tuple[Buffer, Layout]


class _Lowering:
    def __init__(self, sources: dict[Node, _Place], root: Node, layout: Layout) -> None:
        self._sources = sources
        self._frame = Frame(root, layout)
        self._known: dict[tuple[Node, Position], Expression] = {}
        self._read_at: dict[Node, Position] = {}

    def outputs(self, nodes: list[Node], targets: list[_Place]) -> Computation:
        frame = self._frame
        outputs = []
        for node, place in zip(nodes, targets, strict=True):
            # An output that no earlier one reads is a sibling of the root, and has its shape.
            position = self._read_at.get(node, frame.root)
            outputs.append(Output(_element(place, node, position), self._value(node, position)))
        return Computation(tuple(frame.kept), tuple(frame.reduced), tuple(outputs))

    def part(self, node: Node, whole: Node, place: _Place, start: int) -> Computation:
        """Writes `node` into the concatenation `whole`, from `start` along its axis."""
        at, axis = self._frame.root, whole.attr
        target = _element(place, whole, moved(at, axis, at[axis] + start))
        return Computation(tuple(self._frame.kept), (), (Output(target, self._value(node, at)),))

    def scatter(self, node: Node, place: _Place) -> Computation:
        (_, indices, updates), (combine, axis), at = node.inputs, node.attr, self._frame.root
        target = _element(place, node, moved(at, axis, self._lookup(indices, at, node.shape[axis])))
        value = self._value(updates, at)
        if combine:
            value = _apply(combine, node.dtype, target, value)
        return self._ordered(at[axis], Output(target, value))

    def scan(self, node: Node, place: _Place, sums: DType) -> Computation:
        (combine, axis), at = node.attr, self._frame.root
        wide = node.dtype.accumulator
        wide = sums if wide is DType.F32 and combine is Op.ADD else wide
        operand = _cast(self._value(node.inputs[0], at), wide)
        running = Fold(wide, combine, (operand,), frozenset(at[axis].variables), is_running=True)
        return self._ordered(
            at[axis], Output(_element(place, node, at), _cast(running, node.dtype))
        )

    def _ordered(self, along: Index, output: Output) -> Computation:
        kept = tuple(axis for axis in self._frame.kept if axis not in along.variables)
        return Computation(kept, tuple(along.variables), (output,), is_ordered=True)

    def _lookup(self, indices: Node, position: Position, size: int) -> Index:
        return Lookup("at", size, self._value(indices, position)).index

    def _value(self, node: Node, position: Position) -> Expression:
        if (node, position) not in self._known:
            self._read_at[node] = position
            self._known[node, position] = self._compute(node, position)
        return self._known[node, position]

    def _compute(self, node: Node, position: Position) -> Expression:
        op, dtype = node.op, node.dtype
        if op is Op.INPUT:
            return _element(self._sources[node], node, position)
        if op is Op.CONSTANT:
            return Literal(dtype, node.attr)
        if op is Op.IOTA:
            counter = DType.I32 if node.shape[node.attr] < 2**31 else DType.I64
            return _cast(Counter(counter, position[node.attr]), dtype)
        if op in ELEMENTWISE:
            return _apply(op, dtype, *(self._value(source, position) for source in node.inputs))
        if op in VIEWS:
            return self._view(node, position)
        if op is Op.GATHER:
            table, indices = node.inputs
            index = self._lookup(indices, position, table.shape[node.attr])
            return self._value(table, moved(position, node.attr, index))
        positions = self._frame.reduction(node, position)
        assert positions is not None, "fusion let through a reduction that does not fit"
        wide = dtype.accumulator
        factors = [
            _cast(self._value(x, at), wide) for x, at in zip(node.inputs, positions, strict=True)
        ]
        combine = node.attr.combine if op is Op.REDUCE else Op.ADD
        return _cast(Fold(wide, combine, tuple(factors), frozenset(self._frame.reduced)), dtype)

    def _view(self, node: Node, position: Position) -> Expression:
        branches = [
            (self._value(source, at), conditions)
            for source, (at, conditions) in zip(
                node.inputs, through_view(node, position), strict=True
            )
            if all(condition.high >= 0 for condition in conditions)
        ]
        if node.op is Op.CONCAT and branches:
            return _one_of(branches)
        fill = Literal(node.dtype, node.attr.fill if node.op is Op.PAD else 0)
        return _guarded(branches[0][1], branches[0][0], fill) if branches else fill


def _one_of(parts: list[tuple[Expression, list[Index]]]) -> Expression:
    """A binary search among the parts of a concatenation, by where each one starts."""
    if len(parts) == 1:
        return parts[0][0]
    middle = len(parts) // 2
    return _guarded(parts[middle][1][:1], _one_of(parts[middle:]), _one_of(parts[:middle]))


def _guarded(conditions: list[Index], inside: Expression, outside: Expression) -> Expression:
    undecided = tuple(condition for condition in conditions if condition.low < 0)
    return Guarded(inside.dtype, undecided, inside, outside) if undecided else inside


def _element(place: _Place, node: Node, position: Position) -> Element:
    buffer, layout = place
    return Element(node.dtype, buffer, offset_in(position, node.shape, layout))


def _cast(value: Expression, dtype: DType) -> Expression:
    """F16 and BF16 convert only to and from F32."""
    if value.dtype is dtype:
        return value
    if (value.dtype.is_half or dtype.is_half) and DType.F32 not in (value.dtype, dtype):
        value = _cast(value, DType.F32)
    return Apply(dtype, Op.CAST, (value,))


def _apply(op: Op, dtype: DType, *operands: Expression) -> Expression:
    if op is Op.CAST:
        return _cast(operands[0], dtype)
    if op in (Op.BITCAST, Op.WHERE):
        return Apply(dtype, op, operands)
    widened = tuple(_cast(operand, operand.dtype.accumulator) for operand in operands)
    return _cast(Apply(dtype.accumulator, op, widened), dtype)
