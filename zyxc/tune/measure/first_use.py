"""Checking each of a GPU's templates against the interpreter, before any plan relies on it."""

import dataclasses

from zyxc.autotune_db import Verdict
from zyxc.backends.cache import writable_root
from zyxc.backends.protocol import Backend, CompileError
from zyxc.settings import Debug, Settings
from zyxc.tune.measure import trials, worker_tasks
from zyxc.tune.measure.worker import WORKER, WorkerDied, WorkerUnavailable
from zyxc.tune.verify.checker import Checker, Rejected
from zyxc.tune.verify.probes import Probe, probes


def failures(backend: Backend, settings: Settings) -> dict[str, str]:
    """What is wrong, by the template's name. Trouble with the machine raises instead."""
    failed: dict[str, str] = {}
    settings = dataclasses.replace(settings, debug=Debug(0))
    root = writable_root(settings.cache)
    context = worker_tasks.Context(backend.device, settings, root, trials.PLAN_HANG_SECONDS / 10)
    with WORKER.lock:
        was_running, has_worker = WORKER.pid is not None, True
        for probe in probes(backend, failed):
            try:
                fault = _in_worker(probe, context) if has_worker else _here(probe, backend)
            except (
                WorkerUnavailable,
                MemoryError,
            ):  # The GPU may have no room for a second process.
                has_worker, fault = False, _here(probe, backend)
            if fault:
                failed[probe.name] = fault
                WORKER.stop()  # It may have damaged memory.
        if not was_running:
            WORKER.stop()  # Its context takes device memory.
    return failed


def _in_worker(probe: Probe, context: worker_tasks.Context) -> str | None:
    """There a crash cannot harm this process's use of the device."""
    try:
        _, fused_op, executable = probe
        result = WORKER.call(worker_tasks.trial, context, fused_op, False, executable, None, False)
    except WorkerDied as died:
        if died.was_killed:
            raise WorkerUnavailable(died) from None
        return f"{(Verdict.HUNG if died.timed_out else Verdict.CRASHED).value}: {died}"
    return None if result.verdict is Verdict.OK else f"{result.verdict.value}: {result.detail}"


def _here(probe: Probe, backend: Backend) -> str | None:
    try:
        Checker(probe.fused_op, is_strict=False).check(backend.load(probe.executable), limit=0)
    except Rejected as rejected:
        return f"{rejected.verdict.value}: {rejected.detail}"
    except CompileError as error:
        return f"{Verdict.UNCOMPILED.value}: {error}"
    return None
