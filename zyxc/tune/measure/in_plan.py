"""Trials inside a plan, where caches are as a replay leaves them, and many share each run."""

from __future__ import annotations

import collections
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from zyxc.autotune_db import Verdict
from zyxc.backends.executable import Executable
from zyxc.graph.dtypes import Array
from zyxc.kernel.template import Schedule
from zyxc.tune.measure.timing import Duration, Ratio
from zyxc.tune.measure.trials import TrialRunner
from zyxc.tune.measure.worker_tasks import Result
from zyxc.tune.records.history import DeviceRecords, Point, point
from zyxc.tune.search.study import Proposal
from zyxc.tune.tunable import Tunable

_FIRST, _LATER = Duration(0.15, 0.2), Duration(0.12, 2.0)  # for each plan in a race
_SAMPLES_KEPT = 9

# For each kernel of a plan, its seconds for one run in each round.
_Times: TypeAlias = dict[Tunable, Array]


class Entry(NamedTuple):
    """A plan, and which kernel each of its steps belongs to."""

    executable: Executable
    owners: Sequence[Tunable | None]
    runs: Mapping[Tunable, int]
    schedules: Mapping[Tunable, Schedule]


# Builds the plan that is being tuned, with other schedules for some of its kernels.
Host: TypeAlias = Callable[[Mapping[Tunable, Schedule]], Entry]


class InPlanTrials:
    """All times are scaled to the speed that the machine had when the first plan was profiled."""

    def __init__(self, trials: TrialRunner, records: DeviceRecords) -> None:
        self._trials, self._records = trials, records
        self.reference: Entry | None = None  # None until it is profiled, or once a race has failed
        self.race_seconds = 0.0  # that the last race took
        self._observed: dict[tuple[str, Point], Result] = {}

    def begin(self, reference: Entry) -> None:
        """Profile the plan that `tune=0` would run. Only it may run before it is checked."""
        if self._race([reference], _FIRST):
            self.reference = reference

    def observed(self, kernel: Tunable, schedule: Schedule) -> float | None:
        """The time of a kernel in any plan so far, which is not on record until it is checked."""
        found = self._observed.get((kernel.key, point(schedule)))
        return float(np.median(found.samples)) if found else None

    def run(
        self,
        batch: Sequence[tuple[Proposal, Executable]],
        host: Host,
        deadline: float,
        as_one: bool = False,
    ) -> None:
        """Check each proposal alone, then time all that pass. `as_one` lets them win together."""
        passed = self._trials.checked(batch, deadline)
        waiting = [member for member in passed if not self._record_observed(member[0])]
        if not waiting:
            return
        assert self.reference
        base = host({})
        changes = _spread([each for each, _ in waiting], base)
        entries = [base, *map(host, changes)]
        is_anchored = all(self._records.history(each.kernel).best for each, _ in waiting)
        raced = entries if is_anchored else [*entries, self.reference]
        times = self._race(raced, _LATER)
        if times is None:
            self.reference = None  # Trials of single kernels will find the fault.
            self._trials.run(waiting, deadline)
        elif times:
            shared = _shared_gain(base, changes[0], *times[:2]) if as_one else None
            ran = list(zip(entries, times, strict=False))
            idle = [x for x in waiting if not self._record_raced(x[0], ran, shared)]
            self._trials.run(idle, deadline)

    def _record_raced(
        self, proposal: Proposal, ran: Sequence[tuple[Entry, _Times]], shared: Ratio | None
    ) -> bool:
        """False if it never ran, as in a branch that was not taken. The incumbents ran first."""
        kernel, (base, incumbents) = proposal.kernel, ran[0]
        samples = next(times for entry, times in ran if _has(entry, proposal)).get(kernel)
        if samples is None or kernel not in incumbents:
            return False
        if not self._record_observed(proposal):
            anchor = self._known(kernel, base.schedules[kernel])
            assert anchor
            ratio = shared or Ratio.of(samples, incumbents[kernel])
            outcome = Result(Verdict.OK, samples=_quantiles(samples).tolist())
            self._trials.record_challenger(proposal, outcome, anchor * ratio.cautious)
        return True

    def _record_observed(self, proposal: Proposal) -> bool:
        """Record a kernel's first time, if it has none and a race has given one."""
        kernel, schedule, _ = proposal
        if self._records.history(kernel).best or not (seconds := self.observed(kernel, schedule)):
            return False
        self._trials.record(proposal, self._observed[kernel.key, point(schedule)], seconds)
        return True

    def _known(self, kernel: Tunable, schedule: Schedule) -> float | None:
        recorded = self._records.history(kernel).seconds.get(point(schedule), math.inf)
        return recorded if recorded < math.inf else self.observed(kernel, schedule)

    def _race(self, entries: Sequence[Entry], each: Duration) -> list[_Times] | None:
        """None if they cannot be run, and empty if the machine was too busy to tell anything."""
        began = time.monotonic()
        duration = Duration(*(seconds * len(entries) for seconds in each))
        samples = self._trials.race([x.executable for x in entries], duration, by_step=True)
        self.race_seconds = time.monotonic() - began
        if samples is None or self._trials.is_contended:
            return None if samples is None else []
        times = [_by_kernel(*pair) for pair in zip(entries, samples, strict=True)]
        then = now = 0.0
        for entry, own in zip(entries, times, strict=True):
            for kernel, taken in own.items():
                if known := self._known(kernel, entry.schedules[kernel]):
                    then += known * entry.runs[kernel]
                    now += float(np.median(taken)) * entry.runs[kernel]
        for entry, own in zip(entries, times, strict=True):
            for kernel, taken in own.items():
                scaled = (_quantiles(taken) * (then / now if now else 1)).tolist()
                key = kernel.key, point(entry.schedules[kernel])
                self._observed.setdefault(key, Result(Verdict.OK, samples=scaled))
        return times


