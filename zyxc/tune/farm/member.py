"""This process as one of a farm's workers. Importing this module needs the `farm` extra."""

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
from zyxc.tune.farm.address import Address
from zyxc.tune.farm.connection import HEARTBEAT_SECONDS, ConnectionLost, StudyConnection
from zyxc.tune.farm.coordinator import Coordinator, Job
from zyxc.tune.farm.log import Log, entry

_PAUSE_SECONDS = 0.5


class _Outage(NamedTuple):
    cause: str
    since: float


class Member(Coordinator):
    """During a server outage it works alone, while a thread keeps trying to reconnect."""

    def __init__(self, url: str, study: str, timeout: float, say: Callable[[str], object]) -> None:
        self.name = uuid.uuid4().hex
        self.records: list[Record] = []
        self.received = 0  # records that came from the server
        self._timeout = timeout
        self._say = say
        self._connect = functools.partial(StudyConnection, Address(url), study, self.name, timeout)
        try:
            self._connection = self._connect()
        except ConnectionLost as lost:
            raise BackendError(f"cannot join the study on the storage server: {lost}") from None
        self._log_source: StudyConnection | None = None  # the connection that `_log` came from
        self._log = Log()
        self._sent = 0  # of `records`
        self._known: set[str] = set()
        self._stores: dict[Path, Store] = {}
        self._retries: list[Callable[[], bool]] = []
        self._outage: _Outage | None = None
        self._is_done = self._has_warned_of_faults = False
        self._leaving = threading.Event()
        self._heartbeat_thread = threading.Thread(target=self._heartbeat_loop, daemon=True)
        self._heartbeat_thread.start()

    def close(self) -> None:
        self._leaving.set()
        if not self._connection.failure:
            self._heartbeat_thread.join(self._timeout)
        for store in self._stores.values():
            store.close()

    def keep_records_in(self, cache: Path) -> None:
        """Save the records received so far in `cache`, and all later ones."""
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

    def publish(self, records: Iterable[Record]) -> None:
        self._add(records)

    def exchange(self) -> None:
        self._exchange(None)

    def claim(self, jobs: Set[Job]) -> Set[Job]:
        if jobs or self._log.claims_of(self.name):
            self._exchange(jobs)
        return jobs - self.taken

    def register_retry(self, retry: Callable[[], bool]) -> None:
        self._retries.append(retry)

    def finish(self, wait: float = math.inf) -> int:
        """Collect records until the other workers are done. Returns how many are not."""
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
        connection = self._connection
        try:
            # The server may have lost its data while it was away.
            if connection is not self._log_source:
                self._log_source, self._log, self._sent = connection, Log(), 0
                self._read(connection)
            self._post(connection, claims)
            self._read(connection)
        except ConnectionLost as lost:
            self._log = Log()
            if not self._outage:
                self._outage = _Outage(str(lost), time.monotonic())
                _warn(f"lost the storage server ({lost}); working alone until it is back")
            return
        if self._outage:
            self._outage = None
            self._say("The storage server is back")

    def _post(self, connection: StudyConnection, claims: Set[Job] | None) -> None:
        unsent = [r for r in self.records[self._sent :] if r.identity not in self._log.identities]
        if unsent or claims is not None or (self._is_done and self.name not in self._log.done):
            connection.post(entry(self.name, unsent, claims, self._is_done))
        self._sent = len(self.records)

    def _read(self, connection: StudyConnection) -> None:
        before = self._log.living
        if fresh := self._add(self._log.read(*connection.read())):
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
        """Returns the records that are new."""
        fresh = {each.identity: each for each in records if each.identity not in self._known}
        self._known.update(fresh)
        self.records += fresh.values()
        return list(fresh.values())

    def _heartbeat_loop(self) -> None:
        while not self._leaving.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(ConnectionLost):
                if self._connection.failure:
                    self._connection = self._connect()
                else:
                    self._connection.heartbeat()
        with contextlib.suppress(ConnectionLost):
            self._connection.leave()


def _warn(message: str) -> None:
    warnings.warn(message, ZyxcWarning, stacklevel=2)
