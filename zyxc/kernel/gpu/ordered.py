"""The GPU templates for work that has an order: scans and scatters."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator

from zyxc.graph.ops import Op, identity
from zyxc.kernel.computation import Lookup
from zyxc.kernel.gpu.grid import grid
from zyxc.kernel.gpu.target import Load, operations
from zyxc.kernel.gpu.team import Team, shared_bytes
from zyxc.kernel.gpu.template import GpuTemplate, covering, powers_of_two
from zyxc.kernel.index import Index, ceil_div, unravel, volume
from zyxc.kernel.loops import Value
from zyxc.kernel.site import Site
from zyxc.kernel.template import Built, Schedule

_MOST_OWNERS = 1024


class GpuScan(GpuTemplate):
    """Each member of a team totals a chunk of the row, then scans it from the totals before it.

    threads: in a group
    team: threads that share a row
    """

    name = "gpu-scan"

    @functools.cached_property
    def space(self) -> dict[str, tuple[int, ...]]:
        (fold,) = self.computation.folds
        # A chunk's product may overflow where the running product has long been zero.
        is_serial = fold.combine is Op.MUL and fold.dtype.is_float
        teams = powers_of_two(1, 1 if is_serial else self.target.group_threads)
        return {"threads": self._group_sizes, "team": teams}

    def _settle(self, schedule: Schedule) -> Schedule | None:
        (fold,) = self.computation.folds
        team = min(schedule["team"], schedule["threads"], covering(volume(self.reduced)))
        threads = self._trimmed(schedule["threads"], volume(self.kept) * team)
        fits = team == 1 or shared_bytes(fold.dtype, threads) <= self.target.group_bytes
        return {"threads": threads, "team": team} if fits else None

    def _guesses(self) -> Iterable[Schedule]:
        return ({"threads": self._usual_threads, "team": team} for team in self.space["team"][::2])

    def _loads(self, schedule: Schedule) -> Iterator[Load]:
        threads, team = schedule["threads"], schedule["team"]
        steps = ceil_div(volume(self.reduced), team) * (1 + (team > 1))
        work = steps * (2 + operations(self.computation.folds[0].factors)) + 4 * team
        groups = ceil_div(volume(self.kept), threads // team)
        yield Load(groups, threads, work, 1 + steps / 2, self._traffic * (1 + (team > 1)))

    def build(self, schedule: Schedule, built: Built) -> None:
        (fold,), rows = self.computation.folds, volume(self.kept)
        threads, size = schedule["threads"], schedule["team"]
        with grid(built, ceil_div(rows, threads // size), threads) as thread:
            builder, team = thread.builder, Team(thread, size, interleaved=True)
            row = thread.group * team.count + team.number
            site = Site(builder, 1, unravel(row, self.kept))
            start = builder.constant(identity(fold.combine, fold.dtype), fold.dtype)
            total = builder.mutable(start)
            if size > 1:
                self._scan_chunk(site, team, rows - 1 - row, total, writes=False)
                board = team.board(total)
                builder.store(team.slot(board, team.member), total)
                builder.barrier()
                builder.assign(total, start)
                with builder.loop("earlier", team.member) as earlier:
                    theirs = builder.load(team.slot(board, earlier))
                    builder.assign(total, builder.apply(fold.combine, total, theirs))
            self._scan_chunk(site, team, rows - 1 - row, total, writes=True)

    def _scan_chunk(self, row: Site, team: Team, exists: Index, total: Value, writes: bool) -> None:
        builder, (fold,), length = row.builder, self.computation.folds, volume(self.reduced)
        chunk = ceil_div(length, team.size)
        with builder.loop("step", chunk) as step:
            position = team.member * chunk + step
            for _ in builder.when(exists, length - 1 - position):
                site = row.at(unravel(position, self.reduced))
                site.known[fold] = builder.apply(fold.combine, total, site.value(*fold.factors))
                builder.assign(total, site.known[fold])
                site.write(self.computation.outputs if writes else ())


class GpuScatter(GpuTemplate):
    """Each target has one owner, which applies its updates in order, so no atomics are needed.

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
        targets = self._lookup.extent if self._lookup and self.reduced else 1
        return {
            "threads": self._group_sizes,
            "owners": powers_of_two(1, min(targets, _MOST_OWNERS)),
        }

    def _settle(self, schedule: Schedule) -> Schedule:
        needed = volume(self.kept) * schedule["owners"]
        return schedule | {"threads": self._trimmed(schedule["threads"], needed)}

    def _guesses(self) -> Iterable[Schedule]:
        return ({"threads": self._usual_threads, "owners": n} for n in self.space["owners"][::2])

    def _loads(self, schedule: Schedule) -> Iterator[Load]:
        threads, owners, updates = schedule["threads"], schedule["owners"], volume(self.reduced)
        own = ceil_div(updates, owners)
        work = 8 * updates + own * operations([self.computation.outputs[0].value])
        groups = ceil_div(volume(self.kept) * owners, threads)
        yield Load(groups, threads, work, own + updates / 16, self._traffic)

    def build(self, schedule: Schedule, built: Built) -> None:
        threads, owners, rows = schedule["threads"], schedule["owners"], volume(self.kept)
        with grid(built, ceil_div(rows * owners, threads), threads) as thread:
            builder, worker = thread.builder, thread.group * threads + thread.number
            row = Site(builder, 1, unravel(worker % rows, self.kept))
            for _ in builder.when(rows * owners - 1 - worker):
                with builder.loop("update", volume(self.reduced)) as update:
                    site = row.at(unravel(update, self.reduced))
                    for _ in builder.when(*self._is_owned(site, worker // rows, owners)):
                        site.write(self.computation.outputs)

    def _is_owned(self, site: Site, owner: Index, owners: int) -> tuple[Index, ...]:
        if self._lookup is None or owners == 1:
            return ()
        target = site.builder.bind(site.value(self._lookup.value), self._lookup.extent)
        return target % owners - owner, owner - target % owners
