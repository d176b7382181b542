"""Evaluating a computation's expressions at one place in a loop nest, as scalars or vectors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from zyxc.graph.dtypes import DType
from zyxc.graph.ops import Op
from zyxc.kernel.builder import Builder
from zyxc.kernel.computation import (
    Apply,
    Counter,
    Element,
    Expression,
    Guarded,
    Literal,
    Lookup,
    Output,
)
from zyxc.kernel.index import ZERO, Index, Variable, fixed, unravel
from zyxc.kernel.loops import Access, Value

SCALAR = Variable("lane", 1)


class Tile(NamedTuple):
    """This site is number `offset` of `extent` neighbours along `axis`, which load together."""

    axis: Variable
    offset: int
    extent: int


@dataclass
class Site:
    """A value for each axis. The one that holds `lane` covers several elements at once."""

    builder: Builder
    lanes: int  # of a vector; `lane.extent` of them are in use
    axes: Mapping[Variable, Index] = field(default_factory=dict)
    lane: Variable = SCALAR
    known: dict[Expression, Value] = field(default_factory=dict)
    tile: Tile | None = None
    is_speculative: bool = False  # some lanes may be outside a guard, and so out of bounds
    _squares: dict[tuple[Element, Index], list[Value]] = field(default_factory=dict)

    def at(self, axes: Mapping[Variable, Index], tile: Tile | None = None) -> Site:
        """This site with values for more axes."""
        squares = self._squares if tile else {}
        merged = {**self.axes, **axes}
        return replace(self, axes=merged, known=dict(self.known), tile=tile, _squares=squares)

    def across(self, axes: Sequence[Variable], start: Index, count: int) -> Site:
        """The site for `count` elements from `start`, one to a lane, counting through `axes`."""
        lane = Variable("lane", count)
        site = self.at(unravel(start + lane.index, axes))
        site.lane = lane
        return site

    def value(self, expression: Expression) -> Value:
        value = self.known.get(expression)
        if value is None or not self.builder.is_visible(value):
            value = self.known[expression] = self._compute(expression)
        return value

    def vector(self, expression: Expression) -> Value:
        return self.builder.splat(self.value(expression), self.lanes)

    def address(self, element: Element) -> Index:
        """Where `element` lies in its buffer, at a scalar site."""
        return self._each_lane(element.index)[0]

    def write(self, outputs: Iterable[Output]) -> None:
        """All values are computed before any is stored, since an output may replace an input."""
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
        if isinstance(expression, Counter):
            return self._count(expression.index, expression.dtype)
        assert isinstance(expression, Guarded), "a template makes each fold known before its use"
        return self._choose(expression)

    def _index(self, index: Index, lane: int | None = None) -> Index | None:
        """`index` here, or in one lane. None if it holds a lookup that differs between lanes."""
        values = self.axes
        for lookup in index.variables:
            if isinstance(lookup, Lookup):
                value = self.value(lookup.value)
                if lane is None and value.lanes > 1:
                    return None
                bound = self.builder.bind(self.builder.lane(value, lane or 0), lookup.extent)
                values = {**values, lookup: bound}
        placed = index.substitute(values)
        return placed if lane is None else self._in_lane(placed, lane)

    def _in_lane(self, index: Index, lane: int) -> Index:
        return index.substitute({self.lane: fixed(lane)})

    def _each_lane(self, index: Index) -> list[Index]:
        lanes = range(self.lane.extent)
        if shared := self._index(index):
            return [self._in_lane(shared, lane) for lane in lanes]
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
        tile = self.tile
        if index and tile and element.index.stride(tile.axis) == 1 and not element.parts:
            corner = index - tile.offset
            if (element, corner) not in self._squares:
                accesses = (
                    Access(buffer, self._in_lane(corner, at), tile.extent) for at in range(count)
                )
                rows = [builder.load(access, self.lanes) for access in accesses]
                rows += [builder.constant(0, buffer.dtype, self.lanes)] * (self.lanes - count)
                self._squares[element, corner] = builder.transpose(rows)
            return self._squares[element, corner][tile.offset]
        return builder.pack([scalar(at) for at in self._each_lane(element.index)], self.lanes)

    def _count(self, index: Index, dtype: DType) -> Value:
        builder, placed = self.builder, self._index(index)
        stride = placed.stride(self.lane) if placed else None
        if not placed or stride is None:
            scalars = [builder.index(at, dtype) for at in self._each_lane(index)]
            return builder.pack(scalars, self.lanes)
        first = builder.index(self._in_lane(placed, 0), dtype)
        if not stride:
            return first
        steps = [builder.constant(lane * stride, dtype) for lane in range(self.lanes)]
        return builder.apply(Op.ADD, first, builder.pack(steps, self.lanes))

    def _choose(self, guarded: Guarded) -> Value:
        """Branches on what all lanes share, and selects between lanes on the rest."""
        builder = self.builder
        shared: list[Index] = []
        by_lane: list[Index] = []
        in_some_lane: list[Index] = []
        in_every_lane: list[Index] | None = []
        for condition in guarded.conditions:
            placed = self._index(condition)
            if placed and self.lane not in placed.variables:
                shared.append(placed)
            elif placed and self.lane not in (coarse := placed // self.lanes).variables:
                shared.append(coarse)
            elif not placed or placed.low < 0:
                by_lane.append(condition)
                if placed and in_every_lane is not None and (stride := placed.stride(self.lane)):
                    ends = self._in_lane(placed, 0), self._in_lane(placed, self.lane.extent - 1)
                    in_every_lane.append(ends[stride < 0])
                    in_some_lane.append(ends[stride > 0])
                else:
                    in_every_lane = None
        is_vector = any(self.lane in self.axes[axis].variables for axis in guarded.axes)
        result = builder.mutable(builder.constant(0, guarded.dtype, self.lanes if is_vector else 1))

        def take(is_inside: bool) -> None:
            site = self.at({})
            site.is_speculative |= bool(by_lane)
            value = site.value(guarded.inside if is_inside else guarded.outside)
            for condition in by_lane if is_inside else ():
                dtype = DType.I32 if max(-condition.low, condition.high) < 2**31 else DType.I64
                zero, margin = builder.constant(0, dtype), self._count(condition, dtype)
                value = builder.apply(Op.WHERE, builder.apply(Op.LE, zero, margin), value, result)
            builder.assign(result, value)

        if not by_lane:
            for is_inside in builder.branches(shared):
                take(is_inside)
            return builder.snapshot(result)
        # Each side is written once, and skipped where no lane needs it.
        for is_all_inside in (
            builder.branches([*shared, *in_every_lane]) if in_every_lane else [False]
        ):
            if not is_all_inside:
                take(is_inside=False)
        for is_any_inside in builder.branches([*shared, *in_some_lane]):
            if is_any_inside:
                take(is_inside=True)
        return builder.snapshot(result)