def _quantiles(samples: Array) -> Array:
    return np.asarray(np.quantile(samples, np.linspace(0.1, 0.9, _SAMPLES_KEPT)))


def _has(entry: Entry, proposal: Proposal) -> bool:
    return entry.schedules.get(proposal.kernel) == proposal.schedule


def _spread(proposals: Sequence[Proposal], base: Entry) -> list[dict[Tunable, Schedule]]:
    """The fewest variants of `base` that hold all of the proposals."""
    changes: list[dict[Tunable, Schedule]] = []
    for kernel, schedule, _ in (each for each in proposals if not _has(base, each)):
        if all(kernel in each for each in changes):
            changes.append({})
        next(each for each in changes if kernel not in each)[kernel] = schedule
    return changes


def _by_kernel(entry: Entry, samples: Array) -> _Times:
    steps = collections.defaultdict(list)
    for at, kernel in enumerate(entry.owners):
        if kernel:
            steps[kernel].append(at)
    totals = {kernel: samples[:, own].sum(1) / entry.runs[kernel] for kernel, own in steps.items()}
    return {kernel: total for kernel, total in totals.items() if total.all()}


def _shared_gain(
    base: Entry, changed: Mapping[Tunable, Schedule], before: _Times, after: _Times
) -> Ratio | None:
    """If changes help more through their neighbours than alone, each gets an equal part of that."""
    total, varied = (sum(base.runs[k] * x for k, x in each.items()) for each in (before, after))
    own = {kernel: base.runs[kernel] * before[kernel] for kernel in changed if kernel in before}
    if not (own and Ratio.of(np.asarray(varied), np.asarray(total)).is_clear_win):
        return None
    part = np.asarray(sum(own.values()))
    together = Ratio.of(np.maximum(part + varied - total, part / 2), part)
    apart = sum(
        np.median(x) * min(1, Ratio.of(after[k], before[k]).cautious) for k, x in own.items()
    )
    return together if together.cautious * np.median(part) < apart else None
