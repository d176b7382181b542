"""This process as one of a farm's workers. Importing this module needs the `farm` extra."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterable, Set
from pathlib import Path
from typing import NamedTuple

from zyxc.autotune_db import Record, Store
from zyxc.errors import BackendError, ZyxcWarning
from zyxc.tune.crew import Crew, Job
from zyxc.tune.farm.address import Address
from zyxc.tune.farm.board import BEAT_SECONDS, Board, Lost
from zyxc.tune.farm.log import Log, entry

_PAUSE_SECONDS = 0.5


class _Outage(NamedTuple):
    cause: str
    since: float


class Member(Crew):
    """While the server is away it works alone, and a thread keeps trying to join again."""

    def __init__(self, url: str, study: str, timeout: float, say: Callable[[str], object]) -> None:
        self.name = uuid.uuid4().hex
        self.records: list[Record] = []
        self.received = 0  # records that came from the server
        self._timeout = timeout
        self._say = say
        self._join = functools.partial(Board, Address(url), study, self.name, timeout)
        try:
            self._board = self._join()
        except Lost as lost:
            raise BackendError(f"cannot join the study on the storage server: {lost}") from None
        self._logged: Board | None = None  # the board that `_log` was read from
        self._log = Log()
        self._sent = 0  # of `records`
        self._known: set[str] = set()
        self._stores: dict[Path, Store] = {}
        self._retries: list[Callable[[], bool]] = []
        self._outage: _Outage | None = None
        self._is_done = self._has_warned_of_faults = False
        self._leaving = threading.Event()
        self._keeper = threading.Thread(target=self._keep_in_touch, daemon=True)
        self._keeper.start()

    def close(self) -> None:
        self._leaving.set()
        if not self._board.failure:
            self._keeper.join(self._timeout)
        for store in self._stores.values():
            store.close()

    def keep_records_in(self, cache: Path) -> None:
        """Those that have arrived, and those that will."""
        if cache not in self._stores:
            self._stores[cache] = Store(cache)
            if self.records:
                self._stores[cache].add(self.records)

    @property
    def size(self) -> int:
        return len(self._log.busy | {self.name})

    @property
    def taken(self) -> Set[Job]:
        return {job for job, worker in self._log.holders.items() if worker != self.name}

    @property
    def orphans(self) -> Set[Job]:
        return self._log.orphans

    def offer(self, records: Iterable[Record]) -> None:
        self._add(records)

    def exchange(self) -> None:
        self._exchange(None)

    def claim(self, jobs: Set[Job]) -> Set[Job]:
        if jobs or self._log.claims_of(self.name):
            self._exchange(jobs)
        return jobs - self.taken

    def stand_by(self, retry: Callable[[], bool]) -> None:
        self._retries.append(retry)

    def finish(self, wait: float = math.inf) -> int:
        """Collect records until the others are done too. Gives how many of them are not."""
        self._is_done = True
        deadline, awaited = time.monotonic() + wait, 0
        while True:
            self._exchange(set() if self._log.claims_of(self.name) else None)
            if self._outage:
                self._give_up_if_due(self._outage)
            elif any(retry() for retry in self._retries):
                continue
            elif self.size == 1 or time.monotonic() >= deadline:
                return self.size - 1
            elif awaited != self.size - 1:
                awaited = self.size - 1
                self._say(f"Waiting for the records of other workers: {awaited} still tuning")
            time.sleep(_PAUSE_SECONDS)

    def _give_up_if_due(self, outage: _Outage) -> None:
        if time.monotonic() > outage.since + self._timeout:
            raise BackendError(
                f"the storage server went away ({outage.cause}) and has not come back. Every "
                "trial that finished here is in the local database, but other workers' may be "
                "missing; once the server is back, the same command exchanges them"
            )

    def _exchange(self, claims: Set[Job] | None) -> None:
        board = self._board
        try:
            if board is not self._logged:  # The server may have lost its data while it was away.
                self._logged, self._log, self._sent = board, Log(), 0
                self._read(board)
            self._post(board, claims)
            self._read(board)
        except Lost as lost:
            self._log = Log()
            if not self._outage:
                self._outage = _Outage(str(lost), time.monotonic())
                _warn(f"lost the storage server ({lost}); working alone until it is back")
            return
        if self._outage:
            self._outage = None
            self._say("The storage server is back")

    def _post(self, board: Board, claims: Set[Job] | None) -> None:
        unsent = [r for r in self.records[self._sent :] if r.identity not in self._log.identities]
        if unsent or claims is not None or (self._is_done and self.name not in self._log.done):
            board.post(entry(self.name, unsent, claims, self._is_done))
        self._sent = len(self.records)

    def _read(self, board: Board) -> None:
        before = self._log.living
        if fresh := self._add(self._log.read(*board.read())):
            self.received += len(fresh)
            for store in self._stores.values():
                store.add(fresh)
        for worker in before - self._log.living - self._log.done:
            unfinished = len(self._log.claims_of(worker))
            self._say(f"A worker has died or left early; trials to retry: {unfinished}")
        if self._log.faults and not self._has_warned_of_faults:
            self._has_warned_of_faults = True
            _warn(f"leaving out what cannot be read in the study: {self._log.faults[0]}")

    def _add(self, records: Iterable[Record]) -> list[Record]:
        """Gives those that are new."""
        fresh = {each.identity: each for each in records if each.identity not in self._known}
        self._known.update(fresh)
        self.records += fresh.values()
        return list(fresh.values())

    def _keep_in_touch(self) -> None:
        while not self._leaving.wait(BEAT_SECONDS):
            with contextlib.suppress(Lost):
                if self._board.failure:
                    self._board = self._join()
                else:
                    self._board.beat()
        with contextlib.suppress(Lost):
            self._board.leave()


def _warn(message: str) -> None:
    warnings.warn(message, ZyxcWarning, stacklevel=2)
