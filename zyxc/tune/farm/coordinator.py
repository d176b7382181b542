"""How a search shares trials with other workers. Outside a farm, every method is a no-op."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from zyxc.autotune_db import Record


class Job(NamedTuple):
    """The keys of a trial that has not been run yet."""

    device: str
    kernel: str
    point: frozenset[tuple[str, int]]


class Coordinator:
    """Coordinates a worker that is alone. A farm's `Member` overrides every method."""

    name = ""
    records: Sequence[Record] = ()  # published or received, in order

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

    def publish(self, records: Iterable[Record]) -> None:
        """Queue `records` for the next `exchange`."""

    def exchange(self) -> None:
        """Send the published records, and receive the other workers'."""

    def claim(self, jobs: Set[Job]) -> Set[Job]:
        """Those of `jobs` that no other worker claimed first. Earlier claims are given up."""
        return jobs

    def register_retry(self, retry: Callable[[], bool]) -> None:
        """`retry` runs orphans that appear after the search, and returns whether there were any."""


_coordinator: ContextVar[Coordinator | None] = ContextVar("coordinator", default=None)


def current() -> Coordinator:
    return _coordinator.get() or Coordinator()


@contextmanager
def working_with(coordinator: Coordinator) -> Iterator[None]:
    """This thread's searches inside the block share their trials through `coordinator`."""
    token = _coordinator.set(coordinator)
    try:
        yield
    finally:
        _coordinator.reset(token)
