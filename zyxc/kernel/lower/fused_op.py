"""`FusedOp`, the subgraph that one kernel computes, and its lowering to computations."""

import collections
import functools
import hashlib
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from zyxc.graph import build
from zyxc.graph.dtypes import DType
from zyxc.graph.node import Node
from zyxc.graph.ops import ELEMENTWISE, VIEWS, Op
from zyxc.graph.program import Program
from zyxc.graph.sizes.masks import Limits
from zyxc.kernel.ir.computation import (
    Apply,
    Computation,
    Element,
    Expression,
    Guarded,
    IndexValue,
    Literal,
    Lookup,
    Output,
    Reduce,
    walk,
)
from zyxc.kernel.ir.index import Index
from zyxc.kernel.ir.loops import Buffer, Space
from zyxc.kernel.lower.indexing import Layout, LoopNest, Position, offset_in, set_axis, through_view
from zyxc.kernel.lower.simplify_axes import simplify_axes
from zyxc.kernel.lower.trimming import margins, size_in

Source: TypeAlias = Callable[[Position], Expression]
Target: TypeAlias = Callable[[Position], Element]


class Tolerance(NamedTuple):
    """The error, beyond rounding, of a kernel that approximates on purpose."""

    rtol: float
    atol: float


@dataclass(frozen=True)
class FusedOp:
    """The work of one kernel. Its first output is the root, which defines the iteration space."""

    program: Program
    layouts: tuple[Layout, ...]  # of the inputs, then of the outputs
    keeps_subnormals: bool = False  # It may not use the BF16 dot product, which flushes them.
    is_tiled: bool = False  # It has several stages, which run on a block of rows at a time.
    tolerance: Tolerance | None = None
    smaller_sizes: tuple[int, ...] = ()  # values of the program's sizes to check it at as well

    @functools.cached_property
    def digest(self) -> str:
        mark = "\nkeeps subnormals" if self.keeps_subnormals else ""
        mark += "\ntiled" if self.is_tiled else ""
        mark += f"\n{self.tolerance}" if self.tolerance else ""
        return hashlib.sha256(f"{self.program}\n{self.layouts}{mark}".encode()).hexdigest()


def without_offsets(fused_op: FusedOp, multiple: int = 1) -> tuple[FusedOp, list[int]]:
    """Make input slices start at zero. Also returns each input's byte offset to make up for it.

    This lets the steps of an unrolled loop, which read successive slices, share one kernel. An
    input is left alone if its offset is not a `multiple` of the device's alignment.
    """
    steps, offsets = list(fused_op.program.instructions), [0] * fused_op.program.input_count
    for slot, (at, stride) in _only_slices(fused_op).items():
        skipped = steps[at].attr.start * stride * steps[at].dtype.itemsize
        if skipped % multiple == 0:
            offsets[slot] = skipped
            steps[at] = steps[at]._replace(attr=steps[at].attr._replace(start=0))
    return replace(fused_op, program=replace(fused_op.program, instructions=tuple(steps))), offsets


def _only_slices(fused_op: FusedOp) -> dict[int, tuple[int, int]]:
    """For inputs that only one forward slice reads: that instruction, and its axis's stride."""
    steps, count = fused_op.program.instructions, fused_op.program.input_count
    uses = collections.Counter(slot for step in steps for slot in step.operands if slot < count)
    found = {}
    for at, step in enumerate(steps):
        if step.op is Op.SLICE and step.attr.step > 0 and uses[slot := step.operands[0]] == 1:
            layout, shape = fused_op.layouts[slot], steps[slot].shape
            inner_axes = layout[layout.index(step.attr.axis) + 1 :]
            found[slot] = at, math.prod(shape[axis] for axis in inner_axes)
    return found


