"""Checking cases in another process, so that a crash, a hang or a sanitizer only fails a case."""

import faulthandler
import multiprocessing
import os
import warnings
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path
from unittest import mock

from tests.fuzz import sanitizers, trials
from tests.fuzz.plants import PLANTS

_PATIENCE_SECONDS, _MORE_PER_CASE = 300, 10
_REPORT_LINES = 30


class Worker:
    def __init__(self, folder, devices, sanitizer=None, plant=None):
        """`folder` takes the caches and what the process prints."""
        self.devices, self._log = devices, Path(folder, "errors.txt")
        self._preparation = self._log, sanitizer, plant
        self._environment = {
            **dict.fromkeys(("ZYXC_CACHE", "XDG_CACHE_HOME"), str(folder)),
            "ZYXC_BACKEND": "c",
            "ZYXC_TUNE": "0",
            "OPENBLAS_NUM_THREADS": "1",
            **(sanitizers.environment(sanitizer) if sanitizer else {}),
        }
        self._pool = None

    def close(self):
        if self._pool:
            self._pool.shutdown()
        self._pool = None

    def verdicts(self, cases):
        """One for each case. If the process dies, the cases are tried singly up to the culprit."""
        try:
            return self._submit(cases).result()
        except BrokenProcessPool:
            self.close()
        lines = self._log.read_text(errors="replace").splitlines()[:_REPORT_LINES]
        death = trials.Verdict("\n".join(["The process died:", *lines]))
        found = []
        for case in cases[:-1]:
            found += self.verdicts([case])
            if found[-1].fault:
                return found
        return [*found, death]

    def _submit(self, cases):
        with mock.patch.dict(os.environ, self._environment):
            context = multiprocessing.get_context("spawn")
            self._pool = self._pool or ProcessPoolExecutor(1, context, _prepare, self._preparation)
            return self._pool.submit(_check, cases, self.devices)


def _prepare(log, sanitizer, plant):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    warnings.simplefilter("ignore")
    if sanitizer:
        del os.environ["LD_PRELOAD"]  # The compiler is not under test.
    else:
        faulthandler.enable()
    if sanitizer == "address":
        sanitizers.keep_buffers_apart()
    if plant:
        PLANTS[plant]()


def _check(cases, devices):
    faulthandler.dump_traceback_later(_PATIENCE_SECONDS + _MORE_PER_CASE * len(cases), exit=True)
    try:
        return trials.check(cases, devices)
    finally:
        faulthandler.cancel_dump_traceback_later()
