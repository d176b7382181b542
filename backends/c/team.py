"""Borrowing the OpenMP threads of a library that zyxc takes turns with.

Those threads spin for milliseconds after their own work. A second pool would fight them for cores.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple


class Team(NamedTuple):
    parallel: int  # the address of the runtime's GOMP_parallel
    size: int


lent: ContextVar[Team | None] = ContextVar("lent", default=None)


@contextlib.contextmanager
def borrowing(team: Team | None) -> Iterator[None]:
    """Whatever is loaded in this block runs on `team` from then on, if that is large enough."""
    token = lent.set(team)
    try:
        yield
    finally:
        lent.reset(token)