@dataclass(frozen=True)
class Lowered:
    arguments: tuple[Buffer, ...]
    computations: tuple[Computation, ...]  # to run one after the other; none for a tiled op

    def may_overwrite(self, input_slot: int, output_slot: int) -> bool:
        """Whether an output can alias an input: each element is read only where it is written."""
        source, target = self.arguments[input_slot], self.arguments[output_slot]
        # A device may have to declare the two as one array.
        if source.size != target.size or not self.computations:
            return False
        first, *later = self.computations
        written = next(out.target for out in first.outputs if out.target.buffer is target)
        # A template may read a reduction's operands at any time, or more than once.
        unsafe = [*walk(first.reductions), *(access for c in later for access in c.accesses)]
        return all(
            access.index == written.index for access in first.accesses if access.buffer is source
        ) and not any(isinstance(access, Element) and access.buffer is source for access in unsafe)

    def starts_with_copy(self, input_slot: int, output_slot: int) -> bool:
        """Whether the first of several computations only copies that input to that output."""
        if len(self.computations) < 2 or len(self.computations[0].outputs) > 1:
            return False
        ((target, value),) = self.computations[0].outputs
        return (
            isinstance(value, Element)
            and value.buffer is self.arguments[input_slot]
            and target.buffer is self.arguments[output_slot]
            and value.index == target.index
        )


def lower(
    fused_op: FusedOp,
    scan_dtype: DType = DType.F64,
    max_arguments: int = sys.maxsize,
    simplifies: bool = True,
) -> Lowered:
    """A scan cannot sum in blocks, so it accumulates floats in at least `scan_dtype`.

    A concatenation with more than `max_arguments` is written a few parts at a time.
    """
    program, arguments = fused_op.program, arguments_of(fused_op)
    nodes = program.nodes()
    inputs, outputs = nodes[: program.input_count], [nodes[at] for at in program.outputs]
    places = list(map(elements, arguments, (*inputs, *outputs), fused_op.layouts))
    sizes, live = sizes_of(program, arguments), dict(program.live)
    sources = dict[Node, Source](zip(inputs, places, strict=False)) | size_sources(sizes, nodes)
    targets = [
        limited(place, live.get(at, ()), sizes.__getitem__)
        for at, place in zip(program.outputs, places[len(inputs) :], strict=True)
    ]
    root, layout = outputs[0], fused_op.layouts[len(inputs)]
    if root.op is Op.CONCAT and len(arguments) > max_arguments:
        computations, start = [], 0
        for at in range(0, len(root.inputs), max_arguments - 1):
            run = build.concat(root.inputs[at : at + max_arguments - 1], root.attr)
            computations.append(_Lowering(sources, run, layout).part(run, root, targets[0], start))
            start += run.shape[root.attr]
    else:
        computations = computations_of(outputs, sources, targets, layout, scan_dtype)
    return Lowered(
        arguments, tuple(map(simplify_axes, computations) if simplifies else computations)
    )


def arguments_of(fused_op: FusedOp) -> tuple[Buffer, ...]:
    program = fused_op.program
    steps, outputs = program.instructions, [program.instructions[at] for at in program.outputs]
    sizes = [math.prod(each.shape) for each in program.inputs]
    for slot, (at, stride) in _only_slices(fused_op).items():
        # The argument may start part of the way in, so nothing past the slice is there to read.
        axis, start, step = steps[at].attr
        last = start + (steps[at].shape[axis] - 1) * step
        sizes[slot] -= (steps[slot].shape[axis] - 1 - last) * stride
    invariant, written = program.invariant, [math.prod(each.shape) for each in outputs]
    read = (
        Buffer(
            f"in{slot}", steps[slot].dtype, size, Space.INPUT, slot in invariant, size in written
        )
        for slot, size in enumerate(sizes)
    )
    return (
        *read,
        *(Buffer(f"out{at}", x.dtype, written[at], Space.OUTPUT) for at, x in enumerate(outputs)),
    )


def elements(buffer: Buffer, node: Node, layout: Layout) -> Target:
    """Where each element of `node` is, if it fills `buffer`."""
    return lambda position: Element(node.dtype, buffer, offset_in(position, node.shape, layout))


def sizes_of(program: Program, arguments: Sequence[Buffer]) -> dict[int, Index]:
    return {slot: size_in(arguments[slot], bound) for slot, bound in program.sizes}


