"""A contraction seen as matrices, and the blocks of them that a group's threads load together."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from zyxc.kernel.computation import Computation, Expression, Fold
from zyxc.kernel.gpu.grid import Thread
from zyxc.kernel.gpu.team import shared_bytes
from zyxc.kernel.gpu.template import outermost_first
from zyxc.kernel.index import Index, Variable, ceil_div, fixed, unravel, volume
from zyxc.kernel.loops import Access, Space, Value
from zyxc.kernel.site import Site
from zyxc.kernel.tiling import elements_of, widest_stride

_PADDING = 4  # elements, so that a column of a panel falls in different banks
_SLAB = 8  # steps of each row that a warp takes; with that padding, more would share banks
_UNROLLED_TRIPS = 2


@dataclass(frozen=True)
class Operand:
    value: Expression
    axes: list[Variable]  # the kept ones that the other operand lacks
    depth: list[Variable]

    @functools.cached_property
    def lies_along_depth(self) -> bool:
        return widest_stride(self.value, self.depth[-1]) < widest_stride(self.value, self.axes[-1])

    @functools.cached_property
    def run(self) -> int:
        """Elements in a row of memory, in the direction that it lies."""
        axis = (self.depth if self.lies_along_depth else self.axes)[-1]
        return axis.extent if widest_stride(self.value, axis) == 1 else 1


class Matrices(NamedTuple):
    """The result's innermost axis is among the columns, if it is either's own."""

    fold: Fold
    batch: list[Variable]
    left: Operand
    right: Operand

    @classmethod
    def of(cls, computation: Computation) -> Matrices | None:
        """None unless the computation is one product of matrices, with work on its result."""
        folds = computation.folds
        if len(folds) != 1 or len(folds[0].factors) != 2 or not computation.reduced:
            return None
        kept = outermost_first(computation.kept, computation.accesses[:1])
        factors = folds[0].factors
        depth = outermost_first(computation.reduced, [e for f in factors for e in elements_of(f)])
        sides = [
            Operand(own, [axis for axis in kept if axis in own.axes - other.axes], depth)
            for own, other in (factors, factors[::-1])
        ]
        if not all(side.axes for side in sides):
            return None
        if any(map(computation.is_per_step, computation.outputs)):
            return None
        left, right = sorted(sides, key=lambda side: kept.index(side.axes[-1]))
        batch = [axis for axis in kept if axis not in (*left.axes, *right.axes)]
        return cls(folds[0], batch, left, right)


@dataclass(frozen=True)
class Panel:
    """`steps` of depth by `extent` rows or columns of an operand, as they lie in a group's memory.

    A position in it is a row or column `at`, and a `step`. Each step is one run of memory.
    """

    operand: Operand
    extent: int
    steps: int
    vector: int  # the most elements for a thread to load at once

    @property
    def size(self) -> int:
        return self.steps * (self.extent + _PADDING * self.operand.lies_along_depth)

    @property
    def nbytes(self) -> int:
        return shared_bytes(self.operand.value.dtype, self.size)

    @property
    def is_transposed(self) -> bool:
        """Whether neighbours in the operand's memory are apart here."""
        return self.operand.lies_along_depth

    @property
    def lanes(self) -> int:
        length = self.steps if self.operand.lies_along_depth else self.extent
        return math.gcd(self.vector, length, self.operand.run)

    def trips(self, threads: int) -> int:
        """The loads that each of a group's threads makes to fill it."""
        return ceil_div(self.extent * self.steps, self.lanes * threads)

    def place(self, at: Index, step: Index) -> Index:
        return step * (self.size // self.steps) + at

    def position(self, element: Index) -> tuple[Index, Index]:
        """Of the elements in the order that threads load them, which follows the operand's."""
        if not self.operand.lies_along_depth:
            return element % self.extent, element // self.extent
        slab = min(self.steps, _SLAB)
        line = element // slab
        return line % self.extent, line // self.extent * slab + element % slab


class Stage:
    """Room for `copies` of a panel, which hold an operand from row or column `first` on."""

    def __init__(self, panel: Panel, copies: int, thread: Thread, site: Site, first: Index) -> None:
        self.panel, self._copies, self._thread, self._first = panel, copies, thread, first
        self._builder, self._site = thread.builder, Site(thread.builder, panel.lanes, site.axes)
        dtype = panel.operand.value.dtype
        self._buffer = self._builder.local("panel", dtype, copies * panel.size, Space.GROUP)

    def access(self, turn: Index, at: Index, step: Index, width: int) -> Access:
        """To the copy that serves `turn`."""
        index = turn % self._copies * self.panel.size + self.panel.place(at, step)
        return Access(self._buffer, index, width)

    def fill(self, turn: Index, start: Index) -> None:
        """From depth `start` on. What lies outside the operand becomes zero."""
        for trip in self._trips():
            exists, at, step = self._share(trip)
            for _ in self._builder.when(exists):
                self._store(turn, at, step, self._load(at, start + step))

    def fetch(self, start: Index) -> list[Value]:
        """The first half of `fill`, which leaves this thread's share in its registers."""
        shares = (self._share(fixed(trip)) for trip in range(self._trip_count))
        return [self._load(at, start + step, exists) for exists, at, step in shares]

    def put(self, turn: Index, fetched: Sequence[Value]) -> None:
        for trip, value in enumerate(fetched):
            exists, at, step = self._share(fixed(trip))
            for _ in self._builder.when(exists):
                self._store(turn, at, step, value)

    @property
    def _trip_count(self) -> int:
        return self.panel.trips(self._thread.group_size)

    def _trips(self) -> Iterator[Index]:
        if self._trip_count <= _UNROLLED_TRIPS:
            yield from map(fixed, range(self._trip_count))
            return
        with self._builder.loop("trip", self._trip_count) as trip:
            yield trip

    def _share(self, trip: Index) -> tuple[Index, Index, Index]:
        """What is not negative if this thread has a vector to load on `trip`, and its position."""
        panel, item = self.panel, trip * self._thread.group_size + self._thread.number
        count = panel.extent * panel.steps // panel.lanes
        return count - 1 - item, *panel.position(item * panel.lanes)

    def _load(self, at: Index, deep: Index, *conditions: Index) -> Value:
        builder, operand, lanes = self._builder, self.panel.operand, self.panel.lanes
        own = self._first + at
        conditions += volume(operand.axes) - 1 - own, volume(operand.depth) - 1 - deep
        if operand.lies_along_depth:
            site = self._site.at(unravel(own, operand.axes)).across(operand.depth, deep, lanes)
        else:
            site = self._site.at(unravel(deep, operand.depth)).across(operand.axes, own, lanes)
        if all(condition.low >= 0 for condition in conditions):
            return site.vector(operand.value)
        value = builder.mutable(builder.constant(0, operand.value.dtype, lanes))
        for _ in builder.when(*conditions):
            builder.assign(value, site.vector(operand.value))
        return builder.snapshot(value)

    def _store(self, turn: Index, at: Index, step: Index, value: Value) -> None:
        builder = self._builder
        if not self.panel.is_transposed:
            builder.store(self.access(turn, at, step, value.lanes), value)
            return
        for lane in range(value.lanes):
            builder.store(self.access(turn, at, step + lane, 1), builder.lane(value, lane))
