"""The entries of the shared log, validated as they are read, and the state that they imply."""

import collections
from collections.abc import Iterable, Set
from typing import Any

from msgspec import Struct

from zyxc.autotune_db import Record, Trial
from zyxc.autotune_db.encoding import decoded, encoded
from zyxc.errors import FormatError
from zyxc.serialization import Int64, Text, convert, to_builtins
from zyxc.tune.farm.coordinator import Job

_MAX_DEATHS = 3  # A job is not retried once this many workers have died holding it.


class _Claim(Struct):
    device: Text
    kernel: Text
    schedule: dict[Text, Int64]


class _Entry(Struct):
    worker: Text
    records: list[Any]  # checked one by one, so that a bad one does not lose the others
    claims: list[_Claim] | None
    done: bool


def entry(
    worker: str, records: Iterable[Record], claims: Iterable[Job] | None, is_done: bool
) -> Any:
    """`claims` replace the worker's earlier ones, unless they are None."""
    jobs = None if claims is None else [_Claim(j.device, j.kernel, dict(j.point)) for j in claims]
    return to_builtins(_Entry(worker, list(map(encoded, records)), jobs, is_done))


class Log:
    """Every worker reads the same entries in the same order, so all agree on who has a job."""

    def __init__(self) -> None:
        self.identities: set[str] = set()  # of the records in the log
        self.living: Set[str] = frozenset()
        self.done: set[str] = set()  # the workers that have spent their budgets
        self.faults: list[str] = []  # why entries and records were skipped
        self._claims: dict[str, frozenset[Job]] = {}  # by worker, the earliest first
        self._finished: set[Job] = set()
        self._open: set[Job] = set()  # claimed at some time, and not finished

    def read(self, entries: Iterable[object], living: Set[str]) -> list[Record]:
        """Apply the next entries, and return their records."""
        self.living = living
        records: list[Record] = []
        for each in entries:
            try:
                posted = convert(each, _Entry)
                records += self._records_in(posted.records)
                self._note_worker(posted)
            except FormatError as error:
                self.faults.append(str(error))
        return records

    def _records_in(self, data: list[Any]) -> list[Record]:
        records = []
        for each in data:
            try:
                records.append(record := decoded(each))
            except FormatError as error:
                self.faults.append(str(error))
                continue
            self.identities.add(record.identity)
            if isinstance(record, Trial):
                point = frozenset(record.schedule.items())
                self._finished.add(job := Job(record.device.fingerprint, record.kernel.key, point))
                self._open.discard(job)
        return records

    def _note_worker(self, posted: _Entry) -> None:
        if posted.done:
            self.done.add(posted.worker)
        if posted.claims is not None:
            jobs = frozenset(
                Job(each.device, each.kernel, frozenset(each.schedule.items()))
                for each in posted.claims
            )
            self._claims.pop(posted.worker, None)
            self._claims[posted.worker] = jobs
            self._open |= jobs - self._finished

    def claims_of(self, worker: str) -> frozenset[Job]:
        """The worker's unfinished claims, including those that another worker won."""
        return self._claims.get(worker, frozenset()) & self._open

    @property
    def holders(self) -> dict[Job, str]:
        """An unfinished job belongs to the first living worker that claimed it."""
        latest_first = (worker for worker in reversed(self._claims) if worker in self.living)
        return {job: worker for worker in latest_first for job in self.claims_of(worker)}

    @property
    def orphans(self) -> set[Job]:
        deaths = collections.Counter(
            job for worker in self._claims.keys() - self.living for job in self.claims_of(worker)
        )
        return {job for job in self._open - self.holders.keys() if deaths[job] < _MAX_DEATHS}

    @property
    def busy(self) -> set[str]:
        """The workers that more records may come from."""
        return {*(self.living - self.done), *self.holders.values()}
