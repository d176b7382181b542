"""Progress reports from a search to its listeners."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class Gain(NamedTuple):
    """A schedule has beaten a kernel's best."""

    kernel: str
    before: float
    after: float


class Progress(NamedTuple):
    stage: str
    trials: int
    elapsed: float  # seconds of the budget that are spent
    budget: float
    plan_seconds: float  # of the best plan so far
    gains: Sequence[Gain] = ()  # all that this search has made


_listeners: ContextVar[tuple[Callable[[Progress], object], ...]] = ContextVar(
    "listeners", default=()
)


@contextmanager
def listening(callback: Callable[[Progress], object]) -> Iterator[None]:
    """Call `callback` with each report that this thread makes inside the block.

    >>> with listening(lambda progress: print(progress.stage)):
    ...     report(Progress("search", 12, 0.5, 4.0, 1e-4))
    search
    """
    token = _listeners.set((*_listeners.get(), callback))
    try:
        yield
    finally:
        _listeners.reset(token)


def report(progress: Progress) -> None:
    for callback in _listeners.get():
        callback(progress)
