"""Numbering the live points of some axes, so that a fixed grid can follow sizes that vary."""

import math
from collections.abc import Sequence

from zyxc.graph.ops import Op
from zyxc.kernel.emitter import Emitter
from zyxc.kernel.ir.builder import Builder
from zyxc.kernel.ir.computation import is_live
from zyxc.kernel.ir.index import Index, LiveAxis, Variable, unravel, volume
from zyxc.kernel.ir.loops import Value
from zyxc.kernel.loop_nests import live_count, live_unravel, live_volume


class LiveSpace:
    """The points of `axes` that are in use, in row-major order, numbered from 0 to `count`.

    There are no holes, so work beyond `count` can be skipped whole. A live innermost axis is
    rounded up to whole vectors of up to `lanes` elements.
    """

    def __init__(self, builder: Builder, axes: Sequence[Variable], lanes: int = 1) -> None:
        self._builder, self._axes = builder, axes
        end = max((at + 1 for at, x in enumerate(axes) if isinstance(x, LiveAxis)), default=0)
        self._counts = {axis: live_count(axis) for axis in axes[:end]}
        self._rounding = math.gcd(lanes, axes[-1].extent) if axes and end == len(axes) else 1
        if self._rounding > 1:
            self._counts[axes[-1]] = divided_up(self._counts[axes[-1]], self._rounding)
        self._unit = volume(axes[end:]) * self._rounding
        self.count = live_volume(builder, self._counts) * self._unit

    def at(self, emitter: Emitter, number: Index, lanes: int | None = None) -> Emitter:
        """An emitter for that point, or for a vector of `lanes` that starts there."""
        if len(self._counts) < 2:
            if lanes:
                return emitter.vectorized(self._axes, number, lanes)
            return emitter.at(unravel(number, self._axes))
        outer = live_unravel(self._builder, number // self._unit, self._counts)
        inner, first = self._axes[len(self._counts) :], number % self._unit
        if not inner:
            inner = self._axes[-1:]
            first += outer.pop(inner[0]) * self._rounding
        emitter = emitter.at(outer)
        return (
            emitter.vectorized(inner, first, lanes) if lanes else emitter.at(unravel(first, inner))
        )

    def where_live(self, emitter: Emitter, value: Value, otherwise: Value) -> Value:
        """For a reduction, which must leave out what rounding up and starting at zero take in."""
        for axis in (axis for axis in self._axes if isinstance(axis, LiveAxis)):
            if axis.start.high or (axis is self._axes[-1] and self._rounding > 1):
                is_used = emitter.value(is_live(axis))
                value = self._builder.apply(Op.WHERE, is_used, value, otherwise)
        return value


def divided_up(count: Index, step: int) -> Index:
    return (count + (step - 1)) // step
