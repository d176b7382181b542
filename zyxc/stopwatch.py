"""The time that each stage of a freeze takes, and a status line for a long one on a terminal."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TextIO

from zyxc.launcher import launch

_QUIET_SECONDS = 2.0
_REDRAW_SECONDS = 0.25


class Stopwatch:
    """Wall-clock seconds by stage. The time of a nested stage is not counted in the outer one."""

    def __init__(self, first: str) -> None:
        self.seconds = {first: 0.0}
        self.stage = first
        self.began = self._switched = time.perf_counter()

    def switch(self, stage: str) -> None:
        now = time.perf_counter()
        self.seconds[self.stage] += now - self._switched
        self.seconds.setdefault(stage, 0.0)
        self.stage, self._switched = stage, now

    def __str__(self) -> str:
        stages = ", ".join(f"{stage} {seconds:.2f}" for stage, seconds in self.seconds.items())
        return f"{sum(self.seconds.values()):.2f} s: {stages}"


_running: ContextVar[Stopwatch | None] = ContextVar("running", default=None)
_is_hidden = ContextVar("is_hidden", default=False)


@contextlib.contextmanager
def stage(name: str) -> Iterator[Stopwatch]:
    """Count the block's time under `name`. The outermost stage of a thread starts a stopwatch.

    >>> with stage("plan") as stopwatch, stage("extract"):
    ...     pass
    >>> list(stopwatch.seconds)
    ['plan', 'extract']
    """
    with contextlib.ExitStack() as stack:
        if not (stopwatch := _running.get()):
            stack.callback(_running.reset, _running.set(stopwatch := Stopwatch(name)))
            if _may_show(sys.stderr):
                stack.enter_context(_status_line(stopwatch, sys.stderr))
        stack.callback(stopwatch.switch, stopwatch.stage)
        stopwatch.switch(name)
        yield stopwatch


@contextlib.contextmanager
def without_status_line() -> Iterator[None]:
    """For a caller that shows progress in its own way."""
    token = _is_hidden.set(True)
    try:
        yield
    finally:
        _is_hidden.reset(token)


def _may_show(stream: TextIO) -> bool:
    try:
        return stream.isatty() and not _is_hidden.get() and launch().rank == 0
    except (AttributeError, ValueError):  # The stream is missing or closed.
        return False


@contextlib.contextmanager
def _status_line(stopwatch: Stopwatch, terminal: TextIO) -> Iterator[None]:
    is_done = threading.Event()

    def show() -> None:
        line = ""
        with contextlib.suppress(OSError, ValueError):  # The terminal has gone.
            while not is_done.wait(_REDRAW_SECONDS if line else _QUIET_SECONDS):
                elapsed = time.perf_counter() - stopwatch.began
                line = f"zyxc: planning, {elapsed:.0f} s ({stopwatch.stage})".ljust(len(line))
                # With the cursor back at the start, a warning overwrites the line.
                print(line, end="\r", file=terminal, flush=True)
            if line:
                print(" " * len(line), end="\r", file=terminal, flush=True)

    thread = threading.Thread(target=show, name="zyxc-status", daemon=True)
    with contextlib.suppress(RuntimeError):  # No thread can start.
        thread.start()
    try:
        yield
    finally:
        is_done.set()
        if thread.is_alive():
            thread.join()
