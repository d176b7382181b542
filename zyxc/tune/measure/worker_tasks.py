"""The tasks that run in the worker process: the only place where an unchecked kernel runs."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from zyxc.autotune_db.records import Verdict
from zyxc.backends.cache import share_writable_root
from zyxc.backends.devices import backend_for
from zyxc.backends.executable import Executable
from zyxc.backends.gpu.platforms import shrink_pools
from zyxc.backends.protocol import Backend, CompileError, DeviceLost, DeviceRunner
from zyxc.errors import BackendError
from zyxc.kernel.lower.fused_op import FusedOp
from zyxc.settings import Settings
from zyxc.tune.measure import timing
from zyxc.tune.measure.contention import Load
from zyxc.tune.measure.worker import WorkerUnavailable
from zyxc.tune.verify.checker import Checker, Rejected, time_limit

_CHECKER_BYTES = 1 << 30
_SLOWER_THAN_INTERPRETER = 200  # A plain loop nest can be this far behind BLAS.

_checkers: dict[tuple[str, bool], Checker] = {}  # the most recently used last
kept_for_races: dict[object, Any] = {}


class Context(NamedTuple):
    """Where trials run."""

    device: str
    settings: Settings
    writable: Path  # the cache, or the folder that stands in for a read-only one
    hang_seconds: float  # the minimum time limit of one run

    def backend(self, executables: Sequence[Executable]) -> Backend:
        """The backend, with all code and its runtime compiled, so loading can have a time limit."""
        share_writable_root(self.settings.cache, self.writable)
        backend = _started_backend(self.device, self.settings)
        backend.compile(code for executable in executables for code in executable.codes)
        return backend


class Result(NamedTuple):
    verdict: Verdict
    detail: str = ""
    samples: Sequence[float] = ()
    comparison: timing.Comparison | None = None
    load: Load = Load()


@functools.lru_cache(maxsize=8)
def _started_backend(device: str, settings: Settings) -> Backend:
    try:
        backend = backend_for(device, settings)
    except BackendError as error:  # A GPU may be full, or allow only one process.
        raise WorkerUnavailable(str(error).partition(";")[0]) from None
    assert backend
    backend.load(Executable((), (), (), 0))
    return backend


def prepare(
    fused_op: FusedOp,
    is_strict: bool,
    spare_bytes: float,
    plain: tuple[Context, Executable] | None = None,
) -> None:
    """Make the checker for the next trial. The others may keep `spare_bytes`."""
    key = fused_op.digest, is_strict
    checker = _checkers.pop(key, None)
    while sum(each.nbytes for each in _checkers.values()) > min(spare_bytes, _CHECKER_BYTES):
        del _checkers[next(iter(_checkers))]
    runner = plain[0].backend(plain[1:]).load(plain[1]) if plain and not checker else None
    _checkers[key] = checker or Checker(fused_op, is_strict, runner)
    if not checker and math.isfinite(spare_bytes):
        _trim_heap()


def forget() -> None:
    _checkers.clear()
    kept_for_races.clear()
    shrink_pools()
    _trim_heap()


def _trim_heap() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc keeps what was freed.
        trim(0)


def trial(
    context: Context,
    fused_op: FusedOp,
    is_strict: bool,
    candidate: Executable,
    incumbent: Executable | None,
    is_timed: bool = True,
) -> Result:
    """Check `candidate`, and perhaps time it, against `incumbent` if there is one."""
    if (key := (fused_op.digest, is_strict)) not in _checkers:  # The worker has been replaced.
        prepare(fused_op, is_strict, 0)
    checker = _checkers[key]
    try:
        backend = context.backend([candidate, incumbent] if incumbent else [candidate])
    except CompileError as error:
        return Result(Verdict.UNCOMPILED, str(error))
    limit = context.hang_seconds + _SLOWER_THAN_INTERPRETER * checker.interpreter_seconds

    def clock(runner: DeviceRunner, repeats: int) -> float:
        with time_limit(limit):
            return runner.time(checker.outputs, repeats)

    try:
        with time_limit(limit):
            runner = backend.load(candidate)
    except (DeviceLost, MemoryError):
        raise  # Neither says that the code cannot be compiled.
    except BackendError as error:
        return Result(Verdict.UNCOMPILED, str(error))
    try:
        checker.check(runner, limit)
        timed, began = functools.partial(clock, runner), Load.so_far()
        if not is_timed:
            outcome = Result(Verdict.OK)
        elif incumbent:
            checker.bind(baseline := backend.load(incumbent))
            comparison = timing.compare(timed, functools.partial(clock, baseline))
            outcome = Result(Verdict.OK, samples=comparison.challenger, comparison=comparison)
        else:
            outcome = Result(Verdict.OK, samples=timing.time_alone(timed))
        outcome = outcome._replace(load=began.until_now())
        if not outcome.comparison or outcome.comparison.ratio < 1:
            # It may be selected, and a kernel that keeps state may be right only on its first run.
            checker.check_again(runner, limit)
        checker.check_memory()
    except Rejected as rejected:
        return Result(rejected.verdict, rejected.detail)
    except CompileError as error:  # A GPU sees that the arguments do not fit only at the launch.
        return Result(Verdict.UNCOMPILED, str(error))
    return outcome
