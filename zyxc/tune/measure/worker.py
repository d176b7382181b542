"""The worker process, which isolates crashes and hangs. All trials share `WORKER`."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

from zyxc.backends.protocol import DeviceLost

P = ParamSpec("P")
T = TypeVar("T")

_HERE = Path(__file__).absolute().parent
_MAX_CALLS = 5000  # Users' libraries are never unloaded, and a process can map only so many.


class WorkerUnavailable(Exception):
    """The worker cannot be started."""


class WorkerTooSlow(Exception):
    """The worker has been stopped, since its answer would have come too late."""


class WorkerDied(Exception):
    def __init__(self, status: int, cause: str = "") -> None:
        usual = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        super().__init__(cause or usual)
        self.timed_out = status == -signal.SIGALRM
        self.was_killed = -status in (signal.SIGKILL, signal.SIGTERM)  # from outside


class Worker:
    """Hold `lock` to use it, and while compiling, so that no timing shares the cores."""

    def __init__(self, max_calls: int = _MAX_CALLS) -> None:
        self._max_calls = max_calls  # after which the process is replaced
        self.lock = threading.RLock()
        self.calls = 0  # that the running process has answered
        self._process: subprocess.Popen[bytes] | None = None
        self._connection: Connection | None = None
        self._is_ready = False
        self._patience = math.inf

    @contextlib.contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        """The calls in the block may take that long in all, or else raise WorkerTooSlow."""
        self._patience = seconds
        try:
            yield
        finally:
            self._patience = math.inf

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def start(self) -> None:
        """Returns at once, while the process gets ready."""
        if self._process and self._process.poll() is None and self.calls < self._max_calls:
            return
        self.stop()
        self._connection, theirs = Pipe()
        arguments = [str(_HERE / "worker_main.py"), str(theirs.fileno()), str(os.getpid())]
        try:
            with theirs:
                # In a session of its own, it is not mistaken for a crash when Ctrl-C is pressed.
                self._process = subprocess.Popen(
                    [sys.executable or "python3", "-P", *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            search_path = [entry for entry in map(str, sys.path) if os.path.isabs(entry)]
            self._connection.send((str(_HERE.parents[1]), search_path))
        except OSError as error:
            self.stop()
            raise WorkerUnavailable(error) from None

    def call(self, function: Callable[P, T], *arguments: P.args, **named: P.kwargs) -> T:
        """`function(*arguments)` in the worker. If that ends it, the next call starts another."""
        assert not named
        self.start()
        if not self._is_ready:
            try:
                self._exchange(None)
            except WorkerDied as died:
                raise WorkerUnavailable(died) from None
            self._is_ready = True
        result, error = self._exchange((function, arguments))
        self.calls += 1
        if isinstance(error, DeviceLost):  # On a GPU, this is how a kernel crashes.
            self.stop()
            raise WorkerDied(1, str(error).partition(";")[0])  # The rest is advice for its process.
        if error:
            raise error
        return cast(T, result)

    def _exchange(self, request: object) -> Any:
        assert self._process and self._connection
        try:
            if request:
                began = time.perf_counter()
                self._connection.send(request)
                if self._patience < math.inf and not self._connection.poll(max(self._patience, 0)):
                    raise WorkerTooSlow
                self._patience -= time.perf_counter() - began
            return self._connection.recv()
        except (EOFError, ConnectionError):
            raise WorkerDied(self._process.wait()) from None
        except BaseException:  # After an interrupt, the next reply would answer this request.
            self.stop()
            raise

    def stop(self) -> None:
        process, connection = self._process, self._connection
        self._process, self._connection, self._is_ready, self.calls = None, None, False, 0
        if connection:
            connection.close()
        if process:
            process.kill()
            process.wait()

    def disown(self) -> None:
        """In the child of a fork, where the process and the lock's holder are the parent's."""
        self.lock = threading.RLock()
        if self._process:
            self._process.returncode = 0  # so that it is neither signalled nor waited for
        self.stop()


WORKER = Worker()
atexit.register(WORKER.stop)
os.register_at_fork(after_in_child=WORKER.disown)
