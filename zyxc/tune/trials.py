"""Taking proposed schedules through the compiler and the worker, and putting them on record."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
import warnings
from collections.abc import Sequence

from zyxc.autotune_db import Verdict
from zyxc.backends.cache import writable_root
from zyxc.backends.executable import Executable
from zyxc.backends.protocol import Backend, CompileError
from zyxc.errors import ZyxcError, ZyxcWarning
from zyxc.graph.ops import VIEWS, Op
from zyxc.kernel.lowering import Piece
from zyxc.kernel.template import Schedule
from zyxc.machine import usable_memory
from zyxc.settings import Debug, Settings
from zyxc.tune import workshop
from zyxc.tune.bench import forms_of
from zyxc.tune.ledger import Ledger, Timing, describe, point
from zyxc.tune.progress import Gain
from zyxc.tune.study import Proposal
from zyxc.tune.timing import WINNING_RATIO
from zyxc.tune.tunable import Tunable
from zyxc.tune.worker import WORKER, Died, Unavailable
from zyxc.tune.workshop import Outcome, Setting

HANG_SECONDS = 5.0
PLAN_HANG_SECONDS = 300.0
_SLOW_TO_INTERPRET = 1 << 24  # elements of one intermediate value
_MEMORY_SHARE = 0.5
_BYTES_TO_CHECK_AN_ELEMENT = 32  # several copies, some of them in double precision
_WORTH_RETIMING = 0.95
_MEMORY_FAULTS = (Verdict.OUT_OF_BOUNDS, Verdict.CHANGED_INPUT)


class Trials:
    def __init__(self, backend: Backend, settings: Settings, ledger: Ledger) -> None:
        self.count = 0
        self.gains: list[Gain] = []
        self._backend = backend
        self._settings = settings
        self._ledger = ledger
        self._abandoned: set[str] = set()
        self._has_worker = True
        self._has_raced = False

    def can_try(self, kernel: Tunable) -> bool:
        is_affordable = kernel.is_strict or not _dwarfs_its_arguments(kernel.piece)
        is_affordable = is_affordable and _fits(_bytes_to_check(kernel.piece))
        return self._has_worker and kernel.key not in self._abandoned and is_affordable

    def close(self) -> None:
        """Let go of the worker's buffers. The worker itself stays for the next freeze."""
        if self.count or self._has_raced:
            with WORKER.lock, contextlib.suppress(Died, Unavailable):
                if WORKER.calls:
                    WORKER.call(workshop.forget)

    def build(self, proposal: Proposal) -> Executable | None:
        """The proposal's code. If there can be none, that goes on record."""
        try:
            return _executable(proposal.kernel, proposal.schedule)
        except CompileError as error:  # The device's limits rule this schedule out.
            self._record(proposal, Outcome(Verdict.UNCOMPILED, str(error)))
            return None
        except (ZyxcError, MemoryError):
            raise
        except Exception as error:
            self._record(proposal, Outcome(Verdict.UNCOMPILED, f"generating it raised {error!r}"))
            return None

    def run(self, batch: Sequence[tuple[Proposal, Executable]], deadline: float = math.inf) -> None:
        """Compile the batch together, then try its members in order until the deadline."""
        with WORKER.lock:
            try:
                WORKER.start()
                for proposal, executable in self._compiled(batch):
                    if time.monotonic() < deadline and self.can_try(proposal.kernel):
                        self._try(proposal, executable)
            except Unavailable as error:
                self._do_without_worker(error)

    def race(self, executables: Sequence[Executable]) -> list[float]:
        def together(runners: Sequence[Executable]) -> list[float] | None:
            if not _fits(_bytes_to_race(runners)):
                return None
            try:
                return WORKER.call(workshop.race, self._setting(PLAN_HANG_SECONDS), runners)
            except (Died, MemoryError):
                WORKER.stop()  # The error's traceback would keep their memory.
                return None

        if not (executables and self._has_worker):
            return [math.inf] * len(executables)
        self._has_raced = True
        with WORKER.lock:
            try:
                WORKER.start()
                self._backend.compile(code for each in executables for code in each.codes)
                if seconds := together(executables):
                    return seconds
                seconds = [(together([each]) or [math.inf])[0] for each in executables]
                survivors = [at for at, alone in enumerate(seconds) if alone < math.inf]
                if 1 < len(survivors) < len(executables):
                    again = together([executables[at] for at in survivors]) or ()
                    for at, interleaved in zip(survivors, again, strict=False):
                        seconds[at] = interleaved
            except Unavailable as error:
                self._do_without_worker(error)
                return [math.inf] * len(executables)
        return seconds

    def _do_without_worker(self, error: Unavailable) -> None:
        self._has_worker = False
        message = f"cannot start the process that times kernels ({error}), so costs are modelled"
        warnings.warn(message, ZyxcWarning, stacklevel=2)

    def _setting(self, hang_seconds: float) -> Setting:
        settings = dataclasses.replace(self._settings, debug=Debug(0))
        return Setting(self._backend.device, settings, writable_root(settings.cache), hang_seconds)

    def _compiled(
        self, batch: Sequence[tuple[Proposal, Executable]]
    ) -> list[tuple[Proposal, Executable]]:
        """The members that compile. The others are found by halving, and go on record."""
        try:
            self._backend.compile(code for _, executable in batch for code in executable.codes)
        except CompileError as error:
            if half := len(batch) // 2:
                return self._compiled(batch[:half]) + self._compiled(batch[half:])
            self._record(batch[0][0], Outcome(Verdict.UNCOMPILED, str(error)))
            return []
        return list(batch)

    def _try(self, proposal: Proposal, executable: Executable) -> None:
        kernel = proposal.kernel
        best = self._ledger.history(kernel).best
        incumbent = _executable(kernel, best.schedule) if best else None
        try:
            may_be_damaged = WORKER.calls > 0
            outcome = self._outcome(kernel, executable, incumbent)
            if outcome.verdict is Verdict.CRASHED and may_be_damaged:
                # An earlier kernel may have written where no guard was.
                outcome = self._outcome(kernel, executable, incumbent)
        except (Died, MemoryError) as error:
            WORKER.stop()
            self._abandoned.add(kernel.key)
            cause = error if isinstance(error, Died) else "out of memory"
            message = f"could not time the kernel {describe(kernel)} ({cause}), so it is not tuned"
            warnings.warn(message, ZyxcWarning, stacklevel=2)
            return
        if outcome.verdict in _MEMORY_FAULTS:
            WORKER.stop()
        self._ledger.catch_up()  # Another worker may have retimed or beaten the incumbent.
        self._record(proposal, outcome, best)

    def _outcome(
        self, kernel: Tunable, executable: Executable, incumbent: Executable | None
    ) -> Outcome:
        """Raises Died if the worker ends through no fault of the kernel."""
        subject = kernel.piece, kernel.is_strict
        WORKER.call(workshop.prepare, *subject)
        try:
            setting = self._setting(HANG_SECONDS)
            return WORKER.call(workshop.trial, setting, *subject, executable, incumbent)
        except Died as died:
            if died.was_killed:
                raise
            if died.timed_out:
                return Outcome(Verdict.HUNG, f"a run took more than {HANG_SECONDS:g} s")
            return Outcome(Verdict.CRASHED, str(died))

    def _record(self, proposal: Proposal, outcome: Outcome, rival: Timing | None = None) -> None:
        """A challenger's time is its ratio to the incumbent's, so drift cannot reorder them."""
        self.count += 1
        kernel, history = proposal.kernel, self._ledger.history(proposal.kernel)
        seconds = min(outcome.samples, default=None)
        if rival and outcome.duel:
            ratio, now = outcome.duel.ratio, outcome.duel.incumbent
            anchor = min(rival.seconds, history.seconds[point(rival.schedule)])
            best = history.best or rival
            # The incumbent's own time is that of the quietest moment at which it has been seen.
            if best.schedule == rival.schedule and min(now) < _WORTH_RETIMING * anchor:
                anchor = min(now)
                retimed = Outcome(Verdict.OK, samples=now)
                self._ledger.record(kernel, best.schedule, "retiming", retimed, anchor)
            seconds = anchor * (ratio if ratio < WINNING_RATIO else max(ratio, 1.001))
            if seconds < (before := min(anchor, best.seconds)):
                self.gains.append(Gain(describe(kernel), before, seconds))
        self._ledger.record(*proposal, outcome, seconds)
        self._ledger.catch_up()


