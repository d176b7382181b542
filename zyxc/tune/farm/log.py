"""The entries on a board, and what they add up to. All of it is checked as it is read."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Set
from typing import Any

from zyxc.autotune_db import Record, Trial
from zyxc.autotune_db.encoding import decoded, encoded
from zyxc.errors import FormatError
from zyxc.fields import Field
from zyxc.tune.crew import Job

_MOST_DEATHS = 3  # A job that has taken this many workers with it is not retried.


def entry(
    worker: str, records: Iterable[Record], claims: Iterable[Job] | None, is_done: bool
) -> dict[str, Any]:
    """`claims` replace the worker's earlier ones, unless they are None."""
    return {
        "worker": worker,
        "records": list(map(encoded, records)),
        "claims": None if claims is None else list(map(_encoded_job, claims)),
        "done": is_done,
    }


def _encoded_job(job: Job) -> dict[str, Any]:
    return {"device": job.device, "kernel": job.kernel, "schedule": dict(job.point)}


def _decoded_job(data: Field) -> Job:
    schedule = ((name, value.integer(-(2**63))) for name, value in data["schedule"].items())
    return Job(data["device"].text(), data["kernel"].text(), frozenset(schedule))


class Log:
    """Every worker reads the same entries in the same order, so all agree on who has a job."""

    def __init__(self) -> None:
        self.identities: set[str] = set()  # of the records on the board
        self.living: Set[str] = frozenset()
        self.done: set[str] = set()  # the workers that have spent their budgets
        self.faults: list[str] = []  # of the entries and records that were left out
        self._claims: dict[str, frozenset[Job]] = {}  # by worker, the earliest first
        self._finished: set[Job] = set()
        self._open: set[Job] = set()  # claimed at some time, and not finished

    def read(self, entries: Iterable[Field], living: Set[str]) -> list[Record]:
        """Take in the next entries, and give their records."""
        self.living = living
        records: list[Record] = []
        for each in entries:
            try:
                records += self._records_in(each["records"])
                self._note_worker(each)
            except FormatError as error:
                self.faults.append(str(error))
        return records

    def _records_in(self, data: Field) -> list[Record]:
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

    def _note_worker(self, data: Field) -> None:
        worker = data["worker"].text()
        if data["done"].boolean():
            self.done.add(worker)
        if not data["claims"].is_null:
            jobs = frozenset(map(_decoded_job, data["claims"]))
            self._claims.pop(worker, None)
            self._claims[worker] = jobs
            self._open |= jobs - self._finished

    def claims_of(self, worker: str) -> frozenset[Job]:
        """The unfinished ones, won or lost."""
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
        return {job for job in self._open - self.holders.keys() if deaths[job] < _MOST_DEATHS}

    @property
    def busy(self) -> set[str]:
        """The workers that more records may come from."""
        return {*(self.living - self.done), *self.holders.values()}
