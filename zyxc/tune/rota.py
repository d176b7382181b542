"""Which proposals fall to this worker, when others tune the same kernels on a like device."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Iterator

from zyxc.tune.crew import Crew, Job
from zyxc.tune.ledger import Ledger, point
from zyxc.tune.study import Proposal
from zyxc.tune.tunable import Tunable

_PAUSE_SECONDS = 0.2


class Rota:
    def __init__(self, crew: Crew, ledger: Ledger, fingerprint: str) -> None:
        self._crew = crew
        self._ledger = ledger
        self._fingerprint = fingerprint

    def is_taken(self, proposal: Proposal) -> bool:
        return self._job(proposal) in self._crew.taken

    def is_busy(self, kernel: Tunable) -> bool:
        """Whether another worker is trying any of its schedules."""
        return any(job.kernel == kernel.key for job in self._for_this_device(self._crew.taken))

    def wait(self) -> None:
        """Give the others a moment, and read what they have finished."""
        time.sleep(_PAUSE_SECONDS)
        self._ledger.catch_up()

    @contextlib.contextmanager
    def claiming(self, proposals: list[Proposal]) -> Iterator[list[Proposal]]:
        """Those that are still untried, and are this worker's to try inside the block."""
        won = self._crew.claim(set(map(self._job, proposals)))
        self._ledger.note_arrivals()
        yield [each for each in proposals if self._job(each) in won and self._is_untried(each)]
        self._crew.claim(set())
        self._ledger.note_arrivals()

    def orphans(self) -> list[Proposal]:
        """What other workers left unfinished, as far as it is legal for a kernel known here."""
        proposals = [
            Proposal(kernel, schedule, "retry")
            for job in self._for_this_device(self._crew.orphans)
            if (kernel := self._ledger.kernels.get(job.kernel))
            if (schedule := kernel.settled(dict(job.point))) is not None
            if point(schedule) == job.point
        ]
        return list(filter(self._is_untried, proposals))

    def _for_this_device(self, jobs: Iterable[Job]) -> Iterator[Job]:
        return (job for job in jobs if job.device == self._fingerprint)

    def _is_untried(self, proposal: Proposal) -> bool:
        return point(proposal.schedule) not in self._ledger.history(proposal.kernel).seconds

    def _job(self, proposal: Proposal) -> Job:
        return Job(self._fingerprint, proposal.kernel.key, point(proposal.schedule))
