"""The recorded trials of each kernel on one device, and seeds from similar kernels."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

from zyxc.autotune_db import Device, Kernel, Store, Trial
from zyxc.backends.protocol import Backend
from zyxc.graph.node import type_text
from zyxc.graph.ops import LEAVES, VIEWS
from zyxc.kernel.template import Schedule
from zyxc.settings import Debug, Settings
from zyxc.tune.farm import coordinator
from zyxc.tune.measure.worker_tasks import Result
from zyxc.tune.records.calibration import Calibration
from zyxc.tune.tunable import Generated, Tunable, code_digest

Point: TypeAlias = frozenset[tuple[str, int]]

_DESCRIPTION_LENGTH = 200
_OTHER_DEVICE = 1.0  # the same distance as one size that differs by a factor of two
_UNRELATED = 8.0  # Beyond this, a schedule is less use than the kernel's own defaults.
# Once this many schedules have proved stale, older trials are assumed to be stale too.
_MAX_STALE = 8
_STARTING_POINTS = 4
_FITTED_TRIALS = 1000


class Timing(NamedTuple):
    schedule: Schedule
    seconds: float


def point(schedule: Mapping[str, Any]) -> Point:
    return frozenset(schedule.items())


class History:
    """The trials of one kernel on one device, except stale ones, which ran different code.

    Regenerating all the code of a long search would take minutes. So a trial is compared with
    `code_of(schedule)` only once it matters: it is the fastest, a rejection, or proposed again.
    """

    def __init__(self, code_of: Callable[[Schedule], str] = lambda schedule: "") -> None:
        self.seconds: dict[Point, float] = {}  # in the order first tried; infinite if rejected
        self.reasons: dict[Point, str] = {}
        self.best: Timing | None = None
        self.stale: list[Trial] = []  # useful only as starting points
        self.code_at = functools.cache(lambda at: code_of(dict(sorted(at))))
        self._trials: dict[Point, list[Trial]] = {}

    def note(self, *trials: Trial) -> None:
        points = [point(trial.schedule) for trial in trials]
        for at, trial in zip(points, trials, strict=True):
            self._trials.setdefault(at, []).append(trial)
            self.seconds[at] = min(trial.seconds or math.inf, self.seconds.get(at, math.inf))
        for at, trial in zip(points, trials, strict=True):
            if trial.seconds is None or at in self.reasons:
                self._confirm(at)
        if self.best and point(self.best.schedule) in points:
            self.best = None
        self._find_best(self.seconds.keys() & points if self.best else self.seconds)

    def has(self, schedule: Schedule) -> bool:
        """Whether the code that the schedule gives now has been tried."""
        return self._confirm(point(schedule))

    def _find_best(self, among: Iterable[Point]) -> None:
        changes: list[float] = []  # finish times of the trials found to be stale
        for seconds, at in sorted(((self.seconds[at], at) for at in among), key=itemgetter(0)):
            if seconds >= (self.best.seconds if self.best else math.inf):
                break
            ended = max(trial.finished for trial in self._trials[at])
            if len(changes) >= _MAX_STALE and ended <= max(changes):
                self._keep(at, None)
            elif not self._confirm(at):
                changes.append(ended)
            elif self.seconds[at] < (self.best.seconds if self.best else math.inf):
                self.best = Timing(dict(sorted(at)), self.seconds[at])

    def _confirm(self, at: Point) -> bool:
        return at in self._trials and self._keep(at, self.code_at(at))

    def _keep(self, at: Point, code: str | None) -> bool:
        """Mark the schedule's trials of any other code as stale. False if none is left."""
        self.stale += (trial for trial in self._trials[at] if trial.code != code)
        self._trials[at] = kept = [trial for trial in self._trials[at] if trial.code == code]
        if not kept:
            del self._trials[at], self.seconds[at]
        elif rejection := next((trial for trial in kept if trial.seconds is None), None):
            self.seconds[at], self.reasons[at] = math.inf, rejection.reason
        else:
            self.seconds[at] = min(trial.seconds or math.inf for trial in kept)
        return bool(kept)

    @property
    def stalled(self) -> int:
        """How many schedules were tried after the best one."""
        return list(self.seconds)[::-1].index(point(self.best.schedule)) if self.best else 0


