"""The progress engine: runs `Conversation` coroutines one at a time, in FIFO order.

MPI moves data only while it is being called. So a background thread polls while the program
computes, and the program's thread polls once it needs a result.
"""

import collections
import os
import threading
import time
from collections.abc import Callable, Generator
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from zyxc import interrupts

T = TypeVar("T")

# Seconds between polls. Each takes a core from a kernel, which pays only to keep a network busy.
NETWORK_PAUSE, ONE_HOST_PAUSE = 1e-4, 2e-3
_LONGEST_PAUSE = 5e-3
_PAUSE_SHARE = 0.1  # of the time that has been waited so far
_SPIN_SECONDS = 2e-3


class Pending(NamedTuple):
    is_done: Callable[[], bool]
    is_transfer: bool = False  # Data is on its way; otherwise, some rank has yet to arrive.


Conversation: TypeAlias = Generator[Pending, None, T]


class Job(Generic[T]):
    value: T

    def __init__(self, conversation: Conversation[T]) -> None:
        self.is_done = False
        self.error: Exception | None = None
        self._pending = Pending(lambda: True)
        self._since = time.monotonic()
        self._conversation = conversation

    @property
    def idle_seconds(self) -> float:
        """How long it has been waiting for a rank to arrive."""
        return 0.0 if self._pending.is_transfer else time.monotonic() - self._since

    def advance(self) -> None:
        """Run the coroutine until it would block."""
        try:
            while self._pending.is_done():
                self._pending, self._since = next(self._conversation), time.monotonic()
            return
        except StopIteration as end:
            self.value = end.value
        except Exception as error:
            self.error = error
        self.is_done = True


class Progress:
    def __init__(self, background_pause: float) -> None:
        self._background_pause = background_pause
        self._jobs = collections.deque[Job[Any]]()
        self._polling = threading.Lock()
        self._is_needed = threading.Event()
        threading.Thread(target=self._in_background, name="zyxc-ranks", daemon=True).start()

    def begin(self, conversation: Conversation[T]) -> Job[T]:
        """Queue it for the background thread."""
        self._jobs.append(job := Job(conversation))
        self._is_needed.set()
        return job

    def finish(self, job: Job[Any], gives_up: Callable[[], bool] = lambda: False) -> None:
        """Wait for `job`. This spins on a transfer, and soon sleeps if a rank is late."""
        began = time.monotonic()
        with self._polling:
            while (first := self._advance()) and not job.is_done and not gives_up():
                interrupts.deliver()
                waited = min(first.idle_seconds, time.monotonic() - began)
                if waited < _SPIN_SECONDS:
                    os.sched_yield()
                else:
                    time.sleep(_pause(waited))

    def result(self, conversation: Conversation[T]) -> T:
        self._jobs.append(job := Job(conversation))
        self.finish(job)
        if job.error:
            raise job.error
        return job.value

    def _advance(self) -> Job[Any] | None:
        """Advance the queue. Returns the job that blocks it, if any."""
        while self._jobs:
            first = self._jobs[0]
            first.advance()
            if not first.is_done:
                return first
            self._jobs.popleft()
        return None

    def _in_background(self) -> None:
        while self._is_needed.wait():
            self._is_needed.clear()
            waited = 0.0
            while self._jobs:
                time.sleep(max(self._background_pause, _pause(waited)))
                with self._polling:
                    first = self._advance()
                waited = first.idle_seconds if first else 0.0


def _pause(waited: float) -> float:
    return min(max(_PAUSE_SHARE * waited, NETWORK_PAUSE), _LONGEST_PAUSE)
