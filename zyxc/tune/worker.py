"""The process that trials run in, seen from outside. A user's process has at most one."""

from __future__ import annotations

import atexit
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

from zyxc.backends.protocol import DeviceLost

P = ParamSpec("P")
T = TypeVar("T")

_HERE = Path(__file__).absolute().parent
_MOST_CALLS = 5000  # Libraries are never unloaded, and a process can map only so many.


class Unavailable(Exception):
    """The worker cannot be started."""


class Died(Exception):
    def __init__(self, status: int, cause: str = "") -> None:
        usual = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        super().__init__(cause or usual)
        self.timed_out = status == -signal.SIGALRM
        self.was_killed = -status in (signal.SIGKILL, signal.SIGTERM)  # from outside


class Worker:
    """Hold `lock` to use it, and while compiling, so that no timing shares the cores."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.calls = 0  # that the running process has answered
        self._process: subprocess.Popen[bytes] | None = None
        self._connection: Connection | None = None
        self._is_ready = False

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def start(self) -> None:
        """Returns at once, while the process gets ready."""
        if self._process and self._process.poll() is None and self.calls < _MOST_CALLS:
            return
        self.stop()
        self._connection, theirs = Pipe()
        arguments = [str(_HERE / "serve.py"), str(theirs.fileno()), str(os.getpid())]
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
            self._connection.send((str(_HERE.parent), search_path))
        except OSError as error:
            self.stop()
            raise Unavailable(error) from None

    def call(self, function: Callable[P, T], *arguments: P.args, **named: P.kwargs) -> T:
        """`function(*arguments)` in the worker. If that ends it, the next call starts another."""
        assert not named
        self.start()
        if not self._is_ready:
            try:
                self._exchange(None)
            except Died as died:
                raise Unavailable(died) from None
            self._is_ready = True
        result, error = self._exchange((function, arguments))
        self.calls += 1
        if isinstance(error, DeviceLost):  # On a GPU, this is how a kernel crashes.
            self.stop()
            raise Died(1, str(error).partition(";")[0])  # The rest is advice for its process.
        if error:
            raise error
        return cast(T, result)

    def _exchange(self, request: object) -> Any:
        assert self._process and self._connection
        try:
            if request:
                self._connection.send(request)
            return self._connection.recv()
        except (EOFError, ConnectionError):
            raise Died(self._process.wait()) from None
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
