"""Emitting loop IR for a computation's expressions at one point of a loop nest."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from zyxc.graph.dtypes import DType
from zyxc.graph.ops import Op
from zyxc.kernel.ir.builder import Builder
from zyxc.kernel.ir.computation import (
    Apply,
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
from zyxc.kernel.ir.index import ZERO, Index, Variable, fixed, unravel
from zyxc.kernel.ir.loops import Access, Value

SCALAR = Variable("lane", 1)
LANES_TO_SHUFFLE = 8  # the fewest for a load of stride 2; more than a GPU's vectors have


class Transpose(NamedTuple):
    """An emitter is number `offset` of `extent` along `axis` that share one transposed load."""

    axis: Variable
    offset: int
    extent: int


@dataclass
class Emitter:
    """Emits expressions given an index for each axis. An index that uses `lane` is vectorized."""

    builder: Builder
    lanes: int  # of a vector; `lane.extent` of them are in use
    axes: Mapping[Variable, Index] = field(default_factory=dict)
    lane: Variable = SCALAR
    known: dict[Expression, Value] = field(default_factory=dict)
    transpose: Transpose | None = None
    is_speculative: bool = False  # some lanes may be outside a guard, and so out of bounds
    _transposed: dict[tuple[Element, Index], list[Value]] = field(default_factory=dict)

    def at(self, axes: Mapping[Variable, Index], transpose: Transpose | None = None) -> Emitter:
        """This emitter with indices for more axes."""
        loads = self._transposed if transpose else {}
        axes, known = {**self.axes, **axes}, dict(self.known)
        return replace(self, axes=axes, known=known, transpose=transpose, _transposed=loads)

    def vectorized(self, axes: Sequence[Variable], start: Index, count: int) -> Emitter:
        """An emitter for `count` elements from `start` along the flattened `axes`, one per lane."""
        lane = Variable("lane", count)
        emitter = self.at(unravel(start + lane.index, axes))
        emitter.lane = lane
        return emitter

    def value(self, expression: Expression) -> Value:
        value = self.known.get(expression)
        if value is None or not self.builder.is_visible(value):
            value = self.known[expression] = self._compute(expression)
        return value

    def vector(self, expression: Expression) -> Value:
        return self.builder.splat(self.value(expression), self.lanes)

    def address(self, element: Element) -> Index:
        """The offset of `element` in its buffer. The emitter must be scalar."""
        return self._each_lane(element.index)[0]

    def write(self, outputs: Iterable[Output]) -> None:
        """All values are computed before any is stored, since an output may alias an input."""
        builder = self.builder
        for target, value in [(target, self.value(value)) for target, value in outputs]:
            index = self._index(target.index)
            if index and self.lane.extent > 1 and index.stride(self.lane) == 1:
                access = Access(target.buffer, self._in_lane(index, 0), self.lane.extent)
                builder.store(access, builder.splat(value, self.lanes))
            else:
                for lane, at in enumerate(self._each_lane(target.index)):
                    builder.store(Access(target.buffer, at), builder.lane(value, lane))

    def mask(self, value: Value, otherwise: Value) -> Value:
        """`value` in the lanes that are in use."""
        if self.lane.extent == self.lanes:
            return value
        builder = self.builder
        used = builder.pack([builder.constant(True, DType.Bool)] * self.lane.extent, self.lanes)
        return builder.apply(Op.WHERE, used, value, otherwise)

    def _compute(self, expression: Expression) -> Value:
        if isinstance(expression, Apply):
            operands = map(self.value, expression.operands)
            return self.builder.apply(expression.op, *operands, dtype=expression.dtype)
        if isinstance(expression, Literal):
            return self.builder.literal(expression.bits, expression.dtype)
        if isinstance(expression, Element):
            return self._load(expression)
        if isinstance(expression, IndexValue):
            return self._index_value(expression.index, expression.dtype)
        assert isinstance(expression, Guarded), "a reduction must be known before its use"
        return self._guarded(expression)

    def _index(self, index: Index, lane: int | None = None) -> Index | None:
        """`index` at this point, or in one lane. None if it has a lookup that differs by lane."""
        values = self.axes
        for lookup in index.variables:
            if isinstance(lookup, Lookup):
                value = self.value(lookup.value)
                if lane is None and value.lanes > 1:
                    return None
                bound = self.builder.bind(self.builder.lane(value, lane or 0), lookup.extent)
                values = {**values, lookup: bound}
        local = index.substitute(values)
        return local if lane is None else self._in_lane(local, lane)

    def _in_lane(self, index: Index, lane: int) -> Index:
        return index.substitute({self.lane: fixed(lane)})

    def _each_lane(self, index: Index) -> list[Index]:
        lanes = range(self.lane.extent)
        if uniform := self._index(index):
            return [self._in_lane(uniform, lane) for lane in lanes]
        return [self._index(index, lane) or ZERO for lane in lanes]

    def _load(self, element: Element) -> Value:
        builder, buffer, count = self.builder, element.buffer, self.lane.extent

        def scalar(at: Index) -> Value:
            at = at.clamped(0, buffer.size - 1) if self.is_speculative else at
            return builder.load(Access(buffer, at))

        index = self._index(element.index)
        stride = index.stride(self.lane) if index else None
        if index and stride == 0:
            return scalar(index)
        if index and stride == 1:
            is_guarded = self.is_speculative and (index.low < 0 or index.high >= buffer.size)
            access = Access(buffer, self._in_lane(index, 0), count, is_guarded)
            return builder.load(access, self.lanes)
        if (
            index
            and stride == 2
            and count == self.lanes >= LANES_TO_SHUFFLE
            and not self.is_speculative
        ):
            first = self._in_lane(index, 0)  # The second load overlaps, so as to end in bounds.
            low, high = (
                builder.load(Access(buffer, first + at, count), count) for at in (0, count - 1)
            )
            return builder.shuffle(low, high, (at + (at >= count) for at in range(0, 2 * count, 2)))
        transpose = self.transpose
        if index and transpose and element.index.stride(transpose.axis) == 1 and not element.parts:
            corner = index - transpose.offset
            if (element, corner) not in self._transposed:
                accesses = (
                    Access(buffer, self._in_lane(corner, at), transpose.extent)
                    for at in range(count)
                )
                rows = [builder.load(access, self.lanes) for access in accesses]
                rows += [builder.constant(0, buffer.dtype, self.lanes)] * (self.lanes - count)
                self._transposed[element, corner] = builder.transpose(rows)
            return self._transposed[element, corner][transpose.offset]
        return builder.pack([scalar(at) for at in self._each_lane(element.index)], self.lanes)

    def _index_value(self, index: Index, dtype: DType) -> Value:
        builder, local = self.builder, self._index(index)
        stride = local.stride(self.lane) if local else None
        if not local or stride is None:
            scalars = [builder.index(at, dtype) for at in self._each_lane(index)]
            return builder.pack(scalars, self.lanes)
        first = builder.index(self._in_lane(local, 0), dtype)
        if not stride:
            return first
        steps = [builder.constant(lane * stride, dtype) for lane in range(self.lanes)]
        return builder.apply(Op.ADD, first, builder.pack(steps, self.lanes))

    def _result_of(self, guarded: Guarded) -> Value:
        is_vector = any(self.lane in self.axes[axis].variables for axis in guarded.axes)
        zero = self.builder.constant(0, guarded.dtype, self.lanes if is_vector else 1)
        return self.builder.mutable(zero)

    @staticmethod
    def share_guards(emitters: Sequence[Emitter], roots: Iterable[Expression]) -> None:
        """Compute the guarded parts of `roots` with one branch for all emitters that agree."""
        for guarded in walk(roots, lambda each: isinstance(each, Guarded | Reduce)):
            if not isinstance(guarded, Guarded) or len(guarded.parts) > 2:
                continue
            groups: dict[tuple[Index, ...], list[Emitter]] = {}
            for each in emitters:
                local = tuple(condition.substitute(each.axes) for condition in guarded.conditions)
                if not any(each.lane in condition.variables for condition in local):
                    groups.setdefault(local, []).append(each)
            for conditions, group in groups.items():
                builder, results = group[0].builder, [x._result_of(guarded) for x in group]
                for is_inside in builder.branches(conditions):
                    side = guarded.inside if is_inside else guarded.outside
                    for each, result in zip(group, results, strict=True):
                        builder.assign(result, each.at({}).value(side))
                for each, result in zip(group, results, strict=True):
                    each.known[guarded] = builder.snapshot(result)

    def _guarded(self, guarded: Guarded) -> Value:
        """Branches on conditions that are uniform over the lanes, and selects on the others."""
        builder = self.builder
        uniform: list[Index] = []
        by_lane: list[Index] = []
        in_some_lane: list[Index] = []
        in_every_lane: list[Index] | None = []
        for condition in guarded.conditions:
            local = self._index(condition)
            if local and self.lane not in local.variables:
                uniform.append(local)
            elif local and self.lane not in (coarse := local // self.lanes).variables:
                uniform.append(coarse)
            elif not local or local.low < 0:
                by_lane.append(condition)
                if local and in_every_lane is not None and (stride := local.stride(self.lane)):
                    ends = self._in_lane(local, 0), self._in_lane(local, self.lane.extent - 1)
                    in_every_lane.append(ends[stride < 0])
                    in_some_lane.append(ends[stride > 0])
                else:
                    in_every_lane = None
        result = self._result_of(guarded)

        def take(is_inside: bool) -> None:
            emitter = self.at({})
            emitter.is_speculative |= bool(by_lane)
            value = emitter.value(guarded.inside if is_inside else guarded.outside)
            for condition in by_lane if is_inside else ():
                dtype = DType.I32 if max(-condition.low, condition.high) < 2**31 else DType.I64
                zero, margin = builder.constant(0, dtype), self._index_value(condition, dtype)
                value = builder.apply(Op.WHERE, builder.apply(Op.LE, zero, margin), value, result)
            builder.assign(result, value)

        if not by_lane:
            for is_inside in builder.branches(uniform):
                take(is_inside)
            return builder.snapshot(result)
        # Each side is emitted once, and skipped where no lane needs it.
        for is_all_inside in (
            builder.branches([*uniform, *in_every_lane]) if in_every_lane else [False]
        ):
            if not is_all_inside:
                take(is_inside=False)
        for is_any_inside in builder.branches([*uniform, *in_some_lane]):
            if is_any_inside:
                take(is_inside=True)
        return builder.snapshot(result)
