"""The planner's interface to tuning: recorded times, measurement, search and races of plans."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from zyxc.backends.executable import Executable
from zyxc.backends.protocol import Backend
from zyxc.graph.dtypes import Array
from zyxc.kernel.template import Schedule
from zyxc.settings import Settings
from zyxc.stopwatch import stage
from zyxc.tune.farm.work_division import WorkDivision
from zyxc.tune.measure.in_plan import Entry, Host, InPlanTrials
from zyxc.tune.measure.timing import Duration
from zyxc.tune.measure.trials import TrialRunner
from zyxc.tune.progress import Gain
from zyxc.tune.records.calibration import Calibration
from zyxc.tune.records.history import DeviceRecords, History, Timing, point
from zyxc.tune.search.study import Proposal, Study
from zyxc.tune.tunable import Generated, Tunable

Batch: TypeAlias = list[tuple[Proposal, Executable]]

_FIRST_SCHEDULES = 4  # that are tried before a generated kernel is given up
_BATCH_SOURCE = 50_000  # characters for each thread
_MAX_BATCH = 8
_MAX_VARIANTS = 3  # of a plan in one race
# Compiling and checking for one race takes this long, or this many times as long as a race does.
_ROUND_SECONDS, _ROUND_RATIO = 1.5, 2
_TRIAL_SECONDS, _SECONDS_PER_CHARACTER = 0.05, 4e-6  # a first guess at that, on one thread
_INITIAL_SPENT = 0.2  # seconds first charged to each kernel, so that the slowest goes first
_BUSY_PENALTY = 2  # divides the priority of a kernel that another worker is tuning

# With `stop_early`, kernels below these thresholds are not searched.
_MIN_SECONDS = 4e-6
_MIN_SHARE = 0.03
_PATIENCE = 4  # trials without a gain, and up to `_MORE_PATIENCE` more by share of the time
_MORE_PATIENCE = 16


class Tuner:
    """One for each freeze. It starts nothing and writes nothing until it tries a schedule."""

    def __init__(self, backend: Backend, settings: Settings, memory: float = math.inf) -> None:
        """`memory` bounds the bytes that checking and timing generated code may take."""
        self._threads = settings.threads
        self._records = DeviceRecords(backend, settings)
        self._trials = TrialRunner(backend, settings, self._records, memory)
        self._in_plan = InPlanTrials(self._trials, self._records)
        self._learned = Calibration()  # refitted during the search
        self._effort = 1.0  # how long trials take, over the first guess
        self._coordinator = self._records.coordinator
        self._division = WorkDivision(self._coordinator, self._records, backend.fingerprint)
        self._studies: dict[str, Study] = {}
        self._exhausted: set[str] = set()
        self._spent: dict[str, float] = collections.defaultdict(lambda: _INITIAL_SPENT)
        self._coordinator.register_retry(self._retry_afterwards)

    def __enter__(self) -> Tuner:
        return self

    def __exit__(self, *exception: object) -> None:
        self._records.close()
        self._trials.close()

    @property
    def trials(self) -> int:
        """How many schedules this tuner has tried on the device."""
        return self._trials.count

    @property
    def gains(self) -> tuple[Gain, ...]:
        return tuple(self._trials.gains)

    @property
    def is_contended(self) -> bool:
        """Whether other processes took the cores during the latest timing."""
        return self._trials.is_contended

    @property
    def has_provisional_times(self) -> bool:
        """Whether any time that it gives was taken on a busy machine, and so is not on record."""
        return bool(self._records.provisional)

    @property
    def is_in_plan(self) -> bool:
        """Whether trials run inside the plan that hosts them."""
        return self._in_plan.reference is not None

    @functools.cached_property
    def _calibration(self) -> Calibration:
        return self._records.calibration()

    def estimate(self, kernel: Tunable, schedule: Schedule) -> float | None:
        """Modelled seconds, fitted to the records that there were before this freeze."""
        seconds = kernel.estimate(schedule)
        return seconds and seconds * self._calibration.factor(kernel.family, schedule)

    def first_schedules(self, kernel: Tunable) -> list[Schedule]:
        """The schedules that are checked in turn. If all are rejected, so is the kernel."""
        if kernel.is_strict or not isinstance(kernel, Generated):
            return list(kernel.default_schedules[: None if kernel.is_strict else _FIRST_SCHEDULES])
        first = kernel.default_schedules[:_FIRST_SCHEDULES]
        if not self._calibration.is_fitted:
            return first
        return sorted(first, key=lambda schedule: self.estimate(kernel, schedule) or 0)

    def observed(self, kernel: Tunable) -> Timing | None:
        """Its time in the untuned plan, which is known before the kernel is checked."""
        reference = self._in_plan.reference
        schedule = reference.schedules.get(kernel) if reference else None
        if schedule is None or self.is_rejected(kernel, schedule):
            return None
        seconds = self._in_plan.observed(kernel, schedule)
        return Timing(schedule, seconds) if seconds else None

    def tried(self, kernel: Tunable) -> int:
        """How many of the kernel's schedules are on record for this device."""
        return len(self._records.history(kernel).seconds)

    def best(self, kernel: Tunable) -> Timing | None:
        """The fastest checked schedule on record for this device."""
        return self._records.history(kernel).best

    def history(self, kernel: Tunable) -> History:
        """Every schedule on record for this device."""
        return self._records.history(kernel)

    def rejection(self, kernel: Tunable) -> str | None:
        """The first rejection's reason, if every schedule that was tried was rejected."""
        history = self._records.history(kernel)
        return None if history.best else next(iter(history.reasons.values()), None)

    def is_rejected(self, kernel: Tunable, schedule: Schedule) -> bool:
        return point(schedule) in self._records.history(kernel).reasons

    def outdated(self) -> set[str]:
        """The keys of the kernels that a farm has had records for since the last call."""
        keys, self._records.outdated = self._records.outdated, set()
        return keys

    def start(self) -> None:
        """Start the worker ahead of the first trial."""
        self._trials.start()

    @stage("tune")
    def profile(self, untuned: Entry) -> None:
        """Time its kernels where they run. If that works, so do later trials that have a host."""
        self._in_plan.begin(untuned)

    @stage("tune")
    def measure(
        self, kernels: Sequence[Tunable], deadline: float, host: Host | None = None
    ) -> None:
        """Find a first time for each kernel that has none, in order, until the deadline."""
        waiting = collections.deque({kernel.key: kernel for kernel in kernels}.values())
        while waiting and time.monotonic() < deadline:
            if batch := self._first_batch(waiting, deadline):
                self._run(batch, deadline, host)
                waiting.extendleft(proposal.kernel for proposal, _ in reversed(batch))
            elif waiting and time.monotonic() < deadline:
                self._division.wait()

    def _first_batch(self, waiting: collections.deque[Tunable], deadline: float) -> Batch:
        """Pop this worker's share of `waiting`. Kernels that others have claimed go to the back."""
        batch: Batch = []
        size, most, elsewhere = 0, len(waiting) / self._coordinator.size, []
        while waiting and len(batch) < most and time.monotonic() < deadline:
            if not (proposal := self._first_proposal(waiting[0])):
                waiting.popleft()
            elif self._division.is_taken(proposal):
                elsewhere.append(waiting.popleft())
            elif executable := self._trials.build(proposal):
                waiting.popleft()
                batch.append((proposal, executable))
                size += sum(len(code.source) for code in executable.codes)
                if size >= _BATCH_SOURCE * self._threads:
                    break
        waiting.extend(elsewhere)
        return batch

    def _first_proposal(self, kernel: Tunable) -> Proposal | None:
        if self._trials.can_try(kernel) and not self.best(kernel):
            earlier = itertools.islice(self._records.starting_points(kernel), 1)
            guesses = self.first_schedules(kernel)
            for origin, schedules in {"seed": earlier, "guess": guesses}.items():
                for schedule in schedules:
                    if not self.is_rejected(kernel, schedule):
                        return Proposal(kernel, schedule, origin)
        return None

    @stage("tune")
    def search(
        self,
        kernels: Sequence[tuple[Tunable, int]],
        deadline: float,
        *,
        stop_early: bool,
        host: Host | None = None,
    ) -> bool:
        """Improve kernels, given with how often each runs. False once nothing is worth trying.

        A later call carries on where this one stops.
        """
        self.measure([each for each, _ in kernels if not self.observed(each)], deadline, host)
        while time.monotonic() < deadline:
            if self._retry():
                continue
            if shares := self._worthwhile(kernels, stop_early):
                if host and self.is_in_plan:
                    self._advance_all(shares, host, deadline)
                    break
                kernel, _ = max(shares, key=lambda pair: self._priority(*pair))
                began = time.monotonic()
                self._advance(kernel)
                self._spent[kernel.key] += time.monotonic() - began
            elif any(self._division.is_busy(kernel) for kernel, _ in kernels):
                self._division.wait()
            else:
                return False
        is_pending = any(
            (self._first_proposal(each) and not self.observed(each)) or self._division.is_busy(each)
            for each, _ in kernels
        )
        return is_pending or bool(self._worthwhile(kernels, stop_early))

    def _priority(self, kernel: Tunable, share: float) -> float:
        """Workers prefer different kernels, since each trial builds on the one before."""
        penalty = _BUSY_PENALTY if self._division.is_busy(kernel) else 1
        return share / self._spent[kernel.key] / penalty

    def _worthwhile(
        self, kernels: Sequence[tuple[Tunable, int]], stop_early: bool
    ) -> list[tuple[Tunable, float]]:
        """The kernels still to be searched, each with its share of the time that all take."""
        seconds: dict[str, float] = collections.defaultdict(float)
        for kernel, count in kernels:
            if count > 0 and (best := self.best(kernel) or self.observed(kernel)):
                seconds[kernel.key] += count * best.seconds
        total = sum(seconds.values())

        def has_promise(kernel: Tunable) -> bool:
            history, share = self._records.history(kernel), seconds[kernel.key] / total
            return (
                (best := history.best or self.observed(kernel)) is not None
                and best.seconds >= _MIN_SECONDS
                and share >= _MIN_SHARE
                and history.stalled < _PATIENCE + _MORE_PATIENCE * share
            )

        distinct = {kernel.key: kernel for kernel, _ in kernels}
        return [
            (kernel, seconds[key] / total)
            for key, kernel in distinct.items()
            if key in seconds and key not in self._exhausted and self._trials.can_try(kernel)
            if not stop_early or has_promise(kernel)
        ]

    def _proposals(self, kernel: Tunable) -> Iterator[Proposal]:
        if kernel.key not in self._studies:
            history, seeds = self._records.history(kernel), self._records.seeds(kernel)
            correction = functools.partial(self._learned_factor, kernel.family)
            name = self._coordinator.name
            self._studies[kernel.key] = Study(kernel, history, seeds, name, correction)
        endless = iter(self._studies[kernel.key].propose, None)
        return itertools.filterfalse(self._division.is_taken, endless)

    def _learned_factor(self, family: str, schedule: Schedule) -> float:
        return self._learned.factor(family, schedule)

    def _advance(self, kernel: Tunable) -> None:
        if not self._try_some(self._proposals(kernel)):
            self._exhausted.add(kernel.key)

    def _advance_all(
        self, shares: Sequence[tuple[Tunable, float]], host: Host, deadline: float
    ) -> None:
        """One round: challengers for many kernels, which are all timed in one race."""
        self._learned = self._records.calibration()
        began, race = time.monotonic(), self._in_plan.race_seconds
        room = min(max(_ROUND_SECONDS, _ROUND_RATIO * race), deadline - began - race) / self._effort
        batch: Batch = []
        left, counts, guessed = dict(shares), collections.Counter[Tunable](), 0.0
        while left and (guessed < room or not batch) and time.monotonic() < deadline:
            kernel = max(left, key=lambda each: self._priority(each, left[each]))
            first = None if counts[kernel] else self._first_proposal(kernel)
            taken = [each[:2] for each in (first, *(own for own, _ in batch)) if each]
            challengers = (each for each in self._proposals(kernel) if each[:2] not in taken)
            if not (challenger := next(challengers, None)):
                self._exhausted.add(kernel.key)
            counts[kernel] += 1
            if not challenger or counts[kernel] == _MAX_VARIANTS:
                del left[kernel]
            for proposal in filter(None, (first, challenger)):
                if executable := self._trials.build(proposal):
                    batch.append((proposal, executable))
                    size = sum(len(code.source) for code in executable.codes)
                    seconds = _TRIAL_SECONDS + _SECONDS_PER_CHARACTER * size
                    self._spent[kernel.key] += seconds
                    guessed += seconds
        self._run(batch, deadline, host)
        if guessed:
            spent = time.monotonic() - began - self._in_plan.race_seconds
            self._effort = math.sqrt(self._effort * max(spent / guessed, 0.1))

    @stage("tune")
    def try_together(self, proposals: Iterable[Proposal], host: Host, deadline: float) -> None:
        """At most one for each kernel. They win together if the whole plan gains more that way."""
        wanted = [each for each in proposals if self._trials.can_try(each.kernel)]
        self.measure([each.kernel for each in wanted], deadline, host)
        fresh = (x for x in wanted if self.best(x.kernel) and not self.history(x.kernel).has(x[1]))
        if self.is_in_plan and time.monotonic() < deadline:
            batch = [(each, built) for each in fresh if (built := self._trials.build(each))]
            self._run(batch, deadline, host, as_one=True)

    def _retry(self) -> bool:
        """Try some of what other workers left unfinished. False if there is nothing."""
        return self._try_some(p for p in self._division.orphans() if self._trials.can_try(p.kernel))

    def _retry_afterwards(self) -> bool:
        self._records.note_arrivals()
        with contextlib.closing(self._records):
            return self._retry()

    def _try_some(self, proposals: Iterable[Proposal]) -> bool:
        """Run as many proposals as can be compiled in parallel. False if there are none."""
        few = list(itertools.islice(proposals, min(self._threads, _MAX_BATCH)))
        if batch := [(each, built) for each in few if (built := self._trials.build(each))]:
            self._run(batch)
        return bool(few)

    def _run(
        self,
        batch: Batch,
        deadline: float = math.inf,
        host: Host | None = None,
        as_one: bool = False,
    ) -> None:
        with self._division.claiming([proposal for proposal, _ in batch]) as won:
            own = [member for member in batch if member[0] in won]
            if own and host and self.is_in_plan:
                self._in_plan.run(own, host, deadline, as_one)
            elif own:
                self._trials.run(own, deadline)

    def may_race(self, executables: Sequence[Executable]) -> bool:
        """On made-up inputs, a `while_loop` may never end."""
        return not executables[0].may_not_end and self._trials.may_time(executables)

    @stage("tune")
    def race(self, executables: Sequence[Executable], duration: Duration) -> list[Array | None]:
        """For each whole plan, its seconds in each round. None for one that cannot be run."""
        if samples := self._trials.race(executables, duration):
            return [each[:, 0] for each in samples]
        working = [
            each
            for each in executables
            if executables[1:] and self._trials.race([each], Duration(0, 0))
        ]
        again = iter((working and self._trials.race(working, duration)) or ())
        found = (next(again, None) if each in working else None for each in executables)
        return [None if each is None else each[:, 0] for each in found]
