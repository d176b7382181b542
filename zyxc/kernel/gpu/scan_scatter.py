"""The GPU's templates for scans and scatters, whose steps must run in order."""

import functools
from collections.abc import Iterable, Iterator

from zyxc.graph.ops import Op
from zyxc.kernel.emitter import Emitter
from zyxc.kernel.gpu.grid import GpuBuilder, grid
from zyxc.kernel.gpu.group_reduce import Team, shared_bytes
from zyxc.kernel.gpu.live_space import LiveSpace, divided_up
from zyxc.kernel.gpu.target import LaunchCost, count_operations
from zyxc.kernel.gpu.template import GpuTemplate, next_power_of_two, powers_of_two
from zyxc.kernel.ir.computation import Lookup
from zyxc.kernel.ir.index import Index, ceil_div
from zyxc.kernel.ir.loops import Value
from zyxc.kernel.template import LoopModule, Schedule

_MAX_OWNERS = 1024


class GpuScan(GpuTemplate):
    """Each thread of a team reduces a chunk of the row, then scans it from the earlier totals.

    threads: in a group
    team: threads that share a row
    """

    name = "gpu-scan"

    @functools.cached_property
    def space(self) -> dict[str, tuple[int, ...]]:
        (scan,) = self.computation.reductions
        # A chunk's product may overflow where the running product has long been zero.
        is_serial = scan.combine is Op.MUL and scan.dtype.is_float
        teams = powers_of_two(1, 1 if is_serial else self.target.group_threads)
        return {"threads": self._group_sizes, "team": teams}

    def _canonicalize(self, schedule: Schedule) -> Schedule | None:
        (scan,) = self.computation.reductions
        team = min(schedule["team"], schedule["threads"], next_power_of_two(self.row_length))
        threads = self._trimmed(schedule["threads"], self.rows * team)
        fits = team == 1 or shared_bytes(scan.dtype, threads) <= self.target.group_bytes
        return {"threads": threads, "team": team} if fits else None

    def _heuristic_schedules(self) -> Iterable[Schedule]:
        return ({"threads": self._default_threads, "team": n} for n in self.space["team"][::2])

    def _launches(self, schedule: Schedule) -> Iterator[LaunchCost]:
        threads, team = schedule["threads"], schedule["team"]
        steps = ceil_div(self.row_length, team) * (1 + (team > 1))
        work = steps * (2 + count_operations(self.computation.reductions[0].factors)) + 4 * team
        groups = ceil_div(self.rows, threads // team)
        yield LaunchCost(groups, threads, work, 1 + steps / 2, self._traffic * (1 + (team > 1)))

    def build(self, schedule: Schedule, module: LoopModule) -> None:
        threads, size = schedule["threads"], schedule["team"]
        with grid(module, ceil_div(self.rows, threads // size), threads) as thread:
            builder, team = thread.builder, Team(thread, size, interleaved=True)
            rows, first = LiveSpace(builder, self.parallel_axes), thread.group * team.count
            for _ in builder.when(rows.count - 1 - first):
                emitter = rows.at(Emitter(builder, 1), row := first + team.number)
                self._scan_row(builder, emitter, team, rows.count - 1 - row)

    def _scan_row(self, builder: GpuBuilder, row: Emitter, team: Team, in_bounds: Index) -> None:
        (scan,) = self.computation.reductions
        start = builder.identity(scan.combine, scan.dtype)
        total = builder.mutable(start)
        if team.size > 1:
            self._scan_chunk(row, team, in_bounds, total, writes=False)
            shared = team.shared_slots(total)
            builder.store(team.slot(shared, team.member), total)
            builder.barrier()
            builder.assign(total, start)
            with builder.loop("earlier", team.member) as earlier:
                theirs = builder.load(team.slot(shared, earlier))
                builder.assign(total, builder.apply(scan.combine, total, theirs))
        self._scan_chunk(row, team, in_bounds, total, writes=True)

    def _scan_chunk(
        self, row: Emitter, team: Team, in_bounds: Index, total: Value, writes: bool
    ) -> None:
        builder, (scan,) = row.builder, self.computation.reductions
        steps = LiveSpace(builder, self.reduction_axes)
        (term,), chunk = scan.factors, divided_up(steps.count, team.size)
        with builder.loop("step", chunk) as step:
            position = builder.product(team.member, chunk) + step
            for _ in builder.when(in_bounds, steps.count - 1 - position):
                emitter = steps.at(row, position)
                after = builder.apply(scan.combine, total, emitter.value(term))
                emitter.known[scan] = steps.where_live(emitter, after, total)
                builder.assign(total, emitter.known[scan])
                emitter.write(self.computation.outputs if writes else ())


class GpuScatter(GpuTemplate):
    """One thread owns each target and applies its updates in order, so no atomics are needed.

    threads: in a group
    owners: threads that go through one row's updates, each for its own share of the targets
    """

    name = "gpu-scatter"

    @functools.cached_property
    def _lookup(self) -> Lookup | None:
        variables = self.computation.outputs[0].target.index.variables
        return next((each for each in variables if isinstance(each, Lookup)), None)

    @functools.cached_property
    def space(self) -> dict[str, tuple[int, ...]]:
        targets = self._lookup.extent if self._lookup and self.reduction_axes else 1
        return {
            "threads": self._group_sizes,
            "owners": powers_of_two(1, min(targets, _MAX_OWNERS)),
        }

    def _canonicalize(self, schedule: Schedule) -> Schedule:
        needed = self.rows * schedule["owners"]
        return schedule | {"threads": self._trimmed(schedule["threads"], needed)}

    def _heuristic_schedules(self) -> Iterable[Schedule]:
        return ({"threads": self._default_threads, "owners": n} for n in self.space["owners"][::2])

    def _launches(self, schedule: Schedule) -> Iterator[LaunchCost]:
        threads, owners, updates = schedule["threads"], schedule["owners"], self.row_length
        own = ceil_div(updates, owners)
        work = 8 * updates + own * count_operations([self.computation.outputs[0].value])
        groups = ceil_div(self.rows * owners, threads)
        yield LaunchCost(groups, threads, work, own + updates / 16, self._traffic)

    def build(self, schedule: Schedule, module: LoopModule) -> None:
        threads, owners, rows = schedule["threads"], schedule["owners"], self.rows
        with grid(module, ceil_div(rows * owners, threads), threads) as thread:
            builder, worker = thread.builder, thread.group * threads + thread.number
            live, updates = (
                LiveSpace(builder, x) for x in (self.parallel_axes, self.reduction_axes)
            )
            for _ in builder.when(rows * owners - 1 - worker, live.count - 1 - worker % rows):
                row = live.at(Emitter(builder, 1), worker % rows)
                with builder.loop("update", updates.count) as update:
                    emitter = updates.at(row, update)
                    for _ in builder.when(*self._is_owned(emitter, worker // rows, owners)):
                        emitter.write(self.computation.outputs)

    def _is_owned(self, emitter: Emitter, owner: Index, owners: int) -> tuple[Index, ...]:
        if self._lookup is None or owners == 1:
            return ()
        target = emitter.builder.bind(emitter.value(self._lookup.value), self._lookup.extent)
        return target % owners - owner, owner - target % owners
