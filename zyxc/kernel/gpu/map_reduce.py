"""The GPU's map-reduce template: elementwise ops, and reductions over one set of axes."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator

from zyxc.kernel.cpu.target import stride_along
from zyxc.kernel.emitter import Emitter
from zyxc.kernel.gpu.grid import Thread, grid
from zyxc.kernel.gpu.group_reduce import Team, shared_bytes
from zyxc.kernel.gpu.live_space import LiveSpace, divided_up
from zyxc.kernel.gpu.target import LaunchCost, count_operations
from zyxc.kernel.gpu.template import GpuTemplate, next_power_of_two, powers_of_two
from zyxc.kernel.ir.computation import Output, Reduce
from zyxc.kernel.ir.index import Index, Variable, ceil_div, fixed, volume
from zyxc.kernel.ir.loops import Value
from zyxc.kernel.reductions import SUM_BLOCK, Pass, accumulate, passes_of, split_reductions
from zyxc.kernel.template import LoopModule, Schedule

MAX_SPLITS = 256
_UNROLLED_OPERATIONS = 160
_WIDE_OPERATIONS = 32  # the most in a kernel that is four elements wide by default
_SECTOR_BYTES = 32  # the least that a load fetches
_TEAM_OPERATIONS = 40


class GpuMapReduce(GpuTemplate):
    """Teams of threads each reduce one row, which is one point of the parallel axes.

    threads: in a group
    team: threads of a group that share a row
    split: groups that share a row; a second function combines their partial results
    across: 1 if adjacent threads take adjacent rows, 0 if adjacent steps of one row
    vector: elements that a thread takes at once, in that same direction
    exchange: 1 to reduce with subgroup shuffles before going through shared memory
    """

    name = "gpu-rows"

    @functools.cached_property
    def space(self) -> dict[str, tuple[int, ...]]:
        reductions = self.computation.reductions
        # for partial results
        has_room = len(self.computation.buffers) + len(reductions) <= self.target.arguments
        can_split = self.reduction_axes and reductions and len(self._passes) == 1 and has_room
        return {
            "threads": self._group_sizes,
            "team": powers_of_two(1, self.target.group_threads if self.reduction_axes else 1),
            "split": powers_of_two(1, MAX_SPLITS if can_split else 1),
            "across": (0, 1) if self.reduction_axes else (1,),
            "vector": (1, 2, 4),
            "exchange": (0, 1) if self.target.subgroup > 1 else (0,),
        }

    @functools.cached_property
    def _passes(self) -> list[Pass]:
        return passes_of(self.computation)

    def _counts(self, schedule: Schedule) -> tuple[int, int]:
        """The number of rows and of steps in a row, counting a vector as one."""
        rows, steps, vector = self.rows, self.row_length, schedule["vector"]
        return (rows // vector, steps) if schedule["across"] else (rows, steps // vector)

    def _canonicalize(self, schedule: Schedule) -> Schedule | None:
        if self.reduction_axes and not self.parallel_axes:
            schedule["across"] = 0
        along = self.parallel_axes if schedule["across"] else self.reduction_axes
        schedule["vector"] = math.gcd(schedule["vector"], volume(along[-1:]))
        rows, steps = self._counts(schedule)
        team = min(schedule["team"], schedule["threads"], next_power_of_two(steps))
        schedule["team"] = team
        schedule["split"] = min(schedule["split"], next_power_of_two(ceil_div(steps, team)))
        threads = schedule["threads"] = self._trimmed(schedule["threads"], rows * team)
        schedule["exchange"] &= team > 1 and not schedule["across"]
        slots = threads * (schedule["vector"] if schedule["across"] else 1) if team > 1 else 0
        needed = sum(shared_bytes(each.dtype, slots) for each in self.computation.reductions)
        return schedule if needed <= self.target.group_bytes else None

    def _heuristic_schedules(self) -> Iterable[Schedule]:
        threads, space = self._default_threads, self.space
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
        """For one step of all the passes, and for a row's epilogue."""
        per_step = sum(count_operations(each.roots) + len(each.reductions) for each in self._passes)
        return per_step, count_operations(output.value for output in self.computation.epilogue)

    def _launches(self, schedule: Schedule) -> Iterator[LaunchCost]:
        (rows, steps), (per_step, per_row) = self._counts(schedule), self._operations
        threads, team, split = schedule["threads"], schedule["team"], schedule["split"]
        iterations = ceil_div(steps, team * split)
        work = schedule["vector"] * (iterations * per_step + per_row)
        work += _TEAM_OPERATIONS * len(self.computation.reductions) if team > 1 else 0
        stalls = 1 + len(self._passes) * (iterations / 2 + (team > 1))
        traffic = self._traffic * self._overfetch(schedule)
        yield LaunchCost(ceil_div(rows, threads // team) * split, threads, work, stalls, traffic)
        if split > 1:
            yield combining_launch(self.rows, split)

    def _overfetch(self, schedule: Schedule) -> float:
        """Bytes fetched for each byte used, given how well adjacent threads' loads coalesce."""
        largest = max(self.computation.accesses, key=lambda access: access.buffer.nbytes)
        team, across = schedule["team"], schedule["across"]
        along = (self.parallel_axes if across else self.reduction_axes)[-1:]
        run = (schedule["threads"] // team if across else team) * schedule["vector"]
        if not along or stride_along(largest, along[0]) not in (0, 1):
            run = 1
        return max(1.0, _SECTOR_BYTES / (run * largest.dtype.itemsize))

    def build(self, schedule: Schedule, module: LoopModule) -> None:
        part = Variable("part", schedule["split"])
        outputs, epilogue = self.computation.epilogue, None
        if part.extent > 1:
            outputs, epilogue = split_reductions(self.computation, part, self.parallel_axes, module)
        rows, _ = self._counts(schedule)
        blocks = ceil_div(rows, schedule["threads"] // schedule["team"])
        with grid(module, blocks * part.extent, schedule["threads"]) as thread:
            _RowEmitter(self, schedule, thread, part).emit(outputs)
        if epilogue and epilogue.outputs:
            GpuMapReduce(epilogue, self.target).build_default(module)


def combining_launch(elements: int, parts: int) -> LaunchCost:
    """The launch that combines the partial results of a split reduction."""
    return LaunchCost(ceil_div(elements * parts, 4096), 256, 64, 4, 8 * elements * parts)


class _RowEmitter:
    """Emits one thread's work on its row."""

    def __init__(
        self, template: GpuMapReduce, schedule: Schedule, thread: Thread, part: Variable
    ) -> None:
        self._template, self._builder = template, thread.builder
        self._across, self._lanes = bool(schedule["across"]), schedule["vector"]
        self._subgroup = template.target.subgroup if schedule["exchange"] else 1
        self._team = team = Team(thread, schedule["team"], interleaved=self._across)
        width, self._step_width = (self._lanes, 1) if self._across else (1, self._lanes)
        self._rows = LiveSpace(self._builder, template.parallel_axes, width)
        self._steps = LiveSpace(self._builder, template.reduction_axes, self._step_width)
        self._step_count = self._steps.count // self._step_width
        rows, blocks = (
            self._rows.count // width,
            ceil_div(template._counts(schedule)[0], team.count),
        )
        first = thread.group % blocks * team.count
        self._has_rows, self._in_bounds = rows - 1 - first, rows - 1 - (first + team.number)
        self._start, self._width = (first + team.number) * width, width
        self._workers = team.size * part.extent
        self._worker = thread.group // blocks * team.size + team.member
        self._emitter = Emitter(self._builder, self._lanes, {part: thread.group // blocks})

    def emit(self, outputs: list[Output]) -> None:
        for _ in self._builder.when(self._has_rows):  # It is the same for the whole group.
            self._emitter = self._rows.at(self._emitter, self._start, self._width)
            self._row(outputs)

    def _row(self, outputs: list[Output]) -> None:
        builder, team, passes = self._builder, self._team, self._template._passes
        for current in passes:
            totals = self._new_accumulators(current)
            for _ in builder.when(self._in_bounds):
                self._reduction_loop(current, totals)
            own = {reduction: builder.snapshot(total) for reduction, total in totals.items()}
            if not self._across:
                own = {each: builder.reduce_lanes(each.combine, own[each]) for each in own}
            for reduction, total in team.all_reduce(own, self._subgroup).items():
                self._emitter.known[reduction] = total
        has_just_met = team.size <= self._subgroup and passes and not passes[-1].outputs
        if team.size > 1 and not has_just_met and self._may_overwrite(outputs):
            builder.barrier()  # Other members may still be reading that input.
        for _ in builder.when(self._in_bounds, 0 - team.member):
            self._emitter.write(outputs)

    def _may_overwrite(self, outputs: list[Output]) -> bool:
        """An output may alias an input of its own size."""
        computation, sizes = self._template.computation, {x.buffer.size for x, _ in outputs}
        return any(
            each.buffer.size in sizes for each in computation.accesses[len(computation.outputs) :]
        )

    def _new_accumulators(self, current: Pass) -> dict[Reduce, Value]:
        builder = self._builder
        return {
            each: builder.mutable(builder.identity(each.combine, each.dtype, self._lanes))
            for each in current.reductions
        }

    def _reduction_loop(self, current: Pass, totals: dict[Reduce, Value]) -> None:
        builder, live = self._builder, divided_up(self._step_count, self._workers)
        iterations = live.high
        size = iterations * self._lanes * len(self._template.computation.expressions)
        if size <= _UNROLLED_OPERATIONS:
            for iteration in range(iterations):
                self._step(current, fixed(iteration), totals)
        elif current.sums_floats and iterations > SUM_BLOCK:
            length = max(SUM_BLOCK, math.isqrt(iterations))
            with builder.loop("block", divided_up(live, length)) as block:
                partial = self._new_accumulators(current)
                trips = (live - block * length).clamped(0, length) if live.terms else length
                with builder.loop("trip", trips) as at:
                    self._step(current, block * length + at, partial)
                for each, total in totals.items():
                    builder.assign(total, builder.apply(each.combine, total, partial[each]))
        else:
            with builder.loop("trip", live) as at:
                self._step(current, at, totals)

    def _step(self, current: Pass, iteration: Index, totals: dict[Reduce, Value]) -> None:
        builder, step = self._builder, iteration * self._workers + self._worker
        for _ in builder.when(self._step_count - 1 - step):
            lanes = None if self._across else self._lanes
            emitter = self._steps.at(self._emitter, step * self._step_width, lanes)
            for reduction, total in totals.items():
                factors = [emitter.value(factor) for factor in reduction.factors]
                after = accumulate(builder, reduction, total, factors)
                builder.assign(total, self._steps.where_live(emitter, after, total))
            emitter.write(current.outputs)
