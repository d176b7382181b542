"""Driving conversations with the other ranks, one at a time and in the order they were begun.

MPI moves data only while it is being called. So a thread of its own polls while the program
computes, and the program's thread polls once it needs a result.
"""

from __future__ import annotations

import collections
import os
import threading
import time
from collections.abc import Callable, Generator
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

T = TypeVar("T")

_SHORTEST_PAUSE, _LONGEST_PAUSE = 1e-4, 5e-3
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
        self.pending = Pending(lambda: True)
        self.since = time.monotonic()
        self._conversation = conversation

    def advance(self) -> None:
        """As far as it can go without waiting."""
        try:
            while self.pending.is_done():
                self.pending, self.since = next(self._conversation), time.monotonic()
            return
        except StopIteration as end:
            self.value = end.value
        except Exception as error:
            self.error = error
        self.is_done = True


class Progress:
    def __init__(self) -> None:
        self._jobs = collections.deque[Job[Any]]()
        self._polling = threading.Lock()
        self._is_needed = threading.Event()
        threading.Thread(target=self._in_background, name="zyxc-ranks", daemon=True).start()

    def begin(self, conversation: Conversation[T]) -> Job[T]:
        job = Job(conversation)
        self._jobs.append(job)
        with self._polling:
            self._advance()
        if self._jobs:
            self._is_needed.set()
        return job

    def finish(self, job: Job[Any]) -> None:
        """Wait for `job`. This spins on a transfer, and soon sleeps if a rank is late."""
        began = time.monotonic()
        with self._polling:
            while (first := self._advance()) and not job.is_done:
                waited = time.monotonic() - max(began, first.since)
                if first.pending.is_transfer or waited < _SPIN_SECONDS:
                    os.sched_yield()
                else:
                    time.sleep(_pause(waited))

    def result(self, conversation: Conversation[T]) -> T:
        job = self.begin(conversation)
        self.finish(job)
        if job.error:
            raise job.error
        return job.value

    def _advance(self) -> Job[Any] | None:
        """The job that the others are now waiting behind, if any."""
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
            pause = _SHORTEST_PAUSE
            while self._jobs:
                time.sleep(pause)
                with self._polling:
                    first = self._advance()
                if first is None or first.pending.is_transfer:
                    pause = _SHORTEST_PAUSE
                else:
                    pause = _pause(time.monotonic() - first.since)


def _pause(waited: float) -> float:
    return min(max(_PAUSE_SHARE * waited, _SHORTEST_PAUSE), _LONGEST_PAUSE)
