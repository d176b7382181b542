"""Running on another library's OpenMP threads (PyTorch's) instead of zyxc's pool.

Those threads spin for milliseconds after their own work. A second pool would compete for cores.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple


class Team(NamedTuple):
    parallel: int  # the address of the runtime's GOMP_parallel
    size: int


borrowed_team: ContextVar[Team | None] = ContextVar("borrowed_team", default=None)


@contextlib.contextmanager
def borrowing(team: Team | None) -> Iterator[None]:
    """Whatever is loaded in this block runs on `team` from then on, if that is large enough."""
    token = borrowed_team.set(team)
    try:
        yield
    finally:
        borrowed_team.reset(token)
