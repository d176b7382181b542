"""Joining the job, and leaving it so that no other rank waits for ever.

Nothing here runs before a program's first call to `zyxc.distributed`.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import math
import sys
import threading
import time
from typing import TYPE_CHECKING

from zyxc.errors import DistributedError
from zyxc.launcher import Launch, launch

if TYPE_CHECKING:
    from zyxc.ranks.peers import Peers

JOIN_SECONDS = 600.0
_WATCH_SECONDS = 2.0  # By then, a launcher has started all of a host's ranks.
_GRACE_SECONDS = 5.0  # for the others to reach a collective and hear that this rank has failed

_joining = threading.Lock()
_starting: list[threading.Thread] = []  # MPI starts only once, even if a wait for it has failed.
_joined: list[Peers | None] = []


def peers() -> Peers | None:
    """The job's other ranks, or None if there are none. The first call waits for them to start."""
    if not _joined:
        with _joining:
            if not _joined:
                _joined.append(_join(launch()))
    return _joined[0]


def has_peers() -> bool:
    """Whether this process has joined a job with other ranks. It never waits."""
    return any(each is not None for each in _joined)


def _join(job: Launch) -> Peers | None:
    if job.ranks == 1 and not _mpi_has_other_ranks():
        return None
    started = f"this process is one of {job.ranks or 'a job'} ({job.variable} says so)"
    try:
        _start_mpi(job)
        from zyxc.ranks.peers import Peers
    except DistributedError:
        raise
    except (ImportError, RuntimeError, OSError) as error:
        raise DistributedError(
            f"{started}, but MPI cannot be loaded: {error}. "
            'Run `pip install ".[mpi]"` in zyxc\'s folder, on every machine'
        ) from None
    joined = Peers()
    if job.variable and not job.allows(joined.size):
        raise DistributedError(
            f"{started}, but MPI counts {joined.size}. Start the job with the mpiexec of the MPI "
            f"library that mpi4py loads ({joined.library}), which the mpi extra puts beside python"
        )
    if joined.size == 1:
        return None
    atexit.register(_leave, joined)
    return joined


def _mpi_has_other_ranks() -> bool:
    """The program may have started MPI itself, under a launcher that zyxc does not know."""
    mpi = sys.modules.get("mpi4py.MPI")
    return bool(mpi and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.size > 1)


def _start_mpi(job: Launch) -> None:
    """MPI_Init waits for every rank, even a dead one, so it gets a thread that can be abandoned."""
    import mpi4py

    mpi4py.rc.initialize, mpi4py.rc.finalize = False, True
    from mpi4py import MPI

    if MPI.Is_initialized():
        return
    if not _starting:
        # Unlike mpi4py's own call, one through ctypes releases the GIL.
        start = ctypes.CDLL(MPI.__file__).MPI_Init_thread
        arguments = None, None, MPI.THREAD_MULTIPLE, ctypes.byref(ctypes.c_int())
        _starting.append(threading.Thread(target=start, args=arguments, daemon=True))
        _starting[0].start()
    deadline = time.monotonic() + JOIN_SECONDS
    _starting[0].join(_WATCH_SECONDS)
    while _starting[0].is_alive():
        if job.has_lost_a_rank():
            raise DistributedError("another rank exited before it joined the job; see its output")
        if time.monotonic() > deadline:
            raise DistributedError(
                f"some rank has not joined the job after {JOIN_SECONDS:g} s. It may have exited; "
                "if it is only slow, call zyxc.distributed.rank() before any long work"
            )
        _starting[0].join(_WATCH_SECONDS)
    for communicator in (MPI.COMM_WORLD, MPI.COMM_SELF):
        communicator.Set_errhandler(MPI.ERRORS_RETURN)  # as mpi4py would have


def _leave(joined: Peers) -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # It may be closed or None.
            stream.flush()
    has_failed = hasattr(sys, "last_value")  # Python keeps an uncaught exception there.
    joined.leave(_GRACE_SECONDS if has_failed else math.inf)