def size_sources(sizes: Mapping[int, Index], nodes: Sequence[Node]) -> dict[Node, Source]:
    def source(size: Index) -> Source:
        return lambda _: IndexValue(DType.I32, size)

    return {nodes[slot]: source(size) for slot, size in sizes.items()}


def limited(
    place: Target,
    limits: Limits,
    sizes: Callable[[Any], Index],
    moved: Callable[[Position], Position] = tuple,
) -> Target:
    """`place`, of a value that is unused beyond `limits`. They apply to `moved` positions."""
    if not limits:
        return place
    return lambda at: replace(place(at), needed=margins(moved(at), limits, sizes))


def computations_of(
    outputs: Sequence[Node],
    sources: Mapping[Node, Source],
    targets: Sequence[Target],
    layout: Layout,
    scan_dtype: DType = DType.F64,
) -> list[Computation]:
    """The loops run over the first output, in the order of `layout`. No axis is simplified yet."""
    root = outputs[0]
    if root.op is Op.SCATTER:
        base = _Lowering(sources, root, layout).outputs([root.inputs[0]], targets)
        return [base, _Lowering(sources, root.inputs[1], layout).scatter(root, *targets)]
    if root.op is Op.SCAN:
        return [_Lowering(sources, root, layout).scan(root, targets[0], scan_dtype)]
    return [_Lowering(sources, root, layout).outputs(outputs, targets)]


def expressions(node: Node, sources: Mapping[Node, Source]) -> Source:
    """Each element of `node`, which needs no reduction."""
    lowering = _Lowering(sources, node, range(len(node.shape)))
    return functools.partial(lowering.value, node)


class _Lowering:
    def __init__(self, sources: Mapping[Node, Source], root: Node, layout: Sequence[int]) -> None:
        self._sources = sources
        self._loops = LoopNest(root, tuple(layout))
        self._known: dict[tuple[Node, Position], Expression] = {}
        self._read_at: dict[Node, Position] = {}

    def outputs(self, nodes: Sequence[Node], targets: Sequence[Target]) -> Computation:
        loops = self._loops
        outputs = []
        for node, target in zip(nodes, targets, strict=True):
            # An output that no earlier one reads is fused horizontally, and has the root's shape.
            position = self._read_at.get(node, loops.root)
            outputs.append(Output(target(position), self.value(node, position)))
        return Computation(tuple(loops.parallel_axes), tuple(loops.reduction_axes), tuple(outputs))

    def part(self, node: Node, whole: Node, target: Target, start: int) -> Computation:
        """Writes `node` into the concatenation `whole`, from `start` along its axis."""
        at, axis = self._loops.root, whole.attr
        output = Output(target(set_axis(at, axis, at[axis] + start)), self.value(node, at))
        return Computation(tuple(self._loops.parallel_axes), (), (output,))

    def scatter(self, node: Node, place: Target) -> Computation:
        (_, indices, updates), (combine, axis), at = node.inputs, node.attr, self._loops.root
        index = self._lookup(indices, at, node.shape[axis])
        target = place(set_axis(at, axis, index))
        value = self.value(updates, at)
        if combine:
            value = _apply(combine, node.dtype, target, value)
        return self._ordered(at[axis], Output(target, value))

    def scan(self, node: Node, target: Target, sums: DType) -> Computation:
        (combine, axis), at = node.attr, self._loops.root
        wide = node.dtype.accumulator
        wide = sums if wide is DType.F32 and combine is Op.ADD else wide
        operand = cast(self.value(node.inputs[0], at), wide)
        running = Reduce(wide, combine, (operand,), frozenset(at[axis].variables), is_scan=True)
        return self._ordered(at[axis], Output(target(at), cast(running, node.dtype)))

    def _ordered(self, along: Index, output: Output) -> Computation:
        parallel = tuple(axis for axis in self._loops.parallel_axes if axis not in along.variables)
        return Computation(parallel, tuple(along.variables), (output,), is_ordered=True)

    def _lookup(self, indices: Node, position: Position, size: int) -> Index:
        return Lookup("at", size, self.value(indices, position)).index

    def value(self, node: Node, position: Position) -> Expression:
        if (node, position) not in self._known:
            self._read_at[node] = position
            self._known[node, position] = self._compute(node, position)
        return self._known[node, position]

    def _compute(self, node: Node, position: Position) -> Expression:
        op, dtype = node.op, node.dtype
        if node in self._sources:
            return self._sources[node](position)
        if op is Op.CONSTANT:
            return Literal(dtype, node.attr)
        if op is Op.IOTA:
            counter = DType.I32 if node.shape[node.attr] < 2**31 else DType.I64
            return cast(IndexValue(counter, position[node.attr]), dtype)
        if op in ELEMENTWISE:
            return _apply(op, dtype, *(self.value(source, position) for source in node.inputs))
        if op in VIEWS:
            return self._view(node, position)
        if op is Op.GATHER:
            table, indices = node.inputs
            index = self._lookup(indices, position, table.shape[node.attr])
            return self.value(table, set_axis(position, node.attr, index))
        positions = self._loops.reduction(node, position)
        assert positions is not None, "fusion let through a reduction that does not fit"
        wide = dtype.accumulator
        factors = [
            cast(self.value(x, at), wide) for x, at in zip(node.inputs, positions, strict=True)
        ]
        combine = node.attr.combine if op is Op.REDUCE else Op.ADD
        axes = frozenset(self._loops.reduction_axes)
        return cast(Reduce(wide, combine, tuple(factors), axes), dtype)

    def _view(self, node: Node, position: Position) -> Expression:
        branches = [
            (self.value(source, at), conditions)
            for source, (at, conditions) in zip(
                node.inputs, through_view(node, position), strict=True
            )
            if all(condition.high >= 0 for condition in conditions)
        ]
        if node.op is Op.CONCAT and branches:
            return _select(branches)
        fill = Literal(node.dtype, node.attr.fill if node.op is Op.PAD else 0)
        return _guarded(branches[0][1], branches[0][0], fill) if branches else fill


