"""Whom a search shares its trials with: nobody, unless a farm is in force."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from zyxc.autotune_db import Record


class Job(NamedTuple):
    """A trial that is yet to be made, by name only."""

    device: str
    kernel: str
    point: frozenset[tuple[str, object]]


class Crew:
    """A worker on its own. A farm's `Member` overrides all of this."""

    name = ""
    records: Sequence[Record] = ()  # all that were offered or have arrived, in that order

    @property
    def size(self) -> int:
        """How many workers there are, this one included."""
        return 1

    @property
    def taken(self) -> Set[Job]:
        """The jobs that other workers are busy with."""
        return frozenset()

    @property
    def orphans(self) -> Set[Job]:
        """The jobs that a worker claimed, and then died or left without finishing."""
        return frozenset()

    def offer(self, records: Iterable[Record]) -> None:
        """They go to the others with the next exchange."""

    def exchange(self) -> None:
        """Send what was offered, and learn what the others have done."""

    def claim(self, jobs: Set[Job]) -> Set[Job]:
        """Those of `jobs` that no other worker claimed first. Earlier claims are given up."""
        return jobs

    def stand_by(self, retry: Callable[[], bool]) -> None:
        """`retry` runs orphans that turn up after the search, and says whether there were any."""


_crew: ContextVar[Crew | None] = ContextVar("crew", default=None)


def current() -> Crew:
    return _crew.get() or Crew()


@contextmanager
def working_with(crew: Crew) -> Iterator[None]:
    """The searches that this thread makes inside the block share their trials with `crew`."""
    token = _crew.set(crew)
    try:
        yield
    finally:
        _crew.reset(token)
