"""Joining the job, and leaving it so that no other rank waits for ever."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import sys
import threading
import time
from types import TracebackType
from typing import TYPE_CHECKING

from zyxc.errors import DistributedError
from zyxc.launcher import Launch, launch

if TYPE_CHECKING:
    from zyxc.ranks.peers import Peers

_FORWARDING_SECONDS = 0.2  # A launcher drops the output that it has not passed on by an abort.

_joining = threading.Lock()
_joined: list[Peers | None] = []


def peers() -> Peers | None:
    """The job's other ranks, or None if there are none. The first call waits for them to start."""
    if not _joined:
        with _joining:
            if not _joined:
                job = launch()
                _joined.append(_join(job) if job.ranks > 1 else None)
    return _joined[0]


def _join(job: Launch) -> Peers:
    started = f"this process is one of {job.ranks} ({job.variable} says so)"
    try:
        from zyxc.ranks.peers import Peers  # Importing mpi4py starts MPI.
    except (ImportError, RuntimeError, OSError) as error:
        raise DistributedError(
            f"{started}, but MPI cannot be loaded: {error}. "
            'Run `pip install ".[mpi]"` in zyxc\'s folder, on every machine'
        ) from None
    joined = Peers()
    if joined.size != job.ranks:
        raise DistributedError(
            f"{started}, but MPI counts {joined.size}. Start the job with the mpiexec of the MPI "
            f"library that mpi4py loads ({joined.library}), which the mpi extra puts beside python"
        )
    atexit.register(_leave, joined)
    return joined


def _leave(joined: Peers) -> None:
    _flush()
    joined.leave()


def end_job_on_uncaught_errors() -> None:
    """Under a launcher, have an uncaught exception end every rank once it has been shown."""
    show, process = sys.excepthook, os.getpid()

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        try:
            show(kind, error, trace)
        finally:
            if os.getpid() == process:
                _end_job()

    if launch().ranks > 1:
        sys.excepthook = hook


def end_job_unless_joined() -> None:
    """For a process that is about to fail. Only if it has joined would the others hear of that."""
    if not _joined and launch().ranks > 1:
        _end_job()


def _end_job() -> None:
    _flush()
    time.sleep(_FORWARDING_SECONDS)
    if _joined and _joined[0]:
        _joined[0].abort()
    # Before MPI has started, mpiexec overlooks a process that exits, but not one that is killed.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # It may be closed or None.
            stream.flush()
