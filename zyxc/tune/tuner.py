"""What the planner asks of tuning: times on record, first measurements, searches and races."""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import time
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from zyxc.backends.executable import Executable
from zyxc.backends.protocol import Backend
from zyxc.kernel.template import Schedule
from zyxc.settings import Settings
from zyxc.tune.ledger import History, Ledger, Timing, point
from zyxc.tune.progress import Gain
from zyxc.tune.rota import Rota
from zyxc.tune.study import Proposal, Study
from zyxc.tune.trials import Trials
from zyxc.tune.tunable import Tunable

Batch: TypeAlias = list[tuple[Proposal, Executable]]

_FIRST_GUESSES = 4  # that are tried before a generated kernel is given up
_BATCH_SOURCE = 50_000  # characters for each thread
_MOST_AT_ONCE = 8
_HEAD_START = 0.2  # seconds that each kernel counts as having had, so that the largest goes first
_CROWDED = 2  # times less urgent, for a kernel that another worker is busy with

# What `stop_early` leaves alone.
_LEAST_SECONDS = 4e-6
_LEAST_SHARE = 0.03
_PATIENCE = 4  # trials without a gain, and up to `_MORE_PATIENCE` more by share of the time
_MORE_PATIENCE = 16


def first_guesses(kernel: Tunable) -> list[Schedule]:
    """The schedules that are checked in turn. If all are rejected, so is the kernel."""
    return kernel.guesses[: None if kernel.is_strict else _FIRST_GUESSES]


