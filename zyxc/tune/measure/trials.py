"""Running trials: compile each proposed schedule, check and time it in the worker, record it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import time
import warnings
from collections.abc import Sequence

from zyxc.autotune_db import Verdict
from zyxc.backends.cache import writable_root
from zyxc.backends.executable import Executable
from zyxc.backends.protocol import Backend, CompileError
from zyxc.errors import ZyxcError, ZyxcWarning
from zyxc.graph.dtypes import Array
from zyxc.graph.ops import VIEWS, Op
from zyxc.kernel.cpu.target import Target
from zyxc.kernel.lower.fused_op import FusedOp
from zyxc.kernel.template import Schedule
from zyxc.machine import usable_memory
from zyxc.settings import Debug, Settings
from zyxc.tune.measure import worker_races, worker_tasks
from zyxc.tune.measure.contention import Load
from zyxc.tune.measure.timing import WINNING_RATIO, Duration
from zyxc.tune.measure.worker import WORKER, WorkerDied, WorkerTooSlow, WorkerUnavailable
from zyxc.tune.measure.worker_tasks import Context, Result
from zyxc.tune.progress import Gain
from zyxc.tune.records.history import DeviceRecords, Timing, describe, point
from zyxc.tune.search.study import Proposal
from zyxc.tune.tunable import Generated, Tunable
from zyxc.tune.verify.checker import argument_types
from zyxc.tune.verify.chunking import largest_chunk

HANG_SECONDS = 5.0
PLAN_HANG_SECONDS = 300.0
# A check may take this long or this share of the time left, and end this long after a deadline.
_CHECK_SECONDS, _CHECK_SHARE, GRACE_SECONDS = 4.0, 0.1, 0.6
_SLOW_TO_INTERPRET = 1 << 29  # elements of one intermediate value
_PLAIN_MULTIPLY_ADDS = 1 << 29
_MOST_CHUNKED = 1 << 32  # elements. Even listing the chunks of more would take minutes.
_MEMORY_SHARE = 0.5
_BYTES_TO_CHECK_AN_ELEMENT = 32  # several copies, some of them in double precision
_COPIES_OF_ARGUMENTS = 4
_WORTH_RETIMING = 0.95
_MEMORY_FAULTS = (Verdict.OUT_OF_BOUNDS, Verdict.CHANGED_INPUT)


class TrialRunner:
    def __init__(
        self, backend: Backend, settings: Settings, records: DeviceRecords, memory: float = math.inf
    ) -> None:
        self.count = 0
        self._memory = memory
        self.gains: list[Gain] = []
        self._backend = backend
        self._settings = settings
        self._records = records
        self._abandoned: set[str] = set()
        self._has_worker = True
        self._has_timed_plans = False
        self._load = Load()
        self._plain_kernels: dict[FusedOp, Executable | None] = {}

    @property
    def is_contended(self) -> bool:
        """Whether other processes took the cores during the latest timing."""
        matters = isinstance(self._backend.target, Target) and self._settings.busy == "discard"
        return matters and self._load.is_contended(self._settings.threads)

    def can_try(self, kernel: Tunable) -> bool:
        is_affordable = (
            kernel.is_strict or not _is_slow_to_check(kernel.fused_op) or bool(self._plain(kernel))
        )
        is_affordable = is_affordable and _fits_check(
            kernel.fused_op, math.inf if kernel.is_strict else self._memory
        )
        return self._has_worker and kernel.key not in self._abandoned and is_affordable

    def _plain(self, kernel: Tunable) -> Executable | None:
        """What a large generated kernel is checked against, if not the interpreter."""
        fused_op = kernel.fused_op
        if kernel.is_strict or _multiply_adds(fused_op) < _PLAIN_MULTIPLY_ADDS:
            return None
        if fused_op not in self._plain_kernels:
            generator, found = self._backend.plain(fused_op), None
            if generator and generator.is_applicable:
                found = _executable(Generated(generator, self._backend), generator.template.default)
            self._plain_kernels[fused_op] = found
        return self._plain_kernels[fused_op]

    def may_time(self, executables: Sequence[Executable]) -> bool:
        return self._has_worker and _fits(_bytes_to_time(executables), self._memory)

    def start(self) -> None:
        """The worker then gets ready while this process compiles."""
        with WORKER.lock, contextlib.suppress(WorkerUnavailable):
            WORKER.start()

    def close(self) -> None:
        """Free the worker's buffers. The worker itself stays for the next freeze."""
        if self.count or self._has_timed_plans:
            with WORKER.lock, contextlib.suppress(WorkerDied, WorkerUnavailable):
                if WORKER.calls:
                    WORKER.call(worker_tasks.forget)

    def build(self, proposal: Proposal) -> Executable | None:
        """Generate the proposal's code. On failure, record a rejection and return None."""
        try:
            return _executable(proposal.kernel, proposal.schedule)
        except CompileError as error:  # The device's limits rule this schedule out.
            self._record(proposal, Result(Verdict.UNCOMPILED, str(error)))
            return None
        except (ZyxcError, MemoryError):
            raise
        except Exception as error:
            self._record(proposal, Result(Verdict.UNCOMPILED, f"generating it raised {error!r}"))
            return None

    def run(self, batch: Sequence[tuple[Proposal, Executable]], deadline: float = math.inf) -> None:
        """Compile the batch together, then try its members in order until the deadline."""
        if not batch:
            return
        with WORKER.lock:
            try:
                WORKER.start()
                for proposal, executable in self._compiled(batch):
                    if time.monotonic() < deadline and self.can_try(proposal.kernel):
                        self._try(proposal, executable)
            except WorkerUnavailable as error:
                self._disable_worker(error)

    def checked(
        self, batch: Sequence[tuple[Proposal, Executable]], deadline: float
    ) -> list[tuple[Proposal, Executable]]:
        """As `run`, but those that pass are returned, and neither timed nor recorded."""
        passed = []
        with WORKER.lock:
            try:
                for proposal, executable in self._compiled(batch):
                    if time.monotonic() < deadline and self.can_try(proposal.kernel):
                        outcome = self._check(proposal.kernel, executable, deadline)
                        if outcome and outcome.verdict is Verdict.OK:
                            passed.append((proposal, executable))
                        elif outcome:
                            self.record(proposal, outcome, None)
            except WorkerUnavailable as error:
                self._disable_worker(error)
        return passed

    def _check(self, kernel: Tunable, executable: Executable, deadline: float) -> Result | None:
        """A generated kernel is abandoned if its check would take the time of many others."""
        left = math.inf if kernel.is_strict else deadline - time.monotonic()
        try:
            with WORKER.within(GRACE_SECONDS + min(left, max(_CHECK_SECONDS, _CHECK_SHARE * left))):
                return self._outcome(kernel, executable, None, is_timed=False)
        except WorkerTooSlow:
            self._abandoned.add(kernel.key)
            return None

    def race(
        self, executables: Sequence[Executable], duration: Duration, by_step: bool = False
    ) -> list[Array] | None:
        """Samples of whole plans or of their steps, as in `Race`. None if any cannot be run."""
        if not (self._has_worker and _fits(_bytes_to_time(executables))):
            return None
        self._has_timed_plans, context = True, self._context(PLAN_HANG_SECONDS)
        with WORKER.lock:
            try:
                self._backend.compile(code for each in executables for code in each.codes)
                race = WORKER.call(worker_races.race, context, executables, duration, by_step)
            except WorkerUnavailable as error:
                self._disable_worker(error)
                return None
            except (CompileError, WorkerDied, MemoryError):
                WORKER.stop()  # The error's traceback would keep their memory.
                return None
        self._load = self._load.followed_by(race.load) if race else self._load
        return race.samples if race else None

    def _disable_worker(self, error: WorkerUnavailable) -> None:
        self._has_worker = False
        message = f"cannot start the process that times kernels ({error}), so costs are modelled"
        warnings.warn(message, ZyxcWarning, stacklevel=2)

    def _context(self, hang_seconds: float) -> Context:
        settings = dataclasses.replace(self._settings, debug=Debug(0))
        return Context(self._backend.device, settings, writable_root(settings.cache), hang_seconds)

    def _compiled(
        self, batch: Sequence[tuple[Proposal, Executable]]
    ) -> list[tuple[Proposal, Executable]]:
        """The members that compile. Bisection finds the others, which are recorded as rejected."""
        try:
            self._backend.compile(code for _, executable in batch for code in executable.codes)
        except CompileError as error:
            if half := len(batch) // 2:
                return self._compiled(batch[:half]) + self._compiled(batch[half:])
            self._record(batch[0][0], Result(Verdict.UNCOMPILED, str(error)))
            return []
        except MemoryError as error:
            for proposal, _ in batch:
                self._abandon(proposal.kernel, error)
            return []
        return list(batch)

    def _try(self, proposal: Proposal, executable: Executable) -> None:
        kernel = proposal.kernel
        best = self._records.history(kernel).best
        incumbent = _executable(kernel, best.schedule) if best else None
        if outcome := self._outcome(kernel, executable, incumbent):
            self._load = self._load.followed_by(outcome.load)
            if self.is_contended and outcome.samples:
                self._records.provisional.add(kernel.key)
            self._records.sync()  # Another worker may have retimed or beaten the incumbent.
            self._record(proposal, outcome, best)

    def _outcome(
        self,
        kernel: Tunable,
        executable: Executable,
        incumbent: Executable | None,
        is_timed: bool = True,
    ) -> Result | None:
        """None if the kernel has to be abandoned."""
        try:
            may_be_damaged = WORKER.calls > 0
            outcome = self._run_in_worker(kernel, executable, incumbent, is_timed)
            if outcome.verdict is Verdict.CRASHED and may_be_damaged:
                # An earlier kernel may have corrupted memory outside the guard zones.
                outcome = self._run_in_worker(kernel, executable, incumbent, is_timed)
        except (WorkerDied, MemoryError) as error:
            WORKER.stop()
            self._abandon(kernel, error)
            return None
        if outcome.verdict in _MEMORY_FAULTS:
            WORKER.stop()
        return outcome

    def _abandon(self, kernel: Tunable, error: Exception) -> None:
        """The machine is at fault, so nothing is recorded."""
        self._abandoned.add(kernel.key)
        cause = error if isinstance(error, WorkerDied) else "out of memory"
        message = f"could not time the kernel {describe(kernel)} ({cause}), so it is not tuned"
        warnings.warn(message, ZyxcWarning, stacklevel=2)

    def _run_in_worker(
        self, kernel: Tunable, executable: Executable, incumbent: Executable | None, is_timed: bool
    ) -> Result:
        """Raises WorkerDied if the worker ends through no fault of the kernel."""
        subject = kernel.fused_op, kernel.is_strict
        context, plain = self._context(HANG_SECONDS), self._plain(kernel)
        WORKER.call(
            worker_tasks.prepare, *subject, self._memory / 8, (context, plain) if plain else None
        )
        try:
            return WORKER.call(
                worker_tasks.trial, context, *subject, executable, incumbent, is_timed
            )
        except WorkerDied as died:
            if died.was_killed:
                raise
            if died.timed_out:
                return Result(Verdict.HUNG, f"a run took more than {HANG_SECONDS:g} s")
            return Result(Verdict.CRASHED, str(died))

    def _record(self, proposal: Proposal, outcome: Result, incumbent: Timing | None = None) -> None:
        """A challenger's time is scaled from the incumbent's, so drift cannot reorder them."""
        kernel, history = proposal.kernel, self._records.history(proposal.kernel)
        seconds = min(outcome.samples, default=None)
        if incumbent and outcome.comparison:
            ratio, now = outcome.comparison.ratio, outcome.comparison.incumbent
            anchor = min(incumbent.seconds, history.seconds[point(incumbent.schedule)])
            best = history.best or incumbent
            # The incumbent's time is the lowest that has been seen for it.
            if best.schedule == incumbent.schedule and min(now) < _WORTH_RETIMING * anchor:
                anchor = min(now)
                retimed = Result(Verdict.OK, samples=now)
                self._records.record(kernel, best.schedule, "retiming", retimed, anchor)
            seconds = anchor * (ratio if ratio < WINNING_RATIO else max(ratio, 1.001))
            if seconds < (before := min(anchor, best.seconds)):
                self.gains.append(Gain(describe(kernel), before, seconds))
        self.record(proposal, outcome, seconds)

    def record_challenger(self, proposal: Proposal, outcome: Result, seconds: float) -> None:
        best = self._records.history(proposal.kernel).best
        if best and seconds < best.seconds:
            self.gains.append(Gain(describe(proposal.kernel), best.seconds, seconds))
        self.record(proposal, outcome, seconds)

    def record(self, proposal: Proposal, outcome: Result, seconds: float | None) -> None:
        self.count += 1
        self._records.record(*proposal, outcome, seconds)
        self._records.sync()