class DeviceRecords:
    def __init__(self, backend: Backend, settings: Settings) -> None:
        self._device = Device(backend.fingerprint, backend.name, backend.description)
        self._backend = backend
        self._settings = settings
        self._store = Store(settings.cache)
        self._histories: dict[str, History] = {}
        self.kernels: dict[str, Tunable] = {}  # whose histories were asked for, by key
        self.outdated: set[str] = set()  # keys of the kernels with trials from other workers
        # Keys of the kernels that were timed on a busy machine. Such times are not stored.
        self.provisional: set[str] = set()
        self.coordinator = coordinator.current()
        self._noted = len(self.coordinator.records)

    def close(self) -> None:
        self._store.close()

    def calibration(self) -> Calibration:
        """Fitted to what is on record now."""
        return Calibration(self._store.residuals(self._device.fingerprint, _FITTED_TRIALS))

    def history(self, kernel: Tunable) -> History:
        if kernel.key not in self._histories:
            history = History(functools.partial(code_digest, kernel, backend=self._backend))
            self.kernels[kernel.key], self._histories[kernel.key] = kernel, history
            trials = self._store.trials(kernel.key, self._device.fingerprint)
            self._note(kernel, trials)
            self.coordinator.publish(trials)
        return self._histories[kernel.key]

    def _note(self, kernel: Tunable, trials: Iterable[Trial]) -> None:
        history, usable = self._histories[kernel.key], list[Trial]()
        for trial in trials:
            # A schedule that is no longer canonical is not the one that was checked.
            is_usable = trial.code and kernel.canonicalize(trial.schedule) == trial.schedule
            (usable if is_usable else history.stale).append(trial)
        history.note(*usable)

    def sync(self) -> None:
        """Exchange records with the other workers."""
        self.coordinator.exchange()
        self.note_arrivals()

    def note_arrivals(self) -> None:
        arrivals = self.coordinator.records[self._noted :]
        self._noted += len(arrivals)
        for trial in arrivals:
            is_own = trial.device.fingerprint == self._device.fingerprint
            if is_own and isinstance(trial, Trial) and trial.kernel.key in self.kernels:
                self._note(self.kernels[trial.kernel.key], [trial])
                self.outdated.add(trial.kernel.key)

    def record(
        self,
        kernel: Tunable,
        schedule: Schedule,
        origin: str,
        outcome: Result,
        seconds: float | None,
    ) -> None:
        history = self.history(kernel)
        subject = Kernel(kernel.key, kernel.family, tuple(kernel.sizes), describe(kernel))
        verdict, detail, samples, *_ = outcome
        found = verdict, detail, seconds, tuple(samples)
        code = history.code_at(point(schedule))
        may_fit = seconds and isinstance(kernel, Generated) and self._settings.busy == "discard"
        estimate = kernel.estimate(schedule) if may_fit else None
        trial = Trial(subject, self._device, schedule, origin, *found, code=code, estimate=estimate)
        if seconds is None or kernel.key not in self.provisional:
            self._store.add([trial])
            self.coordinator.publish([trial])
        history.note(trial)
        result = trial.reason if seconds is None else f"{seconds * 1e6:.2f} us"
        self._settings.trace(
            Debug.TIMINGS, lambda: f"zyxc: {subject.description}: {origin} {schedule}: {result}"
        )

    def starting_points(self, kernel: Tunable) -> Iterator[Schedule]:
        """The stale schedules that passed and are still legal, the fastest first."""
        timed = (trial for trial in self.history(kernel).stale if trial.seconds)
        for trial in sorted(timed, key=lambda trial: trial.seconds or math.inf):
            if (schedule := kernel.canonicalize(trial.schedule)) is not None:
                yield schedule

    def seeds(self, kernel: Tunable) -> list[Mapping[str, object]]:
        """Its starting points, then similar kernels' best schedules on any device, by distance."""
        sizes, own = kernel.sizes, (kernel.key, self._device.fingerprint)

        def distance(trial: Trial) -> float:
            pairs = zip(sizes, trial.kernel.sizes, strict=True)
            apart = sum(abs(math.log2(max(a, 1)) - math.log2(max(b, 1))) for a, b in pairs)
            return apart + _OTHER_DEVICE * (trial.device.fingerprint != self._device.fingerprint)

        similar = [
            trial
            for trial in self._store.fastest(kernel.family)
            if len(trial.kernel.sizes) == len(sizes)
            and (trial.kernel.key, trial.device.fingerprint) != own
            and distance(trial) <= _UNRELATED
            # The model's guess for other sizes is no better than its guess for these.
            and (trial.origin, trial.device.fingerprint) != ("guess", own[1])
        ]
        earlier = itertools.islice(self.starting_points(kernel), _STARTING_POINTS)
        return [*earlier, *(trial.schedule for trial in sorted(similar, key=distance))]


def describe(kernel: Tunable) -> str:
    """For people: `contract add max: F32[64, 784], F32[784, 128] -> F32[64, 128]`."""
    program = kernel.fused_op.program
    ops = dict.fromkeys(each.op for each in program.instructions if each.op not in LEAVES | VIEWS)
    inputs, outputs = (
        ", ".join(type_text(each.shape, each.dtype) for each in side)
        for side in (program.inputs, [program.instructions[at] for at in program.outputs])
    )
    text = f"{' '.join(op.name.lower() for op in ops) or 'copy'}: {inputs} -> {outputs}"
    return text if len(text) <= _DESCRIPTION_LENGTH else text[: _DESCRIPTION_LENGTH - 3] + "..."
