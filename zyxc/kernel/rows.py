"""The CPU template for elementwise work, reductions over one set of axes, scans and scatters."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from zyxc.kernel.builder import Builder
from zyxc.kernel.computation import Output
from zyxc.kernel.index import Variable, ceil_div, unravel, volume
from zyxc.kernel.loops import Kind
from zyxc.kernel.nest import WHOLE, Share, Span, nest, sweep
from zyxc.kernel.passes import Pass, Row, passes_of, split_folds
from zyxc.kernel.site import Site, Tile
from zyxc.kernel.target import balance, step_cycles, stride_along, traffic
from zyxc.kernel.template import Built, CpuTemplate, Schedule

_PREFETCH_RUN = 32  # elements
_SQUARE_OPERATIONS = 640  # the most that a transposed square may unroll to by default


class Rows(CpuTemplate):
    """Loops over the kept axes, with a trip through the reduced ones for each pass of its folds.

    vector: the axis, among the kept and then the reduced ones, that the lanes lie along
    unroll: vectors side by side, each with accumulators of its own
    transpose: 1 to load squares and transpose them, for an input that lies the other way
    split: 1 to give each thread a part of the reduction, and add up the parts afterwards
    """

    name = "rows"

    @functools.cached_property
    def space(self) -> dict[str, tuple[int, ...]]:
        computation = self.computation
        choices = len(computation.kept) if computation.is_ordered else len(self._axes)
        can_split = (
            computation.reduced
            and computation.folds
            and not computation.is_ordered
            and len(self._passes) == 1
        )
        return {
            "vector": tuple(range(max(1, choices))),
            "unroll": (1, 2, 4, 8, 16),
            "transpose": (0, 1),
            "threads": self._thread_counts,
            "split": (0, 1) if can_split else (0,),
        }

    @property
    def sizes(self) -> tuple[int, ...]:
        computation = self.computation
        kept, reduced = computation.kept, computation.reduced
        work = len(computation.expressions)
        return volume(kept), volume(kept[-1:]), volume(reduced), work, 4 ** len(self._axes)

    @property
    def _axes(self) -> tuple[Variable, ...]:
        return *self.computation.kept, *self.computation.reduced

    def _vector(self, schedule: Schedule) -> Variable | None:
        choices = self.computation.kept if self.computation.is_ordered else self._axes
        return choices[schedule["vector"]] if choices else None

    def _crossing(self, vector: Variable | None) -> Variable | None:
        """A kept axis along which some input lies, although it does not lie along `vector`."""
        computation = self.computation
        if computation.reduced or computation.folds:
            return None
        for access in computation.accesses[len(computation.outputs) :]:
            if stride_along(access, vector) not in (0, 1, None):
                for axis in computation.kept:
                    if stride_along(access, axis) == 1 and axis.extent >= 4:
                        return axis
        return None

    @functools.cached_property
    def _passes(self) -> list[Pass]:
        return passes_of(self.computation)

    @property
    def _row_outputs(self) -> list[Output]:
        return [o for o in self.computation.outputs if not self.computation.is_per_step(o)]

    def _settle(self, schedule: Schedule) -> Schedule | None:
        vector = self._vector(schedule)
        vectors = ceil_div(vector.extent, self.lanes) if vector else 1
        schedule["transpose"] &= self._crossing(vector) is not None
        if schedule["transpose"]:
            schedule["unroll"] = 1
        while schedule["unroll"] >= 2 * vectors:
            schedule["unroll"] //= 2
        schedule["split"] &= schedule["threads"] > 1
        return schedule

    def _guesses(self) -> Iterable[Schedule]:
        size = len(self.computation.expressions)
        unroll = 4 if size <= 24 else 2 if size <= 48 else 1
        space = self.space
        for vector, threads, split, transpose, is_wide in itertools.product(
            reversed(space["vector"]), space["threads"], space["split"], (0, 1), (False, True)
        ):
            schedule = {
                "vector": vector,
                "unroll": unroll if self.computation.folds else 1,
                "transpose": transpose * (size * self.lanes <= _SQUARE_OPERATIONS),
                "threads": threads,
                "split": split,
            }
            if is_wide and self._goes_down_columns(schedule):
                schedule["unroll"] *= 4
            yield schedule

    def _goes_down_columns(self, schedule: Schedule) -> bool:
        computation = self.computation
        return self._vector(schedule) in computation.kept and volume(computation.reduced) > 64

    def _outer(self, schedule: Schedule) -> list[Variable]:
        vector = self._vector(schedule)
        inner = (vector, self._crossing(vector) if schedule["transpose"] else None)
        return [axis for axis in self.computation.kept if axis not in inner]

    def _division(self, schedule: Schedule) -> tuple[int, int]:
        """How many outer axes the threads divide, and into how many parts one more axis is cut."""
        outer, threads = self._outer(schedule), schedule["threads"]
        if schedule["split"]:
            return 0, threads
        for count in range(len(outer) + 1):
            if balance(volume(outer[:count]), threads) >= 0.94:
                return count, 1
        return len(outer), threads if self._vector(schedule) in self.computation.kept else 1

    def seconds(self, schedule: Schedule) -> float:
        computation, lanes, vector = self.computation, self.lanes, self._vector(schedule)
        along_rows = vector in computation.reduced

        def steps(axes: Sequence[Variable]) -> int:
            return math.prod(ceil_div(a.extent, lanes) if a is vector else a.extent for a in axes)

        rows = steps(computation.kept)
        per_row = 1 + step_cycles([], self._row_outputs, None if along_rows else vector, lanes)
        if schedule["transpose"]:
            per_row -= lanes / 2
        for current in self._passes:
            innermost = None if along_rows else next(reversed(computation.reduced), None)
            cycles = step_cycles(current.roots, current.outputs, vector, lanes, innermost)
            latency = 4 / schedule["unroll"] if current.folds else 0
            per_row += steps(computation.reduced) * max(cycles + len(current.folds) / 2, latency)
            per_row += 8 * len(current.folds) * along_rows
        moved: float = traffic(computation)
        if vector and self._goes_down_columns(schedule):
            # A strip that is narrower than the row defeats the prefetcher.
            strip = lanes * schedule["unroll"]
            moved *= 1 if strip >= vector.extent else 1 + _PREFETCH_RUN / strip
        count, parts = self._division(schedule)
        cut = computation.reduced[0] if schedule["split"] else vector
        strips = ceil_div(steps([cut]), schedule["unroll"] if cut is vector else 1) if cut else 1
        parts = min(parts, strips)
        threads, tasks = schedule["threads"], volume(self._outer(schedule)[:count]) * parts
        seconds = self.target.seconds(rows * per_row, moved, threads, balance(tasks, threads))
        return seconds + schedule["split"] * self.target.seconds(rows * 8, 0, 1)

    def build(self, schedule: Schedule, built: Built) -> None:
        if not schedule["split"]:
            self._emit(schedule, self._row_outputs, None, built)
            return
        part = Variable("part", schedule["threads"])
        outputs, finish = split_folds(self.computation, part, self.computation.kept, built)
        self._emit(schedule, outputs, part, built)
        if finish.outputs:
            finishing = Rows(finish, self.target)
            finishing.build(finishing.default, built)

    def _emit(
        self, schedule: Schedule, outputs: list[Output], part: Variable | None, built: Built
    ) -> None:
        vector, outer = self._vector(schedule), self._outer(schedule)
        count, parts = self._division(schedule)
        builder = Builder(schedule["threads"])
        built.functions.append(builder.function)
        piece = part or Variable("part", parts)
        divided = [*outer[:count], piece]
        with builder.loop("task", volume(divided), Kind.PARALLEL) as task:
            top = Site(builder, self.lanes if vector else 1, unravel(task, divided))
            share = Share(top.axes[piece], parts)
            row = Row(
                self.computation, builder, vector, schedule["unroll"], share if part else WHOLE
            )
            for site in nest(top, outer[count:]):
                for sites in self._spread(site, schedule, WHOLE if part else share):
                    row.run(sites)
                    for each in sites:
                        each.write(outputs)

    def _spread(self, site: Site, schedule: Schedule, share: Share) -> Iterator[list[Site]]:
        vector = self._vector(schedule)
        if vector is None or vector not in self.computation.kept:
            yield [site]
        elif schedule["transpose"] and (crossing := self._crossing(vector)):
            for start, count in Span.whole(crossing.extent).strips(site.builder, "j", self.lanes):
                for (square,) in sweep(site, vector, 1, share):
                    yield [
                        square.at({crossing: start + at}, Tile(crossing, at, count))
                        for at in range(count)
                    ]
        else:
            yield from sweep(site, vector, schedule["unroll"], share)