def _multiply_adds(fused_op: FusedOp) -> int:
    steps = fused_op.program.instructions
    products = (each for each in steps if each.op is Op.CONTRACT)
    return sum(
        math.prod(x.shape) * x.attr.summed_size(steps[x.operands[0]].shape) for x in products
    )


def _is_slow_to_check(fused_op: FusedOp) -> bool:
    """Whether a check would spend minutes on products that the kernel never stores.

    Such a kernel, like attention on very long sequences, keeps its modelled cost.
    """
    products = [math.prod(x.shape) for x in fused_op.program.instructions if x.op is Op.CONTRACT]
    if max(products, default=0) < _SLOW_TO_INTERPRET:
        return False
    return max(products) > max(math.prod(x.shape) for xs in argument_types(fused_op) for x in xs)


def _fits(nbytes: int, allowed: float = math.inf) -> bool:
    """Whether the worker can take that much without getting the user's process killed."""
    return nbytes <= min(allowed, _MEMORY_SHARE * usable_memory())


def _fits_check(fused_op: FusedOp, allowed: float) -> bool:
    """Finding the chunks takes a while, so that is done only if whole values would not fit."""
    stored = (each for each in fused_op.program.instructions if each.op not in VIEWS)
    largest = max(math.prod(each.shape) for each in stored)
    may_chunk = largest <= _MOST_CHUNKED
    return _fits(_BYTES_TO_CHECK_AN_ELEMENT * largest, allowed) or (
        may_chunk and _fits(_bytes_in_chunks(fused_op), allowed)
    )


@functools.lru_cache(maxsize=64)
def _bytes_in_chunks(fused_op: FusedOp) -> int:
    arguments = sum(each.nbytes for types in argument_types(fused_op) for each in types)
    chunk = _BYTES_TO_CHECK_AN_ELEMENT * largest_chunk(fused_op.program)
    return _COPIES_OF_ARGUMENTS * arguments + chunk


def _bytes_to_time(executables: Sequence[Executable]) -> int:
    """The plans share the inputs, a copy of the state, and the memory for intermediate values."""
    first = executables[0]
    state = sum(first.places[slot].type.nbytes for slot in worker_races.written_inputs(first))
    kept = sum(each.kept_bytes for each in executables)
    shared = max(each.peak_bytes - each.kept_bytes for each in executables)
    return first.bytes_of("input") + state + kept + shared


def _executable(kernel: Tunable, schedule: Schedule) -> Executable:
    return Executable.of_routine(kernel.routine(schedule), *argument_types(kernel.fused_op))
