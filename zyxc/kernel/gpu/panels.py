"""A contraction seen as matrices, and the blocks of them that a group's threads load together."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from zyxc.kernel.computation import Computation, Expression, Fold
from zyxc.kernel.gpu.grid import Thread
from zyxc.kernel.gpu.team import shared_bytes
from zyxc.kernel.gpu.template import outermost_first
from zyxc.kernel.index import Index, Variable, ceil_div, fixed, unravel, volume
from zyxc.kernel.loops import Access, Buffer, Space
from zyxc.kernel.site import Site
from zyxc.kernel.tiling import elements_of, widest_stride

_PADDING = 4  # elements, so that a column of a panel falls in different banks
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
    """`steps` of depth by `extent` rows or columns of an operand, in the group's memory."""

    operand: Operand
    extent: int
    steps: int
    vector: int  # the most elements for a thread to load at once

    @property
    def pitch(self) -> int:
        return self.extent + _PADDING * self.operand.lies_along_depth

    @property
    def nbytes(self) -> int:
        return shared_bytes(self.operand.value.dtype, self.steps * self.pitch)

    @property
    def lanes(self) -> int:
        length = self.steps if self.operand.lies_along_depth else self.extent
        return math.gcd(self.vector, length, self.operand.run)

    def declared(self, thread: Thread) -> Buffer:
        size = self.steps * self.pitch
        return thread.builder.local("panel", self.operand.value.dtype, size, Space.GROUP)

    def fill(self, buffer: Buffer, thread: Thread, site: Site, first: Index, start: Index) -> None:
        """From row or column `first` and depth `start` on. What lies outside becomes zero."""
        builder, operand, lanes = thread.builder, self.operand, self.lanes
        site = Site(builder, lanes, site.axes)
        for at, step in self._shares(thread):
            own, deep = first + at, start + step
            is_inside = volume(operand.axes) - 1 - own, volume(operand.depth) - 1 - deep
            for holds in builder.branches(is_inside):
                value = builder.constant(0, buffer.dtype, lanes)
                if holds and operand.lies_along_depth:
                    along = site.at(unravel(own, operand.axes)).across(operand.depth, deep, lanes)
                    value = along.vector(operand.value)
                elif holds:
                    along = site.at(unravel(deep, operand.depth)).across(operand.axes, own, lanes)
                    value = along.vector(operand.value)
                if not operand.lies_along_depth:
                    builder.store(Access(buffer, step * self.pitch + at, lanes), value)
                    continue
                for lane in range(lanes):
                    place = (step + lane) * self.pitch + at
                    builder.store(Access(buffer, place), builder.lane(value, lane))

    def _shares(self, thread: Thread) -> Iterator[tuple[Index, Index]]:
        """This thread's places in the panel. Its neighbours' are next to them in memory."""
        count = self.extent * self.steps // self.lanes
        for trip in _trips(thread, ceil_div(count, thread.group_size)):
            item = trip * thread.group_size + thread.number
            for _ in thread.builder.when(count - 1 - item):
                element = item * self.lanes
                if self.operand.lies_along_depth:
                    yield element // self.steps, element % self.steps
                else:
                    yield element % self.extent, element // self.extent


def _trips(thread: Thread, count: int) -> Iterator[Index]:
    if count <= _UNROLLED_TRIPS:
        yield from map(fixed, range(count))
        return
    with thread.builder.loop("trip", count) as trip:
        yield trip
