"""The GPU template for elementwise work and for reductions over one set of axes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator

from zyxc.graph.ops import Op, identity
from zyxc.kernel.computation import Fold, Output
from zyxc.kernel.gpu.grid import Thread, grid
from zyxc.kernel.gpu.target import Load, operations
from zyxc.kernel.gpu.team import Team, shared_bytes
from zyxc.kernel.gpu.template import GpuTemplate, covering, powers_of_two
from zyxc.kernel.index import Index, Variable, ceil_div, fixed, unravel, volume
from zyxc.kernel.loops import Value
from zyxc.kernel.passes import Pass, accumulated, passes_of, split_folds
from zyxc.kernel.site import Site
from zyxc.kernel.target import stride_along
from zyxc.kernel.template import Built, Schedule

MOST_PARTS = 256
_SUM_BLOCK = 512  # steps that one float accumulator takes before it is added to a second one
_UNROLLED_OPERATIONS = 160
_WIDE_OPERATIONS = 32  # the most in a kernel that is four elements wide by default
_SECTOR_BYTES = 32  # the least that a load fetches
_TEAM_OPERATIONS = 40


class GpuRows(GpuTemplate):
    """A row is one position of the kept axes. Parameters:

    threads: in a group
    team: threads of a group that share a row
    split: groups that share a row; a second function combines their parts
    across: 1 if neighbouring threads take neighbouring rows, 0 if neighbouring steps of one
    vector: elements that a thread takes at once, in that same direction
    exchange: 1 to combine within subgroups before going through the group's memory
    """

    name = "gpu-rows"

    @functools.cached_property
    def space(self) -> dict[str, tuple[int, ...]]:
        folds, buffers = self.computation.folds, {x.buffer for x in self.computation.accesses}
        has_room = len(buffers) + len(folds) <= self.target.arguments  # for the folds' parts
        can_split = self.reduced and folds and len(self._passes) == 1 and has_room
        return {
            "threads": self._group_sizes,
            "team": powers_of_two(1, self.target.group_threads if self.reduced else 1),
            "split": powers_of_two(1, MOST_PARTS if can_split else 1),
            "across": (0, 1) if self.reduced else (1,),
            "vector": (1, 2, 4),
            "exchange": (0, 1) if self.target.subgroup > 1 else (0,),
        }

    @functools.cached_property
    def _passes(self) -> list[Pass]:
        return passes_of(self.computation)

    @functools.cached_property
    def _row_outputs(self) -> list[Output]:
        return [o for o in self.computation.outputs if not self.computation.is_per_step(o)]

    def _counts(self, schedule: Schedule) -> tuple[int, int]:
        """Of rows, and of the steps in one, with a vector as one."""
        rows, steps, vector = volume(self.kept), volume(self.reduced), schedule["vector"]
        return (rows // vector, steps) if schedule["across"] else (rows, steps // vector)

    def _settle(self, schedule: Schedule) -> Schedule | None:
        if self.reduced and not self.kept:
            schedule["across"] = 0
        along = self.kept if schedule["across"] else self.reduced
        schedule["vector"] = math.gcd(schedule["vector"], volume(along[-1:]))
        rows, steps = self._counts(schedule)
        team = schedule["team"] = min(schedule["team"], schedule["threads"], covering(steps))
        schedule["split"] = min(schedule["split"], covering(ceil_div(steps, team)))
        threads = schedule["threads"] = self._trimmed(schedule["threads"], rows * team)
        schedule["exchange"] &= team > 1 and not schedule["across"]
        posts = threads * (schedule["vector"] if schedule["across"] else 1) * (team > 1)
        needed = sum(shared_bytes(fold.dtype, posts) for fold in self.computation.folds)
        return schedule if needed <= self.target.group_bytes else None

    def _guesses(self) -> Iterable[Schedule]:
        threads, space = self._usual_threads, self.space
        is_light = len(self.computation.expressions) <= _WIDE_OPERATIONS
        for across, team, split in itertools.product(
            space["across"], space["team"][::2], space["split"][::4]
        ):
            team = min(team, threads)
            if split == 1 or team >= threads // 16:
                yield {
                    "threads": threads,
                    "team": team,
                    "split": split,
                    "across": across,
                    "vector": 4 if is_light else 1,
                    "exchange": space["exchange"][-1],
                }

    @functools.cached_property
    def _operations(self) -> tuple[int, int]:
        """For a step of every pass, and for the end of a row."""
        per_step = sum(operations(each.roots) + len(each.folds) for each in self._passes)
        return per_step, operations(output.value for output in self._row_outputs)

    def _loads(self, schedule: Schedule) -> Iterator[Load]:
        (rows, steps), (per_step, per_row) = self._counts(schedule), self._operations
        threads, team, split = schedule["threads"], schedule["team"], schedule["split"]
        trips = ceil_div(steps, team * split)
        work = schedule["vector"] * (trips * per_step + per_row)
        work += _TEAM_OPERATIONS * len(self.computation.folds) * (team > 1)
        waits = 1 + len(self._passes) * (trips / 2 + (team > 1))
        moved = self._traffic * self._waste(schedule)
        yield Load(ceil_div(rows, threads // team) * split, threads, work, waits, moved)
        if split > 1:
            yield finishing_load(volume(self.kept), split)

    def _waste(self, schedule: Schedule) -> float:
        """Bytes fetched for each one used, by the run that neighbouring threads read together."""
        largest = max(self.computation.accesses, key=lambda access: access.buffer.nbytes)
        team, across = schedule["team"], schedule["across"]
        along = (self.kept if across else self.reduced)[-1:]
        run = (schedule["threads"] // team if across else team) * schedule["vector"]
        if not along or stride_along(largest, along[0]) not in (0, 1):
            run = 1
        return max(1.0, _SECTOR_BYTES / (run * largest.dtype.itemsize))

    def build(self, schedule: Schedule, built: Built) -> None:
        part, outputs, finish = Variable("part", schedule["split"]), self._row_outputs, None
        if part.extent > 1:
            outputs, finish = split_folds(self.computation, part, self.kept, built)
        rows, _ = self._counts(schedule)
        blocks = ceil_div(rows, schedule["threads"] // schedule["team"])
        with grid(built, blocks * part.extent, schedule["threads"]) as thread:
            _Row(self, schedule, thread, part, blocks).emit(outputs)
        if finish and finish.outputs:
            finishing = GpuRows(finish, self.target)
            finishing.build(finishing.default, built)


def finishing_load(elements: int, parts: int) -> Load:
    """Of the function that combines the parts of a split reduction."""
    return Load(ceil_div(elements * parts, 4096), 256, 64, 4, 8 * elements * parts)


class _Row:
    """Writes what one thread does for its row."""

    def __init__(
        self, template: GpuRows, schedule: Schedule, thread: Thread, part: Variable, blocks: int
    ) -> None:
        self._template, self._builder = template, thread.builder
        self._across, self._lanes = bool(schedule["across"]), schedule["vector"]
        self._subgroup = template.target.subgroup if schedule["exchange"] else 1
        self._team = team = Team(thread, schedule["team"], interleaved=self._across)
        rows, self._steps = template._counts(schedule)
        row = thread.group % blocks * team.count + team.number
        self._exists = rows - 1 - row
        self._workers = team.size * part.extent
        self._worker = thread.group // blocks * team.size + team.member
        width = self._lanes if self._across else 1
        site = Site(self._builder, self._lanes, {part: thread.group // blocks})
        self._site = site.across(template.kept, row * width, width)

    def emit(self, outputs: list[Output]) -> None:
        builder, team, passes = self._builder, self._team, self._template._passes
        for current in passes:
            totals = self._fresh(current)
            for _ in builder.when(self._exists):
                self._sweep(current, totals)
            own = {fold: builder.snapshot(total) for fold, total in totals.items()}
            if not self._across:
                own = {fold: builder.fold_lanes(fold.combine, own[fold]) for fold in own}
            for fold, total in team.combined(own, self._subgroup).items():
                self._site.known[fold] = total
        if outputs and team.size > 1:
            builder.barrier()  # An output may replace an input that other members still read.
        for _ in builder.when(self._exists, 0 - team.member):
            self._site.write(outputs)

    def _fresh(self, current: Pass) -> dict[Fold, Value]:
        builder = self._builder
        return {
            fold: builder.mutable(
                builder.constant(identity(fold.combine, fold.dtype), fold.dtype, self._lanes)
            )
            for fold in current.folds
        }

    def _sweep(self, current: Pass, totals: dict[Fold, Value]) -> None:
        builder, trips = self._builder, ceil_div(self._steps, self._workers)
        is_sum = any(fold.combine is Op.ADD and fold.dtype.is_float for fold in current.folds)
        size = trips * self._lanes * len(self._template.computation.expressions)
        if size <= _UNROLLED_OPERATIONS:
            for trip in range(trips):
                self._advance(current, fixed(trip), totals)
        elif is_sum and trips > _SUM_BLOCK:
            length = max(_SUM_BLOCK, math.isqrt(trips))
            with builder.loop("block", ceil_div(trips, length)) as block:
                partial = self._fresh(current)
                with builder.loop("trip", length) as at:
                    self._advance(current, block * length + at, partial)
                for fold, total in totals.items():
                    builder.assign(total, builder.apply(fold.combine, total, partial[fold]))
        else:
            with builder.loop("trip", trips) as at:
                self._advance(current, at, totals)

    def _advance(self, current: Pass, trip: Index, totals: dict[Fold, Value]) -> None:
        builder, reduced = self._builder, self._template.reduced
        step = trip * self._workers + self._worker
        for _ in builder.when(self._steps - 1 - step):
            if self._across:
                site = self._site.at(unravel(step, reduced))
            else:
                site = self._site.across(reduced, step * self._lanes, self._lanes)
            for fold, total in totals.items():
                factors = [site.value(factor) for factor in fold.factors]
                builder.assign(total, accumulated(builder, fold, total, factors))
            site.write(current.outputs)
