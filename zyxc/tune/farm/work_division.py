"""Dividing proposals among the workers that tune the same kernels on the same kind of device."""

import contextlib
import time
from collections.abc import Iterable, Iterator

from zyxc.tune.farm.coordinator import Coordinator, Job
from zyxc.tune.records.history import DeviceRecords, point
from zyxc.tune.search.study import Proposal
from zyxc.tune.tunable import Tunable

_PAUSE_SECONDS = 0.2


class WorkDivision:
    def __init__(self, coordinator: Coordinator, records: DeviceRecords, fingerprint: str) -> None:
        self._coordinator = coordinator
        self._records = records
        self._fingerprint = fingerprint

    def is_taken(self, proposal: Proposal) -> bool:
        return self._job(proposal) in self._coordinator.taken

    def is_busy(self, kernel: Tunable) -> bool:
        """Whether another worker is trying any of its schedules."""
        return any(job.kernel == kernel.key for job in self._on_device(self._coordinator.taken))

    def wait(self) -> None:
        """Sleep briefly, then read what the other workers have finished."""
        time.sleep(_PAUSE_SECONDS)
        self._records.sync()

    @contextlib.contextmanager
    def claiming(self, proposals: list[Proposal]) -> Iterator[list[Proposal]]:
        """Claim `proposals` for the block, and yield those that were won and are still untried."""
        won = self._coordinator.claim(set(map(self._job, proposals)))
        self._records.note_arrivals()
        yield [each for each in proposals if self._job(each) in won and self._is_untried(each)]
        self._coordinator.claim(set())
        self._records.note_arrivals()

    def orphans(self) -> list[Proposal]:
        """The jobs that other workers abandoned, if they are legal for a kernel known here."""
        proposals = [
            Proposal(kernel, schedule, "retry")
            for job in self._on_device(self._coordinator.orphans)
            if (kernel := self._records.kernels.get(job.kernel))
            if (schedule := kernel.canonicalize(dict(job.point))) is not None
            if point(schedule) == job.point
        ]
        return list(filter(self._is_untried, proposals))

    def _on_device(self, jobs: Iterable[Job]) -> Iterator[Job]:
        return (job for job in jobs if job.device == self._fingerprint)

    def _is_untried(self, proposal: Proposal) -> bool:
        return point(proposal.schedule) not in self._records.history(proposal.kernel).seconds

    def _job(self, proposal: Proposal) -> Job:
        return Job(self._fingerprint, proposal.kernel.key, point(proposal.schedule))