class Tuner:
    """One for each freeze. It starts nothing and writes nothing until it tries a schedule."""

    def __init__(self, backend: Backend, settings: Settings) -> None:
        self._threads = settings.threads
        self._ledger = Ledger(backend, settings)
        self._trials = Trials(backend, settings, self._ledger)
        self._crew = self._ledger.crew
        self._rota = Rota(self._crew, self._ledger, backend.fingerprint)
        self._studies: dict[str, Study] = {}
        self._exhausted: set[str] = set()
        self._spent: dict[str, float] = collections.defaultdict(lambda: _HEAD_START)
        self._crew.stand_by(self._retry_afterwards)

    def __enter__(self) -> Tuner:
        return self

    def __exit__(self, *exception: object) -> None:
        self._ledger.close()
        self._trials.close()

    @property
    def trials(self) -> int:
        """How many schedules this tuner has tried on the device."""
        return self._trials.count

    @property
    def gains(self) -> tuple[Gain, ...]:
        return tuple(self._trials.gains)

    def tried(self, kernel: Tunable) -> int:
        """How many of the kernel's schedules are on record for this device."""
        return len(self._ledger.history(kernel).seconds)

    def best(self, kernel: Tunable) -> Timing | None:
        """The fastest checked schedule on record for this device."""
        return self._ledger.history(kernel).best

    def history(self, kernel: Tunable) -> History:
        """Every schedule on record for this device."""
        return self._ledger.history(kernel)

    def rejection(self, kernel: Tunable) -> str | None:
        """Why, if every schedule that was tried was rejected."""
        history = self._ledger.history(kernel)
        return None if history.best else next(iter(history.reasons.values()), None)

    def is_rejected(self, kernel: Tunable, schedule: Schedule) -> bool:
        return point(schedule) in self._ledger.history(kernel).reasons

    def outdated(self) -> set[str]:
        """The keys of the kernels that a farm has had records for since the last call."""
        keys, self._ledger.outdated = self._ledger.outdated, set()
        return keys

    def measure(self, kernels: Sequence[Tunable], deadline: float) -> None:
        """Find a first time for each kernel that has none, in order, until the deadline."""
        waiting = collections.deque({kernel.key: kernel for kernel in kernels}.values())
        while waiting and time.monotonic() < deadline:
            if batch := self._first_batch(waiting, deadline):
                self._run(batch, deadline)
                waiting.extendleft(proposal.kernel for proposal, _ in reversed(batch))
            elif waiting and time.monotonic() < deadline:
                self._rota.wait()

    def _first_batch(self, waiting: collections.deque[Tunable], deadline: float) -> Batch:
        """This worker's part of `waiting`, taken out of it. What others have goes to the back."""
        batch: Batch = []
        size, most, elsewhere = 0, len(waiting) / self._crew.size, []
        while waiting and len(batch) < most and time.monotonic() < deadline:
            if not (proposal := self._first_guess(waiting[0])):
                waiting.popleft()
            elif self._rota.is_taken(proposal):
                elsewhere.append(waiting.popleft())
            elif executable := self._trials.build(proposal):
                waiting.popleft()
                batch.append((proposal, executable))
                size += sum(len(code.source) for code in executable.codes)
                if size >= _BATCH_SOURCE * self._threads:
                    break
        waiting.extend(elsewhere)
        return batch

    def _first_guess(self, kernel: Tunable) -> Proposal | None:
        if self._trials.can_try(kernel) and not self.best(kernel):
            for guess in first_guesses(kernel):
                if not self.is_rejected(kernel, guess):
                    return Proposal(kernel, guess, "guess")
        return None

    def search(
        self, kernels: Sequence[tuple[Tunable, int]], deadline: float, *, stop_early: bool
    ) -> bool:
        """Improve kernels, given with how often each runs. False once nothing is worth trying.

        A later call carries on where this one stops.
        """
        self.measure([kernel for kernel, _ in kernels], deadline)
        while time.monotonic() < deadline:
            if self._retry():
                continue
            if shares := self._worthwhile(kernels, stop_early):
                kernel, _ = max(shares, key=lambda pair: self._urgency(*pair))
                began = time.monotonic()
                self._advance(kernel)
                self._spent[kernel.key] += time.monotonic() - began
            elif any(self._rota.is_busy(kernel) for kernel, _ in kernels):
                self._rota.wait()
            else:
                return False
        is_pending = any(self._first_guess(k) or self._rota.is_busy(k) for k, _ in kernels)
        return is_pending or bool(self._worthwhile(kernels, stop_early))

    def _urgency(self, kernel: Tunable, share: float) -> float:
        """Workers keep apart where they can, since each trial builds on the one before."""
        return share / self._spent[kernel.key] / (_CROWDED if self._rota.is_busy(kernel) else 1)

    def _worthwhile(
        self, kernels: Sequence[tuple[Tunable, int]], stop_early: bool
    ) -> list[tuple[Tunable, float]]:
        """The kernels still to be searched, each with its share of the time that all take."""
        seconds: dict[str, float] = collections.defaultdict(float)
        for kernel, count in kernels:
            if count > 0 and (best := self.best(kernel)):
                seconds[kernel.key] += count * best.seconds
        total = sum(seconds.values())

        def has_promise(kernel: Tunable) -> bool:
            history, share = self._ledger.history(kernel), seconds[kernel.key] / total
            return (
                history.best is not None
                and history.best.seconds >= _LEAST_SECONDS
                and share >= _LEAST_SHARE
                and history.stalled < _PATIENCE + _MORE_PATIENCE * share
            )

        distinct = {kernel.key: kernel for kernel, _ in kernels}
        return [
            (kernel, seconds[key] / total)
            for key, kernel in distinct.items()
            if key in seconds and key not in self._exhausted and self._trials.can_try(kernel)
            if not stop_early or has_promise(kernel)
        ]

    def _advance(self, kernel: Tunable) -> None:
        if kernel.key not in self._studies:
            history, seeds = self._ledger.history(kernel), self._ledger.seeds(kernel)
            self._studies[kernel.key] = Study(kernel, history, seeds, self._crew.name)
        endless = iter(self._studies[kernel.key].propose, None)
        if not self._try_some(itertools.filterfalse(self._rota.is_taken, endless)):
            self._exhausted.add(kernel.key)

    def _retry(self) -> bool:
        """Try some of what other workers left unfinished. False if there is nothing."""
        return self._try_some(p for p in self._rota.orphans() if self._trials.can_try(p.kernel))

    def _retry_afterwards(self) -> bool:
        self._ledger.note_arrivals()
        with contextlib.closing(self._ledger):
            return self._retry()

    def _try_some(self, proposals: Iterable[Proposal]) -> bool:
        """The first few, as many as compile side by side. False if there are none."""
        few = list(itertools.islice(proposals, min(self._threads, _MOST_AT_ONCE)))
        if batch := [(each, built) for each in few if (built := self._trials.build(each))]:
            self._run(batch)
        return bool(few)

    def _run(self, batch: Batch, deadline: float = math.inf) -> None:
        with self._rota.claiming([proposal for proposal, _ in batch]) as won:
            if own := [member for member in batch if member[0] in won]:
                self._trials.run(own, deadline)

    def race(self, executables: Sequence[Executable]) -> list[float]:
        """The seconds of each whole plan, timed in turn. Infinite for one that cannot be run."""
        return self._trials.race(executables)
