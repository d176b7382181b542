"""The tile of sums that each thread of a contraction keeps in its registers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from zyxc.kernel.computation import Fold
from zyxc.kernel.gpu.grid import Thread
from zyxc.kernel.gpu.panels import Stage
from zyxc.kernel.index import Index
from zyxc.kernel.loops import Kind, Value
from zyxc.kernel.passes import accumulated

_WIDEST = 4


class Spread(NamedTuple):
    """How `threads` share the rows or the columns of a block, `each` to a thread.

    They take turns by vectors, so that neighbours read neighbouring memory.
    """

    threads: int
    each: int

    @property
    def extent(self) -> int:
        return self.threads * self.each

    @property
    def lanes(self) -> int:
        return math.gcd(self.each, _WIDEST)

    def starts(self, thread: Index) -> list[Index]:
        """Of the vectors of one thread."""
        turns = range(self.each // self.lanes)
        return [(thread + turn * self.threads) * self.lanes for turn in turns]


class RegisterTile:
    def __init__(self, thread: Thread, fold: Fold, rows: Spread, columns: Spread) -> None:
        self._builder, self._fold = thread.builder, fold
        self._rows, self._columns = rows, columns
        self._row_starts = rows.starts(thread.number // columns.threads)
        self._column_starts = columns.starts(thread.number % columns.threads)
        zero = self._builder.constant(0, fold.dtype, columns.lanes)
        self._sums = [
            [self._builder.mutable(zero) for _ in self._column_starts] for _ in range(rows.each)
        ]

    def add_product(self, left: Stage, right: Stage, turn: Index) -> None:
        """Of the two panels of `turn`."""
        builder = self._builder

        def vectors(stage: Stage, step: Index, starts: list[Index], lanes: int) -> list[Value]:
            return [builder.load(stage.access(turn, at, step, lanes), lanes) for at in starts]

        with builder.loop("step", left.panel.steps, Kind.UNROLLED) as step:
            lefts = vectors(left, step, self._row_starts, self._rows.lanes)
            rights = vectors(right, step, self._column_starts, self._columns.lanes)
            scalars = (builder.lane(x, lane) for x in lefts for lane in range(x.lanes))
            for scalar, sums in zip(scalars, self._sums, strict=True):
                for vector, total in zip(rights, sums, strict=True):
                    builder.assign(total, accumulated(builder, self._fold, total, [scalar, vector]))

    def results(self) -> Iterator[tuple[Index, Index, Value]]:
        """Each vector of sums, with its row and its first column in the block."""
        rows = (start + lane for start in self._row_starts for lane in range(self._rows.lanes))
        for row, sums in zip(rows, self._sums, strict=True):
            for column, total in zip(self._column_starts, sums, strict=True):
                yield row, column, self._builder.snapshot(total)
