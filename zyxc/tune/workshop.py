"""What happens in the worker process: the only place where an unchecked kernel runs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from zyxc.autotune_db.records import Verdict
from zyxc.backends.cache import share_writable_root
from zyxc.backends.devices import backend_for
from zyxc.backends.executable import Executable, Form
from zyxc.backends.gpu.platforms import shrink_pools
from zyxc.backends.protocol import Backend, CompileError, DeviceLost, DeviceRunner
from zyxc.errors import BackendError
from zyxc.graph.dtypes import Array
from zyxc.graph.memory import allocate, copied
from zyxc.kernel.lowering import Piece
from zyxc.settings import Settings
from zyxc.tune import samples, timing
from zyxc.tune.bench import Bench, Rejected, time_limit
from zyxc.tune.worker import Unavailable

_BENCH_BYTES = 1 << 30
_SLOWER_THAN_INTERPRETER = 200  # A plain loop nest can be this far behind BLAS.

_benches: dict[tuple[str, bool], Bench] = {}  # the most recently used last


class Setting(NamedTuple):
    """Where trials run."""

    device: str
    settings: Settings
    writable: Path  # the cache, or the folder that stands in for a read-only one
    hang_seconds: float  # the least that one run is allowed

    def backend(self, executables: Sequence[Executable]) -> Backend:
        """With everything compiled, its own runtime too, so that loading can have a time limit."""
        share_writable_root(self.settings.cache, self.writable)
        backend = _started(self.device, self.settings)
        backend.compile(code for executable in executables for code in executable.codes)
        return backend


class Outcome(NamedTuple):
    verdict: Verdict
    detail: str = ""
    samples: Sequence[float] = ()
    duel: timing.Duel | None = None


@functools.lru_cache(maxsize=8)
def _started(device: str, settings: Settings) -> Backend:
    try:
        backend = backend_for(device, settings)
    except BackendError as error:  # A GPU may be full, or allow only one process.
        raise Unavailable(str(error).partition(";")[0]) from None
    assert backend
    backend.load(Executable((), (), (), 0))
    return backend


def prepare(piece: Piece, is_strict: bool) -> None:
    _bench(piece, is_strict)


def forget() -> None:
    _benches.clear()
    shrink_pools()


def _bench(piece: Piece, is_strict: bool) -> Bench:
    key = piece.digest, is_strict
    bench = _benches.pop(key, None) or Bench(piece, is_strict)
    while _benches and bench.nbytes + sum(b.nbytes for b in _benches.values()) > _BENCH_BYTES:
        del _benches[next(iter(_benches))]
    _benches[key] = bench
    return bench


def trial(
    setting: Setting,
    piece: Piece,
    is_strict: bool,
    candidate: Executable,
    incumbent: Executable | None,
) -> Outcome:
    """Check `candidate` and time it, against `incumbent` if there is one."""
    bench = _bench(piece, is_strict)
    backend = setting.backend([candidate, incumbent] if incumbent else [candidate])
    limit = setting.hang_seconds + _SLOWER_THAN_INTERPRETER * bench.interpreter_seconds

    def clock(runner: DeviceRunner, repeats: int) -> float:
        with time_limit(limit):
            return runner.time(bench.outputs, repeats)

    try:
        with time_limit(limit):
            runner = backend.load(candidate)
    except (DeviceLost, MemoryError):
        raise  # Neither says that the code cannot be compiled.
    except BackendError as error:
        return Outcome(Verdict.UNCOMPILED, str(error))
    try:
        bench.check(runner, limit)
        if incumbent:
            bench.bind(rival := backend.load(incumbent))
            duel = timing.duel(functools.partial(clock, runner), functools.partial(clock, rival))
            outcome = Outcome(Verdict.OK, samples=duel.challenger, duel=duel)
        else:
            outcome = Outcome(Verdict.OK, samples=timing.alone(functools.partial(clock, runner)))
        if not outcome.duel or outcome.duel.ratio < 1:
            # This one may be used, and a kernel that keeps state can be right only the first time.
            bench.check_again(runner, limit)
        bench.check_memory()
    except Rejected as rejected:
        return Outcome(rejected.verdict, rejected.detail)
    except CompileError as error:  # A GPU sees that the arguments do not fit only at the launch.
        return Outcome(Verdict.UNCOMPILED, str(error))
    return outcome


def race(setting: Setting, executables: Sequence[Executable]) -> list[float]:
    backend, random = setting.backend(executables), np.random.default_rng(0)

    @functools.cache
    def shared_input(slot: int, form: Form) -> tuple[Array, Array]:
        original = samples.plan_input(form, random)
        return copied(original, form.dtype), original

    def clock_for(executable: Executable) -> timing.Clock:
        runner, places = backend.load(executable), executable.places
        inputs = [shared_input(at, form) for kind, at, form in places if kind == "input"]
        outputs = [allocate(*form) for kind, _, form in places if kind == "output"]
        for slot, (array, _) in enumerate(inputs):
            runner.bind(slot, array)

        def clock(repeats: int) -> float:
            for array, original in inputs:
                array[...] = original
            with time_limit(setting.hang_seconds):
                if repeats > 1:  # Quick enough that cold caches and sleeping threads would show.
                    runner.time(outputs, 1)
                return runner.time(outputs, repeats)

        return clock

    return timing.race(list(map(clock_for, executables)))