def _dwarfs_its_arguments(piece: Piece) -> bool:
    """Whether a check must store huge products that the kernel never does, as in long attention.

    That would take minutes and gigabytes, so such a kernel keeps its modelled cost.
    """
    products = [math.prod(x.shape) for x in piece.program.instructions if x.op is Op.CONTRACT]
    if len(products) < 2 or max(products) < _SLOW_TO_INTERPRET:
        return False
    return max(products) > max(math.prod(x.shape) for forms in forms_of(piece) for x in forms)


def _fits(nbytes: int) -> bool:
    """Whether the worker can take that much without getting the user's process killed."""
    return nbytes <= _MEMORY_SHARE * usable_memory()


def _bytes_to_check(piece: Piece) -> int:
    stored = (each for each in piece.program.instructions if each.op not in VIEWS)
    return _BYTES_TO_CHECK_AN_ELEMENT * max(math.prod(each.shape) for each in stored)


def _bytes_to_race(executables: Sequence[Executable]) -> int:
    """They share two copies of the inputs."""
    inputs, outputs = (
        sum(place.form.nbytes for place in executables[0].places if place.kind == kind)
        for kind in ("input", "output")
    )
    return 2 * inputs + sum(outputs + each.arena_bytes for each in executables)


def _executable(kernel: Tunable, schedule: Schedule) -> Executable:
    return Executable.of_routine(kernel.routine(schedule), *forms_of(kernel.piece))