def _select(parts: list[tuple[Expression, list[Index]]]) -> Expression:
    """A binary search among the parts of a concatenation, by where each one starts."""
    if len(parts) == 1:
        return parts[0][0]
    middle = len(parts) // 2
    return _guarded(parts[middle][1][:1], _select(parts[middle:]), _select(parts[:middle]))


def _guarded(conditions: list[Index], inside: Expression, outside: Expression) -> Expression:
    undecided = tuple(condition for condition in conditions if condition.low < 0)
    if undecided and isinstance(inside, Guarded) and _has_same_fill(inside, outside):
        undecided, inside = (*undecided, *inside.conditions), inside.inside
    return Guarded(inside.dtype, undecided, inside, outside) if undecided else inside


def _has_same_fill(inner: Guarded, fill: Expression) -> bool:
    """As padding along two axes has. A lookup may be readable only inside the outer guard."""
    if not (isinstance(fill, Literal) and isinstance(inner.outside, Literal)):
        return False
    variables = (each for condition in inner.conditions for each in condition.variables)
    return fill.bits == inner.outside.bits and not any(isinstance(x, Lookup) for x in variables)


def cast(value: Expression, dtype: DType) -> Expression:
    """F16 and BF16 convert only to and from F32."""
    if value.dtype is dtype:
        return value
    if (value.dtype.is_half or dtype.is_half) and DType.F32 not in (value.dtype, dtype):
        value = cast(value, DType.F32)
    return Apply(dtype, Op.CAST, (value,))


def _apply(op: Op, dtype: DType, *operands: Expression) -> Expression:
    if op in (Op.CAST, Op.BARRIER):
        return cast(operands[0], dtype)
    if op in (Op.BITCAST, Op.WHERE):
        return Apply(dtype, op, operands)
    widened = tuple(cast(operand, operand.dtype.accumulator) for operand in operands)
    return cast(Apply(dtype.accumulator, op, widened), dtype)
