"""What is on record for kernels on one device."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from zyxc.autotune_db import Device, Kernel, Store, Trial
from zyxc.backends.protocol import Backend
from zyxc.graph.node import form
from zyxc.graph.ops import LEAVES, VIEWS
from zyxc.kernel.template import Schedule
from zyxc.settings import Debug, Settings
from zyxc.tune import crew
from zyxc.tune.tunable import Tunable
from zyxc.tune.workshop import Outcome

Point: TypeAlias = frozenset[tuple[str, int]]

_DESCRIPTION_LENGTH = 200
_OTHER_DEVICE = 1.0  # as far as one size that differs by a factor of two
_UNRELATED = 8.0  # Beyond this, a schedule is less use than the kernel's own guesses.


class Timing(NamedTuple):
    schedule: Schedule
    seconds: float


def point(schedule: Schedule) -> Point:
    return frozenset(schedule.items())


class History:
    """The trials of one kernel on one device, less those whose schedules are not legal for it."""

    def __init__(self) -> None:
        self.seconds: dict[Point, float] = {}  # in the order first tried; infinite if rejected
        self.reasons: dict[Point, str] = {}
        self.best: Timing | None = None

    def note(self, schedule: Schedule, trial: Trial) -> None:
        at = point(schedule)
        if trial.seconds is None:
            self.reasons.setdefault(at, trial.reason)
            self.seconds[at] = math.inf
        elif at not in self.reasons:
            self.seconds[at] = min(trial.seconds, self.seconds.get(at, math.inf))
        if self.best and at == point(self.best.schedule):
            self.best = None
        for each in [at] if self.best else self.seconds:
            if self.seconds[each] < (self.best.seconds if self.best else math.inf):
                self.best = Timing(dict(sorted(each)), self.seconds[each])

    @property
    def stalled(self) -> int:
        """How many schedules were tried after the best one."""
        return list(self.seconds)[::-1].index(point(self.best.schedule)) if self.best else 0


class Ledger:
    def __init__(self, backend: Backend, settings: Settings) -> None:
        self._device = Device(backend.fingerprint, backend.name, backend.description)
        self._settings = settings
        self._store = Store(settings.cache)
        self._histories: dict[str, History] = {}
        self.kernels: dict[str, Tunable] = {}  # whose histories were asked for, by key
        self.outdated: set[str] = set()  # the keys of those that the crew has added to
        self.crew = crew.current()
        self._noted = len(self.crew.records)

    def close(self) -> None:
        self._store.close()

    def history(self, kernel: Tunable) -> History:
        if kernel.key not in self._histories:
            self.kernels[kernel.key], self._histories[kernel.key] = kernel, History()
            trials = self._store.trials(kernel.key, self._device.fingerprint)
            for trial in trials:
                self._note(kernel, trial)
            self.crew.offer(trials)
        return self._histories[kernel.key]

    def _note(self, kernel: Tunable, trial: Trial) -> None:
        # A schedule that settles into another is not the one that was checked.
        schedule = kernel.settled(trial.schedule)
        if schedule is not None and schedule == trial.schedule:
            self._histories[kernel.key].note(schedule, trial)

    def catch_up(self) -> None:
        """Give the crew this worker's records, and take in theirs."""
        self.crew.exchange()
        self.note_arrivals()

    def note_arrivals(self) -> None:
        arrivals, self._noted = self.crew.records[self._noted :], len(self.crew.records)
        for trial in arrivals:
            is_own = trial.device.fingerprint == self._device.fingerprint
            if is_own and isinstance(trial, Trial) and trial.kernel.key in self.kernels:
                self._note(self.kernels[trial.kernel.key], trial)
                self.outdated.add(trial.kernel.key)

    def record(
        self,
        kernel: Tunable,
        schedule: Schedule,
        origin: str,
        outcome: Outcome,
        seconds: float | None,
    ) -> None:
        history = self.history(kernel)
        subject = Kernel(kernel.key, kernel.family, tuple(kernel.sizes), describe(kernel))
        verdict, detail, samples, _ = outcome
        trial = Trial(
            subject, self._device, schedule, origin, verdict, detail, seconds, tuple(samples)
        )
        self._store.add([trial])
        self.crew.offer([trial])
        history.note(schedule, trial)
        result = trial.reason if seconds is None else f"{seconds * 1e6:.2f} us"
        self._settings.trace(
            Debug.TIMINGS, lambda: f"zyxc: {subject.description}: {origin} {schedule}: {result}"
        )

    def seeds(self, kernel: Tunable) -> list[Mapping[str, object]]:
        """The best schedules of the kernel's relatives on any device, the nearest first."""
        sizes, own = kernel.sizes, (kernel.key, self._device.fingerprint)

        def distance(trial: Trial) -> float:
            pairs = zip(sizes, trial.kernel.sizes, strict=True)
            apart = sum(abs(math.log2(max(a, 1)) - math.log2(max(b, 1))) for a, b in pairs)
            return apart + _OTHER_DEVICE * (trial.device.fingerprint != self._device.fingerprint)

        relatives = [
            trial
            for trial in self._store.fastest(kernel.family)
            if len(trial.kernel.sizes) == len(sizes)
            and (trial.kernel.key, trial.device.fingerprint) != own
            and distance(trial) <= _UNRELATED
        ]
        return [trial.schedule for trial in sorted(relatives, key=distance)]


def describe(kernel: Tunable) -> str:
    """For people: `contract add max: F32[64, 784], F32[784, 128] -> F32[64, 128]`."""
    program = kernel.piece.program
    ops = dict.fromkeys(each.op for each in program.instructions if each.op not in LEAVES | VIEWS)
    inputs, outputs = (
        ", ".join(form(each.shape, each.dtype) for each in side)
        for side in (program.inputs, [program.instructions[at] for at in program.outputs])
    )
    text = f"{' '.join(op.name.lower() for op in ops) or 'copy'}: {inputs} -> {outputs}"
    return text if len(text) <= _DESCRIPTION_LENGTH else text[: _DESCRIPTION_LENGTH - 3] + "..."
